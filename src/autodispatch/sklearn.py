"""Drop-in replacements for scikit-learn's multi-layer perceptrons."""

from autodispatch._sklearn.estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
