"""The operators that work element by element: on constants by NumPy, on flows by the algebra."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special

from autodispatch._interop import limits
from autodispatch._interop.assembly import batch_norm
from autodispatch._interop.onnx_graph import algebra
from autodispatch._interop.onnx_graph.algebra import apply
from autodispatch._interop.onnx_graph.node import Node, constant
from autodispatch._interop.onnx_graph.sums import Sum, uniform
from autodispatch._interop.onnx_graph.values import (
    NEEDS_BATCH_SIZE,
    Flow,
    Free,
    Value,
    elementwise,
    holds_sizes,
    move,
)
from autodispatch._routes.places import Array


def _divide(p: Array, q: Array) -> Array:
    if "f" in (p.dtype.kind, q.dtype.kind):
        return p / q
    return (p - np.fmod(p, q)) // q  # Towards zero.


def _on_sizes(name: str, *numbers: Any) -> Any:
    """One element of a result. Of a free size, all that is known is that it is positive."""
    p, q = numbers[:2]
    if name == "Where":
        return q if p else numbers[2]
    if isinstance(p, int) and isinstance(q, int):
        is_free = isinstance(p, Free) or isinstance(q, Free)
        if name == "Mul":
            return p * q
        if name == "Div" and p % q == 0:
            return Free(p // q) if is_free else p // q
        if name == "Equal" and not (is_free and min(p, q) > 0):
            return p == q
    raise ValueError(NEEDS_BATCH_SIZE)


def _not(p: Sum) -> Sum:
    return p.constant(1) - p


#: For each operator, what it does to constants and what it does to formulas.
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Sum] | None]] = {
    "Abs": (np.abs, lambda z: apply("leaky_relu", z, -1.0)),
    "Add": (np.add, algebra.plus),
    "And": (np.logical_and, None),
    "Ceil": (np.ceil, None),
    "Cos": (np.cos, lambda z: apply("sin", z + z.constant(math.pi / 2))),
    "Div": (_divide, lambda p, q: algebra.multiply(p, algebra.reciprocal(q))),
    "Equal": (np.equal, algebra.same),
    "Erf": (special.erf, algebra.erf),
    "Erfc": (special.erfc, lambda z: _not(algebra.erf(z))),
    "Exp": (np.exp, algebra.exp),
    "Floor": (np.floor, None),
    "Greater": (np.greater, lambda p, q: apply("above", p - q)),
    "GreaterOrEqual": (np.greater_equal, lambda p, q: apply("from", p - q)),
    "IsNaN": (np.isnan, partial(apply, "is_nan")),
    "Less": (np.less, lambda p, q: _not(apply("from", p - q))),
    "LessOrEqual": (np.less_equal, lambda p, q: _not(apply("above", p - q))),
    "Log": (np.log, algebra.log),
    "Max": (np.maximum, algebra.maximum),
    "Min": (np.minimum, algebra.minimum),
    "Mul": (np.multiply, algebra.multiply),
    "Neg": (np.negative, operator.neg),
    "Not": (np.logical_not, _not),
    "Or": (np.logical_or, None),
    "Pow": (lambda p, q: np.power(p, q).astype(p.dtype), algebra.power),
    "Reciprocal": (np.reciprocal, algebra.reciprocal),
    "Relu": (lambda z: np.maximum(z, 0), partial(apply, "relu")),
    "Sigmoid": (special.expit, partial(apply, "sigmoid")),
    "Sin": (np.sin, partial(apply, "sin")),
    "Softplus": (lambda z: np.logaddexp(z, 0), partial(apply, "softplus")),
    "Sqrt": (np.sqrt, None),
    "Sub": (np.subtract, operator.sub),
    "Tanh": (np.tanh, partial(apply, "tanh")),
    "Where": (np.where, algebra.where),
}


def compute(name: str, *operands: Any) -> Value:
    """The ONNX operator `name`, with NumPy's broadcasting."""
    on_constants, on_formulas = _RULES[name]
    if any(isinstance(each, Flow) for each in operands):
        if on_formulas is None:
            raise ValueError("a chain has no such activation")
        return elementwise(on_formulas, *operands)
    shape = np.broadcast_shapes(*map(np.shape, operands))
    if math.prod(shape) > max(map(np.size, operands)):
        limits.affordable(shape)
    if any(map(holds_sizes, operands)):
        limits.at_most(math.prod(shape), limits.MAX_SIZES, "sizes in a shape")
        on_sizes = np.frompyfunc(partial(_on_sizes, name), len(operands), 1)
        return np.asarray(on_sizes(*operands), object)
    return np.asarray(on_constants(*operands))


def _plain(name: str, node: Node) -> Value:
    operands = node.inputs
    if node.get("broadcast") and node.get("axis") is not None:  # Before opset 7.
        p, q = operands
        ones = (1,) * (p.ndim - node.axes("axis")[0] - q.ndim)
        operands = [p, move(q, lambda array: array.reshape(array.shape + ones))]
    return compute(name, *operands)


def _folded(name: str, node: Node) -> Value:
    return reduce(partial(compute, name), node.inputs)


def _activation(rule: Callable[[Node, Sum], Sum]) -> Callable[[Node], Flow]:
    def run(node: Node) -> Flow:
        if not isinstance(node.x, Flow):
            raise ValueError("it is applied to a constant; fold that before exporting")
        return elementwise(partial(rule, node), node.x)

    return run


def _stretched(function: str, z: Sum, stretch: float, a: float = 0.0) -> Sum:
    """stretch * f(z / stretch)."""
    return apply(function, z.times(1 / stretch), a).times(stretch)


def _prelu(node: Node, z: Sum) -> Sum:
    if (slope := uniform(node.get("slope").astype(np.float64))) is None:
        raise ValueError("it has a slope for each feature, and LeakyReLU has one for all")
    return apply("leaky_relu", z, slope)


def _celu(node: Node, z: Sum) -> Sum:
    if node.get("alpha") <= 0:
        raise ValueError("its alpha is not positive")
    return _stretched("elu", z, node.get("alpha"), 1.0)


def _gelu(node: Node, z: Sum) -> Sum:
    if node.get("approximate") != b"none":
        raise ValueError("it is the tanh approximation, and our gelu is the exact one")
    return apply("gelu", z)


def _thresholded_relu(node: Node, z: Sum) -> Sum:
    if node.get("alpha"):
        raise ValueError("it jumps at its threshold, and a chain is continuous")
    return apply("relu", z)


def _clip(node: Node) -> Value:
    x = node.x
    for name, bound in (("Max", node.get("min")), ("Min", node.get("max"))):
        if bound is not None:
            x = compute(name, x, bound)
    return x


def _hard_sigmoid(node: Node) -> Value:
    return compute("Min", compute("Relu", _affine(node.x, node.get("alpha"), node.get("beta"))), 1)


def _mod(node: Node) -> Array:
    p, q = (constant(each, "operand") for each in node.inputs)
    limits.affordable(np.broadcast_shapes(p.shape, q.shape))
    return np.asarray(np.fmod(p, q) if node.get("fmod") else np.mod(p, q))


def _affine(x: Value, mul: Any, add: Any) -> Value:
    if isinstance(x, Flow):
        return elementwise(lambda z, m, a: z.times(m.offset) + a, x, mul, add)
    return compute("Add", compute("Mul", x, mul), add)


def _batch_normalization(node: Node) -> Value:
    if node.get("training_mode") or not node.get("is_test", 1) or node.n_outputs > 1:
        raise ValueError("it is in training mode; export the model in evaluation mode")
    x, *statistics = node.inputs
    gain, shift, mean, variance = (constant(each, "statistic") for each in statistics)
    if len({each.shape for each in statistics}) > 1:
        raise ValueError("its statistics differ in shape")
    shape = gain.shape + (1,) * (x.ndim - 1 - gain.ndim)  # Channels are on axis 1.
    step = batch_norm(mean, variance, node.get("epsilon"), gain, shift)
    return _affine(x, step.mul.reshape(shape), step.add.reshape(shape))


def _scaler(node: Node) -> Value:
    return _affine(compute("Sub", node.x, np.array(node.get("offset", 0))), node.get("scale", 1), 0)


OPERATORS: dict[str, Callable[[Node], Any]] = {
    **{name: partial(_plain, name) for name in _RULES},
    "ai.onnx.ml.Scaler": _scaler,
    "BatchNormalization": _batch_normalization,
    "Celu": _activation(_celu),
    "Clip": _clip,
    "Elu": _activation(lambda node, z: apply("elu", z, node.get("alpha"))),
    "Gelu": _activation(_gelu),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _activation(lambda node, z: apply("leaky_relu", z, node.get("alpha"))),
    "Max": partial(_folded, "Max"),
    "Mean": lambda node: _affine(_folded("Add", node), 1 / len(node.inputs), 0),
    "Min": partial(_folded, "Min"),
    "Mod": _mod,
    "PRelu": _activation(_prelu),
    "Selu": _activation(
        lambda node, z: apply("elu", z, node.get("alpha")).times(node.get("gamma"))
    ),
    "Sum": partial(_folded, "Add"),
    "Swish": _activation(lambda node, z: _stretched("silu", z, 1 / node.get("alpha"))),
    "ThresholdedRelu": _activation(_thresholded_relu),
}
