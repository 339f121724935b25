"""Recover the viscosity in Burgers' equation from noisy samples: python examples/viscosity.py"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from burgers import ITERATIONS_PER_DRAW, VISCOSITY, cole_hopf, draw

import autodispatch as ad

N_SAMPLES, NOISE = 2000, 0.01


def main(arguments):
    rng = np.random.default_rng(arguments.seed)
    xs, ts = rng.uniform(-1, 1, N_SAMPLES), rng.uniform(0, 1, N_SAMPLES)
    us = cole_hopf(xs, ts) + rng.normal(0, NOISE, N_SAMPLES)

    net = ad.mlp([2, 20, 20, 20, 1], "tanh", dtype="float64", seed=arguments.seed)
    log_viscosity = ad.Parameter(np.log(0.03))  # Ten times too high.

    @ad.function(x=(), t=(), u=())
    def misfit(x, t, u):
        return (net([x, 2 * t - 1])[0] - u) ** 2

    @ad.function(x=(), t=())
    def squared_residual(x, t):
        u = net([x, 2 * t - 1])[0]
        u_x = ad.grad(u, x)
        return (ad.grad(u, t) + u * u_x - np.exp(log_viscosity) * ad.grad(u_x, x)) ** 2

    estimates, optimizer = [], ad.BFGS()
    for done in range(0, arguments.iterations, ITERATIONS_PER_DRAW):
        points = draw(min(2000 + done, 6000), rng, squared_residual)
        (misfit.mean(xs, ts, us) + 0.1 * squared_residual.mean(*points)).fit(
            [net, log_viscosity],
            optimizer=optimizer,
            epochs=min(ITERATIONS_PER_DRAW, arguments.iterations - done),
            callback=lambda epoch, loss: estimates.append(np.exp(log_viscosity.value)),
            progress=False,
        )
        off = 100 * (estimates[-1] / VISCOSITY - 1)
        print(f"{len(estimates):5} iterations, viscosity {estimates[-1]:.6f}, off by {off:.2f}%")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    figure.colorbar(left.scatter(xs, ts, s=6, c=us, cmap="coolwarm"))
    left.set(title="Noisy samples of u", xlabel="x", ylabel="t")
    right.semilogy(estimates)
    right.axhline(VISCOSITY, color="k", linestyle=":")
    right.set(title="The estimate, and the true viscosity (dots)", xlabel="iteration")
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="viscosity.png")
    main(parser.parse_args())
