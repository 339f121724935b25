"""The mean square of Burgers' residual at rows of (x, t), and its gradient by the weights."""

from functools import partial

import numpy as np

from functions.common import answered, apply, jitted, layers, mlp, normal

VISCOSITY = 0.01 / np.pi


def squared_residual(u, u_x, u_t, u_xx):
    return (u_t + u * u_x - VISCOSITY * u_xx) ** 2


def ours(widths, rows):
    import autodispatch as ad

    net = mlp(widths, "tanh")

    @ad.function(point=2)
    def residual(point):
        u = net(point)[0]
        u_x, u_t = ad.grad(u, point)
        return squared_residual(u, u_x, u_t, ad.grad(u_x, point[0]))

    return answered(residual.mean(normal(1, rows, 2)).value_and_grad)


def with_torch(widths, rows):
    import torch

    params = [[torch.tensor(a, requires_grad=True) for a in pair] for pair in layers(widths)]
    points = torch.tensor(normal(1, rows, 2), requires_grad=True)

    def slopes(values):
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)

    def run():
        h = points
        for w, b in params[:-1]:
            h = torch.addmm(b, h, w).tanh()
        u = torch.addmm(params[-1][1], h, params[-1][0])[:, 0]
        u_x, u_t = slopes(u)
        loss = squared_residual(u, u_x, u_t, slopes(u_x)[0]).mean()
        return loss.detach(), torch.autograd.grad(loss, [a for pair in params for a in pair])

    return answered(run)


def by_nested_jvps(params, points):
    import jax
    import jax.numpy as jnp

    def along(axis, f):
        direction = jnp.zeros_like(points).at[:, axis].set(1)
        return lambda at: jax.jvp(f, (at,), (direction,))

    net = partial(apply, params, jnp.tanh)
    (u, u_x), (_, u_xx) = along(0, along(0, net))(points)
    return u, u_x, along(1, net)(points)[1], u_xx


def by_hand(params, points):
    import jax.numpy as jnp

    (w, b), *later = params
    z, z_x, z_t, z_xx = points @ w + b, w[:1], w[1:], 0
    for w, b in later:
        h = jnp.tanh(z)
        slope = 1 - h**2
        h_xx = slope * (z_xx - 2 * h * z_x**2)
        z, z_x, z_t, z_xx = h @ w + b, (slope * z_x) @ w, (slope * z_t) @ w, h_xx @ w
    return z, z_x, z_t, z_xx


def with_jax(derivatives, widths, rows):
    import jax

    def loss(params, points):
        return squared_residual(*derivatives(params, points)).mean()

    return jitted(jax.value_and_grad(loss), layers(widths), normal(1, rows, 2))


ENTRANTS = {
    "autodispatch": ours,
    "torch": with_torch,
    "jax": partial(with_jax, by_nested_jvps),
    "jax-by-hand": partial(with_jax, by_hand),
}
