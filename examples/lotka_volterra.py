"""Learn the half of Lotka-Volterra that is not known: python examples/lotka_volterra.py

Prey grow and predators die at unknown rates. A network stands for what they do to each other.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import autodispatch as ad

GROWTH, DEATH, EATEN, FED = 1.3, 1.8, 0.9, 0.8
START, SEEN_UNTIL, SHOWN_UNTIL = [1.0, 2.5], 5, 15


def truth(ts):
    def slopes(t, u):
        prey, predators = u
        return prey * (GROWTH - EATEN * predators), predators * (FED * prey - DEATH)

    return solve_ivp(slopes, (0, ts[-1]), START, t_eval=ts, rtol=1e-9, atol=1e-9).y.T


def fit(ts, observed, epochs):
    """Returns the ODE, its two rates, and the state that it starts from."""
    rates = ad.Parameter([1.0, 1.0])
    still = ad.Dense(5, 2).with_weights(np.zeros((5, 2)), np.zeros(2))
    net = ad.Chain(ad.Dense(2, 5, "tanh"), ad.Dense(5, 5, "tanh"), still, dtype="float64", seed=0)

    @ad.function(u=2)
    def slopes(u):
        # A network that could act on one species alone could also stand in for the rates.
        return np.array([1, -1]) * rates * u + u.prod() * net(u)

    ode = ad.NeuralODE(slopes, rtol=1e-6, atol=1e-6)
    options = {"learn_starts": True, "penalty": ad.Penalty(l2=1e-2), "epochs": epochs}
    rough = ode.fit(ts, observed, segments=5, optimizer=ad.Adam(0.03), **options)
    polished = ode.fit(ts, observed, u0=rough.starts[0], optimizer=ad.BFGS(), **options)
    return ode, rates.value, polished.starts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=300, help="of Adam, and then of BFGS")
    parser.add_argument("--plot", default="lotka_volterra.png")
    arguments = parser.parse_args()

    ts, fine = np.linspace(0, SEEN_UNTIL, 21), np.linspace(0, SHOWN_UNTIL, 300)
    observed = truth(ts) + np.random.default_rng(0).normal(0, 0.05, (len(ts), 2))
    ode, (growth, death), start = fit(ts, observed, arguments.epochs)
    predicted, exact = ode(start, fine), truth(fine)
    forecast = np.sqrt(np.mean((predicted - exact)[fine > SEEN_UNTIL] ** 2))
    print(f"growth rate {growth:.3f} (truly {GROWTH}), death rate {death:.3f} (truly {DEATH})")
    print(f"forecast error {forecast:.3f}, against noise of 0.05")

    figure, panel = plt.subplots(layout="constrained")
    for species, name in enumerate(["prey", "predators"]):
        (line,) = panel.plot(fine, predicted[:, species], label=name)
        panel.plot(fine, exact[:, species], ":", color=line.get_color())
        panel.plot(ts, observed[:, species], ".", color=line.get_color())
    panel.set(xlabel="t", title="samples (dots), the model (lines) and the truth (dotted)")
    panel.legend()
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
