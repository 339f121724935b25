"""Full-batch fitting with SciPy's L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodispatch._dispatch.residency import Resident
from autodispatch._errors import DivergenceError, SolverError
from autodispatch._models.inputs import checks
from autodispatch._models.train.monitor import Monitor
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
    follow: Callable[[Array], None] | None,
    monitor: Monitor,
) -> None:
    """Minimise over a vector that begins with the parameters of the monitor's model.

    Trial points go to `objective` alone, and iterates to the model and to `follow`. If a callback
    or a signal handler assigns other parameters, the search begins again from those.
    """
    trainee, point = monitor.trainee, np.array(start, float)

    def is_current(weights: list[Resident]) -> bool:
        params = point[: trainee.width].astype(trainee.dtype)
        return np.array_equal(trainee.params(weights), params, equal_nan=True)

    def accept(iterate: Array, loss: float) -> bool:
        old, new = trainee.snapshot(), trainee.with_params(iterate[: trainee.width])
        if is_current(old):
            trainee.succeed(old, new)
        if trainee.snapshot() == new:
            point[:] = iterate
            if follow is not None:
                follow(iterate)
        monitor.record(np.array([[loss]]))
        return not monitor.done and is_current(trainee.snapshot())

    while True:
        _search(options, objective, point.copy(), accept, monitor.epochs_ahead)
        if monitor.done or is_current(trainee.snapshot()):
            return
        point[: trainee.width] = trainee.params()


def _search(
    options: LBFGS,
    objective: Callable[[Array], tuple[float, Array]],
    start: Array,
    accept: Callable[[Array, float], bool],
    n_iterations: int,
) -> None:
    """One run of L-BFGS, for as long as `accept(iterate, loss)` says to go on."""
    from scipy.optimize import minimize

    first = objective(start)
    if not (np.isfinite(first[0]) and np.isfinite(first[1]).all()):
        raise DivergenceError(
            "the loss or its gradient is not finite at the start; rescale the data"
        )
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
        if not accept(intermediate_result.x, intermediate_result.fun):
            raise StopIteration

    if n_iterations:
        limits = {"maxiter": n_iterations, "maxfun": (_LINE_SEARCH_STEPS + 1) * n_iterations}
        tuning = {"maxcor": options.memory, "gtol": options.tol, "maxls": _LINE_SEARCH_STEPS}
        settings = {**limits, **tuning, "ftol": 0}
        minimize(
            guarded, start, jac=True, method="L-BFGS-B", callback=after_iteration, options=settings
        )
