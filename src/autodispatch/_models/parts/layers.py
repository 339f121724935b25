"""The parts that a chain is described by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from autodispatch._models.inputs import checks
from autodispatch._models.parts.centring import centred
from autodispatch._programs.activations import ACTIVATIONS, SOFTMAX
from autodispatch._programs.structure import Layer, Structure
from autodispatch._routes.places import Array


@dataclass(frozen=True)
class LeakyReLU:
    """z where z > 0, else slope * z."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", checks.number(self.slope, "slope", -math.inf))


@dataclass(frozen=True)
class ELU:
    """z where z > 0, else alpha * (exp(z) - 1)."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.number(self.alpha, "alpha", -math.inf))


Activation = str | LeakyReLU | ELU


def name_and_constant(activation: Activation) -> tuple[str, float | None]:
    match activation:
        case LeakyReLU(slope):
            return "leaky_relu", slope
        case ELU(alpha):
            return "elu", alpha
    name = checks.one_of(activation, "activation", [*ACTIVATIONS, SOFTMAX])
    return name, None if name == SOFTMAX else ACTIVATIONS[name]


@dataclass(frozen=True)
class Dense:
    """activation(x W + b). `weights` is a read-only (W, b), or None until a chain draws them."""

    n_in: int
    n_out: int
    activation: Activation = "identity"
    bias: bool = True
    weights: tuple[Array, Array | None] | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name in ("n_in", "n_out"):
            object.__setattr__(self, name, checks.whole(getattr(self, name), name))
        name_and_constant(self.activation)
        if not isinstance(self.bias, bool | np.bool_):
            raise TypeError(f"bias must be True or False, not {self.bias!r}; see with_weights()")
        object.__setattr__(self, "bias", bool(self.bias))

    def with_weights(self, w: Any, b: Any = None) -> "Dense":
        """This layer with a copy of W, of shape (n_in, n_out), and of b if it has a bias."""
        arrays = [None if a is None else _snapshot(a, name) for a, name in ((w, "W"), (b, "b"))]
        found = tuple(None if array is None else array.shape for array in arrays)
        wanted = (self.n_in, self.n_out), (self.n_out,) if self.bias else None
        if found != wanted:
            raise ValueError(f"{self} takes W and b of shapes {wanted}, not {found}")
        layer = replace(self)
        object.__setattr__(layer, "weights", tuple(arrays))
        return layer


def _snapshot(value: Any, name: str) -> Array:
    array = checks.real_array(value, name)
    dtype = array.dtype if array.dtype == np.float32 else checks.FLOAT64
    return checks.read_only(checks.host_floats(array, dtype, name))


@dataclass(frozen=True, eq=False)
class Scale:
    """x * mul + add, fixed, as a chain's first or last layer. Each is a number or one a feature."""

    mul: Any = 1.0
    add: Any = 0.0
    #: The type to which an imported model's source rounds its input, before it scales that.
    _rounds_to: str | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("mul", "add"):
            values = checks.host_floats(getattr(self, name), checks.FLOAT64, name)
            if values.ndim > 1 or not np.isfinite(values).all():
                raise ValueError(f"{name} must be a finite number or vector of them, not {values}")
            object.__setattr__(self, name, checks.read_only(values))

    @classmethod
    def _rounding(cls, mul: Any, add: Any, dtype: str | None) -> "Scale":
        """A scale that, as a chain's first layer, first rounds its input to "float32"."""
        scale = cls(mul, add)
        if dtype is not None:
            object.__setattr__(scale, "_rounds_to", checks.one_of(dtype, "rounding", ["float32"]))
        return scale

    def values(self, width: int) -> Array:
        """`mul` and `add` as the rows of a float64 array."""
        if not {self.mul.size, self.add.size} <= {1, width}:
            raise ValueError(
                f"a Scale has {self.mul.size} mul and {self.add.size} add values but meets "
                f"{width} features; give one for each, or one for all"
            )
        return np.stack([np.broadcast_to(values, width) for values in (self.mul, self.add)])


Layers = tuple[Dense | Scale, ...]


def structure_of(layers: Sequence[Any], dtype: str) -> Structure:
    """Check that the layers make a chain."""
    for index, layer in enumerate(layers):
        if not isinstance(layer, Dense | Scale):
            raise TypeError(
                f"layer {index} is {layer!r}; pass Dense and Scale layers as separate arguments"
            )
        if isinstance(layer, Scale) and 0 < index < len(layers) - 1:
            raise ValueError(
                f"layer {index} is a Scale, which can only be first or last; "
                f"merge it with its neighbour"
            )
    dense = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, Dense)]
    if not dense:
        raise ValueError("a chain needs at least one Dense layer")
    for (index, layer), (_, following) in pairwise(dense):
        if layer.n_out != following.n_in:
            raise ValueError(
                f"layer {index} gives {layer.n_out} features but layer {index + 1} takes "
                f"{following.n_in}; make them equal"
            )
        if layer.activation == SOFTMAX:
            raise ValueError(f"layer {index} has softmax, which only the last Dense can; move it")
    return Structure(
        tuple(Layer(d.n_in, d.n_out, name_and_constant(d.activation)[0], d.bias) for _, d in dense),
        dtype,
        scales_input=isinstance(layers[0], Scale),
        scales_output=isinstance(layers[-1], Scale),
    )


def initial_weights(layers: Layers, structure: Structure, seed: Any) -> Array:
    """The chain's vector: each layer's own weights or Glorot-uniform ones, then the constants."""
    vector = np.zeros(structure.n_weights, structure.dtype)
    dense = [layer for layer in layers if isinstance(layer, Dense)]
    rng = np.random.default_rng(seed)
    for layer, matrix in zip(dense, structure.matrices, strict=True):
        limit = math.sqrt(6 / (layer.n_in + layer.n_out))
        w, b = layer.weights or (rng.uniform(-limit, limit, (layer.n_in, layer.n_out)), None)
        vector[matrix.start : matrix.bias_start] = w.ravel()
        vector[matrix.bias_start : matrix.stop] = 0 if b is None else b
    constants = structure.constants
    for owner, place in constants.items():
        if isinstance(owner, int):
            vector[place] = name_and_constant(dense[owner].activation)[1]
    if isinstance(first := layers[0], Scale):
        mul, add = first.values(structure.n_in)
        vector[constants["input"]] = centred(mul, add, structure.dtype).ravel()
        vector[constants["rounds"]] = first._rounds_to is not None
    if isinstance(last := layers[-1], Scale):
        vector[constants["output"]] = last.values(structure.n_out).ravel()
    return vector


def without_weights(layers: Sequence[Dense | Scale]) -> Layers:
    return tuple(replace(layer) if isinstance(layer, Dense) else layer for layer in layers)
