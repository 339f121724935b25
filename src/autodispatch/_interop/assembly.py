"""Folds the steps that another library's model takes, in whatever order, into a chain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autodispatch._interop import limits
from autodispatch._models.nn.chain import Chain
from autodispatch._models.parts.layers import ELU, Activation, Clip, Dense, LeakyReLU, Scale
from autodispatch._models.parts.net import net_of
from autodispatch._routes.places import Array


class Affine(NamedTuple):
    """x * mul + add, each a number or one for each feature."""

    mul: Array
    add: Array

    def then(self, step: "Affine") -> "Affine":
        return Affine(self.mul * step.mul, self.add * step.mul + step.add)


class Linear(NamedTuple):
    """x W + b. An `incidental` one only picks or sums features, and joins a neighbour if it can."""

    w: Array
    b: Array | None = None
    incidental: bool = False
    is_frozen: bool = False

    def after(self, scaling: Affine) -> "Linear":
        """The step that gives the same from x once that is scaled, by factors other than 0."""
        w = self.w / scaling.mul[:, None]
        b = (0 if self.b is None else self.b) - scaling.add @ w
        return self._replace(w=w, b=b if b.any() else None)


Step = Affine | Linear | Clip | Activation
_UNCHANGED = Affine(np.float64(1), np.float64(0))


def batch_norm(mean: Array, variance: Array, epsilon: float, gain: Array, shift: Array) -> Affine:
    """(x - mean) / sqrt(variance + epsilon) * gain + shift."""
    mul = gain / np.sqrt(np.asarray(variance, np.float64) + epsilon)
    return Affine(mul, shift - mean * mul)


def activation_of(name: str, constant: float = 0.0) -> Activation:
    return LeakyReLU(constant) if name == "leaky_relu" else ELU(constant) if name == "elu" else name


def shortest(number: float, dtype: Any) -> float:
    """The shortest decimal that is the same number in this dtype: 0.1, not 0.10000000149."""
    return float(str(np.dtype(dtype).type(number)))


@dataclass
class _Layer:
    linear: Linear
    activation: Activation = "identity"


class _Assembly:
    """An affine step waits in `pending` until the next step shows where it belongs."""

    def __init__(self, n_in: int, dtype: np.dtype[Any], freezes_its_own: bool) -> None:
        self.width, self.dtype, self.freezes_its_own = n_in, dtype, freezes_its_own
        self.layers: list[_Layer | Scale | Clip] = []
        self.leading = self.pending = _UNCHANGED

    @property
    def open_layer(self) -> _Layer | None:
        """The last layer, if it has no activation yet."""
        last = self.layers[-1] if self.layers else None
        return last if isinstance(last, _Layer) and last.activation == "identity" else None

    def take(self, step: Step) -> None:
        if isinstance(step, Affine):
            self.pending = self.pending.then(step)
        elif isinstance(step, Linear):
            self.linear(step)
        elif isinstance(step, Clip):
            self.clip(step)
        elif step != "identity":
            if self.open_layer is None:
                limits.affordable((self.width, self.width))
                self.linear(Linear(np.eye(self.width), is_frozen=self.freezes_its_own))
            self.fold_back()
            if last := self.open_layer:
                last.activation = step

    def clip(self, step: Clip) -> None:
        """What scales its input stays as fixed as it is, unless a layer can take that in."""
        self.fold_back()
        waiting = self.settle()
        if not self.layers:
            self.leading = waiting
        elif waiting is not _UNCHANGED:
            self.layers.append(Scale(*waiting))
        self.layers.append(step)

    def linear(self, step: Linear) -> None:
        self.fold_back()
        waiting = self.settle()
        if not self.layers:
            self.leading = waiting
        elif waiting is not _UNCHANGED:
            mul, add = (np.broadcast_to(values, self.width) for values in waiting)
            step = step._replace(w=mul[:, None] * step.w, b=_plus(step.b, add @ step.w))
        if (last := self.open_layer) and (last.linear.incidental or step.incidental):
            w, b, incidental, _ = last.linear
            limits.affordable((len(w), step.w.shape[1]))
            b = step.b if b is None else _plus(step.b, b @ step.w)
            last.linear = Linear(w @ step.w, b, incidental and step.incidental)
        else:
            self.layers.append(_Layer(step))
            limits.at_most(len(self.layers), limits.MAX_LAYERS, "layers")
        self.width = step.w.shape[1]

    def fold_back(self) -> None:
        if (last := self.open_layer) and (waiting := self.settle()) is not _UNCHANGED:
            w, b, *_ = last.linear
            b = _plus(None if b is None else b * waiting.mul, waiting.add + np.zeros(self.width))
            last.linear = last.linear._replace(w=w * waiting.mul, b=b)
        if last and len(self.layers) == 1 and last.linear.incidental:
            self.lift_scaling(last)

    def lift_scaling(self, first: _Layer) -> None:
        """Move the scaling of features that were only picked from the input to the leading step.

        A shift that is left in a bias meets the input after that has been rounded.
        """
        w, b, *_ = first.linear
        if b is None or np.count_nonzero(w, axis=0).max() > 1:
            return
        is_picked, pick = w.any(axis=1), (w != 0).argmax(axis=1)
        mul = np.where(is_picked, w[np.arange(len(w)), pick], 1)
        scaling = Affine(mul, np.where(is_picked, b[pick], 0))
        self.leading, first.linear = self.leading.then(scaling), first.linear.after(scaling)

    def settle(self) -> Affine:
        """Take the pending step. A factor within rounding of 1, as in sqrt(2) / sqrt(2), is 1."""
        waiting, self.pending = self.pending, _UNCHANGED
        is_one = np.all(abs(waiting.mul - 1) <= 2 * float(np.finfo(self.dtype).eps))
        return _UNCHANGED if is_one and not np.any(waiting.add) else waiting

    def built(self, layer: _Layer | Scale | Clip) -> Dense | Scale | Clip:
        if not isinstance(layer, _Layer):
            return layer
        w, b, *_ = layer.linear
        activation = layer.activation
        if isinstance(activation, LeakyReLU):
            activation = LeakyReLU(shortest(activation.slope, self.dtype))
        elif isinstance(activation, ELU):
            activation = ELU(shortest(activation.alpha, self.dtype))
        return Dense(len(w), w.shape[1], activation, b is not None).with_weights(w, b)


def _plus(bias: Array | None, extra: Array) -> Array | None:
    if bias is None:
        return extra if extra.any() else None
    return bias + extra


def _leading_scale(step: Affine, input_dtype: Any) -> Scale:
    """Its centre, -add / mul, is the source's own to the last bit if that was a float32.

    A constant feature is often divided by a tiny epsilon, which would magnify that bit.
    """
    if np.dtype(input_dtype) != np.float32:
        return Scale(*step)
    mul, add = step
    centre = (-add / mul).astype(np.float32).astype(np.float64)
    is_source = np.isclose(centre * mul, -add, rtol=4 * np.finfo(np.float64).eps, atol=0)
    # (c mul) / mul misses c for one mul in ten, but never if c mul is exact: 24 bits times 29.
    fraction, exponent = np.frexp(mul)
    shorter = np.ldexp(np.round(np.ldexp(fraction, 29)), exponent - 29)
    mul = np.where(is_source & (centre * mul / mul != centre), shorter, mul)
    return Scale._rounding(mul, np.where(is_source, -centre * mul, add), "float32")


def assemble(n_in: int, steps: Sequence[Step], dtype: Any, input_dtype: Any = None) -> Chain:
    """The chain that takes these steps, whose arrays are float64 so that folding rounds once.

    An affine step at either end becomes a `Scale`, and elsewhere joins a neighbouring layer.
    An activation that follows no linear step gets a layer whose W is the identity, which is frozen
    if any step is.
    A leading `Scale` first rounds to `input_dtype`, which by default is `dtype`.
    """
    has_frozen = any(isinstance(step, Linear) and step.is_frozen for step in steps)
    assembly = _Assembly(n_in, np.dtype(dtype), has_frozen)
    with np.errstate(all="ignore"):
        for step in steps:
            assembly.take(step)
        if not any(isinstance(layer, _Layer) for layer in assembly.layers):
            raise ValueError("it has no dense layer")
        leading, trailing = assembly.leading, assembly.settle()
        first = [] if leading is _UNCHANGED else [_leading_scale(leading, input_dtype or dtype)]
        last = [] if trailing is _UNCHANGED else [Scale(*trailing)]
        chain = Chain(*first, *map(assembly.built, assembly.layers), *last, dtype=dtype, seed=0)
    # A Clip's bounds may be infinite.
    has_clip = any(isinstance(layer, Clip) for layer in assembly.layers)
    if not np.isfinite(chain.params if has_clip else net_of(chain).resident.on(None)).all():
        raise ValueError(f"some of its weights are not finite in {chain.dtype}")
    if has_frozen:
        layers = enumerate(assembly.layers, len(first))
        chain.frozen = [
            i for i, each in layers if isinstance(each, _Layer) and each.linear.is_frozen
        ]
    return chain
