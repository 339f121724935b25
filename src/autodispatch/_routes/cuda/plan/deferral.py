"""Plans a gradient as products over all rows, formed after the body from tiles that it stores.

Otherwise each tile of rows reads and rewrites a whole partial gradient. Here a block owns a square
patch of one matrix, keeps it in registers over a long run of rows, and writes it once. The rows
are split into as many runs as fill the device, and the runs' gradients are added in order.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from autodispatch._ir.problem import ITEMSIZE
from autodispatch._ir.program import Accumulate, Block, Program, SumRows, Tile, When, walk
from autodispatch._ir.sizes import ceil_div

#: A block is 16 by 16 threads, and takes this many rows between barriers.
THREADS, DEPTH = 256, 8
_SMALL_PATCH, _LARGE_PATCH = 64, 128
Sum = Accumulate | SumRows


class Term(NamedTuple):
    """source' delta over a set of rows, each given by its stored column. Source -1 is all ones."""

    row_set: int
    source: int
    delta: int


class Piece(NamedTuple):
    """A matrix in the gradient, which is the sum of its terms. A vector has one input."""

    start: int
    n_in: int
    n_out: int
    terms: tuple[Term, ...]

    def n_patches(self, side: int) -> int:
        return ceil_div(self.n_in, side) * ceil_div(self.n_out, side)

    def n_read(self, side: int) -> int:
        """The stored numbers that its patches read for each row."""
        sources = sum(term.source >= 0 for term in self.terms) * ceil_div(self.n_out, side)
        return sources * self.n_in + len(self.terms) * ceil_div(self.n_in, side) * self.n_out


@dataclass(frozen=True, eq=False)
class Deferral:
    """The pieces cover the gradient, in patches of `side` by `side`.

    Each statement stores its tiles at `columns` of a member's `width`. With room for n rows, the
    tile at column c is a C-contiguous array that starts at element c n.
    """

    pieces: list[Piece]
    side: int
    columns: dict[Sum, list[tuple[Tile, int]]]
    width: int

    @property
    def n_patches(self) -> int:
        return sum(piece.n_patches(self.side) for piece in self.pieces)

    @property
    def n_products(self) -> int:
        """Over all patches, leaving out the vectors' sums, which are light."""
        matrices = (piece for piece in self.pieces if piece.n_in > 1)
        return sum(piece.n_patches(self.side) * len(piece.terms) for piece in matrices)

    def shared_bytes(self, dtype: str) -> int:
        return 2 * DEPTH * self.side * ITEMSIZE[dtype]

    @property
    def n_moved(self) -> int:
        """The numbers that are stored, and read back, for each row."""
        return self.width + sum(piece.n_read(self.side) for piece in self.pieces)


def _once_a_tile(block: Block) -> Iterator[Sum]:
    """A `When` is free to run its body, and always does if the gradient is deferred."""
    for statement in block:
        if isinstance(statement, When):
            yield from _once_a_tile(statement.body)
        elif isinstance(statement, Sum):
            yield statement


@lru_cache(maxsize=512)
def deferral_of(program: Program) -> Deferral | None:
    """None if a loop adds to the gradient, or if two of its sums overlap only in part."""
    if program.gradient is None:
        return None
    terms: dict[tuple[int, int, int], list[Term]] = defaultdict(list)
    columns: dict[Sum, list[tuple[Tile, int]]] = {}
    width = 0
    for number, row_set in enumerate(program.row_sets):
        for statement in _once_a_tile(row_set.body):
            delta, n_out = width, statement.delta.width
            columns[statement], width = [(statement.delta, delta)], width + n_out
            if isinstance(statement, SumRows):
                terms[statement.target.start, 1, n_out].append(Term(number, -1, delta))
                continue
            matrix = statement.matrix
            terms[matrix.start, matrix.n_in, n_out].append(Term(number, width, delta))
            if matrix.bias:
                terms[matrix.bias_start, 1, n_out].append(Term(number, -1, delta))
            columns[statement].append((statement.source, width))
            width += matrix.n_in
    if not columns or len(columns) < sum(isinstance(each, Sum) for each, _ in walk(program.body)):
        return None
    pieces, covered = [], 0
    for (start, n_in, n_out), own in sorted(terms.items()):
        if start < covered:
            return None
        pieces += [Piece(covered, 1, start - covered, ()), Piece(start, n_in, n_out, tuple(own))]
        covered = start + n_in * n_out
    pieces.append(Piece(covered, 1, program.gradient.width - covered, ()))
    # In float64, a thread's share of a large patch would take all of its registers.
    is_large = ITEMSIZE[program.dtype] == 4 and any(
        min(piece.n_in, piece.n_out) > _SMALL_PATCH for piece in pieces
    )
    side = _LARGE_PATCH if is_large else _SMALL_PATCH
    return Deferral([piece for piece in pieces if piece.n_out], side, columns, width)
