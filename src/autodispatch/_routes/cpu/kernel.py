"""The function that runs a whole program for one member, and the one that runs a slab of rows.

Both have the signature of a task of the pool: (frame, index, thread).
"""

from typing import Any

from autodispatch._routes.cpu.abi import Frame, Header
from autodispatch._routes.cpu.across_features import AcrossFeatures
from autodispatch._routes.cpu.across_rows import AcrossRows
from autodispatch._routes.cpu.code import ADDRESS, BIT, BYTE, WORD, Code, Index, Int, Pointer
from autodispatch._routes.cpu.elementary import Expander
from autodispatch._routes.cpu.emitter import Context
from autodispatch._routes.cpu.geometry import Geometry
from autodispatch._routes.cpu.printer import Printer
from autodispatch._routes.cpu.products import add_to, in_parts
from autodispatch._routes.cpu.simd import TYPES, Simd
from autodispatch._routes.machine import Target
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import Program

_TASK = [ADDRESS, WORD, WORD]


class KernelWriter:
    def __init__(self, program: Program, geometry: Geometry, target: Target) -> None:
        self.program, self.geometry, self.target = program, geometry, target

    def define(self, module: Any, prefix: str) -> None:
        """For each iteration: run the slabs, add up their sums in order, and finish."""
        program = self.program
        slab = self._define_slab(module) if program.body else None
        code = Code(module, f"{prefix}kernel", _TASK, exported=True)
        shared, member, thread = code.arguments
        frame = code.stack(WORD, Frame.OPERANDS + len(program.operands))
        for position in range(Frame.OPERANDS + len(program.operands)):
            frame[position] = shared[position]
        header = shared.follow(Frame.HEADER)
        workspace = shared.follow(Frame.WORKSPACE, BYTE) + thread * header[Header.WORKSPACE_BYTES]
        frame[Frame.WORKSPACE], frame[Frame.MEMBER] = workspace, member

        with code.each(frame[Frame.FIRST], frame[Frame.STOP]) as iteration:
            frame[Frame.ITERATION] = iteration
            context = self._context(code, frame)
            context.leave_if_cancelled()
            if slab is not None:
                self._run_slabs(context, slab)
            AcrossFeatures(context, self.geometry.finish, self._scratch(context, 0)).emit(
                program.finish
            )
            for pair in program.swaps:
                one, other = (Frame.OPERANDS + program.operands.index(each) for each in pair)
                frame[one], frame[other] = frame[other], frame[one]
        code.builder.ret_void()

    def _context(self, code: Code, frame: Pointer) -> Context:
        return Context(Simd(code, self.target, self.geometry.body.lanes), self.program, frame)

    def _sums(self, context: Context, slab: Index) -> Pointer:
        return context.frame.follow(Frame.WORKSPACE, BYTE) + slab * self.geometry.sums_bytes

    def _totals(self, context: Context, slab: Index) -> Pointer:
        return self._sums(context, slab).of(TYPES["float64"])

    def _partial_gradient(self, context: Context, slab: Index) -> Pointer:
        at = self._sums(context, slab) + self.geometry.gradient_offset
        return at.of(TYPES[self.program.dtype])

    def _scratch(self, context: Context, thread: Index) -> Pointer:
        return (
            self._sums(context, context.header[Header.SLABS]) + thread * self.geometry.scratch_bytes
        )

    def _run_slabs(self, context: Context, slab: Code) -> None:
        program, simd, frame, header = self.program, context.simd, context.frame, context.header
        code, printer = simd.code, Printer(simd, Expander(), context.uniform)
        frame[Frame.FIRST_ROW] = Int(code, printer(program.first_row))
        frame[Frame.N_ROWS] = Int(code, printer(program.n_rows))
        n_slabs, task = header[Header.SLABS], code.builder.bitcast(slab.function, ADDRESS)
        pool, n_threads = header.follow(Header.POOL), header[Header.SLAB_THREADS]
        code.call(header.follow(Header.FORK), pool, n_threads, task, frame, n_slabs)

        totals = self._totals(context, 0)
        with code.each(1, n_slabs) as other:
            for position in range(len(program.totals)):
                term = (self._totals(context, other) + position).load()
                (totals + position).store(simd.add((totals + position).load(), term))
            if program.gradient is not None:
                whole, part = (
                    context.vector(program.gradient),
                    self._partial_gradient(context, other),
                )

                def add(start: Index, count: int) -> None:
                    add_to(simd, (whole + start, simd.load(part + start), count))

                in_parts(code, program.gradient.width, simd.lanes, add)
        for position, total in enumerate(program.totals):
            context.symbols[total] = (totals + position).load()

    def _define_slab(self, module: Any) -> Code:
        """Slabs are as equal as whole vectors allow. The first sums into the gradient itself."""
        program, geometry = self.program, self.geometry
        code = Code(module, "slab", _TASK)
        frame, slab, thread = code.arguments
        context = self._context(code, frame)
        kind = AcrossRows if geometry.across_rows else AcrossFeatures
        emitter = kind(context, geometry.body, self._scratch(context, thread))

        emitter.totals = self._totals(context, slab)
        for position in range(len(program.totals)):
            emitter.totals.of(WORD)[position] = 0
        if program.gradient is not None:
            choices = context.vector(program.gradient), self._partial_gradient(context, slab)
            chosen = code.builder.select(slab.equals(0), choices[0].value, choices[1].value)
            emitter.gradient = Pointer(code, chosen, emitter.element)
            n_bytes = program.gradient.width * ITEMSIZE[program.dtype]
            code.call("llvm.memset.p0.i64", emitter.gradient, BYTE(0), n_bytes, BIT(0))

        n_rows, unit, n_slabs = frame[Frame.N_ROWS], geometry.row_unit, context.header[Header.SLABS]
        n_units = (n_rows + (unit - 1)) // unit
        start, stop = (
            frame[Frame.FIRST_ROW] + (n_units * each // n_slabs * unit).at_most(n_rows)
            for each in (slab, slab + 1)
        )
        emitter.begin_slab(stop - start)
        with code.each(start, stop, geometry.body.block_rows) as first_row:
            context.leave_if_cancelled()
            emitter.first_row = first_row
            emitter.n_rows = (stop - first_row).at_most(geometry.body.block_rows)
            emitter.emit(program.body)
        emitter.end_slab()
        code.builder.ret_void()
        return code
