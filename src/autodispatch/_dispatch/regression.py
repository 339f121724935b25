"""The two fits behind a cost model. This is the only part of dispatch that needs scikit-learn."""

import numpy as np
from scipy.linalg import cho_solve
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import LinearRegression

from autodispatch._dispatch.correction import Correction, Floats
from autodispatch._dispatch.fields import RATE_BOUNDS

#: A timing further than this from the fit, in e-folds, pulls no harder for being further.
_HUBER_THRESHOLD = 0.1
#: Doubling a rate costs about as much as missing one timing by this fraction.
_PRIOR_STRENGTH = 0.03
_ITERATIONS, _DAMPING = 8, 0.3
#: The variance of a timing's own error, as a share of the correction's.
_NOISE = 0.3


def _nnls(design: Floats, target: Floats) -> Floats:
    norms = np.linalg.norm(design, axis=0)
    regression = LinearRegression(positive=True, fit_intercept=False).fit(design / norms, target)
    return np.asarray(regression.coef_ / norms, np.float64)


def fit_rates(work: Floats, seconds: Floats, estimates: Floats) -> tuple[Floats, float]:
    """Rates >= 0 for which `work @ rates` is near `seconds` by ratio, and the estimates' scale.

    Gauss-Newton on the Huber loss of ln(seconds / fitted), each step a non-negative least squares.
    A weak pull to the scaled estimates settles the terms that the timings do not tell apart.
    """
    scale = float(np.exp(np.median(np.log(seconds / (work @ estimates)))))
    prior = scale * estimates
    # The first step is linear in fitted / seconds, which needs no starting point.
    rates = _nnls(
        np.vstack([work / seconds[:, None], np.diag(_PRIOR_STRENGTH**2 / prior)]),
        np.concatenate([np.ones_like(seconds), np.full_like(prior, _PRIOR_STRENGTH**2)]),
    )
    rates += 1e-3 * prior
    for _ in range(_ITERATIONS):
        fitted = work @ rates
        residuals = np.log(seconds / fitted)
        trust = np.sqrt(_HUBER_THRESHOLD / np.maximum(abs(residuals), _HUBER_THRESHOLD))
        # Linear, not quadratic, far above the prior: other hardware may differ a hundredfold.
        pull = _PRIOR_STRENGTH / np.sqrt(prior * np.maximum(prior, rates))
        step = _nnls(
            np.vstack([work * (trust / fitted)[:, None], np.diag(pull)]),
            np.concatenate([trust * (1 + residuals), pull * prior]),
        )
        rates = _DAMPING * rates + (1 - _DAMPING) * step
    return rates.clip(*RATE_BOUNDS), float(np.clip(scale, *RATE_BOUNDS))


def fit_correction(points: Floats, residuals: Floats) -> tuple[Correction, Floats]:
    """The correction, and what is left of each residual when it is predicted from the others."""
    process = GaussianProcessRegressor(Matern(1.0, nu=1.5), alpha=_NOISE, optimizer=None)
    process.fit(points, residuals)
    # Rasmussen and Williams, Gaussian Processes for Machine Learning, equation 5.12.
    precision = cho_solve((process.L_, True), np.eye(len(points)))
    return Correction(points, process.alpha_), process.alpha_ / np.diag(precision)
