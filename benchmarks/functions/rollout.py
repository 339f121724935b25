"""The cost of each row's plan of actions, under a learned model, from one start."""

import numpy as np

from functions.common import answered, apply, jitted, layers, mlp, normal


def advance(xp, net, state, action):
    state = state + 0.05 * net(xp.concatenate([state, action], -1))
    return state, (state**2).sum(-1) + 0.1 * (action**2).sum(-1)


def ours(n_state, n_act, width, rows, steps):
    import autodispatch as ad

    net = mlp([n_state + n_act, width, width, n_state], "tanh")

    @ad.function(start=n_state, plan=(steps, n_act))
    def cost(start, plan):
        return ad.scan(lambda *pair: advance(np, net, *pair), start, plan)[1].sum()

    start, plans = normal(1, n_state), normal(2, rows, steps, n_act)
    return answered(lambda: cost(start, plans))


def with_jax(n_state, n_act, width, rows, steps):
    import jax
    import jax.numpy as jnp

    def costs(params, start, plans):
        def step(state, action):
            return advance(jnp, lambda x: apply(params, jnp.tanh, x), state, action)

        return jax.lax.scan(step, jnp.tile(start, (rows, 1)), plans)[1].sum(0)

    params = layers([n_state + n_act, width, width, n_state])
    by_step = normal(2, rows, steps, n_act).swapaxes(0, 1).copy()
    return jitted(costs, params, normal(1, n_state), by_step)


ENTRANTS = {"autodispatch": ours, "jax": with_jax}
