"""The regressor and the classifier: how each encodes its targets, and reads its outputs."""

from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn import neural_network
from sklearn.metrics import r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import is_multilabel, unique_labels

from autodispatch._routes.places import Array
from autodispatch._sklearn.coefficients import Samples
from autodispatch._sklearn.perceptron import Perceptron


class MLPRegressor(Perceptron, neural_network.MLPRegressor):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, trained and run on the fastest route.

    It has the same arguments and fitted attributes, and for a given `random_state` it follows
    the same course, to rounding.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on dense or sparse X, for y of shape (n_samples,) or (n_samples, n_outputs)."""
        return self._train(X, y, sample_weight, incremental=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these samples."""
        return self._train(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> Array:
        """(n_samples,) for one output, and otherwise (n_samples, n_outputs)."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, afresh: bool, incremental: bool) -> tuple[Array, str]:
        y = np.asarray(y.toarray() if issparse(y) else y, float).reshape(y.shape[0], -1)
        if self.loss != "poisson":
            return y, "identity"
        if y.min() < 0:
            raise ValueError(
                f"y has the value {y.min()} in row {y.min(axis=1).argmin()}, but loss='poisson' "
                f"is for targets that are not negative; use loss='squared_error'"
            )
        return y, "exp"

    def _score_outputs(self, outputs: Array, samples: Samples) -> float:
        return float(r2_score(samples.y, outputs, sample_weight=samples.weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags


def _is_stochastic(estimator: Any) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='sgd' or 'adam', not 'lbfgs'")
    return True


class MLPClassifier(Perceptron, neural_network.MLPClassifier):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, trained and run on the fastest route.

    It has the same arguments and fitted attributes, and for a given `random_state` it follows
    the same course, to rounding.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on dense or sparse X, for labels of any type or a matrix of 0/1 indicators."""
        return self._train(X, y, sample_weight, incremental=False)

    @available_if(_is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch, on these samples. The first call lists all the `classes`."""
        return self._train(X, y, sample_weight, incremental=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """The likeliest label, or for multi-label targets each that is likelier than not."""
        outputs = self._outputs(X)
        return self._label_binarizer.inverse_transform(outputs)

    def predict_proba(self, X: Any) -> Array:
        """(n_samples, n_classes), in the order of `classes_`."""
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def _begin_partial_fit(self, y: Any, classes: Any) -> None:
        super()._begin_partial_fit(y, classes)
        known = getattr(self, "classes_", None)
        if known is None:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_ = unique_labels(classes)
            self._label_binarizer = LabelBinarizer().fit(y if is_multilabel(y) else classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), known):
            raise ValueError(
                f"`classes={classes!r}` is not the same as on last call to partial_fit, which had "
                f"{known!r}; list them all the first time, and leave the argument out afterwards"
            )

    def _encode(self, y: Any, afresh: bool, incremental: bool) -> tuple[Array, str]:
        if incremental:
            if unknown := set(unique_labels(y).tolist()) - set(self.classes_.tolist()):
                raise ValueError(
                    f"`y` has classes not in `self.classes_`: {sorted(unknown)} are not among "
                    f"{self.classes_}; list them all in the first call to partial_fit"
                )
        elif afresh or not hasattr(self, "classes_"):
            self._label_binarizer = LabelBinarizer().fit(y)
            self.classes_ = self._label_binarizer.classes_
        elif set(found := unique_labels(y)) != set(self.classes_):
            raise ValueError(
                f"warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {found}"
            )
        binarizer = self._label_binarizer
        if (y.ndim > 1) != (binarizer.y_type_ == "multilabel-indicator"):
            wanted = "one label" if y.ndim > 1 else "a row of 0/1 indicators"
            raise ValueError(
                f"y has shape {y.shape}, but this classifier was fitted on {wanted} for each "
                f"sample; give y that form, or start afresh"
            )
        if y.ndim > 1:
            return binarizer.transform(y).astype(bool), "logistic"
        # `transform` would check these labels again, which takes half of a small partial_fit.
        numbers = np.searchsorted(binarizer.classes_, y)[:, None]
        if binarizer.y_type_ == "binary":
            return numbers == 1, "logistic"
        return numbers == np.arange(len(binarizer.classes_)), "softmax"

    def _score_outputs(self, outputs: Array, samples: Samples) -> float:
        if self.out_activation_ == "softmax":
            right = outputs.argmax(axis=1) == samples.y
        else:
            right = ((outputs > 0.5) == samples.y).all(axis=1)
        return float(np.average(right, weights=samples.weight))
