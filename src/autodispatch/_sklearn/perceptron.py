"""What the regressor and the classifier share: a fit from checked input to published weights."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from autodispatch._errors import DivergenceError
from autodispatch._models.inputs import checks
from autodispatch._models.train.one_record import traced_as_one_fit
from autodispatch._models.train.workers import fair_share_of_cores
from autodispatch._routes.places import Array
from autodispatch._sklearn.coefficients import Coefficients, Samples, initial_weights
from autodispatch._sklearn.descent import descend
from autodispatch._sklearn.lbfgs import fit_lbfgs

_SPARSE_FORMATS = ["csr", "csc"]
#: Sparse rows that take no more than this when dense are trained on as dense, in compiled epochs.
_DENSE_COPY_BYTES = 32 << 20
#: What one fit hands on to the next, unless that starts afresh.
_RECORD = (
    *("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
    *("_no_improvement_count", "_optimizer"),
)
# Here and in warnings, the opening words are scikit-learn's, because callers match them.
_NON_FINITE = (
    "Solver produced non-finite parameter weights. The input data may contain large values and "
    "need to be preprocessed. If it is scaled already, lower learning_rate_init."
)


class Perceptron:
    """Comes before one of scikit-learn's estimators, which gives it its arguments and tags."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _encode(self, y: Any, afresh: bool, incremental: bool) -> tuple[Array, str]:
        """The targets as (rows, outputs), and the output activation that suits them."""
        raise NotImplementedError

    def _score_outputs(self, outputs: Array, samples: Samples) -> float:
        """What `score` would give, from the network's outputs and encoded targets."""
        raise NotImplementedError

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        x = validate_data(self, X, accept_sparse=_SPARSE_FORMATS, reset=False)
        with fair_share_of_cores():
            return Coefficients.of(self).outputs(x)

    def _train(
        self, X: Any, y: Any, sample_weight: Any, incremental: bool, classes: Any = None
    ) -> Self:
        """A fit that fails leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            self._validate_params()
            if incremental:
                self._begin_partial_fit(y, classes)
            with fair_share_of_cores(), traced_as_one_fit():
                complaints = self._solve(X, y, sample_weight, incremental)
        except BaseException:
            self.__dict__ = before
            raise
        for complaint in complaints:
            warnings.warn(complaint, stacklevel=3)
        return self

    def _begin_partial_fit(self, y: Any, classes: Any) -> None:
        if self.early_stopping and self.solver != "lbfgs":
            raise ValueError("partial_fit does not support early_stopping=True; turn it off")

    def _solve(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> list[Warning]:
        afresh = not hasattr(self, "coefs_") or not (self.warm_start or incremental)
        x, y = validate_data(
            self,
            X,
            y,
            reset=afresh,
            accept_sparse=_SPARSE_FORMATS,
            dtype=(np.float64, np.float32),
            multi_output=True,
            y_numeric=not is_classifier(self),
        )
        if y.shape[1:] == (1,):
            y = column_or_1d(y.toarray() if issparse(y) else y, warn=True)
        targets, output = self._encode(y, afresh, incremental)
        weight = None if sample_weight is None else _check_sample_weight(sample_weight, x)
        rng = check_random_state(self.random_state)
        if afresh:
            self._start(
                [x.shape[1], *self._hidden_widths(), targets.shape[1]], output, x.dtype, rng
            )
        network = Coefficients.of(self)
        samples = _samples(network, x, targets, weight)
        self.n_layers_, self.n_outputs_ = len(network.coefs) + 1, targets.shape[1]

        if self.solver == "lbfgs":
            params, complaints = fit_lbfgs(self, network, samples)
        else:
            score = None
            if self.early_stopping:
                stratified = is_classifier(self) and self.n_outputs_ == 1
                samples, score = self._hold_out(samples, targets if stratified else None, rng)
            try:
                params, complaints = descend(self, network, samples, rng, score, incremental)
            except DivergenceError:
                raise ValueError(_NON_FINITE) from None
        if not np.isfinite(params).all():
            raise ValueError(_NON_FINITE)
        fitted = network.with_params(params)
        self.coefs_, self.intercepts_ = ([a.copy() for a in arrays] for arrays in fitted[:2])
        return complaints

    def _hidden_widths(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        widths = list(sizes) if np.iterable(sizes) else [sizes]
        if any(width <= 0 for width in widths):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {widths}.")
        return [checks.whole(width, "each of hidden_layer_sizes") for width in widths]

    def _start(
        self, widths: list[int], output: str, dtype: np.dtype[Any], rng: np.random.RandomState
    ) -> None:
        for name in _RECORD:
            vars(self).pop(name, None)
        self.coefs_, self.intercepts_ = initial_weights(widths, self.activation, dtype, rng)
        self.out_activation_, self.t_ = output, 0

    def _hold_out(
        self, samples: Samples, strata: Array | None, rng: np.random.RandomState
    ) -> tuple[Samples, Callable[[Coefficients], float]]:
        """The samples to train on, and a network's score on the rest."""
        rows = np.arange(len(samples.y))
        kept, held = train_test_split(
            rows, test_size=self.validation_fraction, stratify=strata, random_state=rng
        )
        if len(held) < 2:
            raise ValueError(
                f"The validation set is too small. It has {len(held)} of {len(rows)} samples and "
                f"needs 2; raise validation_fraction, or pass more data."
            )
        validation = samples.take(held)

        def score(network: Coefficients) -> float:
            outputs = network.outputs(validation.x)
            finite = np.isfinite(outputs).all()
            return self._score_outputs(outputs, validation) if finite else np.nan

        return samples.take(kept), score


def _samples(network: Coefficients, x: Any, targets: Array, weight: Array | None) -> Samples:
    """In the network's dtype, and laid out so that no later call copies them."""
    dtype, n_outputs = network.dtype(), len(network.intercepts[-1])
    if targets.shape[1] != n_outputs:
        raise ValueError(
            f"y has {targets.shape[1]} outputs but the fitted network has {n_outputs}; "
            f"call fit with warm_start=False to start afresh"
        )
    if not issparse(x):
        x = np.ascontiguousarray(x, dtype)
    elif x.shape[0] * x.shape[1] * dtype.itemsize <= _DENSE_COPY_BYTES:
        x = x.astype(dtype, copy=False).toarray(order="C")
    else:
        x = x.tocsr().astype(dtype, copy=False)
    y = targets.argmax(axis=1) if network.output == "softmax" else targets.astype(dtype, order="C")
    return Samples(x, y, None if weight is None else np.ascontiguousarray(weight, dtype))
