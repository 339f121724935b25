"""scikit-learn. It draws its own weights, so its result is not compared."""

import warnings

from jobs import Runner
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor


def training(job):
    if job.members:
        return None
    warnings.simplefilter("ignore", ConvergenceWarning)
    estimator = (MLPClassifier if job.classes else MLPRegressor)(
        hidden_layer_sizes=job.widths[1:-1],
        activation=job.activation,
        batch_size=job.batch,
        max_iter=job.epochs,
        n_iter_no_change=job.epochs,
        shuffle=job.batch < job.rows,
    )
    return Runner(lambda: estimator.fit(job.x, job.y))
