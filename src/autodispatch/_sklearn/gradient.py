"""The objective and its gradient on the host, for L-BFGS and for sparse rows."""

import numpy as np
from scipy.sparse import issparse

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.settings import current_settings
from autodispatch._routes.places import Array
from autodispatch._sklearn.network import Network, Samples
from autodispatch._sklearn.tasks import MlpSums
from autodispatch._spec.problem import Problem


def value_and_grad(network: Network, samples: Samples, alpha: float) -> tuple[float, Array]:
    """As `MlpObjective` defines them. The gradient has the layout of a chain's parameters."""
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


def _sums(network: Network, samples: Samples, dx: bool) -> list[Array]:
    chain = network.chain(network.dtype())
    objective, layout, operands = samples.bind(chain, network.output)
    key = objective, layout, dx, current_settings()
    if (call := chain._prepared.get(key)) is None:
        task = MlpSums(chain._structure, objective, dx)
        problem = Problem(task, layout.rows.count, extents=layout.extents)
        call = chain._prepared.keep(key, Call(problem, None))
    results = [np.empty(()), np.empty(chain._params_shape, chain.dtype)]
    if dx:
        results.append(np.empty_like(operands[0]))
    call(chain._weights, *operands, *results)
    return results
