"""The work of a compiled kernel, along the path of its busiest thread."""

from functools import lru_cache
from math import ceil

from autodispatch._routes.census import Census, census
from autodispatch._routes.cpu.schedule import Schedule
from autodispatch._routes.cpu.tiling import wants_dots
from autodispatch._routes.protocol import Work
from autodispatch._spec.problem import ITEMSIZE, Problem
from autodispatch._spec.program import Program

#: Seconds per unit on a 2 GHz Skylake server. Most units are operations on whole vectors.
ESTIMATES = {
    "call": 1.5e-6,
    "operands": 5e-7,
    "forks": 3e-6,
    "multiply_adds": 2.6e-10,
    "single_multiply_adds": 5e-10,
    "activations": 5e-10,
    "arithmetic": 4e-10,
    "functions": 5e-9,
    "moved": 2e-9,
    "statements": 5e-9,
    "weights_in_l2": 5e-10,
    "weights_beyond_l2": 5e-9,
    "slab_sums": 3e-9,
}
_L1_BYTES, _L2_BYTES = 32 << 10, 768 << 10


def _elementwise(counts: Census, lanes: float) -> Work:
    return {
        "arithmetic": counts.arithmetic / lanes,
        "functions": counts.functions / lanes,
        "moved": counts.moved / lanes,
        "statements": counts.statements,
    }


@lru_cache(maxsize=512)
def _per_unit(program: Program, lanes: int, across_rows: bool) -> Work:
    """For a vector of rows, or for a single row."""
    body, _ = census(program)
    if not across_rows:
        vectors = sum(runs * m.n_in * ceil(m.n_out / lanes) for m, runs in body.matrices)
        return {**_elementwise(body, lanes), "single_multiply_adds": vectors}
    passes = sum(runs * m.n_in * m.n_out for m, runs in (*body.products, *body.pullbacks))
    gradients = sum(
        runs
        * m.n_in
        * (2 * m.n_out if wants_dots(m.n_out, lanes) else ceil(m.n_out / lanes) * lanes)
        for m, runs in body.accumulations
    )
    return {
        **_elementwise(body, 1),
        "multiply_adds": passes + gradients,
        "activations": sum(runs * (m.n_in + m.n_out) for m, runs in body.matrices),
    }


def count_work(problem: Problem, plan: Schedule) -> Work:
    program, geometry = problem.task.program, plan.geometry
    lanes = geometry.body.lanes
    body, finish = census(program)
    runs = ceil(problem.members / plan.member_threads) * problem.steps
    units = ceil(ceil(problem.rows / geometry.row_unit) / plan.slab_threads)
    work = dict.fromkeys(ESTIMATES, 0.0)
    work.update(call=1, operands=len(program.operands))
    for term, amount in _per_unit(program, lanes, geometry.across_rows).items():
        work[term] += runs * units * amount
    for term, amount in _elementwise(finish, lanes).items():
        work[term] += runs * amount

    n_weights = 0 if program.weights is None else program.weights.width
    weight_bytes = n_weights * ITEMSIZE[program.dtype] * (1 + (program.gradient is not None))
    streamed = sum(n * m.n_in * m.n_out for m, n in body.matrices) / lanes
    sweeps = ceil(units / 2) if geometry.across_rows else units
    if weight_bytes > _L1_BYTES:
        work["weights_in_l2"] = runs * sweeps * streamed
        work["weights_beyond_l2"] = runs * sweeps * streamed * max(0, 1 - _L2_BYTES / weight_bytes)
    if program.gradient is not None:
        work["slab_sums"] = runs * plan.slabs * program.gradient.width / lanes
    if plan.slab_threads > 1:
        work["forks"] = runs if program.repeats else problem.members
    elif plan.member_threads > 1:
        work["forks"] = 1
    return work
