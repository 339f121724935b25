"""The squared error of a read-out of a GRU's last state, and its gradient by the weights."""

import numpy as np
from jobs import Runner, flatten

from functions.common import answered, jitted, layers, mlp, normal


def cell_weights(n_in, width):
    """(W, b) for the input and for the state, each with the reset, update and new gates."""
    return [*layers([n_in, 3 * width], 1), *layers([width, 3 * width], 2)]


def ours(n_in, width, rows, steps):
    import autodispatch as ad

    gru, head = ad.GRU(n_in, width), mlp([width, 1], "identity")
    gru.weights = cell_weights(n_in, width)

    @ad.function(series=(steps, n_in), target=1)
    def error(series, target):
        last, _ = ad.scan(lambda h, x: (gru(x, h), None), np.zeros(width), series)
        return (head(last) - target) ** 2

    mean = error.mean(normal(1, rows, steps, n_in), normal(2, rows, 1))
    return answered(lambda: mean.value_and_grad(error))


def with_torch(n_in, width, rows, steps):
    import torch

    gru, head = torch.nn.GRU(n_in, width), torch.nn.Linear(width, 1)
    params = [gru.weight_ih_l0, gru.bias_ih_l0, gru.weight_hh_l0, gru.bias_hh_l0]
    params += head.parameters()
    arrays = (a for pair in cell_weights(n_in, width) + layers([width, 1]) for a in pair)
    for param, array in zip(params, arrays, strict=True):
        param.data.copy_(torch.tensor(array.T))
    series = torch.tensor(normal(1, rows, steps, n_in).swapaxes(0, 1).copy())
    target = torch.tensor(normal(2, rows, 1))

    def run():
        loss = torch.nn.functional.mse_loss(head(gru(series)[1][0]), target)
        return loss.detach(), *torch.autograd.grad(loss, params)

    return Runner(run, lambda: flatten(*(tensor.numpy().T for tensor in run())))


def with_jax(n_in, width, rows, steps):
    import jax
    import jax.numpy as jnp

    def loss(params, series, target):
        (w_x, b_x), (w_h, b_h), (w_out, b_out) = params

        def step(h, from_x):
            x_r, x_z, x_n = jnp.split(from_x, 3, 1)
            h_r, h_z, h_n = jnp.split(h @ w_h + b_h, 3, 1)
            new = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
            return new + jax.nn.sigmoid(x_z + h_z) * (h - new), None

        last, _ = jax.lax.scan(step, jnp.zeros((rows, width)), series @ w_x + b_x)
        return jnp.square(last @ w_out + b_out - target).mean()

    params = cell_weights(n_in, width) + layers([width, 1])
    by_step = normal(1, rows, steps, n_in).swapaxes(0, 1).copy()
    return jitted(jax.value_and_grad(loss), params, by_step, normal(2, rows, 1))


ENTRANTS = {"autodispatch": ours, "torch": with_torch, "jax": with_jax}
