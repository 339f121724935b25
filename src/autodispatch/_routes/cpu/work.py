"""The work of a compiled kernel, along the path of its busiest thread.

Most terms count operations on whole vectors, so that their rates hold for any dtype and width.
"""

from collections import Counter
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from autodispatch._routes.census import Census, census
from autodispatch._routes.cpu.geometry import QUEUE_ROWS
from autodispatch._routes.cpu.schedule import Schedule
from autodispatch._routes.cpu.tiling import PANEL, wants_dots
from autodispatch._routes.functions import functions
from autodispatch._routes.protocol import Work
from autodispatch._spec.problem import ITEMSIZE, Problem
from autodispatch._spec.program import Program

#: Seconds per unit, fitted on a 2 GHz Skylake Xeon.
ESTIMATES = {
    "call": 2.4e-6,
    "operands": 6e-7,
    "forks": 2.4e-6,
    "statements": 5.2e-9,
    "multiply_adds": 5.5e-10,
    "gradient_multiply_adds": 6.3e-10,
    "single_multiply_adds": 1.2e-9,
    "half_panels": 2.2e-10,
    "deep_panels": 1.3e-10,
    "dots": 9.9e-10,
    "activations": 5.1e-10,
    "arithmetic": 1e-9,
    "divisions": 1.7e-9,
    "exponentials": 1.4e-8,
    "sines": 1.3e-8,
    "error_functions": 2.8e-8,
    "moved": 7.4e-9,
    "gradient_updates": 2.4e-9,
    "slab_sums": 3.6e-9,
    "shared_slabs": 3.2e-9,
    "weights_in_l2": 5.7e-10,
    "weights_beyond_l2": 2.5e-9,
    "aliased_weights": 3e-10,
    "cold_vectors": 4.9e-9,
    "rows_beyond_l2": 5.4e-9,
    "scratch_beyond_l2": 2.1e-9,
    "fresh_pages": 8.9e-8,
}
_L1_BYTES, _L2_BYTES = 32 << 10, 768 << 10
#: Rows of weights this far apart fall into a few of the cache's sets.
_ALIASING_BYTES = 1024
#: The allocator gives larger results back to the system, and then every page of the next faults.
_LARGEST_REUSED_BYTES = 16 << 20
#: A float64 function needs a longer polynomial.
_FUNCTION_LENGTH = {"float32": 1.0, "float64": 1.5}


class _Amounts(NamedTuple):
    """Terms for a unit of rows (a vector of them, or one) and for the finish; sizes in vectors."""

    unit: Work
    finish: Work
    #: The weights that a sweep over the products reads, with those that alias.
    swept: float
    aliased: float
    accumulated: float
    #: The member's own operands, and then those of one row.
    vectors: float
    vectors_written: float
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


def _products(body: Census, lanes: int, vector_bytes: int, across_rows: bool) -> Work:
    work: Counter[str] = Counter()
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
                work["deep_panels"] += runs * matrix.n_in * matrix.n_out * (panel_bytes > _L1_BYTES)
            else:
                work["single_multiply_adds"] += runs * matrix.n_in * ceil(matrix.n_out / lanes)
                work["dots"] += runs * matrix.n_in * transposed
    return dict(work)


@lru_cache(maxsize=512)
def _amounts(program: Program, lanes: int, across_rows: bool) -> _Amounts:
    (body, finish), (slow_body, slow_finish) = census(program), functions(program)
    itemsize = ITEMSIZE[program.dtype]
    unit = Counter(_elementwise(body, slow_body, program.dtype, 1 if across_rows else lanes))
    unit.update(_products(body, lanes, lanes * itemsize, across_rows))
    aliasing = [(m, runs) for m, runs in body.products if m.n_out * itemsize % _ALIASING_BYTES == 0]
    per_row = [each for each in program.operands if each.per_row]
    per_member = [each for each in program.operands if not each.per_row]
    return _Amounts(
        dict(unit),
        _elementwise(finish, slow_finish, program.dtype, lanes),
        sum(runs * m.n_in * m.n_out for m, runs in (*body.products, *body.pullbacks)) / lanes,
        sum(runs * m.n_in * m.n_out for m, runs in aliasing) / lanes * across_rows,
        sum(runs * m.n_in * ceil(m.n_out / lanes) for m, runs in body.accumulations),
        sum(each.width for each in per_member) / lanes,
        sum(each.width for each in per_member if each.access != "read") / lanes,
        sum(each.width for each in per_row if each.access == "read") / lanes,
        sum(each.width for each in per_row if each.access != "read") / lanes,
    )


def _beyond_l2(n_bytes: float) -> float:
    """The share of a working set that a core's own caches cannot hold."""
    return max(0.0, 1 - _L2_BYTES / max(1, n_bytes))


def count_work(problem: Problem, plan: Schedule) -> Work:
    program, geometry = problem.task.program, plan.geometry
    lanes, across_rows = geometry.body.lanes, geometry.across_rows
    amounts, vector_bytes = _amounts(program, lanes, across_rows), lanes * ITEMSIZE[program.dtype]
    members = ceil(problem.members / plan.member_threads)
    runs, slabs = members * problem.steps, ceil(plan.slabs / plan.slab_threads)
    units = ceil(ceil(problem.rows / geometry.row_unit) / plan.slab_threads)
    rows = min(problem.rows, units * geometry.row_unit)
    work = {term: runs * units * amount for term, amount in amounts.unit.items()}
    for term, amount in amounts.finish.items():
        work[term] = work.get(term, 0) + runs * amount
    work["call"], work["operands"] = 1, len(program.operands)
    if plan.slab_threads > 1:
        work["forks"] = runs if program.repeats else problem.members
    elif plan.member_threads > 1:
        work["forks"] = 1

    sweeps = runs * (ceil(units / PANEL) if across_rows else units)
    n_params = 0 if program.gradient is None else program.gradient.width
    n_weights = 0 if program.weights is None else program.weights.width
    hot_bytes = (n_weights + n_params) / lanes * vector_bytes
    if across_rows and units % PANEL:
        work["half_panels"] = runs * amounts.unit.get("multiply_adds", 0)
    if n_params:
        blocks = ceil(rows / (geometry.body.block_rows if across_rows else QUEUE_ROWS))
        work["gradient_updates"] = runs * max(blocks, slabs) * amounts.accumulated
        if across_rows and units and "gradient_multiply_adds" in work:  # Idle lanes are skipped.
            work["gradient_multiply_adds"] *= rows / (units * lanes)
        work["slab_sums"] = runs * plan.slabs * n_params / lanes
        work["shared_slabs"] = runs * (plan.slab_threads - 1) * n_params / lanes
    if hot_bytes > _L1_BYTES:
        swept = sweeps * amounts.swept
        work["weights_in_l2"], work["aliased_weights"] = swept, sweeps * amounts.aliased
        work["weights_beyond_l2"] = (swept + work.get("gradient_updates", 0)) * _beyond_l2(
            hot_bytes
        )

    own, read = members * amounts.vectors, rows * amounts.row_read
    written = members * rows * amounts.row_written
    work["cold_vectors"] = problem.steps * own * _beyond_l2(own * vector_bytes)
    work["rows_beyond_l2"] = (members * read + written) * _beyond_l2(
        (read + written) * vector_bytes
    )
    work["scratch_beyond_l2"] = work.get("activations", 0) * _beyond_l2(
        geometry.body.n_bytes + hot_bytes
    )
    results = amounts.vectors_written + rows * amounts.row_written
    fresh = 1 - _LARGEST_REUSED_BYTES / max(1, problem.members * results * vector_bytes)
    work["fresh_pages"] = members * results * max(0.0, fresh)
    return work
