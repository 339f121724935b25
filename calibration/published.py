"""The public CostModel against a reference model, on other people's timings of single layers."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import LinearRegression

import autodispatch as ad

SEEDS, N_FITTED = range(5), 50
#: Median and p90 of the error; mean and worst regret.
ERROR_BARS = {"inside": (0.07, 0.21), "10x": (0.16, 0.35)}
REGRET_BARS = {"A": (1.04, 2.6), "B": (1.01, 2.0), "C": (1.01, 1.3)}


class Series(NamedTuple):
    """One device's timings of (m x k)(k x n), sorted by `shapes`, whose rows are (m, n, k)."""

    name: str
    on_gpu: bool
    op: str
    dtype: str
    shapes: np.ndarray
    seconds: np.ndarray


Split = tuple[np.ndarray, np.ndarray]
#: For each split, fits on the first rows and predicts the second.
Predictor = Callable[[Series, list[Split]], list[np.ndarray]]


def read(path: Path) -> list[Series]:
    groups = defaultdict(list)
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            try:
                key = row["machine"], row["device_name"], row["device"], row["op"], row["dtype"]
                groups[key].append((*(int(row[side]) for side in "mnk"), float(row["seconds"])))
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} lacks the layout in README.md ({error!r})") from None
    tables = {key: np.array(sorted(rows)) for key, rows in groups.items()}
    return [
        Series(name, device == "gpu", op, dtype, table[:, :3], table[:, 3])
        for (_, name, device, op, dtype), table in tables.items()
        if len(table) > N_FITTED
    ]


def ours(series: Series, splits: list[Split]) -> list[np.ndarray]:
    """Through the public interface alone, which is told nothing about the device."""
    route, op = "cupy" if series.on_gpu else "numpy", "step" if "step" in series.op else "forward"
    calls = [(route, op, (k, n), m) for m, n, k in series.shapes.astype(int).tolist()]
    models = [
        ad.CostModel.fit(ad.Measurement(*calls[i], series.seconds[i], series.dtype) for i in fitted)
        for fitted, _ in splits
    ]
    # Call by call, so that each layer's program is written once.
    wanted = np.unique(np.concatenate([tested for _, tested in splits]))
    table = np.empty((len(calls), len(models)))
    table[wanted] = [[model.predict(*calls[i], series.dtype) for model in models] for i in wanted]
    return [table[tested, column] for column, (_, tested) in enumerate(splits)]


def reference(series: Series, splits: list[Split]) -> list[np.ndarray]:
    """Non-negative least squares on 1, mnk, mk, kn and mn, times a Gaussian process."""
    m, n, k = series.shapes.T
    terms, logs = np.column_stack([m**0, m * n * k, m * k, k * n, m * n]), np.log(series.shapes)
    predictions = []
    for fitted, tested in splits:
        design = terms[fitted] / series.seconds[fitted, None]
        norms = np.linalg.norm(design, axis=0)
        linear = LinearRegression(positive=True, fit_intercept=False)
        counted = linear.fit(design / norms, np.ones(len(fitted))).predict(terms / norms)
        process = GaussianProcessRegressor(Matern(1.5, nu=1.5), alpha=0.3, optimizer=None)
        process.fit(logs[fitted], np.log(series.seconds / counted)[fitted])
        predictions.append(counted[tested] * np.exp(process.predict(logs[tested])))
    return predictions


def inside(series: Series) -> list[Split]:
    orders = (np.random.default_rng(seed).permutation(len(series.seconds)) for seed in SEEDS)
    return [(order[:N_FITTED], order[N_FITTED:]) for order in orders]


def tenfold(series: Series) -> list[Split]:
    flops = series.shapes.prod(axis=1)
    small = flops <= flops.max() / 10
    orders = (np.random.default_rng(seed).permutation(np.flatnonzero(small)) for seed in SEEDS)
    return [(order[:N_FITTED], np.flatnonzero(~small)) for order in orders]


def errors(series: Series, predict: Predictor) -> np.ndarray:
    """(median, p90), each a mean over the seeds, inside and then at 10x."""
    splits = [*inside(series), *tenfold(series)]
    found = [
        np.percentile(abs(predicted / series.seconds[tested] - 1), [50, 90])
        for predicted, (_, tested) in zip(predict(series, splits), splits, strict=True)
    ]
    return np.reshape(found, (2, len(SEEDS), 2)).mean(axis=1)


def pairs(every: list[Series], *, modelled_copy: bool = False) -> Iterator[tuple[Series, Series]]:
    """Each CPU against each GPU, on the shapes that both timed."""
    for cpu in (each for each in every if not each.on_gpu):
        for gpu in (each for each in every if each.on_gpu and each.op == cpu.op):
            shared = {*map(tuple, cpu.shapes)} & {*map(tuple, gpu.shapes)}
            m, n, k = gpu.shapes.T
            copy = (2e-5 + 4 * (k * n + m * n) / 10.5e9) * modelled_copy
            yield _only(cpu, shared), _only(gpu._replace(seconds=gpu.seconds + copy), shared)


def _only(series: Series, shapes: set[tuple[float, ...]]) -> Series:
    kept = [tuple(shape) in shapes for shape in series.shapes]
    return series._replace(shapes=series.shapes[kept], seconds=series.seconds[kept])


def regrets(cpu: Series, gpu: Series, predict: Predictor | None) -> list[np.ndarray]:
    """For each seed. With no predictor, those of the best threshold on FLOPs in hindsight."""
    splits, best = inside(cpu), np.minimum(cpu.seconds, gpu.seconds)
    on_cpu, on_gpu = cpu.seconds / best, gpu.seconds / best
    if predict is None:
        flops = cpu.shapes.prod(axis=1)
        policies = [np.where(flops >= cut, on_gpu, on_cpu) for cut in [*flops, np.inf]]
        return [min((policy[tested] for policy in policies), key=np.mean) for _, tested in splits]
    guesses = zip(splits, predict(cpu, splits), predict(gpu, splits), strict=True)
    return [np.where(b < a, on_gpu[tested], on_cpu[tested]) for (_, tested), a, b in guesses]


def regret(matches: list[tuple[Series, Series]], predict: Predictor | None) -> tuple[float, float]:
    found = [each for match in matches for each in regrets(*match, predict)]
    return float(np.mean([each.mean() for each in found])), max(each.max() for each in found)


def report(folder: Path) -> bool:
    """Prints the scores, and says whether all meet their bars."""
    layers = read(folder / "neusight.csv") + read(folder / "mlpredict.csv")
    deepbench, netlib = read(folder / "deepbench.csv"), read(folder / "netlib.csv")
    return all([_report_errors(layers), _report_regrets(deepbench, netlib)])


def _report_errors(every: list[Series]) -> bool:
    def line(name: str, *groups: np.ndarray) -> None:
        cells = (f"{100 * median:.1f}/{100 * p90:.1f}" for each in groups for median, p90 in each)
        print(f"{name:<44}" + "".join(f"{cell:>11}" for cell in cells))

    print(
        f"{'error, median/p90 in %':<44}{'ours: inside':>11}{'10x':>10}{'reference':>11}{'10x':>11}"
    )
    table = np.array([[errors(each, predict) for predict in (ours, reference)] for each in every])
    for series, row in zip(every, table, strict=True):
        line(f"{series.name}, {series.op}", *row)
    bars = np.array(list(ERROR_BARS.values()))
    line("mean", *table.mean(axis=0))
    line("bar", bars)
    return bool(np.all(table.mean(axis=0)[0] <= bars))


def _report_regrets(deepbench: list[Series], netlib: list[Series]) -> bool:
    matches = {"A": pairs(deepbench), "B": pairs(deepbench, modelled_copy=True), "C": pairs(netlib)}
    headings = "ours", "reference", "threshold", "bar"
    print(f"\n{'regret, mean (worst)':<24}" + "".join(f"{heading:>16}" for heading in headings))
    passed = True
    for name, bar in REGRET_BARS.items():
        listed = list(matches[name])
        scores = [regret(listed, predict) for predict in (ours, reference, None)]
        cells = (f"{mean:.3f} ({worst:.2f})" for mean, worst in (*scores, bar))
        print(f"{name:<24}" + "".join(f"{cell:>16}" for cell in cells))
        passed &= np.all(np.less_equal(scores[0], bar)) and (name == "C" or scores[0] < scores[2])
    return bool(passed)
