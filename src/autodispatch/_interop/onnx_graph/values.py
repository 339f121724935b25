"""What a name in the graph can hold: a NumPy constant, or a `Flow`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autodispatch._interop.assembly import Linear
from autodispatch._interop.limits import affordable
from autodispatch._interop.onnx_graph import algebra
from autodispatch._interop.onnx_graph.sums import Sum
from autodispatch._routes.places import Array

MIXES_ROWS = "it mixes or drops rows of the batch, and a chain treats each row alone and alike"
NEEDS_BATCH_SIZE = "its result depends on the size of the batch"


class Free(int):
    """A size that depends on the batch's. A constant that holds one has dtype object."""

    def __mul__(self, other: int) -> Free:
        return Free(int(self) * other)

    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor that depends on the input.

    `rows` has the tensor's shape and says which row of the batch each element comes from. A row's
    elements, in C order, are its features, and `formula` gives them for every row alike.
    Each free axis of the input has a prime length that stands in for any; `free` is their product.
    """

    rows: Array
    formula: Sum
    free: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.rows.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.rows.size)

    @property
    def n_rows(self) -> int:
        return self.size // self.formula.width

    def spans_rows(self, axis: int) -> bool:
        return bool(np.diff(self.rows, axis=axis).any())

    def is_free(self, axis: int) -> bool:
        return math.gcd(self.shape[axis], self.free) > 1 and self.spans_rows(axis)

    def labels(self) -> Array:
        """Each element's feature."""
        labels = np.empty(self.size, np.int64)
        labels[self.rows.argsort(axis=None, kind="stable")] = np.tile(
            np.arange(self.formula.width), self.n_rows
        )
        return labels.reshape(self.shape)

    def per_feature(self, rows: Array, values: Array) -> Array:
        """The values that each row has, which must be the same for all."""
        counts = np.bincount(rows.ravel(), minlength=self.n_rows)
        if not counts[0] or np.ptp(counts):
            raise ValueError(MIXES_ROWS if rows.size else "its result is empty")
        table = values.ravel()[rows.argsort(axis=None, kind="stable")].reshape(self.n_rows, -1)
        if (table != table[0]).any():
            raise ValueError("it has a NaN constant" if np.isnan(table).any() else MIXES_ROWS)
        return table[0]

    def moved(self, move: Callable[[Array], Array]) -> Flow:
        """After a function that rearranges, picks or repeats an array's elements."""
        rows = np.asarray(move(self.rows))
        columns = self.per_feature(rows, np.asarray(move(self.labels())))
        return Flow(rows, algebra.take(self.formula, columns), self.free)

    def collapsed(self, axes: Sequence[int]) -> Array:
        """`rows` with length 1 along `axes`, which between them must hold exactly one row."""
        if any(self.spans_rows(axis) for axis in axes):
            raise ValueError(MIXES_ROWS)
        if (count := math.prod(self.shape[axis] for axis in axes)) != self.formula.width:
            raise ValueError(
                f"it works on {count} of a row's {self.formula.width} features at a time, "
                f"and a chain works on all"
            )
        return self.rows.max(axis=tuple(axes), keepdims=True)

    def times(self, axes: Sequence[int], w: Array) -> Flow:
        """As np.tensordot of these axes, in ascending order, with the first axes of `w`."""
        rows, lengths = self.collapsed(axes).squeeze(tuple(axes)), w.shape[len(axes) :]
        if w.shape[: len(axes)] != tuple(self.shape[axis] for axis in axes) or not w.size:
            raise ValueError(f"its weights of shape {w.shape} do not fit its input, {self.shape}")
        shape = affordable((*rows.shape, *lengths))
        rows = np.broadcast_to(rows.reshape(rows.shape + (1,) * len(lengths)), shape)
        step = Linear(w.reshape(self.formula.width, -1).astype(np.float64))
        return Flow(rows, algebra.linear(self.formula, step), self.free)


Value = Flow | Array


def holds_sizes(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def move(x: Value, function: Callable[[Array], Array]) -> Value:
    return x.moved(function) if isinstance(x, Flow) else np.asarray(function(x))


def elementwise(rule: Callable[..., Sum], *operands: Any) -> Flow:
    """`rule` of the operands' formulas, once all are broadcast to one shape."""
    shape = affordable(np.broadcast_shapes(*(np.shape(each) for each in operands)))
    flows = {
        id(x): x if x.shape == shape else x.moved(lambda array: np.broadcast_to(array, shape))
        for x in operands
        if isinstance(x, Flow)
    }
    first = next(iter(flows.values()))
    if not all(np.array_equal(flow.rows, first.rows) for flow in flows.values()):
        raise ValueError(MIXES_ROWS)

    def formula(x: Any) -> Sum:
        if isinstance(x, Flow):
            return flows[id(x)].formula
        values = np.broadcast_to(np.asarray(x, np.float64), shape)
        return Sum({}, first.per_feature(first.rows, values))

    return replace(first, formula=rule(*map(formula, operands)))
