"""`MLPClassifier` against scikit-learn's on digits (float64), both with default arguments."""

import json
import time

from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from autodispatch.sklearn import MLPClassifier

CONTENDERS = {"autodispatch": MLPClassifier, "scikit-learn": neural_network.MLPClassifier}


def measure(repeats: int = 5) -> dict:
    """For each, seconds per epoch of a whole `fit` (the best of `repeats`) and held-out accuracy.

    The two take turns, so that a slow spell of the machine falls on both. An untimed first round
    compiles or loads the kernels.
    """
    x, x_held, y, y_held = train_test_split(*load_digits(return_X_y=True), random_state=0)
    times = {name: [] for name in CONTENDERS}
    models = {}
    for _ in range(1 + repeats):
        for name, kind in CONTENDERS.items():
            began = time.perf_counter()
            model = models[name] = kind(random_state=0).fit(x, y)
            times[name].append((time.perf_counter() - began) / model.n_iter_)
    results = {
        name: {
            "seconds_per_epoch": min(times[name][1:]),
            "epochs": model.n_iter_,
            "accuracy": model.score(x_held, y_held),
        }
        for name, model in models.items()
    }
    ours, theirs = (result["seconds_per_epoch"] for result in results.values())
    return {**results, "speedup": theirs / ours}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
