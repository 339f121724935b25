"""The layers of a chain, or of all the members of an ensemble, in a file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodispatch._graph.node import REAL, require
from autodispatch._interop import limits
from autodispatch._interop.files import graphs
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._models.parts.layers import (
    ELU,
    Clip,
    Dense,
    Dropout,
    LayerNorm,
    Layers,
    LeakyReLU,
    Residual,
    Scale,
    Weighted,
    activation_of,
)
from autodispatch._programs.activations import Formula
from autodispatch._routes.places import Array

_WITH_CONSTANT: dict[str, type[LeakyReLU | ELU]] = {"leaky_relu": LeakyReLU, "elu": ELU}


class Members(NamedTuple):
    """`axes` is (n,) for an ensemble, whose tensors have that leading axis, and () for a chain."""

    axes: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return self.axes[0] if self.axes else 1

    def stacked(self, values: Sequence[Any]) -> Array:
        array = np.stack(np.broadcast_arrays(*values))
        return array if self.axes else array[0, ...]

    def settings(self, layers: Sequence[Any], *names: str) -> dict[str, Array]:
        """Those attributes of each member's layer, as float64 tensors."""
        return {name: self.stacked([getattr(layer, name) for layer in layers]) for name in names}

    def each(self, entry: Entry, name: str, dtype: str | None = None) -> Array:
        array = entry.tensor(name, dtype or self.dtype, (*self.axes, ...))
        return array if self.axes else array[None]


#: The trained arrays of each layer that has any, in order.
_Weights = Iterator[tuple[Array, Array | None]]


def _describe_weighted(
    layers: Sequence[Weighted], members: Members, weights: _Weights, first: str
) -> Fields:
    """The activation, and the tensors, of which the one before the bias is called `first`."""
    (activation, _), (w, b) = activation_of(layers[0]), next(weights)
    tensors = {first: w} if b is None else {first: w, "bias": b}
    if any(isinstance(each.activation, LeakyReLU | ELU) for each in layers):
        tensors["constant"] = members.stacked([activation_of(each)[1] for each in layers])
    if isinstance(activation, Formula):
        formula = {"name": activation.name, "graph": graphs.describe(activation.graph)}
        return {"formula": formula, TENSORS: tensors}
    return {"activation": activation, TENSORS: tensors}


def _read_activations(entry: Entry, members: Members) -> list[Any]:
    if "formula" in entry:
        return [_read_formula(entry.entry("formula"))] * members.size
    name = entry.text("activation")
    if name in _WITH_CONSTANT and entry.has_tensor("constant"):
        return [*map(_WITH_CONSTANT[name], members.each(entry, "constant", "float64"))]
    return [name] * members.size


def _read_formula(entry: Entry) -> Formula:
    graph = graphs.read(entry.entry("graph"), [], "float32")
    ends = [(shape, node.dtype) for node, shape in graph.results]
    is_fit = len(ends) == 1 and ends == [*graph.arguments] and ends[0][1] == REAL
    require(is_fit, "an activation has one argument and one result, of reals in one shape")
    return Formula(graph, entry.text("name"))


def _describe_dense(layers: Sequence[Dense], members: Members, weights: _Weights) -> Fields:
    layer, fields = layers[0], _describe_weighted(layers, members, weights, "weight")
    return {"n_in": layer.n_in, "n_out": layer.n_out, **fields, "bias": layer.bias}


def _read_dense(entry: Entry, members: Members) -> Layers:
    weights, has_bias = members.each(entry, "weight"), bool(entry["bias"])
    biases = members.each(entry, "bias") if has_bias else [None] * len(weights)
    return tuple(
        Dense(entry["n_in"], entry["n_out"], activation, has_bias).with_weights(w, b)
        for activation, w, b in zip(_read_activations(entry, members), weights, biases, strict=True)
    )


def _describe_norm(layers: Sequence[LayerNorm], members: Members, weights: _Weights) -> Fields:
    fields = _describe_weighted(layers, members, weights, "gain")
    return {"n": layers[0].n, **fields, TENSORS: fields[TENSORS] | members.settings(layers, "eps")}


def _read_norm(entry: Entry, members: Members) -> Layers:
    gains, biases = members.each(entry, "gain"), members.each(entry, "bias")
    settings = _read_activations(entry, members), members.each(entry, "eps", "float64")
    return tuple(
        LayerNorm(entry["n"], activation, eps).with_weights(gain, bias)
        for gain, bias, activation, eps in zip(gains, biases, *settings, strict=True)
    )


def _describe_residual(layers: Sequence[Residual], members: Members, weights: _Weights) -> Fields:
    return {"layers": describe([each.layers for each in layers], members, weights)}


def _read_residual(entry: Entry, members: Members) -> Layers:
    return tuple(Residual(*own) for own in read(entry, members))


def _describe_scale(layers: Sequence[Scale], members: Members, weights: _Weights) -> Fields:
    dtypes = [scale._rounds_to for scale in layers]
    tensors = members.settings(layers, "mul", "add")
    return {"rounds_to": dtypes, TENSORS: tensors} if any(dtypes) else {TENSORS: tensors}


def _read_scale(entry: Entry, members: Members) -> Layers:
    muls, adds = members.each(entry, "mul", "float64"), members.each(entry, "add", "float64")

    def is_right(names: Any) -> bool:
        is_list = isinstance(names, list) and len(names) == len(muls)
        return is_list and all(name in (None, "float32") for name in names)

    dtypes = [None] * len(muls)
    if "rounds_to" in entry:
        dtypes = entry.checked("rounds_to", is_right, '"float32" or null for each member')
    return tuple(map(Scale._rounding, muls, adds, dtypes))


class _LayerKind(NamedTuple):
    """Both functions deal with one layer of each member."""

    cls: type
    describe: Callable[[Any, Members, _Weights], Fields]
    read: Callable[[Entry, Members], Layers]


def _fixed(cls: type, *names: str) -> _LayerKind:
    """A layer that is made of just these settings."""
    return _LayerKind(
        cls,
        lambda layers, members, _: {TENSORS: members.settings(layers, *names)},
        lambda entry, members: tuple(map(cls, *(members.each(entry, n, "float64") for n in names))),
    )


#: Files keep these names for ever.
_LAYERS = {
    "LayerNorm": _LayerKind(LayerNorm, _describe_norm, _read_norm),
    "Residual": _LayerKind(Residual, _describe_residual, _read_residual),
    "Dropout": _fixed(Dropout, "p"),
    "Clip": _fixed(Clip, "low", "high"),
    "Dense": _LayerKind(Dense, _describe_dense, _read_dense),
    "Scale": _LayerKind(Scale, _describe_scale, _read_scale),
}


def describe(blueprints: Sequence[Layers], members: Members, weights: _Weights) -> list[Fields]:
    return [
        {"type": name, **kind.describe(layers, members, weights)}
        for layers in zip(*blueprints, strict=True)
        for name, kind in _LAYERS.items()
        if isinstance(layers[0], kind.cls)
    ]


def read(entry: Entry, members: Members) -> list[Layers]:
    """The layers of each member."""
    entries = entry.entries("layers", limits.MAX_LAYERS, "layers")
    entry.spend(len(entries) * members.size, limits.MAX_MEMBER_LAYERS, "layers in all its members")
    by_layer = [_LAYERS[each.word("type", _LAYERS)].read(each, members) for each in entries]
    return [*zip(*by_layer, strict=True)] or [()]
