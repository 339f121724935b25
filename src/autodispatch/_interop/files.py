"""Models and optimizers as safetensors files. docs/files.md gives the format."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodispatch._interop import archive, limits
from autodispatch._interop.archive import Tensors
from autodispatch._interop.limits import FilePath, quoted
from autodispatch._models.ensemble.ensemble import Ensemble
from autodispatch._models.nn.chain import Chain
from autodispatch._models.nn.network import Network
from autodispatch._models.ode.model import NeuralODE
from autodispatch._models.parts.layers import (
    ELU,
    Dense,
    Layers,
    LeakyReLU,
    Scale,
    name_and_constant,
)
from autodispatch._models.parts.model import trainee_of
from autodispatch._models.parts.net import Net, net_of
from autodispatch._models.train.optimizers import (
    SGD,
    Adam,
    AdamW,
    Optimizer,
    updater_of,
    without_state,
)
from autodispatch._routes.places import Array

Model = Chain | Ensemble | NeuralODE

_ODE_OPTIONS = ("solver", "rtol", "atol", "dt", "max_steps", "time_input")
_WITH_CONSTANT: dict[str, type[LeakyReLU | ELU]] = {"leaky_relu": LeakyReLU, "elu": ELU}
#: Each with its default hyperparameters.
_OPTIMIZERS: dict[str, Callable[[], Optimizer]] = {
    "SGD": lambda: SGD(0),
    "Adam": Adam,
    "AdamW": AdamW,
}


def save_model(model: Any, path: FilePath, optimizer: Optimizer | None = None) -> None:
    """Write the model, and the optimizer with its state, or leave `path` as it was."""
    network, state = _snapshot(model.net if isinstance(model, NeuralODE) else model, optimizer)
    net, tensors = net_of(network), _layer_tensors(network)
    description: dict[str, Any] = {
        "dtype": net.dtype.name,
        "layers": [_describe(layers) for layers in zip(*net.blueprints, strict=True)],
    }
    if net.columns is not None:
        description["columns"] = net.columns
    if net.members:
        description["ensemble"] = {"members": net.members[0], "diverged": net.diverged}
    if isinstance(model, NeuralODE):
        model._task()  # Refuses options that have been assigned into disagreement.
        description["ode"] = {name: getattr(model, name) for name in _ODE_OPTIONS}
    if state is not None:
        description["optimizer"] = {"type": type(optimizer).__name__, **state["hyperparameters"]}
        if state["state"] is not None:
            _, tensors["optimizer.moments"], tensors["optimizer.steps"] = state["state"]
    with _naming("cannot save to", path):
        _check_counts(len(net.blueprints[0]), len(net.blueprints))
        archive.write(path, json.dumps(description, default=np.ndarray.tolist), tensors)


def load(path: FilePath) -> Model:
    """The `Chain`, `Ensemble` or `NeuralODE` that `save` wrote. Nothing in the file is run."""
    return _read(path)[0]


def load_optimizer(path: FilePath) -> Optimizer:
    """The optimizer saved with a model. It binds to the first model of that structure."""
    optimizer = _read(path)[1]
    if optimizer is None:
        raise ValueError(
            f"{os.fspath(path)} holds no optimizer; write one with model.save(path, optimizer)"
        )
    return optimizer


@contextmanager
def _naming(failure: str, path: FilePath) -> Iterator[None]:
    name = os.fspath(path)
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{failure} {name}: {error}") from None


def _snapshot(net: Network, optimizer: Optimizer | None) -> tuple[Network, dict[str, Any] | None]:
    """The weights and the optimizer's state after one same step, even while a thread trains."""
    if optimizer is None:
        return net.copy(), None
    updater, trainee = updater_of(optimizer), trainee_of(net)
    if type(optimizer) not in (SGD, Adam, AdamW):
        raise TypeError(f"only SGD, Adam and AdamW can be saved, not {optimizer!r}; pickle it")
    while True:
        frozen, state = net.copy(), updater.state
        if trainee_of(frozen).snapshot() == trainee.snapshot():
            break
    updater.state_for(trainee)  # Refuses another model's optimizer.
    twin = without_state(optimizer)
    updater_of(twin).state = state
    return frozen, twin.__getstate__()


def _describe(layers: Sequence[Any]) -> dict[str, Any]:
    """One layer of each member."""
    if isinstance(layer := layers[0], Scale):
        dtypes = [scale._rounds_to for scale in layers]
        return {"type": "Scale", "rounds_to": dtypes} if any(dtypes) else {"type": "Scale"}
    return {
        "type": "Dense",
        "n_in": layer.n_in,
        "n_out": layer.n_out,
        "activation": name_and_constant(layer.activation)[0],
        "bias": layer.bias,
    }


def _layer_tensors(network: Network) -> Tensors:
    net = net_of(network)

    def stacked(values: Sequence[Any]) -> Array:
        array = np.stack(np.broadcast_arrays(*values))
        return array if net.members else array[0, ...]

    tensors: Tensors = {}
    weights = iter(network.unflatten(network.params))
    layers: Sequence[Any]  # One from each member.
    for index, layers in enumerate(zip(*net.blueprints, strict=True)):
        if isinstance(layers[0], Scale):
            parts = {key: stacked([getattr(s, key) for s in layers]) for key in ("mul", "add")}
        else:
            parts = dict(zip(("weight", "bias"), next(weights), strict=True))
            if not all(isinstance(layer.activation, str) for layer in layers):
                parts["constant"] = stacked([name_and_constant(d.activation)[1] for d in layers])
        tensors |= {f"layers.{index}.{key}": a for key, a in parts.items() if a is not None}
    return tensors


def _check_counts(n_layers: int, n_members: int) -> None:
    limits.at_most(n_layers, limits.MAX_LAYERS, "layers")
    limits.at_most(n_layers * n_members, limits.MAX_MEMBER_LAYERS, "layers in all its members")


def _read(path: FilePath) -> tuple[Model, Optimizer | None]:
    with _naming("cannot load", path):
        text, tensors = archive.read(path)
        try:
            description = json.loads(text)
            net = _network(description, tensors)
            if "columns" in description:
                net_of(net).columns = _columns(description["columns"], net_of(net).structure.n_in)
            optimizer = _optimizer(description.get("optimizer"), tensors, net_of(net))
            if tensors:
                raise ValueError(f"its tensor {quoted(min(tensors))} belongs to no layer")
            if "ode" not in description:
                return net, optimizer
            options = {name: description["ode"][name] for name in _ODE_OPTIONS}
            return NeuralODE(net, **options), optimizer  # type: ignore[arg-type]
        except (LookupError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"its description is malformed: {quoted(error)}") from None


def _take(tensors: Tensors, name: str, dtype: Any, leading: tuple[int, ...]) -> Array:
    """Remove a tensor, whose shape must begin with `leading`."""
    if (array := tensors.pop(name, None)) is None:
        raise ValueError(f"it lacks the tensor {name}")
    if array.dtype.name != dtype or array.shape[: len(leading)] != leading:
        raise ValueError(
            f"its tensor {name} is {array.dtype} {array.shape}, where its description calls for "
            f"{quoted(dtype)} with leading axes {quoted(leading)}"
        )
    return array


def _network(description: dict[str, Any], tensors: Tensors) -> Chain | Ensemble:
    entries, dtype = description["layers"], description["dtype"]
    ensemble = description.get("ensemble")
    n_members = 1 if ensemble is None else int(ensemble["members"])
    _check_counts(len(entries), n_members)
    members = () if ensemble is None else (n_members,)
    by_layer = [
        _layers(entry, f"layers.{index}", tensors, dtype, members)
        for index, entry in enumerate(entries)
    ]
    chains = [Chain(*layers, dtype=dtype, seed=0) for layers in zip(*by_layer, strict=True)]
    if ensemble is None:
        return chains[0]
    net, diverged = Ensemble(chains), ensemble["diverged"]
    if not all(type(member) is int and 0 <= member < n_members for member in diverged):
        raise ValueError(f"it lists {quoted(diverged)} as diverged, among {n_members} members")
    net_of(net).diverged = tuple(sorted(set(diverged)))
    return net


def _columns(names: Any, n_in: int) -> tuple[str, ...]:
    if not isinstance(names, list) or [type(name) for name in names] != [str] * n_in:
        raise ValueError(f"its columns are {quoted(names)}, not a name for each of {n_in} features")
    return tuple(names)


def _layers(
    entry: dict[str, Any], prefix: str, tensors: Tensors, dtype: str, members: tuple[int, ...]
) -> Layers:
    """One layer of each member."""

    def each(key: str, dtype: str) -> Array:
        array = _take(tensors, f"{prefix}.{key}", dtype, members)
        return array if members else array[None]

    if entry["type"] == "Scale":
        muls, adds = each("mul", "float64"), each("add", "float64")
        dtypes = entry.get("rounds_to", [None] * len(muls))
        is_list = isinstance(dtypes, list) and len(dtypes) == len(muls)
        if not is_list or not all(name in (None, "float32") for name in dtypes):
            raise ValueError(
                f'{prefix} rounds to {quoted(dtypes)}, not to "float32" or null for each member'
            )
        return tuple(map(Scale._rounding, muls, adds, dtypes))
    if entry["type"] != "Dense":
        raise ValueError(f"{prefix} has the unknown type {quoted(entry['type'])}")
    weights = each("weight", dtype)
    biases = each("bias", dtype) if entry["bias"] else [None] * len(weights)
    activations = [entry["activation"]] * len(weights)
    if f"{prefix}.constant" in tensors:
        activations = list(map(_WITH_CONSTANT[entry["activation"]], each("constant", "float64")))
    return tuple(
        Dense(entry["n_in"], entry["n_out"], activation, entry["bias"]).with_weights(w, b)
        for activation, w, b in zip(activations, weights, biases, strict=True)
    )


def _optimizer(entry: dict[str, Any] | None, tensors: Tensors, net: Net) -> Optimizer | None:
    if entry is None:
        return None
    optimizer = _OPTIMIZERS[entry["type"]]()
    hyperparameters = {name: entry[name] for name in updater_of(optimizer).hyperparameters}
    state = None
    if "optimizer.steps" in tensors:
        n_members = len(net.blueprints)
        shape = n_members, updater_of(optimizer).rule.n_moments * net.structure.n_params
        moments = _take(tensors, "optimizer.moments", net.dtype.name, shape)
        steps = _take(tensors, "optimizer.steps", "int64", (n_members,))
        if moments.ndim != 2 or steps.ndim != 1 or steps.min() < 0:
            raise ValueError("its optimizer's state does not fit its model")
        state = net.signature, moments, steps
    optimizer.__setstate__({"hyperparameters": hyperparameters, "state": state})
    return optimizer
