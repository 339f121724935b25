"""Data and networks that every library starts from."""

from itertools import pairwise

import numpy as np
from jobs import Runner, flatten


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def layers(widths, seed=0):
    """A pair (W, b) for each layer."""
    return [
        (normal([seed, i, 0], n_in, n_out) / n_in**0.5, normal([seed, i, 1], n_out) / 10)
        for i, (n_in, n_out) in enumerate(pairwise(widths))
    ]


def mlp(widths, activation, seed=0):
    import autodispatch as ad

    net = ad.mlp(widths, activation)
    net.weights = layers(widths, seed)
    return net


def apply(params, activate, h):
    """The same network, on a peer's arrays."""
    for w, b in params[:-1]:
        h = activate(h @ w + b)
    return h @ params[-1][0] + params[-1][1]


def answered(run):
    """For a call that gives arrays and numbers, in any nesting."""

    def leaves(tree):
        is_nested = isinstance(tree, tuple | list)
        return [leaf for branch in tree for leaf in leaves(branch)] if is_nested else [tree]

    return Runner(run, lambda: flatten(*map(np.asarray, leaves(run()))))


def jitted(function, *arguments):
    import jax

    compiled, arguments = jax.jit(function), jax.device_put(arguments, jax.devices("cpu")[0])
    return answered(lambda: jax.block_until_ready(compiled(*arguments)))
