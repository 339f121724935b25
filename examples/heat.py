"""Learn the heat equation from snapshots: python examples/heat.py [CSV] [--plot FILE]"""

import argparse
import re

import matplotlib.pyplot as plt
import numpy as np
import tables

import autodispatch as ad

POSITION = re.compile(r"(x|pos|position|distance|depth|location|node)([\W_].*)?", re.IGNORECASE)
TIME = re.compile(r"(?:(?<![^\s=])-)?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?")


def simulate():
    """Three modes on a rod with cold ends, each decaying at its own rate."""
    ts, positions, waves = np.linspace(0, 20, 50), np.linspace(0, 1, 100), np.pi * np.r_[1, 3, 7]
    amplitudes = np.r_[1, 0.5, 0.2] * np.exp(-0.002 * waves**2 * ts[:, None])
    return ts, amplitudes @ np.sin(waves[:, None] * positions)


def read(arguments):
    """The times, and a snapshot for each."""
    table = tables.Table(arguments.csv, arguments.encoding, arguments.decimal)
    has_header = starts_with_header(table) if arguments.header is None else arguments.header
    header, rows = (table.rows[0], table.rows[1:]) if has_header else (None, table.rows)
    columns = range(len(rows[0].cells))
    skipped = arguments.skip_columns
    if skipped is None:
        skipped = next((i for i in columns if not holds_positions(table, header, rows, i)), 0)
    if len(columns := columns[skipped:]) < 2:
        table.refuse("it must have a column for each of at least two times")
    snapshots = table.numbers(rows, columns).T
    ts = times_in(table, header, columns) if header else None
    if ts is None:
        print(f"taking the times to be evenly spaced from 0 to {arguments.span:g}")
        return np.linspace(0, arguments.span, len(columns)), snapshots
    if len(set(ts)) < len(ts):
        table.refuse(f"{header.cells} repeats a time; give each column its own", header)
    return np.sort(ts), snapshots[ts.argsort()]


def starts_with_header(table):
    first, second = table.rows[:2]
    columns = [i for i, cell in enumerate(second.cells) if tables.is_number(cell)]
    numeric = [i for i in columns if tables.is_number(first.cells[i])]
    # Text above the last numbers makes a header, as does text above the positions alone.
    if len(numeric) < 2:
        return True
    if not (np.diff(table.numbers([first], numeric)) > 0).all():
        return any(POSITION.fullmatch(cell) for cell in first.cells[: numeric[0]])
    if not POSITION.fullmatch(first.cells[0]):
        print(f"taking line {first.line} as the times; if it is data, pass --no-header")
    return True


def holds_positions(table, header, rows, column):
    """Whether a column at the left labels the rows, and is no snapshot."""
    label, last = (header.cells[column], header.cells[-1]) if header else ("", "")
    if tables.is_text(rows, column):
        return True
    # They are read even if they are not used, so that a row of totals is not taken for a position.
    values = table.numbers(rows, [column])[:, 0]
    if POSITION.fullmatch(label) or (label and tables.UNNAMED.fullmatch(label)):
        return True
    if header and (not label or (tables.is_number(last) and not tables.is_number(label))):
        return column == 0 or tables.is_monotonic(values)
    if header and not tables.is_number(last):
        is_like_the_rest = TIME.sub("0", label) == TIME.sub("0", last)
        in_doubt = tables.is_monotonic(values) and not is_like_the_rest
    else:
        in_doubt = not header and len(values) > 2 and tables.is_even(values)
    if in_doubt:
        table.refuse(
            f"column {column + 1}, from {(header or rows[0]).cells[column]!r}, may be positions "
            f"or a snapshot; pass --skip-columns {column + 1} or --skip-columns {column}",
            header or rows[0],
        )
    return False


def times_in(table, header, columns):
    """From labels such as 0.5 or "t = 0.5 s". None if they only name or count the columns."""
    labels = [header.cells[column] for column in columns]
    if all(map(tables.is_number, labels)):
        return table.numbers([header], columns)[0]
    if any(map(tables.is_number, labels)):
        odd = next(label for label in labels if not tables.is_number(label))
        table.refuse(f"the time {odd!r} is not a number, as others are; correct it", header)
    found = [TIME.findall(label) for label in labels]
    if len({TIME.sub("0", label) for label in labels}) > 1 or len(found[0]) != 1:
        return None
    ts = np.array([float(text.replace(",", ".")) for (text,) in found])
    return None if ts[0] in (0, 1) and (np.diff(ts) == 1).all() else ts


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="columns are times and rows are positions")
    parser.add_argument("--span", type=float, default=20, help="the last time, if none are given")
    parser.add_argument("--plot", default="heat.png")
    parser.add_argument("--skip-columns", type=int, help="how many hold positions, if in doubt")
    tables.add_options(parser)
    return parser.parse_args(words)


def main(arguments):
    ts, observed = read(arguments) if arguments.csv else simulate()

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
    plt.gca().set(xlabel="position", ylabel="temperature")
    plt.title("Data (dots) and prediction (lines)")
    plt.legend()
    plt.savefig(arguments.plot)


if __name__ == "__main__":
    main(parse())
