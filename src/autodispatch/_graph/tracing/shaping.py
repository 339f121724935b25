"""Indexing, reshaping and joining. NumPy itself says where each element goes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.node import REAL, Array, cast, equal, gated, iota, where
from autodispatch._graph.rewriting import index_guard
from autodispatch._graph.trace import refusal
from autodispatch._graph.tracing.traced import (
    FUNCTIONS,
    Traced,
    common_dtype,
    implements,
    is_traced,
    lift,
)
from autodispatch._ir.expr import INDEX, WIDE

_MOVERS = "reshape", "ravel", "transpose", "squeeze", "expand_dims", "split", "roll", "flip"


def _moved(function: Callable[..., Any], a: Any, /, *args: Any, **keywords: Any) -> Any:
    if is_traced([args, [*keywords.values()]]):
        raise refusal(f"{function.__name__} needs fixed sizes and shifts; pass Python numbers")
    if any(isinstance(each, str) and each.upper() in "AK" for each in (*args, *keywords.values())):
        raise refusal('a traced array has no layout in memory; use order="C" or "F"')
    return lift(a).rearranged(lambda positions: function(positions, *args, **keywords))


def _joined(
    function: Callable[..., Array], arrays: Any, /, *args: Any, dtype: Any = None, **keywords: Any
) -> Any:
    items = [each if _is_empty(each) else lift(each) for each in arrays]
    values = [each for each in items if isinstance(each, Traced)]
    sizes = [int(np.prod(np.shape(each))) for each in items]
    places = [
        np.arange(stop - size, stop).reshape(np.shape(each))
        for each, size, stop in zip(items, sizes, accumulate(sizes), strict=True)
    ]
    positions, common = function(places, *args, **keywords), common_dtype(values)
    whole = layout.join(*(cast(each.node, common) for each in values))
    result = Traced(layout.take(whole, positions), positions.shape)
    return result if dtype is None else result.astype(dtype)


def _is_empty(value: Any) -> bool:
    return not is_traced(value) and not np.size(value)


FUNCTIONS.update({name: partial(_moved, getattr(np, name)) for name in _MOVERS})
FUNCTIONS.update({name: partial(_moved, getattr(np.ndarray, name)) for name in ("flatten", "copy")})
FUNCTIONS.update(
    {
        name: partial(_joined, getattr(np, name))
        for name in ("concatenate", "stack", "hstack", "vstack")
    }
)
FUNCTIONS.update(
    shape=lambda a: lift(a).shape, ndim=lambda a: lift(a).ndim, size=lambda a: lift(a).size
)


@implements("diff")
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"diff takes an order of 0 or more, not {n}")
    x: Any = lift(a)
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    edge = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), bool)
    pieces = [lift(each) for each in (prepend, x, append) if each is not None]
    if n and len(pieces) > 1:
        x = np.concatenate([each if each.ndim else each + edge for each in pieces], axis)
    before = (slice(None),) * axis
    for _ in range(n):
        later, earlier = x[*before, 1:], x[*before, :-1]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@implements("getitem")
def _getitem(x: Traced, key: Any) -> Any:
    entries = list(key) if isinstance(key, tuple) else [key]
    place = next((i for i, entry in enumerate(entries) if is_traced(entry)), None)
    if place is None:
        return x.rearranged(lambda positions: positions[key])
    index = lift(entries[place])
    if index.node.dtype != INDEX:
        raise refusal(
            "a traced index must be an integer: declare the argument as int, or write "
            "np.where(mask, x, 0) for x[mask]"
        )
    others = [*entries[:place], *entries[place + 1 :]]
    if index.shape and not others:
        return lift([x[each] for each in index])
    if index.shape or any(np.ndim(each) for each in others if not isinstance(each, slice)):
        raise refusal("a traced index goes only with numbers and slices; index one axis at a time")
    before = entries[:place]
    if any(each is Ellipsis for each in before):
        axis = x.ndim - _n_axes(entries[place:])
    else:
        axis = _n_axes(before)
    if not 0 <= axis < x.ndim:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    return _select(x, axis, index)[tuple(others)]


def _n_axes(entries: Sequence[Any]) -> int:
    return sum(entry is not None and entry is not Ellipsis for entry in entries)


def _select(x: Traced, axis: int, index: Traced) -> Traced:
    """x at one index along an axis, or NaN if there is no such index.

    An argument is a label, and so is never negative. Any other index may count from the end.
    """
    length, shape = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    at = index.node
    if at.op != "input":
        at = where(at < 0, at + length, at)
    guard = index_guard(at, length)
    hot = cast(equal(iota(length), at), REAL) + guard
    if x.node.op == "weights" and axis == 0 and shape:
        return Traced(layout.dense(hot, x.node), shape)
    table = np.moveaxis(x.positions, axis, -1).reshape(-1, length)
    along = np.empty(x.size, int)
    along[table] = np.arange(length)
    floats = REAL if x.node.dtype == REAL else WIDE
    terms = gated(cast(layout.take(hot, along), floats), cast(x.node, floats))
    chosen = layout.reduce(terms, table, "sum")
    return Traced(chosen + guard if x.node.dtype == REAL else cast(chosen, x.node.dtype), shape)
