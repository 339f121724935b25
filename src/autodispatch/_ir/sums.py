"""Which parts of a gradient must start at zero, and which their first sum can simply overwrite."""

from functools import lru_cache
from typing import NamedTuple

from autodispatch._ir.program import Accumulate, Matrix, Program, SumRows, walk


class GradientPlan(NamedTuple):
    """Nothing else adds to any part of a matrix that is `alone`. `zeroed` spans all the rest."""

    alone: frozenset[Matrix]
    zeroed: tuple[tuple[int, int], ...]


@lru_cache(maxsize=512)
def plan_gradient(program: Program) -> GradientPlan:
    spans: dict[object, tuple[int, int]] = {}
    for statement, _ in walk(program.body):
        if isinstance(statement, Accumulate):
            spans[statement.matrix] = statement.matrix.start, statement.matrix.stop
        elif isinstance(statement, SumRows):
            target = statement.target
            spans[target] = target.start, target.start + target.width
    width = 0 if program.gradient is None else program.gradient.width
    ordered = sorted(spans.items(), key=lambda item: item[1])
    next_starts = [*(start for _, (start, _) in ordered[1:]), width]
    alone, zeroed = [], []
    reached = settled = 0
    for (owner, (start, stop)), next_start in zip(ordered, next_starts, strict=False):
        if isinstance(owner, Matrix) and reached <= start and stop <= next_start:
            alone.append(owner)
            zeroed.append((settled, start))
            settled = stop
        reached = max(reached, stop)
    zeroed.append((settled, width))
    return GradientPlan(frozenset(alone), tuple((a, b) for a, b in zeroed if a < b))
