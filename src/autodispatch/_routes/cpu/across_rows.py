"""Many rows: each lane is a row.

Weights are then only ever broadcast, so both passes use the parameters as they lie, with no
packed or transposed copy, and no width is odd. The price is a transpose of what enters and leaves.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import ceil

from autodispatch._routes.cpu.code import BIT, WORD, Index, Int, Pointer, Value, word
from autodispatch._routes.cpu.emitter import Emitter, Spot
from autodispatch._routes.cpu.geometry import PACK_FROM_ROWS
from autodispatch._routes.cpu.products import Strided, accumulate_dots, accumulate_outer, outer_tile
from autodispatch._routes.cpu.simd import TYPES
from autodispatch._routes.cpu.tiling import PANEL, tile_height, wants_dots
from autodispatch._routes.cpu.transposes import transpose
from autodispatch._spec.expr import Expr
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import (
    ROW,
    Accumulate,
    Feature,
    Map,
    Matrix,
    Product,
    Read,
    Tile,
    View,
    Write,
)

#: Rows of W that are packed together: few enough streams for the hardware to prefetch.
_PACKED_TOGETHER = 8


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

    def begin_slab(self, n_rows: Int) -> None:
        """Copy large matrices tile by tile, if enough rows will use them to repay it."""
        code, self._is_packed = self.code, n_rows >= PACK_FROM_ROWS
        itemsize = ITEMSIZE[self.context.program.dtype]
        with code.when(self._is_packed):
            for matrix in self.layout.packs:
                w, height = self._matrix(matrix), self._height(matrix.n_out)
                with (
                    code.each(0, matrix.n_in, _PACKED_TOGETHER) as low,
                    self._each_tile(matrix.n_out) as (start, first),
                    code.each(low, (low + _PACKED_TOGETHER).at_most(matrix.n_in)) as k,
                ):
                    ends = self._pack(matrix, start) + k * height, w.at(k, first).origin
                    code.call("llvm.memcpy.p0.p0.i64", *ends, height * itemsize, BIT(0))

    def _matrix(self, matrix: Matrix) -> Strided:
        weights = self.context.vector(self.context.program.weights)
        return Strided(weights + matrix.start, matrix.n_out)

    def _pack(self, matrix: Matrix, start: Int) -> Pointer:
        return (self.scratch + self.layout.packs[matrix]).of(self.element) + start * matrix.n_in

    def _height(self, width: int) -> int:
        return tile_height(width, self.simd.target.vectors.n_registers)

    @contextmanager
    def _each_tile(self, width: int) -> Iterator[tuple[Int, Int]]:
        """Where each tile would start, and where it does: the last backs up to stay whole."""
        height = self._height(width)
        with self.code.each(0, width, height) as start:
            yield start, start.at_most(width - height) if width % height else start

    def _factors(self, statement: Product, start: Int, first: Int) -> Strided:
        """A tile's rows of W' or W."""
        matrix = statement.matrix
        w = self._matrix(matrix)
        if statement.transposed:
            return w.at(first)
        if matrix not in self.layout.packs:
            return Strided(w.origin + first, 1, matrix.n_out)
        select = partial(self.builder.select, self._is_packed)
        origin = select(self._pack(matrix, start).value, (w.origin + first).value)
        step = select(word(self._height(matrix.n_out)), word(matrix.n_out))
        return Strided(Pointer(self.code, origin, self.element), 1, Int(self.code, step))

    def _upcoming(self, statement: Product, start: Int, row: Int) -> Strided | None:
        """This panel's share of the next tile of a large W, which it should prefetch."""
        matrix, depth = statement.matrix, statement.source.width
        if matrix not in self.layout.packs:
            return None
        height, panel_rows = self._height(statement.result.width), PANEL * self.simd.lanes
        share = ceil(height * panel_rows / self.layout.block_rows)
        following = start + height
        w = (
            self._matrix(matrix).at(following).origin
            if statement.transposed
            else self._pack(matrix, following)
        )
        return Strided(w + row // panel_rows * (share * depth), share)

    def product(self, statement: Product, finish: Callable[[Spot, Value], None]) -> None:
        """result' = W' source', or W source', in tiles of a few features by a panel of rows."""
        simd, code, matrix = self.simd, self.code, statement.matrix
        width, depth = statement.result.width, statement.source.width
        height = self._height(width)

        def tile(start: Int, first: Int, row: Int, n_vectors: int) -> None:
            initial = [simd.zero(self.element)] * height
            if matrix.bias and not statement.transposed:
                biases = self._matrix(matrix).at(matrix.n_in, first).origin
                initial = [simd.splat((biases + i).load()) for i in range(height)]
            a = self._factors(statement, start, first)
            b = Strided(self.tile_at(statement.source, row=row), self.layout.stride)
            starts = [[value] * n_vectors for value in initial]
            upcoming = self._upcoming(statement, start, row)
            sums = outer_tile(simd, a, b, depth, starts, [None] * n_vectors, upcoming=upcoming)
            for i, vectors in enumerate(sums):
                for j, value in enumerate(vectors):
                    finish(Spot(row + j * simd.lanes, first + i), value)

        def each_panel(emit: Callable[[Int, int], None]) -> None:
            panel_rows = PANEL * simd.lanes
            in_panels = (self.n_rows + (simd.lanes - 1)) // panel_rows * panel_rows
            with code.each(0, in_panels, panel_rows) as row:
                emit(row, PANEL)
            with code.each(in_panels, self.n_rows, simd.lanes) as row:
                emit(row, 1)

        def all_tiles(row: Int, n_vectors: int) -> None:
            with self._each_tile(width) as (start, first):
                tile(start, first, row, n_vectors)

        # A panel stays in the first-level cache while a small W streams by. A large W is read once.
        if matrix in self.layout.packs:
            with self._each_tile(width) as (start, first):
                each_panel(partial(tile, start, first))
        else:
            each_panel(all_tiles)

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
