"""Full-batch fitting with SciPy's L-BFGS."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodispatch._models.inputs import checks
from autodispatch._models.train.line_search import MOST_TRIALS, Accept, Evaluate, Point
from autodispatch._routes.arrays.blas import one_blas_thread
from autodispatch._routes.places import Array


@dataclass(frozen=True)
class LBFGS:
    """For `fit` only, where an epoch is an iteration on the full batch.

    It remembers `memory` pairs of gradients, and stops early when no element of the gradient is
    above `tol`, or when no step lowers the loss.
    """

    memory: int = 10
    tol: float = 1e-9

    def __post_init__(self) -> None:
        checks.whole(self.memory, "memory")
        checks.number(self.tol, "tol")


def descend(options: LBFGS, evaluate: Evaluate, start: Point, accept: Accept) -> None:
    from scipy.optimize import minimize

    last, lowest, limit = start, start.loss, ExitStack()

    @contextmanager
    def outside_scipy() -> Iterator[None]:
        limit.close()
        yield
        limit.enter_context(one_blas_thread())

    def point_at(vector: Array) -> Point:
        nonlocal last
        last = last if np.array_equal(vector, last.at) else evaluate(vector.copy())
        return last

    def objective(vector: Array) -> tuple[float, Array]:
        with outside_scipy():
            _, loss, gradient = point_at(vector)
        # SciPy backs off only from a loss that is finite.
        return loss if loss < math.inf else 2 * abs(start.loss) + 1, gradient.copy()

    def after_iteration(intermediate_result: Any) -> None:
        nonlocal lowest
        with outside_scipy():
            point = point_at(intermediate_result.x)
            goes_on, lowest = point.loss <= lowest and accept(point), point.loss
        if not goes_on:
            raise StopIteration

    settings = {"maxcor": options.memory, "gtol": options.tol, "ftol": 0, "maxls": MOST_TRIALS}
    settings |= {"maxiter": sys.maxsize, "maxfun": sys.maxsize}
    with limit:
        limit.enter_context(one_blas_thread())
        minimize(
            objective,
            start.at,
            jac=True,
            method="L-BFGS-B",
            callback=after_iteration,
            options=settings,
        )
