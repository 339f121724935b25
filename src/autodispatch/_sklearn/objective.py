"""What scikit-learn's perceptrons minimise, in the tile language.

Over a batch with sample weights s, it is (sum s loss + alpha |W|^2 / 2) / sum s. The chain ends
before its output activation, which each loss applies itself and is named after.
"""

from dataclasses import dataclass

import numpy as np

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import WIDE, Expr, cast, equal, exp, log, minimum, where
from autodispatch._spec.losses import LOSSES, Loss, elementwise, one_hot
from autodispatch._spec.objective import Data, Objective
from autodispatch._spec.passes import Passes
from autodispatch._spec.program import ROW, Tile


def _squared_error(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    """scikit-learn reports the mean over the outputs, but descends their sum."""
    error = z - target
    return error * error * (0.5 / z.width), error


def _poisson(z: Expr, target: Expr) -> tuple[Expr, Expr]:
    """Half the deviance of the mean exp(z): t log(t / mean) - t + mean."""
    excess = exp(z) - target
    return where(target > 0, target * (log(target) - z), 0) + excess, excess


def _clipped(loss: Loss) -> Loss:
    """A log loss whose value, though not its slope, takes no probability to be below epsilon."""

    def terms(p: Builder, z: Tile, target: Expr, weight: Expr | None) -> tuple[Expr, Expr]:
        term, slope = loss.terms(p, z, target, weight)
        return minimum(term, -float(np.log(np.finfo(z.dtype).eps))), slope

    return Loss(terms)


_LOSSES = {
    "identity": Loss(elementwise(_squared_error)),
    "exp": Loss(elementwise(_poisson)),
    "logistic": _clipped(LOSSES["bce"]),
    "softmax": _clipped(LOSSES["cross_entropy"]),
}


class Batch(Data):
    """The operands, and once the rows have been visited, the sum of their sample weights."""

    mass: Expr


@dataclass(frozen=True)
class MlpObjective(Objective):
    """`mean_loss` leaves the loss and the gradient as sums, and `penalise` divides them."""

    @property
    def definition(self) -> Loss:
        return _LOSSES[self.loss]

    def declare(self, p: Builder, n_in: int, n_out: int) -> Batch:
        return Batch(*super().declare(p, n_in, n_out))

    def mean_loss(self, p: Builder, z: Tile, data: Data, row: Expr = ROW) -> tuple[Expr, Tile]:
        target: Expr = p.read(data.y, row=row)
        if self.labels:
            target = one_hot(target, z.width, p.dtype)
        terms, slopes = self.definition.terms(p, z, target, None)
        mass = cast(p.n_rows, WIDE)
        if data.weight is not None:
            weight = p.read(data.weight, row=row)
            terms, slopes, mass = terms * weight, slopes * weight, p.total(weight)
        _as_batch(data).mass = mass
        cotangent = Tile(p.dtype, z.width)
        return p.total(p.reduce("sum", terms, assigning={cotangent: slopes})), cotangent

    def penalise(self, chain: Passes, data: Data, loss: Expr) -> Expr:
        """A batch whose weights sum to zero has no loss and no gradient."""
        p, mass = chain.p, _as_batch(data).mass
        if data.penalty is None or p.gradient is None:
            raise TypeError("this objective is for a program with a penalty and a gradient")
        alpha = data.penalty.view(1, 1)
        share = p.let(where(equal(mass, 0), 0, 1 / mass))
        strength, scale = cast(alpha, p.dtype), cast(share, p.dtype)
        for matrix in chain.structure.matrices:
            span = matrix.start, matrix.n_in * matrix.n_out
            w, dw = chain.weights.view(*span), p.gradient.view(*span)
            db = p.gradient.view(matrix.bias_start, matrix.n_out)
            squares = p.reduce("sum", w * w, assigning={dw: (dw + strength * w) * scale})
            p.assign({db: db * scale})
            loss = loss + 0.5 * alpha * cast(squares, WIDE)
        return loss * share


def _as_batch(data: Data) -> Batch:
    if not isinstance(data, Batch):
        raise TypeError("these operands were declared by another objective")
    return data
