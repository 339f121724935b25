"""A loop along a row of known width, or along one thread's share of it."""

from collections.abc import Callable
from typing import NamedTuple

from autodispatch._routes.cpu.codegen.code import Index, Int, Value
from autodispatch._routes.cpu.codegen.products import lane_counts
from autodispatch._routes.cpu.codegen.simd import Simd


class Share(NamedTuple):
    """Number `part` of `n_parts` that are as equal as whole vectors allow."""

    part: Int
    n_parts: Int


def sweep(
    simd: Simd,
    width: int,
    initial: list[list[Value]],
    visit: Callable[[Index, int, list[Value]], list[Value]],
    share: Share | None = None,
) -> list[list[Value]]:
    """values = visit(feature, count, values) for each vector, taking the lists of values in turn.

    Several lists of partial results hide the latency of adding to each.
    """
    n, step = len(initial[0]), len(initial) * simd.lanes
    n_steps, rest = divmod(width, step)

    def run(start: Index, counts: list[int], flat: list[Value]) -> list[Value]:
        for i, count in enumerate(counts):
            own = slice(i * n, (i + 1) * n)
            flat[own] = visit(start + i * simd.lanes, count, flat[own])
        return flat

    first: Index = 0
    length: Index = n_steps * step
    n_tails: Index = 1
    if share is not None:
        part, n_parts = share
        first, stop = (each * n_steps // n_parts * step for each in (part, part + 1))
        length, n_tails = stop - first, (part + 1) // n_parts  # The last part has the tail.
    whole, tail = [simd.lanes] * len(initial), lane_counts(rest, simd.lanes)
    flat = [value for values in initial for value in values]
    flat = simd.code.fold(length, step, flat, lambda at, so_far: run(first + at, whole, so_far))
    flat = simd.code.fold(n_tails, 1, flat, lambda _, so_far: run(width - rest, tail, so_far))
    return [flat[i * n : (i + 1) * n] for i in range(len(initial))]
