"""Many rows: each lane is a row.

Weights are then only ever broadcast, so both passes use the parameters as they lie, with no
packed or transposed copy, and no width is odd. The price is a transpose of what enters and leaves.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import ceil

from autodispatch._routes.cpu.abi import OperandWord
from autodispatch._routes.cpu.code import BIT, WORD, Index, Int, Pointer, Value, word
from autodispatch._routes.cpu.emitter import Emitter, Spot
from autodispatch._routes.cpu.products import Strided, outer_tile
from autodispatch._routes.cpu.simd import TYPES
from autodispatch._routes.cpu.tiling import MOST_COLUMNS, PANEL, tile_height, wants_dots
from autodispatch._routes.cpu.transposes import Transfer
from autodispatch._spec.expr import Expr
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import (
    MEMBER,
    ROW,
    Accumulate,
    Feature,
    Location,
    Map,
    Matrix,
    Operand,
    Product,
    Read,
    Tile,
    View,
    Write,
)

#: Rows of W that are packed together: few enough streams for the hardware to prefetch.
_PACKED_TOGETHER = 8
#: On Zen 5, prefetching rows saved up to half the time for 8 MB, and added a tenth for 1 MB.
_PREFETCH_FROM_BYTES = 2 << 20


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
        reductions, constants = statement.reductions, self.constants(statement)
        with self._each_vector() as row:
            known = self.per_row_values(statement, self.printer(Spot(row), constants, aliases))

            def at_feature(feature: Index, sums: list[Value]) -> list[Value]:
                spot = Spot(row, feature)
                values = self.assign(statement, self.printer(spot, known, aliases), spot)
                return list(map(self.combine, reductions, sums, map(self.simd.splat, values)))

            sums = self.code.fold(statement.width, 1, [*map(self.neutral, reductions)], at_feature)
            for reduction, value in zip(reductions, sums, strict=True):
                self.store(reduction.target, Spot(row), value)

    def begin_slab(self) -> None:
        """Copy large matrices tile by tile."""
        code, itemsize = self.code, ITEMSIZE[self.context.program.dtype]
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
        if matrix in self.layout.packs:
            return Strided(self._pack(matrix, start), 1, self._height(matrix.n_out))
        return w.transposed.at(first)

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
            b = self.lines(statement.source, row)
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
        simd, matrix, source = self.simd, statement.matrix, self.lines(statement.source)
        if wants_dots(matrix.n_out, simd.lanes):
            delta = self.lines(statement.delta)
            self.accumulator(matrix).add_dots(source, delta, self.n_rows)
            return
        spare = self.scratch + self.layout.spare
        by_row = Strided(spare.of(self.element), self.layout.padded(matrix.n_out))
        row_bytes = simd.splat(word(by_row.row_step * ITEMSIZE[statement.delta.dtype]))
        with self._each_vector() as row:
            offsets = self.builder.mul(simd.count_from(row), row_bytes)
            addresses = self.builder.add(simd.splat(spare.address.value), offsets)
            transfer = Transfer(simd, self.lines(statement.delta, row), matrix.n_out, to_tile=False)
            transfer.scattered(addresses, fills_register=True)
        self.accumulator(matrix).add_outer(source, by_row, self.n_rows)

    def read(self, statement: Read) -> None:
        self._move(statement.tile, statement.location, None, to_tile=True)

    def write(self, statement: Write) -> None:
        self._move(statement.tile, statement.location, statement.mask, to_tile=False)

    def _move(self, tile: Tile, location: Location, mask: Expr | None, to_tile: bool) -> None:
        simd, builder = self.simd, self.builder
        in_order = location.row is ROW and location.slot is MEMBER and mask is None
        stride = self.context.word_of(location.operand, OperandWord.ROW_STRIDE)
        fills_register = tile.dtype == self.context.program.dtype
        with self._each_vector() as row:
            printer = self.printer(Spot(row))
            addresses = simd.splat(self.address(location, printer))
            if mask is not None:
                nowhere = simd.splat((self.scratch + self.layout.spare).address.value)
                addresses = builder.select(simd.splat(printer(mask)), addresses, nowhere)
            transfer = Transfer(simd, self.lines(tile, row), tile.width, to_tile)
            if not in_order or tile.width > MOST_COLUMNS:
                ahead = self._bytes_ahead(location.operand) if in_order else 0
                transfer.scattered(addresses, fills_register, ahead)
            else:
                adjoin = builder.and_(stride.equals(tile.width), row + simd.lanes <= self.n_rows)
                with builder.if_else(adjoin) as (if_so, if_not):
                    with if_so:
                        first = builder.extract_element(addresses, WORD(0))
                        transfer.consecutive(Int(self.code, first))
                    with if_not:
                        transfer.scattered(addresses, fills_register)

    def _bytes_ahead(self, operand: Operand) -> Int:
        """From a row to the one to prefetch, or 0. The hardware cannot follow a stream a lane."""
        row_bytes = operand.width * ITEMSIZE[operand.dtype]
        is_large = (
            self.context.word_of(operand, OperandWord.ROWS) * row_bytes > _PREFETCH_FROM_BYTES
        )
        ahead = self.builder.select(is_large, word(self.layout.block_rows * row_bytes), word(0))
        return Int(self.code, ahead)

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
