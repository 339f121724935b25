"""The built-in losses, as graphs of an output z and its target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from autodispatch._graph import layout
from autodispatch._graph.graph import Graph, Port, Result
from autodispatch._graph.node import (
    REAL,
    Node,
    cast,
    differentiated_as,
    equal,
    gated,
    iota,
    placeholder,
    stop_gradient,
    where,
)
from autodispatch._graph.pointwise import clip, exp, log, log1p, logaddexp, square
from autodispatch._graph.rewriting import index_guard
from autodispatch._ir.expr import INDEX
from autodispatch._programs.activations import SOFTMAX, before, exponentials


@dataclass(frozen=True)
class Loss:
    """`terms(z, target)` gives one for each output. It applies any activation that it `absorbs`.

    A `categorical` loss also takes labels, and is averaged over rows instead of elements.
    """

    terms: Callable[[Node, Node], Node]
    absorbs: str | None = None
    categorical: bool = False


def _huber(z: Node, target: Node) -> Node:
    error = z - target
    slope = stop_gradient(clip(error, -1, 1))
    return slope * (error - 0.5 * slope)


def _bce(z: Node, target: Node) -> Node:
    # softplus(z) - z t, arranged so that a right answer does not cancel, even if it is infinite.
    wrong = gated(abs(z), where(z > 0, 1 - target, target))
    return differentiated_as(wrong + log1p(exp(-abs(z))), logaddexp(z, 0) - z * target)


def _cross_entropy(z: Node, target: Node) -> Node:
    """-target log softmax(z). A class with no probability adds nothing, even at a logit of -inf."""
    shifted, _, total = exponentials(z)
    surprise = log(total) - shifted
    return differentiated_as(gated(target, surprise), target * surprise)


LOSSES = {
    "mse": Loss(lambda z, target: square(z - target)),
    "mae": Loss(lambda z, target: abs(z - target)),
    "huber": Loss(_huber),
    "bce": Loss(_bce, absorbs="sigmoid"),
    "cross_entropy": Loss(_cross_entropy, absorbs=SOFTMAX, categorical=True),
}


def misreads(loss: Loss, output: Node) -> bool:
    """Whether it would take for logits what are probabilities, only clipped or scaled."""
    if loss.absorbs is None or before(loss.absorbs, output):
        return False
    while output.op in ("differentiated_as", "clip", "add", "subtract", "multiply"):
        if before(loss.absorbs, output := output.args[0]):
            return True
    return False


def one_hot(label: Node, width: int) -> Node:
    """Probabilities for a label. One that is out of range gives NaN, never a quiet zero."""
    return cast(equal(iota(width), label), REAL) + index_guard(label, width)


@lru_cache(maxsize=512)
def supervised(model: Graph, loss: Loss, labels: bool = False, weight_width: int = 0) -> Graph:
    """(x, y, [weight]) -> the sum of a row's terms. A weight of zero hides even a NaN."""
    z, ports = model.results[0].node, [*model.arguments]
    if loss.absorbs is not None:
        z = before(loss.absorbs, z) or z
    ports.append(Port((), INDEX) if labels else Port((z.width,)))
    target = one_hot(placeholder(1, 1, INDEX), z.width) if labels else placeholder(1, z.width)
    if not weight_width:
        terms = loss.terms(z, target)
    else:
        ports.append(Port((weight_width,)))
        weight = placeholder(2, weight_width)
        if loss.categorical:
            terms = loss.terms(z, gated(weight, target))
        else:
            terms = gated(weight, loss.terms(z, target))
    return Graph(tuple(ports), model.parts, (Result(layout.total(terms), ()),), model.dtype)
