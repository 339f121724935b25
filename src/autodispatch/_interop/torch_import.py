"""A PyTorch `Sequential` as a chain."""

from collections.abc import Iterator
from copy import deepcopy
from inspect import unwrap
from typing import Any

import numpy as np

from autodispatch._graph.pointwise import SOFTPLUS_LINEAR_FROM
from autodispatch._interop.assembly import Affine, Linear, Step, assemble, batch_norm
from autodispatch._models.nn.chain import Chain
from autodispatch._models.parts.layers import ELU, LeakyReLU
from autodispatch._routes.places import Array

_PLAIN = {
    "Identity": "identity",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
    "Tanh": "tanh",
}
_OTHERS = (
    "AlphaDropout",
    "BatchNorm1d",
    "Dropout",
    "ELU",
    "Flatten",
    "GELU",
    "LeakyReLU",
    "Linear",
    "PReLU",
    "Softmax",
    "Softplus",
)
#: What a call of a module passes through.
_CALL_PATH = ("__call__", "_call_impl", "forward")


def from_torch(module: Any) -> Chain:
    """A chain with a copy of the weights of a `Linear`, or of nested `Sequential`s.

    It takes rows of features. A layer that it cannot match exactly is refused by name.
    The module is left as it was.
    """
    import torch

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters()}
    steps: list[Step] = []
    widths: list[int] = []
    for name, layer in _leaves(module, "module"):
        try:
            new = _steps(layer, is_first=not widths)
            if "softmax" in steps and new != ["identity"]:
                raise ValueError("it follows a Softmax, which a chain can only end with")
            widths += _widths(new, widths[-1] if widths else None)
        except ValueError as error:
            raise ValueError(f"cannot convert {name} ({type(layer).__name__}): {error}") from None
        steps += new
    try:
        if not any(isinstance(step, Linear) for step in steps):
            raise ValueError("it has no Linear layer")
        if dtypes not in ({"float32"}, {"float64"}):
            raise ValueError(
                f"its parameters are {' and '.join(sorted(dtypes))}; call float() or double() on it"
            )
        return assemble(widths[0], steps, dtypes.pop())
    except ValueError as error:
        raise ValueError(f"cannot convert the module: {error}") from None


def _kind(module: Any) -> str | None:
    """The class of torch.nn that the module behaves as. A subclass may only add to it."""
    from torch import nn

    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    if module._forward_hooks or module._forward_pre_hooks or any(hooks):
        return None
    compiled = module._compiled_call_impl
    if compiled is not None and unwrap(compiled) != module._call_impl:
        return None
    for kind in ("Sequential", *_PLAIN, *_OTHERS):
        base = getattr(nn, kind)
        if isinstance(module, base):
            # Bound methods are equal only if both the function and the module are the same.
            methods = (getattr(module, m) == getattr(base, m).__get__(module) for m in _CALL_PATH)
            return kind if all(methods) else None
    return None


def _leaves(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    if _kind(module) != "Sequential":
        yield name, module
        return
    # Not named_children(), which skips a module that is used twice.
    for key, child in zip(module._modules, module, strict=True):
        yield from _leaves(child, f"{name}.{key}")


def _widths(steps: list[Step], width: int | None) -> list[int]:
    """The features that a layer's steps take and give, if they say."""
    match steps:
        case [Linear(w)]:
            n_in, n_out = w.shape
        case [Affine(mul)]:
            n_in = n_out = len(mul)
        case _:
            return []
    if width not in (None, n_in):
        raise ValueError(f"it takes {n_in} features, but the layer before gives {width}")
    return [n_in, n_out]


def _read(layer: Any, name: str, default: Any = None) -> Any:
    """The values that the layer's next call would use for a tensor, or `default` if it has none."""
    import torch

    if not torch.nn.utils.parametrize.is_parametrized(layer, name):
        tensor = getattr(layer, name)
        return default if tensor is None else _array(tensor)
    # Reading it runs its parametrization, which may update buffers, as spectral_norm does.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        values, again = (_array(deepcopy(layer.parametrizations[name])()) for _ in range(2))
    if not np.array_equal(values, again, equal_nan=True):
        raise ValueError(
            f"its {name} is drawn afresh at each call; call eval() on the module first"
        )
    return values


def _array(tensor: Any) -> Array:
    if tensor.is_meta or tensor.is_complex():
        raise ValueError("its weights have no real values; load them first")
    return tensor.detach().cpu().double().numpy()


def _steps(layer: Any, is_first: bool) -> list[Step]:
    kind = _kind(layer)
    if kind in ("Dropout", "AlphaDropout", "BatchNorm1d") and layer.training:
        raise ValueError("it is in training mode; call eval() on the module first")
    match kind:
        case "Linear":
            return [Linear(_read(layer, "weight").T, _read(layer, "bias"))]
        case "BatchNorm1d":
            mean, variance = _read(layer, "running_mean"), _read(layer, "running_var")
            if mean is None:
                raise ValueError("it keeps no running statistics, so it depends on the whole batch")
            gain, shift = _read(layer, "weight", 1), _read(layer, "bias", 0)
            return [batch_norm(mean, variance, layer.eps, gain, shift)]
        case "Dropout" | "AlphaDropout":
            return ["identity"]
        case "Flatten":
            keeps_rows = layer.start_dim in (1, -1) or (is_first and layer.start_dim not in (0, -2))
            if not keeps_rows:
                raise ValueError(f"start_dim={layer.start_dim} joins rows together; use 1")
            return ["identity"]
        case "LeakyReLU":
            return [LeakyReLU(layer.negative_slope)]
        case "PReLU":
            if len(slopes := np.unique(_read(layer, "weight"))) > 1:
                raise ValueError("it has a slope for each feature, and LeakyReLU has one for all")
            return [LeakyReLU(slopes[0])]
        case "ELU":
            return [ELU(layer.alpha)]
        case "GELU":
            if layer.approximate != "none":
                raise ValueError("it is the tanh approximation, and our gelu is the exact one")
            return ["gelu"]
        case "Softplus":
            if layer.threshold != SOFTPLUS_LINEAR_FROM:
                raise ValueError(f"its threshold is {layer.threshold}, not the default, as ours is")
            beta = np.float64(layer.beta)
            return [Affine(beta, 0), "softplus", Affine(1 / beta, 0)]
        case "Softmax":
            if layer.dim not in (None, 1, -1):
                raise ValueError(f"dim={layer.dim} is not the feature axis; use -1")
            return ["softmax"]
        case None:
            raise ValueError(
                f"it has a forward, a call or hooks of its own. Sequentials of "
                f"{', '.join(sorted([*_PLAIN, *_OTHERS]))} convert; for any other module, "
                f"try torch.onnx.export and from_onnx"
            )
    return [_PLAIN[kind]]
