"""The quantity that training minimises: a mean loss over rows, plus a penalty on the weights."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import INDEX, WIDE, Expr, cast, maximum, sign
from autodispatch._spec.losses import LOSSES, Loss, one_hot
from autodispatch._spec.passes import Passes, Record
from autodispatch._spec.program import ROW, Operand, Tile
from autodispatch._spec.structure import Structure

Penalised = Literal["weights", "all"] | None


class Data(NamedTuple):
    """The operands of an objective, in the order that a plan takes those that are present."""

    x: Operand
    y: Operand
    weight: Operand | None
    penalty: Operand | None


@dataclass(frozen=True)
class Objective:
    """`weight_width` is 0 without weights, 1 for one per row, or else the output's width.

    `x_dtype` is empty if x has the chain's dtype.
    """

    loss: str = "mse"
    labels: bool = False
    weight_width: int = 0
    penalised: Penalised = None
    x_dtype: str = field(default="", kw_only=True)

    @property
    def definition(self) -> Loss:
        return LOSSES[self.loss]

    def declare(self, p: Builder, n_in: int, n_out: int) -> Data:
        return Data(
            p.rows("x", n_in, dtype=self.x_dtype),
            p.rows("y", 1, dtype=INDEX) if self.labels else p.rows("y", n_out),
            p.rows("weight", self.weight_width) if self.weight_width else None,
            p.vector("penalty", 2, dtype=WIDE) if self.penalised else None,
        )

    def mean_loss(self, p: Builder, z: Tile, data: Data, row: Expr = ROW) -> tuple[Expr, Tile]:
        """The mean loss (for use after `finish`), and its derivative by the outputs `z`."""
        target: Expr = p.read(data.y, row=row)
        if self.labels:
            target = one_hot(target, z.width, p.dtype)
        weight = None if data.weight is None else p.read(data.weight, row=row)
        terms, slopes = self.definition.terms(p, z, target, weight)
        terms_per_row = 1 if self.definition.categorical else z.width
        share = 1 / cast(maximum(p.n_rows * terms_per_row, 1), WIDE)
        cotangent = Tile(p.dtype, z.width)
        row_sum = p.reduce("sum", terms, assigning={cotangent: slopes * cast(share, p.dtype)})
        return p.total(row_sum) * share, cotangent

    def through(self, chain: Passes, data: Data, row: Expr = ROW) -> Expr:
        """Run the chain on the data, and backwards too if the program has a gradient."""
        p, structure = chain.p, chain.structure
        last = structure.layers[-1].activation
        logits = last == self.definition.absorbs and not structure.scales_output
        record = None if p.gradient is None else Record()
        z = chain.forward(chain.scale_input(p.read(data.x, row=row)), record, logits=logits)
        loss, cotangent = self.mean_loss(p, z, data, row)
        if record is not None:
            chain.backward(record, cotangent, dx=False, dparams=True)
        return loss

    def penalise(self, chain: Passes, data: Data, loss: Expr) -> Expr:
        """After `finish`: the loss with its penalty, whose derivative joins any gradient."""
        if data.penalty is None:
            return loss
        l1, l2 = data.penalty.scalars()
        return add_penalty(chain, self.penalised, l1, l2, loss)


MEAN_SQUARED_ERROR = Objective()


def add_penalty(chain: Passes, penalised: Penalised, l1: Expr, l2: Expr, loss: Expr) -> Tile:
    """loss + l1 sum|w| + l2 sum(w^2) / 2."""
    p = chain.p
    total = p.let(loss)
    for strength, is_l2 in ((l1, False), (l2, True)):
        with p.when(strength > 0):
            value: Expr = total
            for start, width in _spans(chain.structure, penalised):
                w = chain.weights.view(start, width)
                size, slope = (w * w, w) if is_l2 else (abs(w), sign(w))
                g = None if p.gradient is None else p.gradient.view(start, width)
                pulled = {} if g is None else {g: g + cast(strength, p.dtype) * slope}
                summed = cast(p.reduce("sum", size, assigning=pulled), WIDE)
                value = p.let(value + summed * strength * (0.5 if is_l2 else 1))
            p.assign({total: value})
    return total


def _spans(structure: Structure, penalised: Penalised) -> list[tuple[int, int]]:
    if penalised == "all":
        return [(0, structure.n_params)]
    return [(matrix.start, matrix.n_in * matrix.n_out) for matrix in structure.matrices[::-1]]
