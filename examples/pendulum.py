"""Learn a pendulum's energy from its motion: python examples/pendulum.py

A Hamiltonian network gives one number H(q, p), and moves by dq/dt = dH/dp and dp/dt = -dH/dq. So
it conserves its H, where a network that learns the two rates directly drifts.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import autodispatch as ad

START, TS = np.array([2.0, 0.0]), np.linspace(0, 200, 2001)


def true_rates(state):
    return np.stack([state[..., 1], -np.sin(state[..., 0])], axis=-1)


def true_energy(state):
    return state[..., 1] ** 2 / 2 + 1 - np.cos(state[..., 0])


def main(arguments):
    rng = np.random.default_rng(arguments.seed)
    states = rng.uniform(-2.5, 2.5, (300, 2))
    rates = true_rates(states) + rng.normal(0, 0.05, states.shape)
    energy = ad.mlp([2, 16, 1], "tanh", dtype="float64", seed=arguments.seed)

    @ad.function(state=2)
    def hamiltonian(state):
        by_q, by_p = ad.grad(energy(state)[0], state)
        return [by_p, -by_q]

    direct = ad.mlp([2, 16, 2], "tanh", dtype="float64", seed=arguments.seed)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for name, model in {"direct": direct, "Hamiltonian": hamiltonian}.items():
        model.fit(states, rates, optimizer=ad.BFGS(), epochs=300, penalty=ad.Penalty(l2=1e-5))
        path = solve_ivp(lambda t, u, f=model: f(u), TS[[0, -1]], START, t_eval=TS, rtol=1e-8).y.T
        first, *_, last = map(np.mean, np.array_split(true_energy(path), 6))
        error = np.sqrt(np.mean((model(states) - true_rates(states)) ** 2))
        print(
            f"{name} error {error:.4f}, {name} drift {100 * (last / first - 1):.2f}% of the energy"
        )
        left.plot(*path.T, label=name, linewidth=0.7)
        right.plot(TS, true_energy(path))
    left.set(title="Swinging from rest", xlabel="angle", ylabel="momentum")
    left.legend()
    right.set(title="The true energy along each path", xlabel="time")
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="pendulum.png")
    main(parser.parse_args())
