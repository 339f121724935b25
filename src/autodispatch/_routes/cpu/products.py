"""The two register-tiled micro-kernels behind every matrix product, and the gradient's loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autodispatch._routes.cpu.code import Code, Index, Pointer, Value
from autodispatch._routes.cpu.simd import Simd
from autodispatch._routes.cpu.tiling import IN_FLIGHT, gradient_tile
from autodispatch._spec.program import Matrix


@dataclass(frozen=True)
class Strided:
    """A matrix in memory: element (i, k) is at `origin + i * row_step + k * column_step`."""

    origin: Pointer
    row_step: int
    column_step: Index = 1

    def at(self, i: Index = 0, k: Index = 0) -> "Strided":
        origin = self.origin + i * self.row_step + k * self.column_step
        return Strided(origin, self.row_step, self.column_step)


def lane_counts(width: int, lanes: int) -> list[int]:
    return [min(lanes, width - start) for start in range(0, width, lanes)]


def in_parts(code: Code, n: int, size: int, emit: Callable[[Index, int], None]) -> None:
    """emit(start, length) over 0..n: a loop of whole parts, and then what is left."""
    whole = n - n % size
    if whole == size:
        emit(0, size)
    elif whole:
        with code.each(0, whole, size) as start:
            emit(start, size)
    if n > whole:
        emit(whole, n - whole)


def outer_tile(
    simd: Simd,
    a: Strided,
    b: Strided,
    depth: Index,
    initial: list[list[Value]],
    counts: Sequence[int | None],
    ones_row: int | None = None,
    upcoming: Strided | None = None,
) -> list[list[Value]]:
    """C = initial + A B, as C[i] += broadcast(A[i, k]) * B[k] for k in range(depth).

    Each row of C is a list of vectors, of which B has `counts` lanes each. A's row `ones_row` is
    all ones and not in memory. A tile too small to hide an FMA's latency keeps partial sums.
    Row k of `upcoming` is prefetched meanwhile.
    """
    n_rows, n_vectors, element = len(initial), len(counts), b.origin.element
    size = n_rows * n_vectors

    def add_term(k: Index, sums: list[Value]) -> list[Value]:
        column, row = a.at(k=k), b.at(k).origin
        if upcoming is not None:
            simd.prefetch(upcoming.at(k).origin)
        vectors = [simd.load(row + j * simd.lanes, count) for j, count in enumerate(counts)]
        for i in range(n_rows):
            factor = simd.splat(element(1) if i == ones_row else column.at(i).origin.load())
            for j, vector in enumerate(vectors):
                sums[i * n_vectors + j] = simd.multiply_add(factor, vector, sums[i * n_vectors + j])
        return sums

    def add_terms(k: Index, sums: list[Value]) -> list[Value]:
        parts = (add_term(k + s, sums[s * size : (s + 1) * size]) for s in range(splits))
        return [value for part in parts for value in part]

    sums = [value for row in initial for value in row]
    splits = max(1, min(IN_FLIGHT // size, depth // 4)) if isinstance(depth, int) else 1
    rest = range(depth - depth % splits, depth) if isinstance(depth, int) else range(0)
    sums += [simd.zero(element)] * (size * (splits - 1))
    sums = simd.code.fold(depth - len(rest) if rest else depth, splits, sums, add_terms)
    for k in rest:
        sums[:size] = add_term(k, sums[:size])
    while len(sums) > size:  # Pairwise: the oldest two partial sums become the newest.
        sums = [*sums[2 * size :], *map(simd.add, sums[:size], sums[size : 2 * size])]
    return [sums[i * n_vectors : (i + 1) * n_vectors] for i in range(n_rows)]


def dot_tile(
    simd: Simd,
    a: Strided,
    n_a: int,
    b: Strided,
    n_b: int,
    length: Index,
    ones_row: int | None = None,
) -> Value:
    """A vector of the n_a x n_b dot products of A's rows with B's, which are contiguous.

    A `length` known only at run time may read on to the end of the vector that it ends in.
    """
    element, lanes = b.origin.element, simd.lanes

    def add_terms(k: Index, sums: list[Value], count: int | None = None) -> list[Value]:
        left, right = a.at(k=k), b.at(k=k)
        columns = [simd.load(right.at(j).origin, count) for j in range(n_b)]
        if not isinstance(length, int):
            live = simd.first(length - k)
            columns = [simd.builder.select(live, each, simd.zero(element)) for each in columns]
        for i in range(n_a):
            row = simd.splat(element(1)) if i == ones_row else simd.load(left.at(i).origin, count)
            for j, column in enumerate(columns):
                sums[i * n_b + j] = simd.multiply_add(row, column, sums[i * n_b + j])
        return sums

    rest = length % lanes if isinstance(length, int) else 0
    sums = [simd.zero(element)] * (n_a * n_b)
    sums = simd.code.fold(length - rest if rest else length, lanes, sums, add_terms)
    return simd.sums(add_terms(length - rest, sums, rest) if rest else sums)


def over_gradient_rows(
    code: Code, matrix: Matrix, size: int, emit: Callable[[Index, int, int | None], None]
) -> None:
    """emit(start, length, ones_row) over [W; b], whose last row is the gradient of a constant 1."""
    n_rows = matrix.n_in + matrix.bias
    last = (n_rows - 1) % size + 1 if matrix.bias else 0
    in_parts(code, n_rows - last, size, lambda start, length: emit(start, length, None))
    if last:
        emit(n_rows - last, last, last - 1)


def add_to(simd: Simd, *additions: tuple[Pointer, Value, int]) -> None:
    """Add (where, a vector, its lanes). Loads go first: one that overlaps a masked store stalls."""
    totals = [simd.add(simd.load(at, count), value) for at, value, count in additions]
    for (at, _, count), total in zip(additions, totals, strict=True):
        simd.store(at, total, count)


def accumulate_outer(
    simd: Simd, gradient: Pointer, matrix: Matrix, source: Strided, delta: Strided, n_rows: Index
) -> None:
    """[dW; db] += [source; 1] delta, for source (n_in, rows) and delta (rows, n_out), padded."""
    lanes, n_out = simd.lanes, matrix.n_out
    tile_rows, tile_vectors = gradient_tile(
        matrix.n_in + matrix.bias, len(lane_counts(n_out, lanes)), simd.target.vectors.n_registers
    )
    target = Strided(gradient + matrix.start, n_out)

    def columns(j: Index, width: int) -> None:
        counts = lane_counts(width, lanes)

        def tile(i: Index, height: int, ones_row: int | None) -> None:
            zeros = [[simd.zero(gradient.element)] * len(counts)] * height
            whole = [None] * len(counts)
            sums = outer_tile(simd, source.at(i), delta.at(k=j), n_rows, zeros, whole, ones_row)
            corner = target.at(i, j)
            additions = [
                (corner.at(row, column * lanes).origin, value, count)
                for row, vectors in enumerate(sums)
                for column, (value, count) in enumerate(zip(vectors, counts, strict=True))
            ]
            add_to(simd, *additions)

        over_gradient_rows(simd.code, matrix, tile_rows, tile)

    in_parts(simd.code, n_out, tile_vectors * lanes, columns)


def accumulate_dots(
    simd: Simd, gradient: Pointer, matrix: Matrix, source: Strided, delta: Strided, n_rows: Index
) -> None:
    """The same for a layer narrower than a vector, from delta (n_out, rows)."""
    n_out = matrix.n_out

    def tile(i: Index, height: int, ones_row: int | None) -> None:
        sums = dot_tile(simd, source.at(i), height, delta, n_out, n_rows, ones_row)
        add_to(simd, (gradient + matrix.start + i * n_out, sums, height * n_out))

    over_gradient_rows(simd.code, matrix, simd.lanes // n_out, tile)
