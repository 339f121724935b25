"""How one problem is laid over lanes and threads: a pure function of the problem and machine."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, sqrt

from autodispatch._routes.census import census
from autodispatch._routes.cpu.geometry import Geometry, geometry, lanes_of
from autodispatch._routes.machine import Machine, Vectors
from autodispatch._routes.protocol import Declined
from autodispatch._spec.problem import Problem
from autodispatch._spec.program import Program

#: A kernel takes about a tenth of a second to compile for each product that it contains.
_MOST_PRODUCTS = 72
#: Beyond this, weights stream from memory and BLAS's packing wins; scratch grows too.
_WIDEST = 4096
#: The cost of handing out one slab, in the vector operations that `_row_cost` counts.
_FORK_COST = 3000
#: More slabs than threads let a thread that starts late take fewer, if slabs are this cheap.
_SLABS_PER_THREAD, _CHEAP = 4, 1 / 50
#: Sums over many rows are split even on one thread, to bound their rounding error.
_ROWS_PER_SUM, _MOST_SLABS = 1 << 16, 64


@dataclass(frozen=True)
class Schedule:
    """Threads share out either the members or each member's slabs of rows.

    `cost` is a rough count of the vector operations in one iteration, or one step, of the whole.
    """

    geometry: Geometry
    member_threads: int
    slabs: int
    slab_threads: int
    cost: float

    @property
    def workspace_bytes(self) -> int:
        """For each of the `member_threads`."""
        geometry = self.geometry
        return self.slabs * geometry.sums_bytes + self.slab_threads * geometry.scratch_bytes


@lru_cache(maxsize=512)
def _row_cost(program: Program, vectors: Vectors) -> float:
    """Vector operations for one row, where rows fill the lanes. Declines what is too large."""
    body, _ = census(program)
    matrices = [matrix for matrix, _ in body.matrices]
    if len(matrices) > _MOST_PRODUCTS:
        raise Declined(f"{len(matrices)} products would take too long to compile as one kernel")
    if (width := max((max(m.n_in, m.n_out) for m in matrices), default=0)) > _WIDEST:
        raise Declined(f"a layer of width {width} is wider than {_WIDEST}, the most for a kernel")
    products = sum(runs * matrix.n_in * matrix.n_out for matrix, runs in body.matrices)
    elementwise = body.arithmetic + 16 * body.functions + 8 * body.moved
    return (products + elementwise) / lanes_of(program, vectors)


def schedule(problem: Problem, machine: Machine, threads: int) -> Schedule:
    program, rows, members = problem.task.program, problem.rows, problem.members
    lanes = lanes_of(program, machine.vectors)
    row_cost = _row_cost(program, machine.vectors)
    # Alone, a row runs at about a quarter of the speed that it has in a full vector of rows.
    layout = geometry(program, machine.vectors, across_rows=rows > max(1, lanes // 4 - 1))
    if layout.body.packs:
        threads = min(threads, machine.workspace_bytes // layout.scratch_bytes)
        if not threads:
            raise Declined(f"its {layout.scratch_bytes:,} bytes of scratch exceed the workspace")
    n_units = max(1, ceil(rows / layout.row_unit))
    n_params = 0 if program.gradient is None else program.gradient.width
    body_cost = n_units * row_cost * (lanes if layout.across_rows else 4)
    _, finish = census(program)
    cost = members * (body_cost + (finish.arithmetic + 16 * finish.functions) / lanes)

    # Slabs are added up by one thread, so t threads take body / t + slab t.
    slab_cost = _FORK_COST + 8 * n_params / lanes
    if not program.repeats:
        body_cost *= problem.steps
    slab_threads = max(1, min(threads, n_units, round(sqrt(body_cost / slab_cost))))
    member_threads = min(threads, members)
    if members / ceil(members / member_threads) >= 0.9 * slab_threads:
        slab_threads = 1
    else:
        member_threads = 1
    slabs = slab_threads
    if (
        slabs > 1
        and not layout.body.packs
        and _SLABS_PER_THREAD * slabs**2 * slab_cost < _CHEAP * body_cost
    ):
        slabs = min(n_units, _SLABS_PER_THREAD * slabs)
    if n_params:
        affordable = machine.workspace_bytes // (member_threads * layout.sums_bytes)
        slabs = max(1, min(affordable, max(slabs, min(rows // _ROWS_PER_SUM, _MOST_SLABS))))
    return Schedule(layout, member_threads, slabs, min(slabs, slab_threads), cost)
