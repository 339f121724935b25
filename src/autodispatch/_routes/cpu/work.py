"""The work of a compiled kernel, along the path of its busiest thread.

Most terms count operations on whole vectors, so that their rates hold for any dtype and width.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from autodispatch._routes.census import Census, census
from autodispatch._routes.cpu.geometry import PACK_FROM_ROWS, QUEUE_ROWS
from autodispatch._routes.cpu.schedule import Schedule
from autodispatch._routes.cpu.tiling import PANEL, wants_dots
from autodispatch._routes.functions import functions
from autodispatch._routes.protocol import Work
from autodispatch._spec.problem import ITEMSIZE, Problem
from autodispatch._spec.program import Matrix, Program

#: Seconds per unit, fitted on a 2 GHz Skylake Xeon.
ESTIMATES = {
    "call": 6.7e-7,
    "members": 2.8e-7,
    "forks": 2.4e-6,
    "statements": 8.9e-9,
    "multiply_adds": 5.4e-10,
    "gradient_multiply_adds": 5.1e-10,
    "single_multiply_adds": 1.1e-9,
    "half_panels": 2e-10,
    "deep_panels": 2.7e-10,
    "deep_blocks": 6.7e-11,
    "dots": 8.3e-10,
    "activations": 2.6e-10,
    "arithmetic": 8.7e-10,
    "divisions": 2.6e-9,
    "exponentials": 1.6e-8,
    "sines": 1.3e-8,
    "error_functions": 4e-8,
    "moved": 7.7e-9,
    "gradient_updates": 3.7e-9,
    "slab_sums": 2.3e-9,
    "shared_slabs": 3.2e-9,
    "weights_in_l2": 3.4e-10,
    "weights_beyond_l2": 1.3e-9,
    "gradient_beyond_l2": 8.6e-9,
    "packing": 1e-8,
    "prefetched_weights": 1.2e-9,
    "strided_weights": 1.2e-9,
    "strided_beyond_l2": 1.3e-8,
    "strided_panels": 2.9e-9,
    "aliased_weights": 1.2e-8,
    "cold_vectors": 6.3e-9,
    "rows_beyond_l2": 6.7e-9,
    "scratch_beyond_l2": 2.4e-9,
    "fresh_pages": 7.4e-9,
}
_L1_BYTES, _L2_BYTES = 32 << 10, 768 << 10
#: The allocator gives larger results back to the system, and then every page of the next faults.
_LARGEST_REUSED_BYTES = 16 << 20
#: A float64 function needs a longer polynomial.
_FUNCTION_LENGTH = {"float32": 1.0, "float64": 1.5}


class _Amounts(NamedTuple):
    """What a kernel's work depends on, whatever the rows. Sizes are in vectors."""

    #: Terms for a unit of rows, which is a vector of them or a single one, and for the finish.
    unit: Work
    finish: Work
    #: Weights that are read for each panel of rows. Large matrices are read for each block.
    swept: float
    large_forward: float
    large_backward: float
    aliased: float
    accumulated: float
    #: Operands: a member's own, and those of one row.
    own: float
    own_written: float
    row_read: float
    row_written: float


def _elementwise(counts: Census, slow: Work, dtype: str, lanes: int) -> Work:
    length = _FUNCTION_LENGTH.get(dtype, 1.0)
    return {
        "statements": counts.statements,
        "arithmetic": counts.arithmetic / lanes,
        "moved": counts.moved / lanes,
        **{family: length * n / lanes for family, n in slow.items() if family in ESTIMATES},
    }


def _products(
    body: Census, lanes: int, vector_bytes: int, across_rows: bool, packs: tuple[Matrix, ...]
) -> Work:
    work: Work = defaultdict(float)
    for matrix, runs in body.accumulations:
        vectors = matrix.n_in * ceil(matrix.n_out / lanes)
        if not across_rows:
            work["gradient_multiply_adds"] += runs * vectors
        elif wants_dots(matrix.n_out, lanes):
            work["dots"] += runs * matrix.n_in * matrix.n_out
        else:
            work["gradient_multiply_adds"] += runs * vectors * lanes
            work["moved"] += runs * matrix.n_out
    for transposed, matrices in ((False, body.products), (True, body.pullbacks)):
        for matrix, runs in matrices:
            if across_rows:
                work["multiply_adds"] += runs * matrix.n_in * matrix.n_out
                work["activations"] += runs * (matrix.n_in + matrix.n_out)
                panel_bytes = PANEL * vector_bytes * (matrix.n_out if transposed else matrix.n_in)
                deep = "deep_blocks" if matrix in packs else "deep_panels"
                work[deep] += runs * matrix.n_in * matrix.n_out * (panel_bytes > _L1_BYTES)
            else:
                work["single_multiply_adds"] += runs * matrix.n_in * ceil(matrix.n_out / lanes)
                work["dots"] += runs * matrix.n_in * transposed
    return work


def _aliases(matrix: Matrix, itemsize: int) -> bool:
    """Whether a column of W falls into so few of L2's sets that it evicts itself."""
    row_bytes = matrix.n_out * itemsize
    return matrix.n_in * (row_bytes & -row_bytes) > _L2_BYTES


@lru_cache(maxsize=512)
def _amounts(
    program: Program, lanes: int, across_rows: bool, packs: tuple[Matrix, ...]
) -> _Amounts:
    (body, finish), (slow_body, slow_finish) = census(program), functions(program)
    itemsize = ITEMSIZE[program.dtype]
    unit = _elementwise(body, slow_body, program.dtype, 1 if across_rows else lanes)
    for term, amount in _products(body, lanes, lanes * itemsize, across_rows, packs).items():
        unit[term] = unit.get(term, 0) + amount

    def weights(uses: Iterable[tuple[Matrix, float]], *, large: bool) -> float:
        return sum(n * m.n_in * m.n_out for m, n in uses if (m in packs) == large) / lanes

    def operands(*, per_row: bool, written: bool) -> float:
        own = (each for each in program.operands if each.per_row == per_row)
        return sum(each.width for each in own if (each.access != "read") == written) / lanes

    aliasing = (use for use in body.products if _aliases(use[0], itemsize))
    return _Amounts(
        unit,
        _elementwise(finish, slow_finish, program.dtype, lanes),
        swept=weights([*body.products, *body.pullbacks], large=False),
        large_forward=weights(body.products, large=True),
        large_backward=weights(body.pullbacks, large=True),
        aliased=weights(aliasing, large=True),
        accumulated=sum(n * m.n_in * ceil(m.n_out / lanes) for m, n in body.accumulations),
        own=operands(per_row=False, written=False) + operands(per_row=False, written=True),
        own_written=operands(per_row=False, written=True),
        row_read=operands(per_row=True, written=False),
        row_written=operands(per_row=True, written=True),
    )


def _beyond(limit_bytes: int, n_bytes: float) -> float:
    """The share of a working set that does not fit."""
    return 1 - limit_bytes / n_bytes if n_bytes > limit_bytes else 0.0


def count_work(problem: Problem, plan: Schedule) -> Work:
    program, layout, across_rows = (
        problem.task.program,
        plan.geometry.body,
        plan.geometry.across_rows,
    )
    lanes, vector_bytes = layout.lanes, layout.lanes * ITEMSIZE[program.dtype]
    amounts = _amounts(program, lanes, across_rows, tuple(layout.packs))
    members = ceil(problem.members / plan.member_threads)
    runs, slabs = members * problem.steps, ceil(plan.slabs / plan.slab_threads)
    launches = runs if program.repeats else members
    row_unit = lanes if across_rows else 1
    units = ceil(ceil(problem.rows / row_unit) / plan.slab_threads)
    rows = min(problem.rows, units * row_unit)
    blocks = runs * max(slabs, ceil(rows / (layout.block_rows if across_rows else QUEUE_ROWS)))

    work = {term: runs * units * amount for term, amount in amounts.unit.items()}
    for term, amount in amounts.finish.items():
        work[term] = work.get(term, 0) + runs * amount
    work["call"], work["members"] = 1, runs
    if plan.slab_threads > 1 or plan.member_threads > 1:
        work["forks"] = launches if plan.slab_threads > 1 else 1
    if across_rows and units % PANEL:
        work["half_panels"] = runs * amounts.unit.get("multiply_adds", 0)
    parameters = 0 if program.weights is None else program.weights.width / lanes
    if program.gradient is not None:
        work["gradient_updates"] = blocks * amounts.accumulated
        if across_rows and units and "gradient_multiply_adds" in work:  # Idle lanes are skipped.
            work["gradient_multiply_adds"] *= rows / (units * lanes)
        work["slab_sums"] = runs * plan.slabs * parameters
        work["shared_slabs"] = runs * (plan.slab_threads - 1) * parameters

    hot_bytes = parameters * vector_bytes * (1 + (program.gradient is not None))
    if hot_bytes > _L1_BYTES:
        sweeps = runs * (ceil(units / PANEL) if across_rows else units)
        swept = work["weights_in_l2"] = sweeps * amounts.swept
        if beyond := _beyond(_L2_BYTES, hot_bytes + layout.spare):
            work["weights_beyond_l2"] = beyond * swept
            work["gradient_beyond_l2"] = beyond * work.get("gradient_updates", 0)
            work["scratch_beyond_l2"] = beyond * work.get("activations", 0)
        if layout.packs:
            work["prefetched_weights"] = blocks * amounts.large_backward
            if rows >= slabs * PACK_FROM_ROWS:
                work["packing"] = launches * slabs * amounts.large_forward
                work["prefetched_weights"] += blocks * amounts.large_forward
            else:
                work["strided_weights"] = blocks * amounts.large_forward
                work["strided_beyond_l2"] = beyond * blocks * amounts.large_forward
                work["strided_panels"] = sweeps * amounts.large_forward
                work["aliased_weights"] = sweeps * amounts.aliased

    own, read = members * amounts.own, rows * amounts.row_read
    written = members * rows * amounts.row_written
    if beyond := _beyond(_L2_BYTES, own * vector_bytes):
        work["cold_vectors"] = beyond * problem.steps * own
    if beyond := _beyond(_L2_BYTES, (read + written) * vector_bytes):
        work["rows_beyond_l2"] = beyond * (members * read + written)
    results = amounts.own_written + rows * amounts.row_written
    if beyond := _beyond(_LARGEST_REUSED_BYTES, problem.members * results * vector_bytes):
        work["fresh_pages"] = beyond * members * results
    return work
