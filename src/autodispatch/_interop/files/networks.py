"""Chains and ensembles in a file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodispatch._interop import limits
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.saving import Saving
from autodispatch._models.ensemble.ensemble import Ensemble
from autodispatch._models.nn.chain import Chain
from autodispatch._models.nn.network import Network
from autodispatch._models.parts.layers import (
    ELU,
    Dense,
    Layers,
    LeakyReLU,
    Scale,
    name_and_constant,
)
from autodispatch._models.parts.net import net_of
from autodispatch._routes.places import Array

DTYPES = "float32", "float64"
_WITH_CONSTANT: dict[str, type[LeakyReLU | ELU]] = {"leaky_relu": LeakyReLU, "elu": ELU}


class _Members(NamedTuple):
    """`axes` is (n,) for an ensemble, whose tensors have that leading axis, and () for a chain."""

    axes: tuple[int, ...]
    dtype: str

    def stacked(self, values: Sequence[Any]) -> Array:
        array = np.stack(np.broadcast_arrays(*values))
        return array if self.axes else array[0, ...]

    def each(self, entry: Entry, name: str, dtype: str | None = None) -> Array:
        array = entry.tensor(name, dtype or self.dtype, (*self.axes, ...))
        return array if self.axes else array[None]


#: The trained arrays of each layer that has any, in order.
_Weights = Iterator[tuple[Array, Array | None]]


def _describe_dense(layers: Sequence[Dense], members: _Members, weights: _Weights) -> Fields:
    layer, (w, b) = layers[0], next(weights)
    tensors = {"weight": w} if b is None else {"weight": w, "bias": b}
    if not all(isinstance(each.activation, str) for each in layers):
        tensors["constant"] = members.stacked([name_and_constant(d.activation)[1] for d in layers])
    return {
        "n_in": layer.n_in,
        "n_out": layer.n_out,
        "activation": name_and_constant(layer.activation)[0],
        "bias": layer.bias,
        TENSORS: tensors,
    }


def _read_dense(entry: Entry, members: _Members) -> Layers:
    weights, has_bias = members.each(entry, "weight"), bool(entry["bias"])
    biases = members.each(entry, "bias") if has_bias else [None] * len(weights)
    activations: list[Any] = [entry.text("activation")] * len(weights)
    if activations[0] in _WITH_CONSTANT and entry.has_tensor("constant"):
        constants = members.each(entry, "constant", "float64")
        activations = [*map(_WITH_CONSTANT[activations[0]], constants)]
    return tuple(
        Dense(entry["n_in"], entry["n_out"], activation, has_bias).with_weights(w, b)
        for activation, w, b in zip(activations, weights, biases, strict=True)
    )


def _describe_scale(layers: Sequence[Scale], members: _Members, weights: _Weights) -> Fields:
    dtypes = [scale._rounds_to for scale in layers]
    tensors = {key: members.stacked([getattr(s, key) for s in layers]) for key in ("mul", "add")}
    return {"rounds_to": dtypes, TENSORS: tensors} if any(dtypes) else {TENSORS: tensors}


def _read_scale(entry: Entry, members: _Members) -> Layers:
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
    describe: Callable[[Any, _Members, _Weights], Fields]
    read: Callable[[Entry, _Members], Layers]


_LAYERS = {
    "Dense": _LayerKind(Dense, _describe_dense, _read_dense),
    "Scale": _LayerKind(Scale, _describe_scale, _read_scale),
}


def _describe_layers(
    blueprints: Sequence[Layers], members: _Members, weights: _Weights
) -> list[Fields]:
    return [
        {"type": name, **kind.describe(layers, members, weights)}
        for layers in zip(*blueprints, strict=True)
        for name, kind in _LAYERS.items()
        if isinstance(layers[0], kind.cls)
    ]


def _read_layers(entry: Entry, members: _Members) -> list[Layers]:
    """The layers of each member."""
    entries = entry.entries("layers", limits.MAX_LAYERS, "layers")
    n_members = members.axes[0] if members.axes else 1
    entry.spend(len(entries) * n_members, limits.MAX_MEMBER_LAYERS, "layers in all its members")
    by_layer = [_LAYERS[each.word("type", _LAYERS)].read(each, members) for each in entries]
    return [*zip(*by_layer, strict=True)] or [()]


def describe(network: Network, saving: Saving) -> Fields:
    net = net_of(network)
    members, weights = _Members(net.members, net.dtype.name), saving.params(network)
    layers = _describe_layers(net.blueprints, members, iter(network.unflatten(weights)))
    fields: Fields = {"dtype": net.dtype.name, "layers": layers}
    if net.columns is not None:
        fields["columns"] = net.columns
    if net.members:
        fields["ensemble"] = {"members": net.members[0], "diverged": net.diverged}
    return fields


def read(entry: Entry) -> Chain | Ensemble:
    ensemble = entry.entry("ensemble") if "ensemble" in entry else None
    axes = () if ensemble is None else (ensemble.whole("members", 1),)
    members = _Members(axes, entry.word("dtype", DTYPES))
    chains = [Chain(*own, dtype=members.dtype, seed=0) for own in _read_layers(entry, members)]
    network = chains[0] if ensemble is None else Ensemble(chains)
    net = net_of(network)
    if ensemble is not None:
        net.diverged = tuple(sorted(set(ensemble.wholes("diverged", 0, len(chains)))))
    if "columns" in entry:
        net.columns = tuple(entry.texts("columns"))
        if len(net.columns) != net.structure.n_in:
            raise ValueError(
                f"its columns are {limits.quoted(net.columns)}, not a name for each of "
                f"{net.structure.n_in} features"
            )
    return network
