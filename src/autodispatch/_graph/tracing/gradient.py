"""Derivatives by a function's arguments, inside the function."""

from typing import Any

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.cotangents import vjp
from autodispatch._graph.node import REAL, Array, Node, ancestry, constant, literal, zeros
from autodispatch._graph.tangents import jvp
from autodispatch._graph.trace import current_trace, refusal
from autodispatch._graph.tracing.traced import Traced, real

_KINKED = (
    "a second derivative through relu or leaky_relu is zero, so it cannot be learnt from; use "
    "tanh, silu, gelu or sin"
)


def grad(y: Any, x: Any) -> Any:
    """dy/dx, of shape (*y.shape, *x.shape), for an argument `x` or an element or slice of one.

    It nests to any order, and only the entries that are used are computed.
    """
    if (trace := current_trace.get()) is None:
        raise refusal(
            "ad.grad works only while a function is traced; call the function itself, or use "
            "its jacobian or hessian"
        )
    argument, positions = x.origin if isinstance(x, Traced) else (None, None)
    if argument is None or positions is None or (argument.op, argument.dtype) != ("input", REAL):
        raise refusal(
            "ad.grad differentiates by a float argument of the function, or by an element or slice "
            "of one; pass that, and not a value worked out from it"
        )
    y = real(y)
    if passes_a_kink(y.node, argument) and _KINKED not in trace.warnings:
        trace.warnings.append(_KINKED)
    if y.size < positions.size and not trace.forward_only:
        trace.used_reverse = True
        matrix = by_reverse(y.node, argument, positions.ravel())
    else:
        matrix = by_forward(y.node, argument, positions.ravel())
    return Traced(matrix, (*y.shape, *x.shape))


def along(y: Node, x: Node, position: int) -> Node:
    """dy / dx[position]"""
    return jvp([y], {x: constant(np.arange(x.width) == position)})[0] or zeros(y.width)


def by_forward(y: Node, x: Node, positions: Array) -> Node:
    """The rows of dy / dx[positions], from one pass for each column."""
    columns = layout.join(*(along(y, x, position) for position in positions))
    return layout.take(columns, np.arange(columns.width).reshape(-1, y.width).T)


def by_reverse(y: Node, x: Node, positions: Array) -> Node:
    """The same, from one pass for each row."""
    rows = (vjp(layout.section(y, i, 1), literal(1), [x]).inputs.get(x) for i in range(y.width))
    return layout.join(*(layout.take(row or zeros(x.width), positions) for row in rows))


def passes_a_kink(y: Node, x: Node) -> bool:
    """Whether y holds the slope of a relu that depends on x, and so is a derivative already."""
    dependent = {x}
    for node in ancestry([y]):
        if not dependent.isdisjoint(node.args):
            if node.op in ("step", "leak"):
                return True
            dependent.add(node)
    return False
