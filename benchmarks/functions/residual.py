"""Adam on a Gaussian likelihood, through blocks of h + dense(silu(dense(layer_norm(h))))."""

import numpy as np
from jobs import Runner, flatten

from functions.common import apply, jitted, layers, normal


def start(n_in, width, n_blocks):
    """The first layer, the blocks and the last layer."""
    norm = np.ones(width, "float32"), np.zeros(width, "float32")
    blocks = [[norm, *layers([width] * 3, seed)] for seed in range(1, 1 + n_blocks)]
    return *layers([n_in, width]), blocks, *layers([width, 2])


def likelihood(xp, mean, log_variance, target):
    return 0.5 * (log_variance + (target - mean) ** 2 * xp.exp(-log_variance))


def ours(n_in, width, n_blocks, rows, batch, epochs):
    import autodispatch as ad

    def block():
        return ad.Residual(
            ad.LayerNorm(width), ad.Dense(width, width, "silu"), ad.Dense(width, width)
        )

    first, blocks, last = start(n_in, width, n_blocks)
    net = ad.Chain(ad.Dense(n_in, width), *(block() for _ in blocks), ad.Dense(width, 2))
    net.weights = [first, *(pair for pairs in blocks for pair in pairs), last]
    x, y = normal(1, rows, n_in), normal(2, rows)

    @ad.function(output=2, target=1)  # Traced once, as JAX's is.
    def loss(output, target):
        return likelihood(np, *output, target[0])

    def run(shuffle=True):
        """The timed fit shuffles, which JAX is spared."""
        model = net.copy()
        model.fit(x, y, loss=loss, epochs=epochs, batch_size=batch, shuffle=shuffle)
        return model

    return Runner(run, lambda: flatten(run(shuffle=False).params))


def with_jax(n_in, width, n_blocks, rows, batch, epochs):
    import jax
    import jax.numpy as jnp
    import optax

    adam = optax.adam(1e-3)

    def loss(params, x, y):
        first, blocks, last = params
        h = x @ first[0] + first[1]
        for (gain, bias), *inner in blocks:
            centred, variance = h - h.mean(1, keepdims=True), h.var(1, keepdims=True)
            h += apply(inner, jax.nn.silu, centred * jax.lax.rsqrt(variance + 1e-5) * gain + bias)
        return likelihood(jnp, *(h @ last[0] + last[1]).T, y).mean()

    def step(state, pair):
        updates, moments = adam.update(jax.grad(loss)(state[0], *pair), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    def fit(params, batches):
        def epoch(state, _):
            return jax.lax.scan(step, state, batches)

        return jax.lax.scan(epoch, (params, adam.init(params)), length=epochs)[0][0]

    batches = normal(1, rows, n_in).reshape(-1, batch, n_in), normal(2, rows).reshape(-1, batch)
    return jitted(fit, start(n_in, width, n_blocks), batches)


ENTRANTS = {"autodispatch": ours, "jax": with_jax}
