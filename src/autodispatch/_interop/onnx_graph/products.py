"""The operators that combine a row's features: matrix products, reductions and softmax."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autodispatch._interop.assembly import Linear
from autodispatch._interop.limits import MAX_PRODUCTS, affordable, at_most
from autodispatch._interop.onnx_graph import algebra
from autodispatch._interop.onnx_graph.node import Node, constant
from autodispatch._interop.onnx_graph.pointwise import compute
from autodispatch._interop.onnx_graph.sums import Sum
from autodispatch._interop.onnx_graph.values import Flow, Value, move
from autodispatch._routes.places import Array

Letters = list[str]


def _contract(p: Value, p_axes: Letters, q: Value, q_axes: Letters, result: Letters) -> Value:
    """Einstein summation of two operands. An axis that both keep must have length 1 in W."""
    if isinstance(q, Flow):
        p, p_axes, q, q_axes = q, q_axes, p, p_axes
    w = constant(q, "weight matrix")
    shared = [a for a in q_axes if a in p_axes and a in result]
    if any(w.shape[q_axes.index(a)] != 1 for a in shared):
        raise ValueError("it has several matrices for different parts of its input")
    w, q_axes = w.squeeze(tuple(map(q_axes.index, shared))), [a for a in q_axes if a not in shared]
    summed = [a for a in p_axes if a in q_axes]
    new = [a for a in q_axes if a not in summed]
    have = [a for a in p_axes if a not in summed] + new
    if sorted(have) != sorted(result) or len({*p_axes}) != p.ndim or len({*q_axes}) != w.ndim:
        raise ValueError("it is not a product of its input with a matrix")
    w, axes = w.transpose([q_axes.index(a) for a in summed + new]), list(map(p_axes.index, summed))
    y: Value
    if isinstance(p, Flow):
        y = p.times(axes, w)
    else:
        affordable([n for i, n in enumerate(p.shape) if i not in axes] + [*w.shape[len(axes) :]])
        n_products = p.size * math.prod(w.shape[len(axes) :])
        at_most(n_products, MAX_PRODUCTS, "multiplications in a product of constants")
        y = np.tensordot(p, w, (axes, range(len(axes))))
    return move(y, lambda array: array.transpose(list(map(have.index, result))))


def _stack_axes(count: int) -> Letters:
    """Names for leading axes, which broadcasting aligns from the right."""
    return [str(axis) for axis in range(-count, 0)]


def _matmul(p: Value, q: Value) -> Value:
    p_axes = [*_stack_axes(p.ndim - 2), "i", "k"][-p.ndim :]
    q_axes = [*_stack_axes(q.ndim - 2), "k", "j"] if q.ndim > 1 else ["k"]
    result = _stack_axes(max(p.ndim, q.ndim) - 2) + ["i"] * (p.ndim > 1) + ["j"] * (q.ndim > 1)
    return _contract(p, p_axes, q, q_axes, result)


def _gemm(node: Node) -> Value:
    """alpha A B + beta C."""
    a, b, *bias = node.inputs
    if node.version < 7 and a.ndim > 2:  # Caffe2's exporter relied on A being flattened.
        a = move(a, lambda array: array.reshape(len(array), -1))
    if node.get("transA") and a.ndim > 1:
        a = move(a, np.matrix_transpose)
    if node.get("transB"):
        b = move(b, np.matrix_transpose)
    alpha, beta = np.float64(node.get("alpha")), np.float64(node.get("beta"))
    y = _matmul(_scaled(a, alpha), b) if isinstance(b, Flow) else _matmul(a, _scaled(b, alpha))
    if not bias or bias[0] is None or not beta:
        return y
    return compute("Add", y, _scaled(bias[0], beta))


def _scaled(x: Value, factor: Array) -> Value:
    return x if factor == 1 else compute("Mul", x, factor)


def _einsum(node: Node) -> Value:
    operands, arrow, result = node.get("equation").decode().replace(" ", "").partition("->")
    if len(node.inputs) != 2:
        raise ValueError("it is not a product of its input with a matrix")

    def letters(term: str, n_stacked: int) -> Letters:
        before, dots, after = term.partition("...")
        return [*before, *_stack_axes(n_stacked if dots else 0), *after]

    (p, q), terms = node.inputs, operands.split(",")
    counts = [x.ndim - len(term.replace(".", "")) for x, term in zip((p, q), terms, strict=True)]
    if not arrow:
        result = "..." + "".join(
            sorted(a for a in operands if a.isalpha() and operands.count(a) == 1)
        )
    p_axes, q_axes = map(letters, terms, counts)
    return _contract(p, p_axes, q, q_axes, letters(result, max(counts)))


def _conv(node: Node) -> Value:
    """A kernel as large as its input is a dense layer, and is how MATLAB writes one."""
    x, w, b = node.x, node.get("W"), node.get("B")
    ones = (1,) * (x.ndim - 2)
    is_padded = any(node.get("pads", ())) or node.get("auto_pad") not in (b"NOTSET", b"VALID")
    is_spread = is_padded or any(gap != 1 for gap in node.get("dilations", ()))
    is_point = w.shape[2:] == ones and not any(node.get("pads", ()))
    if w.shape[1:] != x.shape[1:] or node.get("group") != 1 or (is_spread and not is_point):
        raise ValueError("a chain has no convolutions, unless the kernel covers the whole input")
    inner = _stack_axes(x.ndim - 1)
    y = _contract(x, ["n", *inner], w, ["m", *inner], ["n", "m"])
    y = y if b is None else compute("Add", y, b)
    return move(y, lambda array: array.reshape(array.shape + ones))


def _linear_regressor(node: Node) -> Value:
    if node.get("post_transform") != b"NONE":
        raise ValueError("it has a post_transform")
    w = np.reshape(node.get("coefficients"), (node.get("targets"), -1))
    y = _matmul(move(node.x, np.atleast_2d), w.T)
    return compute("Add", y, np.array(node.get("intercepts") or 0.0))


def _total(x: Sum, weight: float = 1.0) -> Sum:
    return algebra.linear(x, Linear(np.full((x.width, 1), weight), incidental=True))


def _reduce(
    on_constants: Callable[..., Any], on_formulas: Callable[[Sum], Sum] | None, node: Node
) -> Value:
    x, axes, keeps = node.x, tuple(node.axes()), bool(node.get("keepdims"))
    if not axes and not node.get("noop_with_empty_axes"):
        axes = tuple(range(x.ndim))
    if not isinstance(x, Flow):
        return np.array(on_constants(x, axis=axes, keepdims=keeps), x.dtype)
    if on_formulas is None:
        raise ValueError("a chain can only add features up")
    if any(x.shape[axis] > 1 for axis in axes):
        x = replace(x, rows=x.collapsed(axes), formula=on_formulas(x.formula))
    return x if keeps else move(x, lambda array: array.squeeze(axes))


def _over_features(rule: Callable[[Sum], Sum], node: Node) -> Flow:
    x, (axis,) = node.x, node.axes("axis")
    if not isinstance(x, Flow):
        raise ValueError("it is applied to a constant; fold that before exporting")
    # Before opset 13 it covered every axis from `axis` on.
    x.collapsed([axis] if node.version >= 13 else range(axis, x.ndim))
    return replace(x, formula=rule(x.formula))


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "Conv": _conv,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LogSoftmax": partial(_over_features, partial(algebra.apply, "log_softmax")),
    "MatMul": lambda node: _matmul(*node.inputs),
    "ReduceL2": partial(_reduce, np.linalg.vector_norm, None),
    "ReduceMax": partial(_reduce, np.max, algebra.row_maximum),
    "ReduceMean": partial(_reduce, np.mean, lambda x: _total(x, 1 / x.width)),
    "ReduceProd": partial(_reduce, np.prod, None),
    "ReduceSum": partial(_reduce, np.sum, _total),
    "Softmax": partial(_over_features, algebra.softmax),
}
