"""Many rows: each lane is a row.

Weights are then only ever broadcast, so both passes use the parameters as they lie, with no
packed or transposed copy, and no width is odd. The price is a transpose of what enters and leaves.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from autodispatch._routes.cpu.code import BIT, WORD, Index, Int, Value, word
from autodispatch._routes.cpu.emitter import Emitter, Spot
from autodispatch._routes.cpu.products import Strided, accumulate_dots, accumulate_outer, outer_tile
from autodispatch._routes.cpu.simd import TYPES
from autodispatch._routes.cpu.tiling import PANEL, even_part, most_rows, wants_dots
from autodispatch._routes.cpu.transposes import transpose
from autodispatch._spec.expr import Expr
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import (
    ROW,
    Accumulate,
    Feature,
    Map,
    Product,
    Read,
    Tile,
    View,
    Write,
)


class AcrossRows(Emitter):
    """Lanes beyond the block's last row repeat that row, so they need a mask only in sums."""

    def _each_vector(self) -> AbstractContextManager[Int]:
        return self.code.each(0, self.n_rows, self.simd.lanes)

    def load(self, leaf: Expr, spot: Spot) -> Value:
        feature = spot.feature if leaf.width > 1 else 0
        match leaf:
            case Tile():
                return self.from_memory(leaf, self.simd.load(self.tile_at(leaf, feature, spot.row)))
            case View(operand=operand, start=start):
                return (self.vectors[operand] + start + feature).load()
            case Feature():
                return word(feature)
        if leaf is not ROW:
            return self.context.uniform(leaf)
        rows = self.simd.count_from(self.first_row + spot.row)
        last = self.simd.splat((self.first_row + self.n_rows - 1).value)
        return self.builder.select(self.builder.icmp_signed("<", rows, last), rows, last)

    def store(self, target: Expr, spot: Spot, value: Value) -> None:
        if not isinstance(target, Tile):
            raise TypeError("only a program's finish may assign to a view")
        self.simd.store(self.tile_at(target, spot.feature, spot.row), self.to_memory(target, value))

    def map(self, statement: Map, aliases: dict[Expr, Tile] | None = None) -> None:
        reductions = statement.reductions
        with self._each_vector() as row:
            known = self.per_row_values(statement, Spot(row), aliases or {})

            def at_feature(feature: Index, sums: list[Value]) -> list[Value]:
                spot = Spot(row, feature)
                values = self.assign(statement, self.printer(spot, known, aliases), spot)
                return list(map(self.combine, reductions, sums, map(self.simd.splat, values)))

            sums = self.code.fold(statement.width, 1, [*map(self.neutral, reductions)], at_feature)
            for reduction, value in zip(reductions, sums, strict=True):
                self.store(reduction.target, Spot(row), value)

    def product(self, statement: Product, finish: Callable[[Spot, Value], None]) -> None:
        """result' = W' source', or W source': a panel of rows stays in cache while W streams by."""
        simd, code, matrix = self.simd, self.code, statement.matrix
        weights = self.context.vector(self.context.program.weights)
        steps = (matrix.n_out, 1) if statement.transposed else (1, matrix.n_out)
        a = Strided(weights + matrix.start, *steps)
        width, depth = statement.result.width, statement.source.width
        height = even_part(width, most_rows(PANEL, simd.target.vectors.n_registers))

        def panel(row: Index, n_vectors: int) -> None:
            b = Strided(self.tile_at(statement.source, row=row), self.layout.stride)
            with code.each(0, width, height) as start:
                # The last tile backs up over the one before it, so all tiles are the same code.
                first = start.at_most(width - height) if width % height else start
                initial = [simd.zero(self.element)] * height
                if matrix.bias and not statement.transposed:
                    biases = weights + matrix.bias_start + first
                    initial = [simd.splat((biases + i).load()) for i in range(height)]
                starts = [[value] * n_vectors for value in initial]
                sums = outer_tile(simd, a.at(first), b, depth, starts, [None] * n_vectors)
                for i, vectors in enumerate(sums):
                    for j, value in enumerate(vectors):
                        finish(Spot(row + j * simd.lanes, first + i), value)

        panel_rows = PANEL * simd.lanes
        in_panels = (self.n_rows + (simd.lanes - 1)) // panel_rows * panel_rows
        with code.each(0, in_panels, panel_rows) as row:
            panel(row, PANEL)
        with code.each(in_panels, self.n_rows, simd.lanes) as row:
            panel(row, 1)

    def accumulate(self, statement: Accumulate) -> None:
        simd, matrix, stride = self.simd, statement.matrix, self.layout.stride
        source = Strided(self.tile_at(statement.source), stride)
        if wants_dots(matrix.n_out, simd.lanes):
            delta = Strided(self.tile_at(statement.delta), stride)
            accumulate_dots(simd, self.gradient, matrix, source, delta, self.n_rows)
            return
        spare = self.scratch + self.layout.spare
        by_row = Strided(spare.of(self.element), self.layout.padded(matrix.n_out))
        row_bytes = simd.splat(word(by_row.row_step * ITEMSIZE[statement.delta.dtype]))
        with self._each_vector() as row:
            offsets = self.builder.mul(simd.count_from(row), row_bytes)
            addresses = self.builder.add(simd.splat(spare.address.value), offsets)
            self._transpose(statement.delta, row, addresses, to_tile=False)
        accumulate_outer(simd, self.gradient, matrix, source, by_row, self.n_rows)

    def read(self, statement: Read) -> None:
        with self._each_vector() as row:
            addresses = self.address(statement.location, self.printer(Spot(row)))
            self._transpose(statement.tile, row, addresses, to_tile=True)

    def write(self, statement: Write) -> None:
        splat = self.simd.splat
        with self._each_vector() as row:
            printer = self.printer(Spot(row))
            addresses = splat(self.address(statement.location, printer))
            if statement.mask is not None:
                nowhere = splat((self.scratch + self.layout.spare).address.value)
                addresses = self.builder.select(splat(printer(statement.mask)), addresses, nowhere)
            self._transpose(statement.tile, row, addresses, to_tile=False)

    def _transpose(self, tile: Tile, row: Int, addresses: Value, to_tile: bool) -> None:
        table = self.code.stack(WORD, self.simd.lanes)
        self.simd.store(table, addresses)
        columns = Strided(self.tile_at(tile, row=row), self.layout.stride)
        transpose(
            self.simd, columns, tile.width, table, to_tile, tile.dtype == self.context.program.dtype
        )

    def any_row(self, condition: Expr) -> Value:
        def include(row: Index, seen: list[Value]) -> list[Value]:
            return [self.builder.or_(seen[0], self.simd.any(self.printer(Spot(row))(condition)))]

        return self.code.fold(self.n_rows, self.simd.lanes, [BIT(0)], include)[0]

    def sum_over_rows(self, value: Expr) -> Value:
        simd, zero = self.simd, self.simd.zero(TYPES[value.dtype])

        def include(row: Index, sums: list[Value]) -> list[Value]:
            terms = simd.splat(self.printer(Spot(row))(value))
            return [
                simd.add(sums[0], self.builder.select(simd.first(self.n_rows - row), terms, zero))
            ]

        return simd.reduce(self.code.fold(self.n_rows, simd.lanes, [zero], include)[0], simd.add)
