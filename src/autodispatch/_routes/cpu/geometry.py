"""How a kernel lays out its scratch memory. Planning needs this too, and no compiler."""

from dataclasses import dataclass
from functools import lru_cache

from autodispatch._routes.cpu.abi import CACHE_LINE
from autodispatch._routes.cpu.tiling import round_up
from autodispatch._routes.machine import Vectors
from autodispatch._spec.liveness import pack
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import (
    Accumulate,
    Block,
    Matrix,
    Product,
    Program,
    Tile,
    Write,
    walk,
)

#: A block holds this many bytes of each feature: 64 rows of float32.
_BLOCK_BYTES = 256
#: Single rows wait until there are this many, so that their gradients are one matrix product.
QUEUE_ROWS = 32
#: The last tile of a packed W repeats fewer columns than this.
_MOST_OVERLAP = 16
#: A tile of W is a few elements from each of its rows, which in a large W defeats the caches and
#: the TLB. A slab with enough rows first copies such a W into the order in which it is read.
_PACK_FROM_BYTES, PACK_FROM_ROWS = 128 << 10, 128


@dataclass(frozen=True)
class Scratch:
    """Byte offsets for one block of statements.

    With lanes across rows, a tile is (width, `stride`); `spare` holds a block's deltas by row, or
    swallows masked writes; and `packs` holds copies of large matrices. With lanes across features,
    a tile is one padded row, and `queues` holds the waiting sources and deltas of each matrix.
    """

    lanes: int
    block_rows: int
    stride: int
    tiles: dict[Tile, int]
    spare: int
    queues: dict[Matrix, tuple[int, int]]
    packs: dict[Matrix, int]
    n_bytes: int

    def padded(self, width: int) -> int:
        return _padded(width, self.lanes)


def _padded(width: int, lanes: int) -> int:
    """An odd number of vectors, so that a column of rows spreads over all the cache's sets."""
    return (round_up(width, lanes) // lanes | 1) * lanes


def _across_rows(block: Block, lanes: int, itemsize: int) -> Scratch:
    block_rows = _BLOCK_BYTES // itemsize
    stride = block_rows + CACHE_LINE // itemsize  # An odd number of lines, as in _padded.
    tiles, end = pack(block, lambda tile: tile.width * stride * ITEMSIZE[tile.dtype])
    spare = 0
    for statement, _ in walk(block):
        if isinstance(statement, Accumulate):
            spare = max(spare, block_rows * _padded(statement.matrix.n_out, lanes) * itemsize)
        elif isinstance(statement, Write) and statement.mask is not None:
            spare = max(spare, statement.tile.width * ITEMSIZE[statement.tile.dtype])
    end = round_up(end, CACHE_LINE)
    packs, n_bytes = {}, round_up(end + spare, CACHE_LINE)
    for matrix in dict.fromkeys(s.matrix for s, _ in walk(block) if isinstance(s, Product)):
        if matrix.n_in * matrix.n_out * itemsize >= _PACK_FROM_BYTES:
            packs[matrix] = n_bytes
            n_bytes += round_up(matrix.n_in * (matrix.n_out + _MOST_OVERLAP) * itemsize, CACHE_LINE)
    return Scratch(lanes, block_rows, stride, tiles, end, {}, packs, n_bytes)


def _across_features(block: Block, lanes: int, itemsize: int) -> Scratch:
    def size_of(tile: Tile) -> int:
        # A vector more than the width, as a load from some of its columns may start anywhere.
        return round_up((tile.width + lanes - 1) * ITEMSIZE[tile.dtype], CACHE_LINE)

    tiles, end = pack(block, size_of)
    queues = {}
    for statement, _ in walk(block):
        if isinstance(statement, Accumulate):
            matrix = statement.matrix
            deltas = end + QUEUE_ROWS * _padded(matrix.n_in, lanes) * itemsize
            queues[matrix] = end, deltas
            end = deltas + QUEUE_ROWS * _padded(matrix.n_out, lanes) * itemsize
    return Scratch(lanes, 1, 1, tiles, end, queues, {}, end)


@dataclass(frozen=True)
class Geometry:
    """Each slab has `sums_bytes` for its totals and, from `gradient_offset` on, its gradient."""

    across_rows: bool
    body: Scratch
    finish: Scratch
    gradient_offset: int
    sums_bytes: int

    @property
    def scratch_bytes(self) -> int:
        return max(self.body.n_bytes, self.finish.n_bytes)

    @property
    def row_unit(self) -> int:
        """Slabs begin at multiples of this many rows."""
        return self.body.lanes if self.across_rows else 1


def lanes_of(program: Program, vectors: Vectors) -> int:
    return vectors.n_bytes // ITEMSIZE[program.dtype]


@lru_cache(maxsize=512)
def geometry(program: Program, vectors: Vectors, across_rows: bool) -> Geometry:
    lanes, itemsize = lanes_of(program, vectors), ITEMSIZE[program.dtype]
    body = (_across_rows if across_rows else _across_features)(program.body, lanes, itemsize)
    totals = round_up(8 * len(program.totals), CACHE_LINE)
    gradient = 0 if program.gradient is None else program.gradient.width * itemsize
    finish = _across_features(program.finish, lanes, itemsize)
    return Geometry(across_rows, body, finish, totals, totals + round_up(gradient, CACHE_LINE))
