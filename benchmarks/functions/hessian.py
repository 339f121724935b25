"""Each row's second derivatives of every output by the input."""

from functools import partial

from functions.common import answered, apply, jitted, layers, mlp, normal


def ours(widths, rows):
    return answered(partial(mlp(widths, "tanh").hessian, normal(1, rows, widths[0])))


def with_jax(inner, widths, rows):
    import jax

    def hessians(params, x):
        net = partial(apply, params, jax.numpy.tanh)
        return jax.vmap(jax.jacfwd(getattr(jax, inner)(net)))(x)

    return jitted(hessians, layers(widths), normal(1, rows, widths[0]))


ENTRANTS = {
    "autodispatch": ours,
    "jax": partial(with_jax, "jacrev"),
    "jax-forward": partial(with_jax, "jacfwd"),
}
