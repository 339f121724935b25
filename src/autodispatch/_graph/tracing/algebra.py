"""Products of vectors and matrices. One with stored weights or constants is a real product."""

from typing import Any

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.node import REAL, Node
from autodispatch._graph.tracing.traced import Traced, common_dtype, implements, lift, real
from autodispatch._ir.expr import FLAG

#: A smaller matrix is cheaper to multiply element by element.
_FEWEST_ELEMENTS = 4


def _as_stored(matrix: Traced) -> tuple[Node, bool] | None:
    """The weights or constants that a matrix is, and whether it is their transpose."""
    if matrix.ndim != 2 or matrix.size < _FEWEST_ELEMENTS:
        return None
    for node, transposed in ((matrix.node, False), (matrix.T.node, True)):
        if layout.is_stored(node):
            return node, transposed
    return None


@implements("matmul")
def _matmul(left: Any, right: Any) -> Any:
    a, b = lift(left), lift(right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise ValueError(f"cannot multiply the shapes {a.shape} and {b.shape} as matrices")
    dtype = common_dtype([a, b])
    if dtype == FLAG:
        return _matmul(real(a), b) > 0
    if dtype == REAL:
        a, b = real(a), real(b)
    if (stored := _as_stored(b)) is not None:
        rows = a.reshape(-1, a.shape[-1])
        products = (layout.dense(row.node, stored[0], None, stored[1]) for row in rows)
        return Traced(layout.join(*products), (*a.shape[:-1], b.shape[1]))
    if b.ndim <= 2 and _as_stored(a) is not None:
        return _matmul(b.T, a.T).T
    if b.ndim == 1:
        return (a * b).sum(-1)
    return (a[:, None] * b).sum(-2) if a.ndim == 1 else (a[..., None] * b[..., None, :, :]).sum(-2)


@implements("dot")
def _dot(left: Any, right: Any) -> Any:
    a, b = lift(left), lift(right)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = b.rearranged(lambda positions: np.moveaxis(positions, -2, 0))
    return (a @ columns.reshape(len(columns), -1)).reshape(*a.shape[:-1], *columns.shape[1:])


@implements("outer")
def _outer(a: Any, b: Any) -> Any:
    return lift(a).reshape(-1, 1) * lift(b).ravel()


@implements("cross")
def _cross(left: Any, right: Any, *, axis: int = -1) -> Any:
    a, b = (lift(x).rearranged(lambda at: np.moveaxis(at, axis, -1)) for x in (left, right))
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError(f"cross takes two vectors of 3, or two of 2, not {a.shape} and {b.shape}")
    ahead, behind = (..., [1, 2, 0]), (..., [2, 0, 1])
    product = a[ahead] * b[behind] - a[behind] * b[ahead]
    return product.rearranged(lambda positions: np.moveaxis(positions, -1, axis))
