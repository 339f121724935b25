"""The plans of `cupy-fused`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodispatch._ir.problem import Problem
from autodispatch._ir.sizes import round_up
from autodispatch._routes.cuda.codegen import source
from autodispatch._routes.cuda.plan.geometry import ALIGNMENT, grid_for
from autodispatch._routes.cuda.runtime import device, faults
from autodispatch._routes.cuda.runtime.graphs import Graphs
from autodispatch._routes.cuda.runtime.launching import load, structure
from autodispatch._routes.cuda.runtime.session import MAILBOX_BYTES, Station, session
from autodispatch._routes.cuda.runtime.staging import Transfer, device_for, manifests
from autodispatch._routes.places import Array
from autodispatch._routes.protocol import Declined

_ALL_ROWS = range(1 << 62)
_WORD = 8


class Launcher(NamedTuple):
    kernel: Any
    n_blocks: int
    n_threads: int
    shared_bytes: int

    def __call__(self, arguments: tuple[Any, ...]) -> None:
        self.kernel((self.n_blocks,), (self.n_threads,), arguments, shared_mem=self.shared_bytes)


class Kernels:
    """A problem's kernels on one device, in their order.

    Scratch holds totals, what the finish carries between its stages, spills and partials.
    """

    def __init__(self, problem: Problem, number: int, scratch_bytes: int) -> None:
        try:
            grid = grid_for(problem, device.limits(number), scratch_bytes)
        except Declined as declined:  # It was priced for another of this machine's GPUs.
            raise faults.RouteFailed(f"on GPU {number}, {declined}") from None
        program, members = grid.program, problem.members
        text = source.module_source(grid)

        def launcher(name: str, per_member: int, n_threads: int, shared_bytes: int) -> Launcher:
            kernel = load(text, name, number, shared_bytes)
            return Launcher(kernel, members * per_member, n_threads, shared_bytes)

        self.problem, self.grid = problem, grid
        all_blocks = members * grid.n_blocks
        self.carried_at = all_blocks * len(program.totals) * _WORD
        carried_bytes = members * grid.finish_blocks * grid.finish.n_carried * _WORD
        self.spills_at = round_up(self.carried_at + carried_bytes, ALIGNMENT)
        self.partials_at = self.spills_at + all_blocks * grid.body.spilled_bytes
        #: Of the kernels' arguments that point into scratch.
        self.offsets = self.partials_at, 0, self.spills_at, self.carried_at
        self.scratch_bytes = self.partials_at
        self.sequence: list[Launcher] = []
        if grid.has_body:
            threads, shared_bytes = grid.body.thread_block.threads, grid.body.shared_bytes
            self.sequence.append(launcher(source.BODY, grid.n_blocks, threads, shared_bytes))
        if grid.has_partials and program.gradient is not None:
            self.scratch_bytes += grid.n_blocks * problem.n_bytes(program.gradient)
            n_blocks = source.sum_blocks(program.gradient)
            self.sequence.append(launcher(source.SUM, n_blocks, source.SUM_THREADS, 0))
        finish = grid.finish.arrangement
        for index, stage in enumerate(grid.finish.stages):
            name, n_blocks = source.finish_name(index), grid.finish_blocks if stage.is_spread else 1
            self.sequence.append(
                launcher(name, n_blocks, finish.thread_block.threads, finish.shared_bytes)
            )
        self.whole = self.launch_for(_ALL_ROWS, [], 0)

    def launch_for(self, rows: range, windowed: list[int], window_rows: int) -> Array:
        """The kernels' last argument, a `Launch`."""
        problem, grid = self.problem, self.grid
        fields = [problem.batch_rows, grid.n_blocks, grid.finish_blocks]
        fields += [rows.start, rows.stop, rows.start > 0]
        for index, operand in enumerate(problem.task.program.operands):
            slots, n_rows, width = problem.shape(operand)
            fields += [slots, n_rows]
            if index in windowed:
                fields += [window_rows * width * (slots > 1), width, rows.start]
            else:
                fields += [*problem.strides(operand), 0]
        return structure(fields)


class FusedPlan:
    def __init__(self, problem: Problem, scratch_bytes: int) -> None:
        self._problem, self._scratch_bytes = problem, scratch_bytes
        program = problem.task.program
        self._n_operands = len(program.operands)
        #: The size of the `frame` that `source` describes, if the program has one.
        self._frame_words = program.repeats * (self._n_operands + 1 + problem.members)
        frame_bytes = self._frame_words * _WORD
        self._header = frame_bytes if frame_bytes <= MAILBOX_BYTES else 0
        self._manifests = manifests(problem, scratch_bytes, self._header)
        self._kernels: dict[int, Kernels] = {}
        self._graphs = Graphs()

    def __call__(self, *args: Any) -> None:
        arrays, iterations = args[: self._n_operands], range(*args[self._n_operands :] or (1,))
        with session(device_for(arrays)) as station:
            if (kernels := self._kernels.get(station.number)) is None:
                kernels = Kernels(self._problem, station.number, self._scratch_bytes)
                self._kernels[station.number] = kernels
            transfer = Transfer(station, self._manifests, arrays)
            addresses = [pointer.ptr for pointer in transfer.pointers]
            if self._frame_words:
                frame = self._place_frame(station, transfer, addresses, iterations.start)
                addresses = [frame.ptr]
            scratch = station.scratch(kernels.scratch_bytes).ptr if kernels.scratch_bytes else 0
            addresses += [scratch + offset for offset in kernels.offsets]
            self._run(station, kernels, transfer, addresses, iterations)
            transfer.complete()

    def _place_frame(
        self, station: Station, transfer: Transfer, addresses: list[int], first: int
    ) -> Any:
        """It goes with the mail, unless the members are too many for that."""
        frame = np.full(self._frame_words, first, np.int64)
        frame[: self._n_operands] = addresses
        if self._header:
            transfer.mailbox.host[: self._header] = frame.view(np.uint8)
            return transfer.mailbox.device
        pointer = station.allocate(frame.nbytes)
        station.upload(pointer, frame)
        return pointer

    def _run(
        self,
        station: Station,
        kernels: Kernels,
        transfer: Transfer,
        addresses: Sequence[int],
        iterations: range,
    ) -> None:
        manifest, arguments = transfer.manifest, (*addresses, kernels.whole)

        def launch_all() -> None:
            for launcher in kernels.sequence:
                launcher(arguments)

        def launch_by_windows() -> None:
            body, *rest = kernels.sequence
            for rows in transfer.windows():
                launch = kernels.launch_for(rows, manifest.windowed, manifest.window_rows)
                body((*addresses, launch))
            for launcher in rest:
                launcher(arguments)

        def whole_call() -> None:
            transfer.send()
            for _ in iterations:
                if manifest.windowed:
                    launch_by_windows()
                elif self._frame_words:
                    self._graphs.run(station, tuple(addresses), launch_all)
                else:
                    launch_all()
            transfer.fetch()

        is_one_launch = len(kernels.sequence) == 1 and not manifest.size
        if is_one_launch or manifest.windowed or self._frame_words:
            whole_call()
        else:
            self._graphs.run(station, (*addresses, manifest.sent, manifest.size), whole_call)
