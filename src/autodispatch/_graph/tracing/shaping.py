"""Indexing, reshaping and joining. NumPy itself says where each element goes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.node import REAL, Array, cast, equal, gated, iota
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
from autodispatch._ir.expr import INDEX

_MOVERS = "reshape", "ravel", "transpose", "squeeze", "expand_dims", "split", "roll", "flip"


def _moved(function: Callable[..., Any], a: Any, /, *args: Any, **keywords: Any) -> Any:
    if is_traced([args, [*keywords.values()]]):
        raise refusal(f"{function.__name__} needs fixed sizes and shifts; pass Python numbers")
    return lift(a).rearranged(lambda positions: function(positions, *args, **keywords))


def _joined(function: Callable[..., Array], arrays: Any, /, *args: Any, **keywords: Any) -> Traced:
    items = [each if _is_empty(each) else lift(each) for each in arrays]
    values = [each for each in items if isinstance(each, Traced)]
    sizes = [int(np.prod(np.shape(each))) for each in items]
    places = [
        np.arange(stop - size, stop).reshape(np.shape(each))
        for each, size, stop in zip(items, sizes, accumulate(sizes), strict=True)
    ]
    positions, dtype = function(places, *args, **keywords), common_dtype(values)
    whole = layout.join(*(cast(each.node, dtype) for each in values))
    return Traced(layout.take(whole, positions), positions.shape)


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
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    before = (slice(None),) * np.lib.array_utils.normalize_axis_index(axis, lift(a).ndim)
    for _ in range(n):
        a = a[*before, 1:] - a[*before, :-1]
    return a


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
    """x at one index along an axis, or NaN if there is no such index."""
    length, shape = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    guard = index_guard(index.node, length)
    hot = cast(equal(iota(length), index.node), REAL) + guard
    if x.node.op == "weights" and axis == 0 and shape:
        return Traced(layout.dense(hot, x.node), shape)
    table = np.moveaxis(x.positions, axis, -1).reshape(-1, length)
    along = np.empty(x.size, int)
    along[table] = np.arange(length)
    terms = gated(layout.take(hot, along), cast(x.node, REAL))
    chosen = layout.reduce(terms, table, "sum")
    return Traced(chosen + guard if x.node.dtype == REAL else cast(chosen, x.node.dtype), shape)
