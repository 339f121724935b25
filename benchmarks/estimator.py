"""`MLPClassifier` against scikit-learn's on digits (float64), both with default arguments."""

import time

from race import show, wait_until_idle
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from autodispatch.sklearn import MLPClassifier

CONTENDERS = {"autodispatch": MLPClassifier, "scikit-learn": neural_network.MLPClassifier}


def measure(repeats=8):
    """For each, seconds per epoch of a whole `fit` (the best of `repeats`) and held-out accuracy.

    The two take turns, so that a slow spell of the machine falls on both. An untimed first round
    compiles or loads the kernels.
    """
    x, x_held, y, y_held = train_test_split(*load_digits(return_X_y=True), random_state=0)
    times = {name: [] for name in CONTENDERS}
    models = {}
    for _ in range(1 + repeats):
        for name, kind in CONTENDERS.items():
            wait_until_idle()
            began = time.perf_counter()
            model = models[name] = kind(random_state=0).fit(x, y)
            times[name].append((time.perf_counter() - began) / model.n_iter_)
    ours, theirs = (min(seconds[1:]) for seconds in times.values())
    yield f"{theirs / ours:.2f}x scikit-learn (target 8x): {show(ours)} an epoch, {show(theirs)}"
    scores = (f"{name} {model.score(x_held, y_held):.2%}" for name, model in models.items())
    yield f"held-out accuracy: {', '.join(scores)}"
