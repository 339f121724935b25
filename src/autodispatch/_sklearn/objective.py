"""What scikit-learn's perceptrons minimise.

Over a batch with sample weights s, it is (sum s loss + alpha |W|^2 / 2) / sum s. The chain ends
before its output activation, which each loss applies itself and is named after.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from autodispatch._graph.graph import Graph, Port, Result
from autodispatch._graph.node import Node, differentiated_as, literal, placeholder, where
from autodispatch._graph.pointwise import exp, log, minimum, square
from autodispatch._ir import expr
from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import WIDE, Expr, cast
from autodispatch._models.inputs import checks
from autodispatch._models.supervised.layout import Layout
from autodispatch._models.supervised.source import Supervised
from autodispatch._models.train.penalty import Penalty, penalised
from autodispatch._programs.chains import chain_graph
from autodispatch._programs.criterion import Criterion, Operands, Term
from autodispatch._programs.losses import LOSSES, Loss, supervised
from autodispatch._programs.operands import JoinedGradient
from autodispatch._programs.structure import Structure

_OUTPUTS = "identity", "exp", "logistic", "softmax"


def _squared_error(z: Node, target: Node) -> Node:
    """scikit-learn reports the mean over the outputs, but descends their sum."""
    half = 0.5 * square(z - target)
    return differentiated_as(half * (1 / z.width), half)


def _poisson(z: Node, target: Node) -> Node:
    """Half the deviance of the mean exp(z): t log(t / mean) - t + mean."""
    return where(target > 0, target * (log(target) - z), 0) + (exp(z) - target)


@lru_cache
def _loss(output: str, dtype: str) -> Loss:
    if output in ("identity", "exp"):
        return Loss(_squared_error if output == "identity" else _poisson)
    exact = LOSSES["bce" if output == "logistic" else "cross_entropy"].terms

    def clipped(z: Node, target: Node) -> Node:
        """Its value, though not its slope, takes no probability to be below epsilon."""
        terms = exact(z, target)
        return differentiated_as(minimum(terms, -float(np.log(np.finfo(dtype).eps))), terms)

    return Loss(clipped)


@dataclass(frozen=True)
class _Sums(Criterion):
    """Sums over the rows of a weighted loss and of its weight. With a penalty, their quotient."""

    def factor(self, n_losses: Expr) -> Expr:
        return expr.as_expr(1, WIDE)

    def conclude(
        self,
        p: Builder,
        operands: Operands,
        gradient: JoinedGradient | None,
        totals: Sequence[Sequence[Expr]],
    ) -> Expr:
        """A batch whose weights sum to zero has no loss and no gradient."""
        ((loss, mass),) = totals
        if operands.penalty is None or gradient is None:
            return loss
        alpha, share = (
            operands.penalty.view(1, 1),
            p.let(expr.where(expr.equal(mass, 0), 0, 1 / mass)),
        )
        strength, scale, (part,) = cast(alpha, p.dtype), cast(share, p.dtype), self.parts
        stops = [*(start for start, _ in part.matrices[1:]), part.n_params]
        for (start, size), stop in zip(part.matrices, stops, strict=True):
            w, dw = operands.weights[0].view(start, size), gradient.span(0, start, size)
            db = gradient.span(0, start + size, stop - start - size)
            squares = p.reduce("sum", w * w, assigning={dw: (dw + strength * w) * scale})
            p.assign({db: db * scale})
            loss = loss + 0.5 * alpha * cast(squares, WIDE)
        return loss * share


class PerceptronLoss(Supervised):
    """Its losses are named by the output's activation. With `dx`, x has a cotangent too."""

    def __init__(self, structure: Structure, dx: bool = False) -> None:
        super().__init__(chain_graph(structure))
        self.dx = dx

    def check_name(self, loss: Any) -> str:
        return checks.one_of(loss, "output activation", _OUTPUTS)

    def is_categorical(self, loss: str) -> bool:
        return loss == "softmax"

    def criterion(
        self, model: Graph, layout: Layout, loss: Any, penalty: Penalty | None
    ) -> Criterion:
        graph = supervised(model, _loss(loss, model.dtype), layout.labels)
        is_weighted = layout.weight is not None
        weight = placeholder(2, 1) if is_weighted else literal(1)
        results = Result(weight * graph.results[0].node, ()), Result(weight, ())
        graph = replace(
            graph, arguments=(*graph.arguments, *[Port((1,))] * is_weighted), results=results
        )
        return _Sums((Term(graph, (0,)),), graph.parts, (0,), penalised(penalty), dx=self.dx)


source_for = lru_cache(maxsize=256)(PerceptronLoss)
