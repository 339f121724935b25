"""Full-batch fitting with SciPy's L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodispatch._errors import DivergenceError, SolverError
from autodispatch._models import checks
from autodispatch._models.monitor import Monitor
from autodispatch._routes.places import Array

_LINE_SEARCH_STEPS = 40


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


def minimise(
    options: LBFGS,
    objective: Callable[[Array], tuple[float, Array]],
    start: Array,
    publish: Callable[[Array], None],
    monitor: Monitor,
) -> None:
    """Minimise from `start`. Trial points go to `objective` alone, and iterates to `publish`."""
    from scipy.optimize import minimize

    first = objective(start)
    if not (np.isfinite(first[0]) and np.isfinite(first[1]).all()):
        raise DivergenceError(
            "the loss or its gradient is not finite at the start; rescale the data"
        )
    start = np.asarray(start, float)
    too_far = 2 * abs(first[0]) + 1, np.zeros_like(start)

    def guarded(vector: Array) -> tuple[float, Array]:
        """A trial that fails reads as a finite, worse loss, so the line search backs off."""
        try:
            loss, gradient = first if np.array_equal(vector, start) else objective(vector)
        except SolverError:
            return too_far
        finite = np.isfinite(loss) and np.isfinite(gradient).all()
        return (loss, np.asarray(gradient, float)) if finite else too_far

    def after_iteration(intermediate_result: Any) -> None:
        publish(intermediate_result.x)
        monitor.record(np.array([[intermediate_result.fun]]))
        if monitor.done:
            raise StopIteration

    if not monitor.done:
        limits = {"maxiter": monitor.epochs, "maxfun": (_LINE_SEARCH_STEPS + 1) * monitor.epochs}
        tuning = {"maxcor": options.memory, "gtol": options.tol, "maxls": _LINE_SEARCH_STEPS}
        settings = {**limits, **tuning, "ftol": 0}
        minimize(
            guarded, start, jac=True, method="L-BFGS-B", callback=after_iteration, options=settings
        )
