"""The objective and its gradient on the host, for L-BFGS and for sparse rows."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from autodispatch._models.parts.net import net_of
from autodispatch._routes.places import Array
from autodispatch._sklearn.coefficients import Coefficients, Samples
from autodispatch._sklearn.objective import source_for


def value_and_grad(network: Coefficients, samples: Samples, alpha: float) -> tuple[float, Array]:
    """As `objective.py` defines them. The gradient has the layout of a chain's parameters."""
    if issparse(samples.x):
        rest, product = network.after_first_product(samples.x)
        loss, gradient, delta = _sums(rest, samples._replace(x=product), dx=True)
        gradient = np.concatenate([(samples.x.T @ delta).ravel(), gradient[rest.coefs[0].size :]])
    else:
        loss, gradient = _sums(network, samples, dx=False)
    for w, dw in zip(network.coefs, network.with_params(gradient).coefs, strict=True):
        dw += alpha * w
        loss += 0.5 * alpha * np.vdot(w, w)
    mass = len(samples.y) if samples.weight is None else float(samples.weight.sum())
    share = 1 / mass if mass else 0.0
    gradient *= share
    return float(loss) * share, gradient


def _sums(network: Coefficients, samples: Samples, dx: bool) -> Any:
    net = net_of(network.chain(network.dtype()))
    return source_for(net.structure, dx).gradient.call(*samples.arguments(net, network.output))
