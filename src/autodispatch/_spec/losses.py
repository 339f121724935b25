"""Each loss and its derivative with respect to the output, before any averaging."""

from collections.abc import Callable
from dataclasses import dataclass

from autodispatch._spec.activations import SOFTMAX, sigmoid, softplus
from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import (
    INDEX,
    Expr,
    as_expr,
    cast,
    equal,
    log,
    maximum,
    minimum,
    sign,
    where,
)
from autodispatch._spec.passes import exponentials
from autodispatch._spec.program import Feature, Tile

#: (program, output, target, weight) -> (each feature's term, the derivative of their sum)
Terms = Callable[[Builder, Tile, Expr, Expr | None], tuple[Expr, Expr]]


@dataclass(frozen=True)
class Loss:
    """`absorbs` names a final activation that the loss applies itself.

    A `categorical` loss also takes labels, and is averaged over rows instead of elements.
    """

    terms: Terms
    absorbs: str | None = None
    categorical: bool = False


def _weighted(value: Expr, weight: Expr | None) -> Expr:
    """value * weight, where a weight of zero hides even a NaN."""
    return value if weight is None else where(equal(weight, 0), 0, value * weight)


def elementwise(formula: Callable[[Expr, Expr], tuple[Expr, Expr]]) -> Terms:
    def terms(p: Builder, z: Tile, target: Expr, weight: Expr | None) -> tuple[Expr, Expr]:
        term, slope = formula(z, target)
        return _weighted(term, weight), _weighted(slope, weight)

    return terms


def _mse(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    error = z - target
    return error * error, 2 * error


def _mae(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    error = z - target
    return abs(error), sign(error)


def _huber(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    error = z - target
    clipped = minimum(maximum(error, -1), 1)
    return clipped * (error - 0.5 * clipped), clipped


def _bce(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    # softplus(z) - z t, arranged so that a right answer does not cancel, even if it is infinite.
    wrong = _weighted(abs(z), where(z > 0, 1 - target, target))
    return wrong + softplus(-abs(z)), sigmoid(z) - target


def _cross_entropy(p: Builder, z: Tile, target: Expr, weight: Expr | None) -> tuple[Expr, Expr]:
    """-q log softmax(z), with q the weighted probabilities."""
    q = p.stored(_weighted(target, weight))
    shifted, powers, total = exponentials(p, z)
    return _weighted(log(total) - shifted, q), powers * (p.reduce("sum", q) / total) - q


def one_hot(label: Expr, width: int, dtype: str) -> Expr:
    """Probabilities for a label. One that is out of range gives NaN, never a quiet zero."""
    hot = cast(equal(Feature(INDEX, width), label), dtype)
    return where((label >= 0) & (label < width), hot, as_expr(float("nan"), dtype))


LOSSES = {
    "mse": Loss(elementwise(_mse)),
    "mae": Loss(elementwise(_mae)),
    "huber": Loss(elementwise(_huber)),
    "bce": Loss(elementwise(_bce), absorbs="sigmoid"),
    "cross_entropy": Loss(_cross_entropy, absorbs=SOFTMAX, categorical=True),
}
