"""Sums, extremes and the like, along any axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from autodispatch._graph import layout
from autodispatch._graph.node import REAL, Array, Node, apply, cast, constant, equal, is_nan, where
from autodispatch._graph.trace import refusal
from autodispatch._graph.tracing.elementwise import on_floats
from autodispatch._graph.tracing.traced import FUNCTIONS, Traced, implements, lift, real
from autodispatch._ir.expr import FLAG, INDEX, WIDE

#: (values, a table with a row of their positions for each result) -> the results
Reducer = Callable[[Node, Array], Node]


def _reduced(how: Reducer, x: Traced, axis: Any, keepdims: bool) -> Traced:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    axes = tuple(sorted(axes))
    last = np.moveaxis(x.positions, axes, range(-len(axes), 0))
    table = last.reshape(-1, math.prod(x.shape[each] for each in axes))
    sizes = ((1 if i in axes else n) for i, n in enumerate(x.shape) if keepdims or i not in axes)
    return Traced(how(x.node, table), tuple(sizes))


def _counted(x: Node) -> Node:
    return cast(x, INDEX) if x.dtype == FLAG else x


def _sum(x: Node, table: Array) -> Node:
    return layout.reduce(_counted(x), table, "sum")


def _max(x: Node, table: Array) -> Node:
    return cast(layout.reduce(_counted(x), table, "max"), x.dtype)


def _min(x: Node, table: Array) -> Node:
    if x.op == "join" and table.shape == (1, x.width) == (1, len(x.args)) == (1, 2):
        return cast(apply("minimum", *map(_counted, x.args)), x.dtype)
    return cast(-_max(-_counted(x), table), x.dtype)


def _prod(x: Node, table: Array) -> Node:
    """By halves, so that the derivative needs no division by what may be zero."""
    x = _counted(x)
    if table.shape[1] == 1:
        return layout.take(x, table)
    half, is_odd = divmod(table.shape[1], 2)
    pairs = layout.take(x, table[:, :half]) * layout.take(x, table[:, half : 2 * half])
    product = _prod(pairs, np.arange(pairs.width).reshape(-1, half))
    return product * layout.take(x, table[:, -1]) if is_odd else product


def _position_of(extreme: Reducer, x: Node, table: Array) -> Node:
    """The first at which each row has its extreme, or its first NaN."""
    owners, places = np.empty((2, x.width), int)
    owners[table], places[table] = np.indices(table.shape)
    x = x if x.dtype == REAL else cast(x, WIDE)
    is_hit = equal(x, layout.take(extreme(x, table), owners)) | is_nan(x)
    return cast(-_max(where(is_hit, constant(-places), -math.inf), table), INDEX)


def _typed(
    how: Reducer, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    return _reduced(how, lift(a) if dtype is None else lift(a).astype(dtype), axis, keepdims)


def _untyped(how: Reducer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduced(how, lift(a), axis, keepdims)


FUNCTIONS.update(sum=partial(_typed, _sum), prod=partial(_typed, _prod))
FUNCTIONS.update(dict.fromkeys(("max", "amax"), partial(_untyped, _max)))
FUNCTIONS.update(dict.fromkeys(("min", "amin"), partial(_untyped, _min)))
FUNCTIONS.update(
    argmax=partial(_untyped, partial(_position_of, _max)),
    argmin=partial(_untyped, partial(_position_of, _min)),
)


def _as_floats(a: Any, dtype: Any) -> Traced:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise refusal(f"a traced mean or variance is of floats; leave out dtype={np.dtype(dtype)}")
    return real(a)


@implements("mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = _as_floats(a, dtype)
    total = _reduced(_sum, x, axis, keepdims)
    count = x.size // total.size
    # Dividing is slower, but 49 * (1 / 49) is not 1, and equal numbers must have no variance.
    return total * (1 / count) if count.bit_count() == 1 else total / count


@implements("var")
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    x = _as_floats(a, dtype)
    total = _reduced(_sum, np.square(x - _mean(x, axis, keepdims=True)), axis, keepdims)
    freedom = x.size // total.size - ddof
    return total * (1 / freedom if freedom > 0 else math.inf)


@implements("std")
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    return on_floats(partial(apply, "length"), _var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, over = real(x), {"axis": axis, "keepdims": keepdims}
    is_vector = np.size(axis) == 1 and (axis is not None or x.ndim == 1)
    if ord is None or ord == (2 if is_vector else "fro"):
        return on_floats(partial(apply, "length"), np.square(x).sum(**over))
    if not is_vector or isinstance(ord, str):
        raise refusal(f"linalg.norm cannot be traced with ord={ord!r} here; use a norm of vectors")
    if math.isinf(ord):
        return abs(x).max(**over) if ord > 0 else abs(x).min(**over)
    if ord in (0, 1):
        return (abs(x) if ord else real(x != 0)).sum(**over)
    total = (abs(x) ** ord).sum(**over)
    return np.where(total == 0, 0 if ord > 0 else math.inf, total ** (1 / ord))


@implements("cumsum")
def _cumsum(a: Any, axis: int | None = None) -> Traced:
    """Each pass doubles the terms that a sum holds (Hillis and Steele, 1986)."""
    x = lift(a).ravel() if axis is None else lift(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    sums, shift = _counted(x.node), 1
    while shift < x.shape[axis]:
        earlier = np.roll(x.positions, shift, axis)
        np.moveaxis(earlier, axis, 0)[:shift] = layout.ABSENT
        sums, shift = sums + layout.take(sums, earlier), 2 * shift
    return Traced(sums, x.shape)


@implements("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return lift(a).rearranged(lambda positions: positions.diagonal(offset, axis1, axis2)).sum(-1)
