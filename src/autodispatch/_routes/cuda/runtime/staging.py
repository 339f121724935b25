"""Brings a call's host operands to the device, and takes its results back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
from cupy.cuda import runtime

from autodispatch._ir.problem import Problem
from autodispatch._ir.program import ROW, Operand, Read, Write, walk
from autodispatch._ir.sizes import round_up
from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.cuda.runtime.foreign import is_borrowed
from autodispatch._routes.cuda.runtime.launching import copy
from autodispatch._routes.cuda.runtime.session import MAILBOX_BYTES, Pointer, Station
from autodispatch._routes.places import Array

_ALIGNMENT = 256
_CONSTANT_BYTES = 4096
_UP, _DOWN = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
_ORDER = ("read", "update", "write")


@dataclass
class Manifest:
    """How each host operand travels. Operands go by their position.

    A call whose host operands are all small `constants` need not wait for the device. Otherwise
    small ones go by `mail`, at these offsets, the first `sent` bytes up and those from `returned`
    down. The rest are copied `whole`, or if they exceed the room, `windowed`: some rows at a time.
    """

    problem: Problem
    operands: tuple[Operand, ...]
    constants: list[int] = field(default_factory=list)
    mail: dict[int, int] = field(default_factory=dict)
    sent: int = 0
    returned: int = 0
    size: int = 0
    whole: list[int] = field(default_factory=list)
    windowed: list[int] = field(default_factory=list)
    window_rows: int = 0


#: Gives the manifest for the operands at these positions being on the host.
Manifests = Callable[[tuple[int, ...]], Manifest]


def manifests(problem: Problem, room: int, header: int = 0) -> Manifests:
    """`header` bytes at the start of the mail are left for the plan."""
    return cache(partial(_manifest, problem, room, header))


def _manifest(problem: Problem, room: int, header: int, on_host: tuple[int, ...]) -> Manifest:
    operands = problem.task.program.operands
    sizes = {index: problem.n_bytes(operands[index]) for index in on_host}
    if not header and all(_is_constant(operands[index], sizes[index]) for index in on_host):
        return Manifest(problem, operands, constants=list(on_host))
    result = Manifest(problem, operands)
    result.size = result.sent = result.returned = used = round_up(header, _ALIGNMENT)
    small: list[int] = []
    for index in sorted(on_host, key=sizes.__getitem__):
        used += round_up(sizes[index], _ALIGNMENT)
        (small if used <= MAILBOX_BYTES else result.whole).append(index)
    for index in sorted(small, key=lambda index: _ORDER.index(operands[index].access)):
        result.mail[index] = result.size
        result.size += round_up(sizes[index], _ALIGNMENT)
        if operands[index].access != "write":
            result.sent = result.size
        if operands[index].access == "read":
            result.returned = result.size
    if sum(sizes[index] for index in result.whole) > room:
        result.windowed = [i for i in result.whole if _goes_by_rows(problem, operands[i])]
        result.whole = [index for index in result.whole if index not in result.windowed]
    if result.windowed:
        row_bytes = sum(sizes[index] for index in result.windowed) // problem.rows
        result.window_rows = max(1, min(room // row_bytes, problem.rows))
    return result


def _is_constant(operand: Operand, n_bytes: int) -> bool:
    return operand.access == "read" and not operand.per_row and n_bytes <= _CONSTANT_BYTES


def _goes_by_rows(problem: Problem, operand: Operand) -> bool:
    """Whether each row of the problem touches its own row of the operand and no other."""
    program = problem.task.program
    return (
        operand.per_row
        and problem.shape(operand)[1] == problem.rows > 1
        and all(
            statement.location.row is ROW and block is program.body
            for block in (program.body, program.finish)
            for statement, _ in walk(block)
            if isinstance(statement, Read | Write) and statement.location.operand is operand
        )
    )


def device_for(arrays: Sequence[Array]) -> int:
    """The device that a call runs on, or raise the fault that has set it aside."""
    numbers = {array.device.id for array in arrays if not isinstance(array, np.ndarray)}
    if len(numbers) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(numbers)}; move them to one")
    number: int = numbers.pop() if numbers else faults.current_device()
    if reason := faults.why_set_aside(faults.GPU, number):
        raise faults.DeviceLost(reason)
    return number


class Transfer:
    """One call's operands on the device, at `pointers`. A windowed one has room for one window.

    `send` and `fetch` queue only copies between fixed buffers, so a graph may hold them.
    """

    def __init__(self, station: Station, manifest_for: Manifests, arrays: Sequence[Array]) -> None:
        on_host = tuple(i for i, array in enumerate(arrays) if isinstance(array, np.ndarray))
        self.manifest = plan = manifest_for(on_host)
        self._station, self._problem, self._arrays = station, plan.problem, arrays
        self._operands = plan.operands
        if plan.mail or plan.size:
            self.mailbox = station.mailbox()
        self.pointers: list[Pointer] = [array.data for array in arrays]
        for index in plan.constants:
            self.pointers[index] = station.constant(arrays[index])
        for index, offset in plan.mail.items():
            self.pointers[index] = self.mailbox.device + offset
            if offset < plan.sent:
                self._letter(index)[...] = arrays[index]
        for index in plan.whole:
            self.pointers[index] = station.allocate(arrays[index].nbytes)
            if self._operands[index].access != "write":
                station.upload(self.pointers[index], arrays[index])
        for index in plan.windowed:
            row_bytes = arrays[index].nbytes // plan.problem.rows
            self.pointers[index] = station.allocate(row_bytes * plan.window_rows)

    def _letter(self, index: int) -> Array:
        array = self._arrays[index]
        return np.ndarray(array.shape, array.dtype, self.mailbox.host, self.manifest.mail[index])

    def send(self) -> None:
        """On the current stream."""
        if n_bytes := self.manifest.sent:
            copy(self.mailbox.device.ptr, self.mailbox.host_address, n_bytes, _UP)

    def fetch(self) -> None:
        start = self.manifest.returned
        if n_bytes := self.manifest.size - start:
            copy(self.mailbox.host_address + start, self.mailbox.device.ptr + start, n_bytes, _DOWN)

    def windows(self) -> Iterator[range]:
        """Bring each window of rows to the device, and take it back once it has been worked on."""
        n_rows, size = self._problem.rows, self.manifest.window_rows
        for start in range(0, n_rows, size):
            rows = range(start, min(start + size, n_rows))
            for on_host, on_device in self._pieces(rows, unless="write"):
                self._station.upload(on_device, on_host)
            yield rows
            for on_host, on_device in self._pieces(rows, unless="read"):
                self._station.download(on_host, on_device)

    def _pieces(self, rows: range, unless: str) -> Iterator[tuple[Array, Pointer]]:
        for index in self.manifest.windowed:
            if (operand := self._operands[index]).access != unless:
                array = self._arrays[index].reshape(self._problem.shape(operand))
                slot_bytes = self.manifest.window_rows * operand.width * array.itemsize
                for slot, values in enumerate(array):
                    yield values[rows.start : rows.stop], self.pointers[index] + slot * slot_bytes

    def complete(self) -> None:
        """After `fetch`: wait, for results on the host or others' arrays, and hand those over."""
        plan, operands = self.manifest, self._operands
        results = [
            i for i in (*plan.mail, *plan.whole, *plan.windowed) if operands[i].access != "read"
        ]
        for index in results:
            if index in plan.whole:
                self._station.download(self._arrays[index], self.pointers[index])
        if results or any(map(is_borrowed, self._arrays)):
            self._station.wait()
        for index in results:
            if index in plan.mail:
                self._arrays[index][...] = self._letter(index)
