"""Find a population cycle by multiple shooting: python examples/predator_prey.py [CSV]"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import autodispatch as ad


def simulate():
    """Three turns of a Lotka-Volterra cycle, counted with 5% noise."""

    def slopes(t, u):
        prey, predators = u
        return prey * (0.55 - 0.028 * predators), predators * (0.026 * prey - 0.84)

    ts = np.arange(31.0)
    counts = solve_ivp(slopes, (0, 30), [30, 4], t_eval=ts, rtol=1e-8).y.T
    return (
        ts,
        counts * np.random.default_rng(0).lognormal(0, 0.05, counts.shape),
        ["prey", "predators"],
    )


def read(path):
    import pandas as pd

    table = pd.read_csv(path, comment="#", skipinitialspace=True).dropna(how="all")
    numbers = table.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if table.shape[1] < 2 or np.isnan(numbers).any() or (numbers[:, 1:] <= 0).any():
        raise SystemExit(
            f"{path} must have a header, a column of times, and columns of counts above 0"
        )
    return numbers[:, 0], numbers[:, 1:], list(table.columns[1:])


def fit(ts, series, segments):
    """Returns the unbroken solution from the learned start, as a function of times."""
    n = series.shape[1]
    still = ad.Dense(16, n).with_weights(np.zeros((16, n)), np.zeros(n))
    ode = ad.NeuralODE(ad.Chain(ad.Dense(n, 16, "tanh"), still, seed=0))
    options = {"segments": segments, "learn_starts": True, "penalty": ad.Penalty(l2=1e-3)}
    history = ode.fit(ts, series, optimizer=ad.Adam(0.02), epochs=400, **options)
    # Then pull the segments together, so that the whole fits as well as its parts.
    history = ode.fit(
        ts,
        series,
        optimizer=ad.LBFGS(),
        epochs=150,
        starts=history.starts,
        continuity=20,
        **options,
    )
    return lambda times: ode(history.starts[0], times)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="a column of times, then a column for each species")
parser.add_argument("--plot", default="predator_prey.png")
arguments = parser.parse_args()
ts, counts, names = read(arguments.csv) if arguments.csv else simulate()

# In logarithms the cycle is nearly an ellipse, and no population can turn negative.
logs = np.log(counts)
series, fine = (logs - logs.mean(0)) / logs.std(0), np.linspace(ts[0], ts[-1], 400)
figure, panels = plt.subplots(2, sharex=True, sharey=True, layout="constrained")
for panel, segments in zip(panels, (1, max(2, len(ts) // 3)), strict=True):
    solve = fit(ts, series, segments)
    print(f"{segments} segment(s): unexplained variance {np.mean((solve(ts) - series) ** 2):.3f}")
    curves = np.exp(solve(fine) * logs.std(0) + logs.mean(0))
    for name, dots, curve in zip(names, counts.T, curves.T, strict=True):
        (line,) = panel.plot(fine, curve, label=name)
        panel.plot(ts, dots, ".", color=line.get_color())
    panel.set_title(f"{segments} segment(s): data (dots) and one unbroken solve (lines)")
panels[0].legend()
figure.savefig(arguments.plot)
