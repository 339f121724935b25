"""A chain of dense layers."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings
from autodispatch._models import checks, training
from autodispatch._models.layers import (
    Activation,
    Dense,
    Layers,
    Scale,
    initial_weights,
    structure_of,
    without_weights,
)
from autodispatch._models.lbfgs import LBFGS
from autodispatch._models.monitor import Callback, History
from autodispatch._models.network import Weights
from autodispatch._models.optimizers import Optimizer
from autodispatch._models.penalty import Penalty
from autodispatch._models.stepping import step
from autodispatch._models.trainable import Trainable
from autodispatch._routes.places import Array
from autodispatch._spec.tasks import Evaluate, Gradient


class Chain(Trainable):
    """`Dense` layers, with at most a `Scale` at each end.

    Layers that carry no weights get Glorot-uniform ones from `seed`, and zero biases. Results
    follow `x`: NumPy arrays and float losses for host input, CuPy arrays for GPU input.
    """

    def __init__(self, *layers: Dense | Scale, dtype: Any = "float32", seed: Any = None) -> None:
        structure = structure_of(layers, checks.float_dtype(dtype).name)
        self._adopt(structure, [without_weights(layers)], initial_weights(layers, structure, seed))

    def __repr__(self) -> str:
        return f"Chain({self._structure}, {self._dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._blueprints[0], self._dtype.name, np.array(self.params), type(self)
        return rebuild, arguments, self.__getstate__()

    @property
    def weights(self) -> Weights:
        """A read-only snapshot of each Dense layer's (W, b). Assign to it to change them."""
        return self.unflatten(self.params)

    @weights.setter
    def weights(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        layers = self._carrying(pairs)
        self.params = initial_weights(layers, self._structure, 0)[: self._structure.n_params]

    @property
    def layers(self) -> Layers:
        """The layers, each with a copy of its weights, from which to build another chain."""
        return self._carrying(self.weights)

    def _carrying(self, pairs: Sequence[tuple[Any, Any]]) -> Layers:
        n_dense = len(self._structure.layers)
        pairs = list(pairs)
        if len(pairs) != n_dense or not all(
            isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs
        ):
            raise ValueError(
                f"weights has {len(pairs)} items; give a pair (W, b) for each of the "
                f"{n_dense} Dense layers"
            )
        return tuple(
            layer.with_weights(*pairs.pop(0)) if isinstance(layer, Dense) else layer
            for layer in self._blueprints[0]
        )

    def __call__(self, x: Any, out: Any = None) -> Array:
        """(..., n_in) -> (..., n_out), into `out` if it is given."""
        # `_shortcut`, spelt out: one more Python frame would show.
        done = self._shortcuts.enter(False, current_settings(), self._weights.host, x, out)
        if done is None:
            return self._forward(x, out, False)
        return done[0] if out is None else out

    def loss(
        self,
        x: Any,
        y: Any,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
    ) -> Any:
        """The value that `value_and_grad` gives, alone."""
        return self._evaluate(Evaluate, False, x, y, weight, loss, penalty)[0]

    def value_and_grad(
        self,
        x: Any,
        y: Any,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
    ) -> tuple[Any, Array]:
        """The mean loss plus any penalty, and its gradient in the layout of `params`.

        `loss` is "mse", "mae", "huber", "bce" or "cross_entropy". `weight` multiplies each term
        and leaves the divisor alone; a target of weight 0 is ignored, even if it is NaN.
        """
        done = self._shortcuts.enter(
            Gradient, current_settings(), self._weights.host, False, x, y, weight, loss, penalty
        )
        if done is not None:
            return done
        return self._objective(Gradient, *self._bind(x, y, loss, weight, penalty, False), penalty)

    def vjp(self, x: Any, cotangent: Any, *, wrt: str = "both") -> tuple[Array, Array]:
        """(dx, dparams) of sum(cotangent * self(x)). `wrt="x"` or "params" leaves one None."""
        return self._vjp(x, cotangent, wrt, False)

    def jacobian(self, x: Any) -> Array:
        """(..., n_in) -> (..., n_out, n_in)."""
        return self._jacobian(x, False)

    def step(
        self,
        x: Any,
        y: Any,
        optimizer: Optimizer,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
    ) -> Any:
        """One fused update on this batch. Returns the loss before it."""
        return step(self, optimizer, False, x, y, weight, loss, penalty)

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        optimizer: Optimizer | LBFGS | None = None,
        epochs: int = 100,
        batch_size: int | str | None = "auto",
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        validation: tuple[Any, ...] | None = None,
        patience: int | None = None,
        callback: Callback | None = None,
        progress: bool | None = None,
    ) -> History:
        """Train, by default with Adam on batches of up to 200 rows. None is the full batch.

        With `validation=(x, y)` and `patience`, the fit stops after that many epochs without a
        new best, and restores the best weights. `callback(epoch, loss)` stops it by returning
        True. `progress=None` shows a bar on a terminal once the fit has run a second.
        """
        x, validation, names = self._by_name(x, validation)
        layout, operands = self._bind(x, y, loss, weight, penalty, False)
        layout.doubt_targets(operands)
        with self._learning(names):
            return training.fit(
                self,
                layout,
                operands,
                optimizer=optimizer,
                epochs=epochs,
                batch_size=batch_size,
                shuffle=shuffle,
                seed=seed,
                validation=self._bind_validation(validation, loss, False),
                patience=patience,
                callback=callback,
                progress=progress,
            )

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the chain as an ONNX model with a free batch axis."""
        from autodispatch._interop.onnx_export import to_onnx

        to_onnx(self, path)


def rebuild(layers: Layers, dtype: str, params: Array, kind: type[Chain] = Chain) -> Chain:
    """A chain from plain data. Pickles name this function, so it must stay where it is."""
    chain = object.__new__(kind)  # A subclass's constructor may take anything.
    Chain.__init__(chain, *layers, dtype=dtype, seed=0)
    chain._weights = Resident(chain._vector(params))
    return chain


def mlp(
    widths: Sequence[int],
    activation: Activation = "relu",
    *,
    output: Activation = "identity",
    dtype: Any = "float32",
    seed: Any = None,
) -> Chain:
    """A chain through `widths`, from the input's to the output's, with one hidden activation."""
    if np.ndim(widths) != 1 or len(widths) < 2:
        raise ValueError(f"widths is {widths!r}; list at least the input's and the output's")
    Dense(1, 1, activation)  # A misspelt activation is an error even with no hidden layer.
    activations = [*[activation] * (len(widths) - 2), output]
    layers = (Dense(widths[i], widths[i + 1], each) for i, each in enumerate(activations))
    return Chain(*layers, dtype=dtype, seed=seed)
