"""Holds back rows that come a few at a time, so that their gradient is still a matrix product."""

from autodispatch._ir.program import Matrix
from autodispatch._routes.cpu.codegen.code import ADDRESS, BIT, BYTE, WORD, Code, Pointer, Type
from autodispatch._routes.cpu.codegen.gradients import Accumulator
from autodispatch._routes.cpu.codegen.products import Strided
from autodispatch._routes.cpu.codegen.simd import Simd
from autodispatch._routes.cpu.plan.geometry import Scratch
from autodispatch._routes.cpu.plan.tiling import is_slender


class Queue:
    """The waiting sources and deltas of one matrix, in a slab's scratch memory."""

    def __init__(
        self, simd: Simd, matrix: Matrix, layout: Scratch, scratch: Pointer, element: Type
    ) -> None:
        self.simd, self.matrix, self.element = simd, matrix, element
        self.length = simd.code.stack(WORD)
        self.length[0] = 0
        widths = matrix.n_in, matrix.n_out
        self._tables = [
            Strided((scratch.of(BYTE) + offset).of(element), layout.padded(width))
            for offset, width in zip(layout.queues[matrix], widths, strict=True)
        ]

    def _product(self) -> str:
        """A function for each shape, needed both when a queue is full and when the slab ends."""
        matrix, caller = self.matrix, self.simd
        name = f"add_gradient_{matrix.n_in}_{matrix.n_out}_{matrix.bias}"
        if name in caller.code.module.globals:
            return name
        code = Code(caller.code.module, name, [ADDRESS, ADDRESS, ADDRESS, WORD, BIT])
        *addresses, n_rows, is_blank = code.arguments
        gradient, *origins = (address.of(self.element) for address in addresses)
        simd = Simd(code, caller.target, caller.lanes)
        sums = Accumulator(simd, gradient, matrix, is_blank.value)
        sources, deltas = map(Strided, origins, [table.row_step for table in self._tables])
        add = sums.add_columns if is_slender(matrix, simd.lanes) else sums.add_outer
        add(sources.transposed, deltas, n_rows)
        code.builder.ret_void()
        return name

    def append(self, source: Pointer, delta: Pointer) -> None:
        simd, widths = self.simd, (self.matrix.n_in, self.matrix.n_out)
        for row, table, width in zip((source, delta), self._tables, widths, strict=True):
            end = table.at(self.length[0]).origin
            with simd.code.each(0, width, simd.lanes) as feature:
                simd.store(end + feature, simd.load(row + feature) if width > 1 else row.load())
        self.length[0] += 1

    def empty_into(self, sums: Accumulator) -> None:
        tables = (table.origin for table in self._tables)
        self.simd.code.call(self._product(), sums.gradient, *tables, self.length[0], sums.is_blank)
        self.length[0] = 0
