"""Learn the heat equation from snapshots: python examples/heat.py [CSV] [--plot FILE]"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import autodispatch as ad


def simulate():
    """Three modes on a rod with cold ends, each decaying at its own rate."""
    ts, positions, waves = np.linspace(0, 20, 50), np.linspace(0, 1, 100), np.pi * np.r_[1, 3, 7]
    amplitudes = np.r_[1, 0.5, 0.2] * np.exp(-0.002 * waves**2 * ts[:, None])
    return ts, amplitudes @ np.sin(waves[:, None] * positions)


def read(path, span):
    """A header of increasing numbers gives the times. Otherwise they are even, from 0 to `span`."""
    import pandas as pd

    text = pd.read_csv(path, header=None, sep=None, engine="python", comment="#", dtype=str)
    table = text.dropna(how="all").apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if np.isnan(table[0, 0]) and np.isfinite(table[0, 1:]).all():
        table = table[:, 1:]  # The first column labels the positions.
    ts = np.linspace(0, span, table.shape[1])
    if np.isnan(table[0]).all():
        table = table[1:]
    elif (np.diff(table[0]) > 0).all():
        print("taking the first line as the times; if it is data, add a header")
        ts, table = table[0], table[1:]
    if not table.size or np.isnan(table).any():
        raise SystemExit(
            f"{path} must hold numbers: a column for each time, a row for each position"
        )
    return ts, table.T


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="columns are times and rows are positions")
parser.add_argument("--span", type=float, default=20, help="the last time, if the file has none")
parser.add_argument("--plot", default="heat.png")
arguments = parser.parse_args()
ts, observed = read(arguments.csv, arguments.span) if arguments.csv else simulate()

n = observed.shape[1]
# With a last layer of zeros the first solution stands still. From random slopes the fit stalls.
still = ad.Dense(200, n).with_weights(np.zeros((200, n)), np.zeros(n))
ode = ad.NeuralODE(ad.Chain(ad.Dense(n, 200, "tanh"), still, seed=0))
scale, time = abs(observed).max(), 20 * (ts - ts[0]) / (ts[-1] - ts[0])
with ad.trace() as calls:
    ode.fit(time, observed / scale, optimizer=ad.Adam(3e-4), epochs=500)
predicted = scale * ode(observed[0] / scale, time)
print(f"route {calls[0].route}")
print(f"unexplained variance {np.mean((predicted - observed) ** 2) / observed.var():.4f}")

for index, colour in zip(
    np.linspace(0, len(ts) - 1, 4, dtype=int), plt.cm.tab10.colors, strict=False
):
    plt.plot(observed[index], ".", color=colour, markersize=4)
    plt.plot(predicted[index], color=colour, label=f"t = {ts[index]:.3g}")
plt.gca().set(xlabel="position", ylabel="temperature", title="Data (dots) and prediction (lines)")
plt.legend()
plt.savefig(arguments.plot)
