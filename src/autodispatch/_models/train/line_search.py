"""A step along a direction that meets the Wolfe conditions.

They are the weak ones, which a step across a kink can meet. With the strong ones, relu networks
stalled within a few hundred iterations, and smooth ones were no faster.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autodispatch._routes.places import Array

MOST_TRIALS = 40
#: The fractions of the first slope that the loss must fall by, and that the slope must flatten to.
_DECREASE, _CURVATURE = 1e-4, 0.9
#: How near to either end of its bracket a trial may be, and how much longer than the last.
_MARGIN, _GROWTH = 0.1, 4


class Point(NamedTuple):
    """All in float64. Where the objective fails, the loss is infinite and the gradient zero."""

    at: Array
    loss: float
    gradient: Array

    def is_stationary(self, tol: float) -> bool:
        return bool(np.abs(self.gradient).max(initial=0) <= tol)


Evaluate = Callable[[Array], Point]
#: Takes each iterate, and says whether to go on.
Accept = Callable[[Point], bool]


class Trial(NamedTuple):
    length: float
    slope: float
    point: Point


def dot(u: Array, v: Array) -> float:
    """Without BLAS, which would leave its threads spinning on a long vector."""
    return float(np.einsum("i,i", u, v))


def wolfe_step(evaluate: Evaluate, start: Point, direction: Array, length: float) -> Trial | None:
    """Try `length` first. In the noise of rounding, settle for any lower loss.

    None if no lower loss is found.
    """
    origin = best = Trial(0, dot(start.gradient, direction), start)
    if not -math.inf < origin.slope < 0:
        return None
    bound: Trial | None = None
    for _ in range(MOST_TRIALS):
        point = evaluate(start.at + length * direction)
        trial = Trial(length, dot(point.gradient, direction), point)
        is_enough = point.loss <= start.loss + _DECREASE * length * origin.slope
        if not is_enough or point.loss >= best.point.loss:
            bound = trial
        elif trial.slope >= _CURVATURE * origin.slope:
            return trial
        else:
            best = trial
        if bound is None:
            length *= _GROWTH
        elif (best.length - bound.length) * origin.slope > math.ulp(start.loss):
            length = _between(best, bound)
        else:
            break
    return None if best is origin else best


def _between(best: Trial, bound: Trial) -> float:
    """Where the cubic with their losses and slopes is least, kept away from both."""
    span = bound.length - best.length
    # In t from 0 to 1, it is best's loss + a t + b t^2 + c t^3.
    a, rise = best.slope * span, bound.point.loss - best.point.loss
    c = bound.slope * span + a - 2 * rise
    b = rise - a - c
    square = b * b - 3 * a * c
    below = b + math.sqrt(square) if square >= 0 else math.nan
    t = -a / below if below > 0 else 0
    return best.length + span * min(max(t, _MARGIN), 1 - _MARGIN)
