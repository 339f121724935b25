"""The functions that the package adds to NumPy's. Outside a function they work on plain arrays."""

from collections.abc import Callable
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np

from autodispatch._graph import node
from autodispatch._graph.pointwise import SOFTPLUS_LINEAR_FROM
from autodispatch._graph.trace import current_trace
from autodispatch._graph.tracing.elementwise import on_floats
from autodispatch._graph.tracing.traced import Traced, is_traced, lift, real


def _is_symbolic(x: Any) -> bool:
    """A `Parameter` is a plain array outside a function. A traced value never is."""
    return isinstance(x, Traced) or (current_trace.get() is not None and is_traced(x))


def _floats(x: Any) -> Any:
    if _is_symbolic(x):
        return real(x)
    values = x if hasattr(x, "__cuda_array_interface__") else np.asarray(x)
    return values if values.dtype.kind == "f" else values.astype(float)


def _activation(op: str, plain: Callable[..., Any], x: Any, *constants: Any) -> Any:
    if _is_symbolic(x):
        return on_floats(partial(node.apply, op), x, *constants)
    with np.errstate(over="ignore", invalid="ignore"):
        return plain(_floats(x), *constants)[()]


def array(values: Any) -> Any:
    """A traced array of a list or a constant, as in `ad.array(table)[action]`."""
    return np.array(values) if current_trace.get() is None else lift(values).copy()


def stop_gradient(x: Any) -> Any:
    """`x`, through which no derivative passes."""
    return Traced(node.stop_gradient(lift(x).node), lift(x).shape) if _is_symbolic(x) else x


def relu(x: Any) -> Any:
    return _activation("relu", lambda z: np.maximum(z, 0), x)


def sigmoid(x: Any) -> Any:
    return _activation("sigmoid", lambda z: 1 / (1 + np.exp(-z)), x)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), or x itself above 20, as in PyTorch."""
    return _activation(
        "softplus", lambda z: np.where(z > SOFTPLUS_LINEAR_FROM, z, np.logaddexp(z, 0)), x
    )


def silu(x: Any) -> Any:
    return _activation("silu", lambda z: z * sigmoid(z), x)


def gelu(x: Any) -> Any:
    """x times the normal distribution function, with no approximation by tanh."""

    def plain(z: Any) -> Any:
        from scipy.special import erfc

        return 0.5 * z * erfc(z * -sqrt(0.5))

    return _activation("gelu", plain, x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    if _is_symbolic(alpha):  # The primitive has no derivative by alpha.
        return np.where(lift(x) > 0, x, alpha * np.expm1(x))
    return _activation("elu", lambda z, a: np.where(z > 0, z, a * np.expm1(z)), x, alpha)


def _shifted(x: Any, axis: Any) -> tuple[Any, Any]:
    """x less its maximum, of which no exponential overflows; and that maximum, if it is finite."""
    x = _floats(x)
    most = stop_gradient(x.max(axis, keepdims=True))
    most = np.where(np.isfinite(most), most, 0)
    return x - most, most


def softmax(x: Any, axis: Any = -1) -> Any:
    powers = np.exp(_shifted(x, axis)[0])
    return powers * (1 / powers.sum(axis, keepdims=True))


def log_softmax(x: Any, axis: Any = -1) -> Any:
    shifted = _shifted(x, axis)[0]
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def logsumexp(x: Any, axis: Any = -1, keepdims: bool = False) -> Any:
    shifted, most = _shifted(x, axis)
    with np.errstate(divide="ignore"):
        result = np.log(np.exp(shifted).sum(axis, keepdims=True)) + most
    return result if keepdims else result.squeeze(axis)[()]


def _draw(distribution: str, shape: Any) -> Any:
    shape = np.broadcast_shapes(shape)
    if (trace := current_trace.get()) is None or not prod(shape):
        return getattr(np.random.default_rng(), distribution)(size=shape)[()]
    return Traced(node.draw(distribution, trace.reserve_draws(prod(shape)), prod(shape)), shape)


def normal(shape: int | tuple[int, ...] = ()) -> Any:
    """Standard normal numbers, new for each row, call and place, from the function's `seed`."""
    return _draw("normal", shape)


def uniform(shape: int | tuple[int, ...] = ()) -> Any:
    """As `normal`, but uniform in (0, 1)."""
    return _draw("uniform", shape)
