"""A few rows, one at a time: each lane is a feature, and a value per row is a scalar."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce

from autodispatch._routes.cpu.code import ADDRESS, BYTE, WORD, Code, Index, Int, Pointer, Value
from autodispatch._routes.cpu.emitter import Context, Emitter, Spot, n_operations, stored_type
from autodispatch._routes.cpu.geometry import QUEUE_ROWS, Scratch
from autodispatch._routes.cpu.products import (
    Strided,
    accumulate_outer,
    dot_tile,
    in_parts,
    lane_counts,
    outer_tile,
)
from autodispatch._routes.cpu.simd import Simd
from autodispatch._routes.cpu.tiling import even_part, round_up
from autodispatch._spec.expr import Expr, nodes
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

#: A short pass that reduces keeps this many partial results, or it would wait on each addition.
_PARTIAL_SUMS = 4
_SHORT = 6


class AcrossFeatures(Emitter):
    """A whole tile is padded, and its padding is garbage that no sum may take in."""

    def __init__(self, context: Context, layout: Scratch, scratch: Pointer) -> None:
        super().__init__(context, layout, scratch)
        self._flushes = {matrix: self._define_flush(matrix) for matrix in layout.queues}
        self._n_queued = {matrix: self.code.stack(WORD) for matrix in layout.queues}
        for counter in self._n_queued.values():
            counter[0] = 0

    def _locate(self, variable: Tile | View, feature: Index) -> Pointer:
        if isinstance(variable, Tile):
            return self.tile_at(variable, feature)
        return self.vectors[variable.operand] + variable.start + feature

    def load(self, leaf: Expr, spot: Spot) -> Value:
        if isinstance(leaf, Feature):
            return self.simd.count_from(spot.feature) if leaf.width > 1 else WORD(0)
        if not isinstance(leaf, Tile | View):
            return self.first_row.value if leaf is ROW else self.context.uniform(leaf)
        if leaf.width == 1:
            return self.from_memory(leaf, self._locate(leaf, 0).load())
        count = spot.count if isinstance(leaf, View) else None
        return self.from_memory(leaf, self.simd.load(self._locate(leaf, spot.feature), count))

    def store(self, target: Expr, spot: Spot, value: Value) -> None:
        if not isinstance(target, Tile | View):
            raise TypeError("only tiles and views can be assigned")
        at, value = self._locate(target, spot.feature), self.to_memory(target, value)
        if target.width == 1:
            at.store(value)
        else:
            self.simd.store(at, value, None if _is_padded(target) else spot.count)

    def map(self, statement: Map, aliases: dict[Expr, Tile] | None = None) -> None:
        simd, reductions = self.simd, statement.reductions
        known = self.per_row_values(statement, Spot(), aliases or {})
        if statement.width == 1:
            values = self.assign(statement, self.printer(Spot(), known), Spot())
            for reduction, value in zip(reductions, values, strict=True):
                self.store(reduction.target, Spot(), value)
            return

        def at_vector(feature: Index, sums: list[Value], count: int | None = None) -> list[Value]:
            spot = Spot(0, feature, count)
            values = [
                *map(simd.splat, self.assign(statement, self.printer(spot, known, aliases), spot))
            ]
            new = list(map(self.combine, reductions, sums, values))
            if count is None or count == simd.lanes:
                return new
            return [
                self.builder.select(simd.first(count), *pair)
                for pair in zip(new, sums, strict=True)
            ]

        width, n = statement.width, len(reductions)
        views = (node for node in nodes(statement.formulas) if isinstance(node, View))
        if (
            not n
            and all(map(_is_padded, statement.assignments))
            and all(v.width == 1 for v in views)
        ):
            width = round_up(width, simd.lanes)
        n_partial = _PARTIAL_SUMS if n and n_operations(statement) <= _SHORT else 1
        step = n_partial * simd.lanes

        def at_vectors(feature: Index, sums: list[Value]) -> list[Value]:
            parts = (
                at_vector(feature + i * simd.lanes, sums[i * n : (i + 1) * n])
                for i in range(n_partial)
            )
            return [value for part in parts for value in part]

        whole = width - width % step
        sums = self.code.fold(whole, step, [*map(self.neutral, reductions)] * n_partial, at_vectors)
        for i, count in enumerate(lane_counts(width - whole, simd.lanes)):
            sums[i * n : (i + 1) * n] = at_vector(
                whole + i * simd.lanes, sums[i * n : (i + 1) * n], count
            )
        for position, reduction in enumerate(reductions):
            combine = partial(self.combine, reduction)
            self.store(
                reduction.target, Spot(), simd.reduce(reduce(combine, sums[position::n]), combine)
            )

    def product(self, statement: Product, finish: Callable[[Spot, Value], None]) -> None:
        simd, matrix, lanes = self.simd, statement.matrix, self.simd.lanes
        weights = self.context.vector(self.context.program.weights)
        w = Strided(weights + matrix.start, matrix.n_out)
        source = Strided(self.tile_at(statement.source), 0)

        def deliver(feature: Index, count: int, value: Value) -> None:
            if statement.result.width == 1:
                value = self.builder.extract_element(value, WORD(0))
            finish(Spot(0, feature, count), value)

        def dots(start: Index, count: int) -> None:
            deliver(start, count, dot_tile(simd, w.at(start), count, source, 1, matrix.n_out))

        def columns(start: Index, width: int) -> None:
            counts = lane_counts(width, lanes)
            initial = [
                simd.load(weights + matrix.bias_start + start + j * lanes, count)
                if matrix.bias
                else simd.zero(self.element)
                for j, count in enumerate(counts)
            ]
            (sums,) = outer_tile(simd, source, w.at(k=start), matrix.n_in, [initial], counts)
            for j, (count, value) in enumerate(zip(counts, sums, strict=True)):
                deliver(start + j * lanes, count, value)

        if statement.transposed:
            in_parts(self.code, matrix.n_in, lanes, dots)
        else:
            most = simd.target.vectors.n_registers // 2
            n_vectors = even_part(len(lane_counts(matrix.n_out, lanes)), most)
            in_parts(self.code, matrix.n_out, n_vectors * lanes, columns)

    def _queues(self, matrix: Matrix, scratch: Pointer) -> list[Strided]:
        widths = matrix.n_in, matrix.n_out
        return [
            Strided((scratch + offset).of(self.element), self.layout.padded(width))
            for offset, width in zip(self.layout.queues[matrix], widths, strict=True)
        ]

    def _define_flush(self, matrix: Matrix) -> Code:
        code = Code(self.code.module, f"add_gradient_{matrix.start}", [ADDRESS, ADDRESS, WORD])
        gradient, scratch, n_rows = code.arguments
        sources, deltas = self._queues(matrix, scratch.of(BYTE))
        simd = Simd(code, self.simd.target, self.simd.lanes)
        transposed = Strided(sources.origin, 1, sources.row_step)
        accumulate_outer(simd, gradient.of(self.element), matrix, transposed, deltas, n_rows)
        code.builder.ret_void()
        return code

    def accumulate(self, statement: Accumulate) -> None:
        matrix = statement.matrix
        counter = self._n_queued[matrix]
        tiles = statement.source, statement.delta
        for tile, queue in zip(tiles, self._queues(matrix, self.scratch), strict=True):
            with self.code.each(0, tile.width, self.simd.lanes) as feature:
                value = self.load(tile, Spot(0, feature))
                self.simd.store(queue.at(counter[0], feature).origin, value)
        counter[0] += 1
        self._flush(matrix, QUEUE_ROWS)

    def _flush(self, matrix: Matrix, at_least: int) -> None:
        counter = self._n_queued[matrix]
        with self.code.when(counter[0] >= at_least):
            self.code.call(self._flushes[matrix], self.gradient, self.scratch, counter[0])
            counter[0] = 0

    def end_slab(self) -> None:
        for matrix in self._flushes:
            self._flush(matrix, 1)

    def _each_part(self, statement: Read | Write, move: Callable[[Pointer, Spot], None]) -> None:
        address = Int(self.code, self.address(statement.location, self.printer(Spot())))
        row = address.pointer(stored_type(statement.tile))
        in_parts(
            self.code,
            statement.tile.width,
            self.simd.lanes,
            lambda feature, count: move(row + feature, Spot(0, feature, count)),
        )

    def read(self, statement: Read) -> None:
        def move(at: Pointer, spot: Spot) -> None:
            scalar = statement.tile.width == 1
            self.store(
                statement.tile, spot, at.load() if scalar else self.simd.load(at, spot.count)
            )

        self._each_part(statement, move)

    def write(self, statement: Write) -> None:
        def move(at: Pointer, spot: Spot) -> None:
            self.simd.store(at, self.load(statement.tile, spot), spot.count)

        mask = statement.mask
        with nullcontext() if mask is None else self.code.when(self.any_row(mask)):
            self._each_part(statement, move)

    def any_row(self, condition: Expr) -> Value:
        return self.printer(Spot())(condition)

    def sum_over_rows(self, value: Expr) -> Value:
        return self.printer(Spot())(value)


def _is_padded(variable: Tile | View) -> bool:
    return isinstance(variable, Tile) and variable.parent is None
