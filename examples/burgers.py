"""Solve Burgers' equation with a physics-informed network: python examples/burgers.py

u_t + u u_x = nu u_xx on -1 < x < 1 and 0 < t < 1, from u = -sin(pi x), with u = 0 at both ends.
"""

import argparse
import time

import numpy as np

import autodispatch as ad

VISCOSITY = 0.01 / np.pi
ITERATIONS_PER_DRAW = 250


def cole_hopf(x, t):
    """The exact solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = x[..., None] - 2 * np.sqrt(VISCOSITY * t[..., None]) * nodes
    kernel = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(np.pi * y) * kernel).sum(-1) / kernel.sum(-1)


def draw(n_points, rng, *squares):
    """Points (x, t) in equal shares: one uniform, and one by the root of each of the functions."""
    x, t = rng.uniform(-1, 1, 10 * n_points), rng.uniform(0, 1, 10 * n_points)
    sizes = (np.sqrt(square(x, t)) for square in squares)
    odds = 1 + sum(size / size.mean() for size in sizes)
    chosen = rng.choice(len(x), n_points, replace=False, p=odds / odds.sum())
    return x[chosen], t[chosen]


def plot(x, t, found, exact, progress, path):
    import matplotlib.pyplot as plt

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    for row in (0, 25, 50, 99):
        left.plot(x[row], found[row], label=f"t = {t[row, 0]:.2f}")
        left.plot(x[row], exact[row], "k:")
    left.set(title="The network, and Cole-Hopf (dots)", xlabel="x", ylabel="u")
    left.legend()
    figure.colorbar(middle.pcolormesh(x, t, np.abs(found - exact), norm="log", vmin=1e-7))
    middle.set(title="Error", xlabel="x", ylabel="t")
    right.semilogy(*np.transpose(progress), ".-")
    right.set(title="Relative error", xlabel="seconds")
    figure.savefig(path)


def main(arguments):
    began, rng = time.perf_counter(), np.random.default_rng(arguments.seed)
    net = ad.mlp([2, 20, 20, 20, 1], "tanh", dtype="float64", seed=arguments.seed)

    @ad.function(x=(), t=())
    def solution(x, t):
        """It meets the initial and boundary conditions whatever the weights."""
        return t * (1 - x**2) * net([x, 2 * t - 1])[0] - np.sin(np.pi * x)

    @ad.function(x=(), t=())
    def squared_residual(x, t):
        u = solution(x, t)
        u_x = ad.grad(u, x)
        return (ad.grad(u, t) + u * u_x - VISCOSITY * ad.grad(u_x, x)) ** 2

    @ad.function(x=(), t=())
    def squared_slope(x, t):
        """Most of the error is in where the shock lies, so it needs points even when it fits."""
        return ad.grad(solution(x, t), x) ** 2

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
    exact, progress, optimizer = cole_hopf(x, t), [], ad.BFGS()
    for done in range(0, arguments.iterations, ITERATIONS_PER_DRAW):
        # Few points serve while the error is large. Later the network would learn them by heart.
        points = draw(min(2000 + 2 * done, 8000), rng, squared_residual, squared_slope)
        epochs = min(ITERATIONS_PER_DRAW, arguments.iterations - done)
        squared_residual.mean(*points).fit(optimizer=optimizer, epochs=epochs, progress=False)
        error = np.linalg.norm(solution(x, t) - exact) / np.linalg.norm(exact)
        seconds = time.perf_counter() - began
        print(f"{seconds:5.1f} s, {done + epochs:5} iterations, error {error:.7f}", flush=True)
        progress.append((seconds, error))
        if error < arguments.error:
            break
    plot(x, t, solution(x, t), exact, progress, arguments.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=10_000, help="at most")
    parser.add_argument("--error", type=float, default=1e-5, help="the relative error to stop at")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="burgers.png")
    main(parser.parse_args())
