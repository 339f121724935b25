"""Forward and backward products for tiles that lie feature by feature, with lanes across rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from autodispatch._ir.program import Matrix
from autodispatch._ir.sizes import ceil_div
from autodispatch._routes.cpu.codegen.code import BIT, BYTE, Index, Int, Pointer, Value
from autodispatch._routes.cpu.codegen.products import Stream, Strided, outer_tile
from autodispatch._routes.cpu.codegen.simd import Simd
from autodispatch._routes.cpu.plan.tiling import PANEL, tile_height

#: Rows of W that are packed together: few enough streams for the hardware to prefetch.
_PACKED_TOGETHER = 8


@dataclass(frozen=True)
class Panels:
    """W' source', or W source' if `transposed`, in tiles of a few features by a panel of rows.

    A large W has a `pack`: room for a copy in the order in which the forward tiles read it.
    """

    simd: Simd
    matrix: Matrix
    transposed: bool
    weights: Pointer
    pack: Pointer | None
    block_rows: int

    @property
    def w(self) -> Strided:
        return Strided(self.weights, self.matrix.n_out)

    @property
    def width(self) -> int:
        return self.matrix.n_in if self.transposed else self.matrix.n_out

    @property
    def depth(self) -> int:
        return self.matrix.n_out if self.transposed else self.matrix.n_in

    @property
    def height(self) -> int:
        return tile_height(self.width, self.simd.target.vectors.n_registers)

    @property
    def itemsize(self) -> int:
        return self.simd.target.vectors.n_bytes // self.simd.lanes

    def fill(self, pack: Pointer) -> None:
        code, n_in, height = self.simd.code, self.matrix.n_in, self.height
        with (
            code.each(0, n_in, _PACKED_TOGETHER) as low,
            self._each_tile() as (start, first),
            code.each(low, (low + _PACKED_TOGETHER).at_most(n_in)) as k,
        ):
            ends = pack + start * n_in + k * height, self.w.at(k, first).origin
            code.call("llvm.memcpy.p0.p0.i64", *ends, height * self.itemsize, BIT(0))

    def multiply(
        self,
        source: Strided,
        n_rows: Int,
        deliver: Callable[[Index, Index, Value], None],
        next_rows: Pointer | None = None,
    ) -> None:
        """deliver(row, feature, vector) for the result. Meanwhile prefetch the `next_rows`."""
        simd = self.simd

        def tile(start: Int, first: Int, row: Int, n_vectors: int) -> None:
            starts = [[value] * n_vectors for value in self._biases(first)]
            a, b, whole = self._factors(start, first), source.at(k=row), [None] * n_vectors
            upcoming = self._upcoming(start, row // (PANEL * simd.lanes), next_rows)
            sums = outer_tile(simd, a, b, self.depth, starts, whole, upcoming=upcoming)
            for i, vectors in enumerate(sums):
                for j, value in enumerate(vectors):
                    deliver(row + j * simd.lanes, first + i, value)

        def each_panel(emit: Callable[[Int, int], None]) -> None:
            panel_rows = PANEL * simd.lanes
            in_panels = (n_rows + (simd.lanes - 1)) // panel_rows * panel_rows
            with simd.code.each(0, in_panels, panel_rows) as row:
                emit(row, PANEL)
            with simd.code.each(in_panels, n_rows, simd.lanes) as row:
                emit(row, 1)

        def all_tiles(row: Int, n_vectors: int) -> None:
            with self._each_tile() as (start, first):
                tile(start, first, row, n_vectors)

        # A panel stays in the first-level cache while a small W streams by. A large W is read once.
        if self.pack is None:
            each_panel(all_tiles)
        else:
            with self._each_tile() as (start, first):
                each_panel(partial(tile, start, first))

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Int, Int]]:
        """Where each tile would start, and where it does: the last backs up to stay whole."""
        width, height = self.width, self.height
        with self.simd.code.each(0, width, height) as start:
            yield start, start.at_most(width - height) if width % height else start

    def _biases(self, first: Int) -> list[Value]:
        if self.transposed or not self.matrix.bias:
            return [self.simd.zero(self.weights.element)] * self.height
        biases = self.weights + self.matrix.size + first
        return [self.simd.splat((biases + i).load()) for i in range(self.height)]

    def _factors(self, start: Int, first: Int) -> Strided:
        """A tile's rows of W or W'."""
        if self.transposed:
            return self.w.at(first)
        if self.pack is None:
            return self.w.transposed.at(first)
        return Strided(self.pack + start * self.depth, 1, self.height)

    def _upcoming(self, start: Int, panel: Int, next_rows: Pointer | None) -> Stream | None:
        """One tile's share of a large W's next tile, or of the next block of rows."""
        panel_rows, following = PANEL * self.simd.lanes, start + self.height
        if self.pack is not None:
            origin = self._factors(following, following).origin.of(BYTE)
            step = ceil_div(self.height * panel_rows, self.block_rows) * self.itemsize
            return Stream(origin + panel * (step * self.depth), step)
        if next_rows is None:
            return None
        n_tiles = ceil_div(self.width, self.height)
        step = ceil_div(panel_rows * self.itemsize, n_tiles)
        return Stream(
            next_rows + (panel * n_tiles + start // self.height) * (step * self.depth), step
        )
