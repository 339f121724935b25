"""An estimator's weights as a chain.

`coefs_` and `intercepts_` are the only copy that outlives a call, so a user may change them.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from autodispatch._models.nn.chain import Chain, chain_of
from autodispatch._models.parts.blueprints import structure_of
from autodispatch._models.parts.layers import Dense, Layers
from autodispatch._models.parts.net import Net
from autodispatch._models.train.penalty import Penalty
from autodispatch._programs.structure import Structure
from autodispatch._routes.places import Array

#: Where a chain's name differs. No chain ends in exp, so `outputs` applies that one.
_ACTIVATIONS = {"logistic": "sigmoid", "exp": "identity"}


class Coefficients(NamedTuple):
    """Activations have scikit-learn's names."""

    coefs: Sequence[Array]
    intercepts: Sequence[Array]
    activation: str
    output: str

    @staticmethod
    def of(estimator: Any) -> "Coefficients":
        coefs = [np.asarray(w) for w in estimator.coefs_]
        intercepts = [np.asarray(b) for b in estimator.intercepts_]
        shapes = [w.shape for w in coefs], [b.shape for b in intercepts]
        widths = [estimator.n_features_in_, *(b.size for b in intercepts)]
        if not coefs or shapes != (list(pairwise(widths)), [(n,) for n in widths[1:]]):
            raise ValueError(
                f"coefs_ and intercepts_ have shapes {shapes[0]} and {shapes[1]}; give each layer "
                f"(n_in, n_out) and (n_out,), starting from n_in = {widths[0]}"
            )
        return Coefficients(coefs, intercepts, estimator.activation, estimator.out_activation_)

    def with_params(self, params: Array) -> "Coefficients":
        """With views of `params`, which has the layout of a chain's."""
        views, start = [], 0
        for array in self._arrays():
            views.append(params[start : start + array.size].reshape(array.shape))
            start += array.size
        return self._replace(coefs=views[0::2], intercepts=views[1::2])

    def _arrays(self) -> list[Array]:
        return [array for pair in zip(self.coefs, self.intercepts, strict=True) for array in pair]

    def dtype(self, *others: Any) -> np.dtype[Any]:
        single = np.result_type(*self.coefs, *others) == np.float32
        return np.dtype(np.float32 if single else np.float64)

    def chain(self, dtype: np.dtype[Any], *, logits: bool = True) -> Chain:
        """With `logits`, it ends before the output activation."""
        widths = len(self.coefs[0]), *map(len, self.intercepts)
        output = "identity" if logits else self.output
        structure, layers = _blueprint(widths, self.activation, output, dtype)
        # The constructor would check and draw every layer anew.
        vector = np.concatenate(self._arrays(), axis=None).astype(dtype, copy=False)
        return chain_of(Net(structure, [layers], vector))

    def after_first_product(self, x: Any) -> tuple["Coefficients", Array]:
        """A network that gives the same from x W, and x W: how sparse rows enter a chain."""
        first, *rest = self.coefs
        identity = np.eye(first.shape[1], dtype=first.dtype)
        return self._replace(coefs=[identity, *rest]), x @ first

    def outputs(self, x: Any) -> Array:
        network, x = self.after_first_product(x) if issparse(x) else (self, x)
        y = network.chain(self.dtype(x), logits=False)(x)
        return np.exp(y, out=y) if self.output == "exp" else y


@lru_cache(maxsize=256)
def _blueprint(
    widths: tuple[int, ...], activation: str, output: str, dtype: np.dtype[Any]
) -> tuple[Structure, Layers]:
    names = [*[activation] * (len(widths) - 2), output]
    layers = tuple(
        Dense(n_in, n_out, _ACTIVATIONS.get(name, name))
        for (n_in, n_out), name in zip(pairwise(widths), names, strict=True)
    )
    return structure_of(layers, dtype.name), layers


def initial_weights(
    widths: Sequence[int], activation: str, dtype: np.dtype[Any], rng: np.random.RandomState
) -> tuple[list[Array], list[Array]]:
    """Glorot-uniform coefficients and intercepts, in the order that scikit-learn draws them."""
    gain = 2 if activation == "logistic" else 6
    drawn = []
    for shape in pairwise(widths):
        limit = np.sqrt(gain / sum(shape))
        drawn += [rng.uniform(-limit, limit, size).astype(dtype) for size in (shape, shape[1:])]
    return drawn[0::2], drawn[1::2]


class Samples(NamedTuple):
    """`x` is dense or CSR. `y` is (rows, outputs), or (rows,) class numbers under a softmax."""

    x: Any
    y: Array
    weight: Array | None

    def take(self, rows: Array) -> "Samples":
        return Samples(
            self.x[rows], self.y[rows], None if self.weight is None else self.weight[rows]
        )

    def arguments(self, net: Net, output: str, penalty: Penalty | None = None) -> tuple[Any, ...]:
        """Dense samples, for the loss that goes with an output activation."""
        return False, *self, output, penalty, net
