"""Find a population cycle by multiple shooting: python examples/predator_prey.py [CSV]"""

import argparse
import re

import matplotlib.pyplot as plt
import numpy as np
import tables
from scipy.integrate import solve_ivp

import autodispatch as ad

TIME = re.compile(r"(t|(time|year|month|week|day|hour|date)s?)([\s_]*[(\[].*|_\w{1,3})?", re.I)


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


def read(arguments):
    """The times in order, the counts at each, and the species' names."""
    table = tables.Table(arguments.csv, arguments.encoding, arguments.decimal)
    has_header = starts_with_header(table) if arguments.header is None else arguments.header
    rows = table.rows[has_header:]
    labels = table.rows[0].cells if has_header else [""] * len(rows[0].cells)
    time = arguments.time_column - 1 if arguments.time_column else time_column(table, labels, rows)
    species = []
    for column, label in enumerate(labels):
        is_index = column < time and tables.UNNAMED.fullmatch(label)
        if column != time and (is_index or tables.is_text(rows, column)):
            print(f"skipping column {column + 1}, {label!r}, which holds no counts")
        elif column != time:
            species.append(column)
    if not species or time not in range(len(labels)) or len(rows) < 3:
        table.refuse("it must have a column of times, columns of counts, and three rows or more")
    ts, counts = table.numbers(rows, [time])[:, 0], table.numbers(rows, species)
    for index, row in enumerate(rows):
        if ts[index] in ts[:index]:
            table.refuse(f"the time {row.cells[time]!r} is repeated; keep one row for it", row)
        if counts[index].min() <= 0:
            cell = row.cells[species[counts[index].argmin()]]
            table.refuse(f"the count {cell!r} has no logarithm; give counts above 0", row)
    names = [labels[column] or f"column {column + 1}" for column in species]
    return np.sort(ts), counts[ts.argsort()], names


def starts_with_header(table):
    first = table.rows[0]
    numbers = [cell for cell in first.cells if tables.is_number(cell)]
    if not numbers:
        return True
    # pandas numbers the columns that have no names.
    if [cell for cell in first.cells if cell] != [str(n) for n in range(len(numbers))]:
        return bool(TIME.fullmatch(first.cells[0]))
    if not first.cells[0]:
        return True
    ts = table.numbers(table.rows, [0])[:, 0]
    if not tables.is_even(ts[1:]):
        table.refuse(f"{first.cells} may be labels or data; pass --header or --no-header", first)
    return not tables.is_even(ts)


def time_column(table, labels, rows):
    """The one that is named as times are, or else the first that is not an index."""
    named = [column for column, label in enumerate(labels) if TIME.fullmatch(label)]
    if len(named) > 1:
        both = " and ".join(repr(labels[column]) for column in named)
        table.refuse(f"{both} are times; keep one column of them", table.rows[0])
    if named:
        return named[0]
    for column, label in enumerate(labels[:-1]):
        this, following = table.numbers(rows, [column, column + 1]).T
        may_be_index = tables.UNNAMED.fullmatch(label) and (this % 1 == 0).all()
        if may_be_index and tables.is_even(following):
            continue
        if tables.is_monotonic(this) and not (may_be_index and tables.is_monotonic(following)):
            return column
        break
    return table.refuse(
        f"it is not clear which of {table.rows[0].cells} heads the times; pass --time-column",
        table.rows[0],
    )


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


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="a column of times, then a column for each species")
    parser.add_argument("--plot", default="predator_prey.png")
    parser.add_argument("--time-column", type=int, help="counted from 1, if it is in doubt")
    tables.add_options(parser)
    return parser.parse_args(words)


def main(arguments):
    ts, counts, names = read(arguments) if arguments.csv else simulate()

    # In logarithms the cycle is nearly an ellipse, and no population can turn negative.
    logs = np.log(counts)
    series, fine = (logs - logs.mean(0)) / logs.std(0), np.linspace(ts[0], ts[-1], 400)
    figure, panels = plt.subplots(2, sharex=True, sharey=True, layout="constrained")
    for panel, segments in zip(panels, (1, max(2, len(ts) // 3)), strict=True):
        solve = fit(ts, series, segments)
        unexplained = np.mean((solve(ts) - series) ** 2)
        print(f"{segments} segment(s): unexplained variance {unexplained:.3f}")
        curves = np.exp(solve(fine) * logs.std(0) + logs.mean(0))
        for name, dots, curve in zip(names, counts.T, curves.T, strict=True):
            (line,) = panel.plot(fine, curve, label=name)
            panel.plot(ts, dots, ".", color=line.get_color())
        panel.set_title(f"{segments} segment(s): data (dots) and one unbroken solve (lines)")
    panels[0].legend()
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main(parse())
