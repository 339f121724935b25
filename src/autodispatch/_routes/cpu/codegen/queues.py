"""Holds back rows that come a few at a time, so that their gradient is still a matrix product."""

from autodispatch._routes.cpu.codegen.code import ADDRESS, BIT, BYTE, WORD, Code, Pointer, Type
from autodispatch._routes.cpu.codegen.gradients import Accumulator
from autodispatch._routes.cpu.codegen.products import Strided
from autodispatch._routes.cpu.codegen.simd import Simd
from autodispatch._routes.cpu.geometry import Scratch
from autodispatch._routes.cpu.tiling import is_slender
from autodispatch._spec.program import Matrix


class Queue:
    """The waiting sources and deltas of one matrix, in a slab's scratch memory."""

    def __init__(
        self, simd: Simd, matrix: Matrix, layout: Scratch, scratch: Pointer, element: Type
    ) -> None:
        self.simd, self.matrix, self.layout, self.scratch = simd, matrix, layout, scratch
        self.element = element
        self.length = simd.code.stack(WORD)
        self.length[0] = 0
        self._product = self._define_product()

    def _tables(self, scratch: Pointer) -> list[Strided]:
        widths = self.matrix.n_in, self.matrix.n_out
        return [
            Strided((scratch.of(BYTE) + offset).of(self.element), self.layout.padded(width))
            for offset, width in zip(self.layout.queues[self.matrix], widths, strict=True)
        ]

    def _define_product(self) -> Code:
        """A function, as it is needed both when the queue is full and when the slab ends."""
        matrix, caller = self.matrix, self.simd
        arguments = [ADDRESS, ADDRESS, WORD, BIT]
        code = Code(caller.code.module, f"add_gradient_{matrix.start}", arguments)
        gradient, scratch, n_rows, is_blank = code.arguments
        simd = Simd(code, caller.target, caller.lanes)
        sums = Accumulator(simd, gradient.of(self.element), matrix, is_blank.value)
        sources, deltas = self._tables(scratch)
        add = sums.add_columns if is_slender(matrix, simd.lanes) else sums.add_outer
        add(sources.transposed, deltas, n_rows)
        code.builder.ret_void()
        return code

    def append(self, source: Pointer, delta: Pointer) -> None:
        simd, widths = self.simd, (self.matrix.n_in, self.matrix.n_out)
        for row, table, width in zip(
            (source, delta), self._tables(self.scratch), widths, strict=True
        ):
            end = table.at(self.length[0]).origin
            with simd.code.each(0, width, simd.lanes) as feature:
                simd.store(end + feature, simd.load(row + feature) if width > 1 else row.load())
        self.length[0] += 1

    def empty_into(self, sums: Accumulator) -> None:
        self.simd.code.call(
            self._product, sums.gradient, self.scratch, self.length[0], sums.is_blank
        )
        self.length[0] = 0
