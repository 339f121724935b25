"""solver="lbfgs"."""

from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from autodispatch._routes.places import Array
from autodispatch._sklearn.coefficients import Coefficients, Samples
from autodispatch._sklearn.gradient import value_and_grad


def fit_lbfgs(
    estimator: Any, network: Coefficients, samples: Samples
) -> tuple[Array, list[Warning]]:
    """Set `n_iter_` and `loss_`. Returns the parameters found, and what to warn of."""
    chain = network.chain(network.dtype())

    def objective(params: Array) -> tuple[float, Array]:
        with np.errstate(over="ignore", invalid="ignore"):  # The line search backs off from those.
            trial = network.with_params(params.astype(chain.dtype, copy=False))
            return value_and_grad(trial, samples, float(estimator.alpha))

    limits = {"maxiter": estimator.max_iter, "maxfun": estimator.max_fun, "gtol": estimator.tol}
    result = minimize(
        objective, np.array(chain.params), method="L-BFGS-B", jac=True, options=limits
    )
    estimator.n_iter_, estimator.loss_ = min(result.nit, estimator.max_iter), result.fun
    complaint = ConvergenceWarning(
        f"lbfgs failed to converge after {estimator.n_iter_} iteration(s) "
        f"(status={result.status}): {result.message}. Raise max_iter or max_fun, or scale the data."
    )
    return result.x.astype(chain.dtype), [complaint] if result.status else []
