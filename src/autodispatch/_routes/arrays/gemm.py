"""The work of a library's matrix products, whose kernels we cannot see but can bound.

A product (m x k)(k x n) is cut into tiles of its result. A partly filled tile costs as much as a
full one, and so does a partly filled wave of tiles across a GPU's multiprocessors. Which tiles the
library picks is unknown, so several sizes are counted, and the fit weighs them.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from autodispatch._ir.counts import count_operations
from autodispatch._ir.program import Program
from autodispatch._ir.sizes import ceil_div, round_up
from autodispatch._routes.protocol import Work

#: m, n, k, and how many such products there are.
Gemm = tuple[int, int, int, float]
Uses = dict[tuple[int, int], float]

_TILE_SIDES = (32, 64, 128)
#: A tile's loads, as multiply-adds for each element of its two edges. Small tiles load more.
_LOAD_COST = 24
#: Libraries keep separate kernels for one row, and for up to this many.
_FEW_ROWS = 8
#: Beyond this k, a tile's two panels no longer stay in a GPU's L2 cache.
_CACHED_DEPTH = 8192


@lru_cache(maxsize=512)
def _distinct(program: Program) -> tuple[Uses, Uses]:
    """How often each (inputs, outputs) is multiplied by, and how often it is accumulated."""
    body = count_operations(program)[0]
    multiplied: Uses = defaultdict(float)
    accumulated: Uses = defaultdict(float)
    for matrix, runs in body.products:
        multiplied[matrix.n_in, matrix.n_out] += runs
    for matrix, runs in body.pullbacks:
        multiplied[matrix.n_out, matrix.n_in] += runs
    for matrix, runs in body.accumulations:
        accumulated[matrix.n_in, matrix.n_out] += runs
    return multiplied, accumulated


def gemms(program: Program, rows: int) -> Iterator[Gemm]:
    """The products of one pass of a program's body over `rows` rows."""
    multiplied, accumulated = _distinct(program)
    for (n_in, n_out), count in multiplied.items():
        yield rows, n_out, n_in, count
    for (n_in, n_out), count in accumulated.items():
        yield n_in, n_out, rows, count


def operand_work(products: list[Gemm]) -> Work:
    """Elements of the left and right operands and the result, which cost unlike amounts."""
    left = right = results = packed = 0.0
    for m, n, k, count in products:
        left += count * m * k
        right += count * k * n
        results += count * m * n
        packed += count * k * n * (m > 1)
    return {"inputs": left, "weights": right, "outputs": results, "packing": packed}


def tile_work(products: list[Gemm], batched: int, n_multiprocessors: int) -> Work:
    """Multiply-adds on a GPU, padded in each plausible way. A launch has `batched` products."""
    plain = thin = small = medium = large = waves = depth = uncached = staged = 0.0
    for m, n, k, count in products:
        deep = count * k
        plain += deep * m * n
        thin += deep * round_up(m, _FEW_ROWS) * n
        small += deep * round_up(m, 32) * round_up(n, 32)
        medium += deep * round_up(m, 64) * round_up(n, 64)
        large += deep * round_up(m, 128) * round_up(n, 128)
        waves += deep * _quickest_tiling(m, n, batched, n_multiprocessors) / batched
        depth += deep / batched
        uncached += count * m * n * max(0, k - _CACHED_DEPTH)
        staged += deep * n * (m > _FEW_ROWS)
    return {
        "multiply_adds": plain,
        "thin_tiles": thin,
        "small_tiles": small,
        "medium_tiles": medium,
        "large_tiles": large,
        "waves": waves,
        "depth": depth,
        "uncached": uncached,
        "staging": staged,
    }


@lru_cache(maxsize=4096)
def _quickest_tiling(m: int, n: int, batched: int, n_multiprocessors: int) -> int:
    """The area of whole waves of tiles, with their loads, for the tile that makes it least."""
    return min(
        round_up(batched * ceil_div(m, high) * ceil_div(n, wide), n_multiprocessors)
        * (high * wide + _LOAD_COST * (high + wide))
        for high in _TILE_SIDES
        for wide in _TILE_SIDES
    )
