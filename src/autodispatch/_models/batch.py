"""Inputs, targets and weights, checked against a chain and laid out as a plan's operands."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from autodispatch._models import checks, targets
from autodispatch._models.penalty import Penalty
from autodispatch._routes import places
from autodispatch._routes.cpu.shortcuts import Carrying, Like
from autodispatch._routes.places import Array
from autodispatch._spec.losses import LOSSES
from autodispatch._spec.objective import Objective

Shape = tuple[int, ...]
Extents = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True)
class Rows:
    """The axes of x before its features: `members` is () if all members read the same rows."""

    members: Shape
    shape: Shape

    @staticmethod
    def of(x: Shape, n_in: int, members: Shape) -> "Rows":
        if x[-1:] != (n_in,):
            if len(x) == 2 and x[0] == n_in:
                remedy = "pass x.T if samples are in columns"
            elif n_in == 1:
                remedy = "pass x[..., None] if each value is a sample"
            else:
                remedy = f"its last axis must have length {n_in}"
            raise ValueError(
                f"x has shape {x} but the chain takes {n_in} features per row; {remedy}"
            )
        if x[:-1][: len(members)] != members:
            raise ValueError(
                f"x has shape {x}, but per_member=True needs a first axis of {members[0]} members"
            )
        return Rows(members, x[len(members) : -1])

    @property
    def count(self) -> int:
        return prod(self.shape)

    def extent(self, name: str) -> tuple[str, int, int]:
        return name, prod(self.members), self.count


@dataclass(frozen=True, eq=False)
class Layout:
    """All that follows from the shapes of a batch. `weight_shape` has y's axes and a feature's."""

    rows: Rows
    n_out: int
    objective: Objective
    given_weight_shape: Shape | None
    weight_shape: Shape | None
    spread_weight_shape: Shape | None
    extents: Extents
    #: The chain's dtype, which y and weight take, if x has another.
    dtype: checks.Dtype | None = None

    @staticmethod
    def of(
        rows: Rows, n_out: int, y: Shape, weight: Shape | None, loss: Any, penalty: Penalty | None
    ) -> "Layout":
        loss = checks.one_of(loss, "loss", LOSSES)
        categorical = LOSSES[loss].categorical
        lead = (*rows.members, *rows.shape)
        if y != (*lead, n_out) and not (y == lead and (categorical or n_out == 1)):
            wanted = f"{(*lead, n_out)}" + f", or {lead} for labels" * categorical
            raise ValueError(
                f"y has shape {y} but the chain's output for x has shape {(*lead, n_out)}; "
                f"give y the shape {wanted}"
            )
        extents = [rows.extent("x"), rows.extent("y")]
        shape = spread = None
        if weight is not None:
            shape = spread = weight_axes(weight, y, lead)
            slots, across = shape[: len(rows.members)], shape[len(rows.members) : -1]
            if prod(across) != 1:
                spread = (*slots, *rows.shape, shape[-1])
            extents.append(("weight", prod(slots), prod(spread[len(slots) : -1])))
        if penalty is not None:
            extents.append(("penalty", 1, 1))
        objective = Objective(
            loss,
            labels=categorical and y == lead,
            weight_width=0 if shape is None else shape[-1],
            penalised=None if penalty is None else penalty._penalised,
        )
        return Layout(rows, n_out, objective, weight, shape, spread, tuple(extents))

    def with_x(self, x_dtype: str, dtype: checks.Dtype) -> "Layout":
        """For an x that keeps a dtype of its own, in a chain of `dtype`."""
        return replace(self, objective=replace(self.objective, x_dtype=x_dtype), dtype=dtype)

    def some_rows(self) -> int:
        """How many rows there are, for a call that cannot do with none."""
        if not self.rows.count:
            raise ValueError(
                f"x has no rows (its rows have shape {self.rows.shape}); pass some data"
            )
        return self.rows.count

    def operands(self, x: Array, y: Array, weight: Array, penalty: Penalty | None) -> list[Array]:
        """In the order of `Data`. A host `y` or `weight` goes to the GPU that `x` is on."""
        dtype = x.dtype if self.dtype is None else self.dtype
        if weight is not None:
            weight = weight.reshape(self.weight_shape)
        if self.objective.labels:
            arrays = [x, self._labels(y, weight)]
        else:
            arrays = [x, places.contiguous(y, dtype)]
        if weight is not None:
            if self.spread_weight_shape != self.weight_shape:
                weight = np.broadcast_to(weight, self.spread_weight_shape or ())
            arrays.append(places.contiguous(weight, dtype))
        if not all(type(array) is np.ndarray for array in arrays):
            arrays = [places.move(array, places.place_of(x)) for array in arrays]
        return arrays if penalty is None else [*arrays, penalty._operand]

    def as_arguments(self, operands: list[Array], penalty: Penalty | None) -> list[Any] | None:
        """(per_member, x, y, weight, loss, penalty) for a shortcut, if one can take them as given.

        It would not check labels, but a bad one makes the loss NaN.
        """
        objective, given = self.objective, self.given_weight_shape
        if self.spread_weight_shape != self.weight_shape or (objective.penalised and not penalty):
            return None
        weight = None if given is None else Like(given, operands[2].dtype)
        carried = penalty and Carrying(penalty, penalty._operand)
        return [bool(self.rows.members), *operands[:2], weight, objective.loss, carried]

    def _labels(self, y: Array, weight: Array) -> Array:
        """Labels on a GPU are not looked at, which would mean waiting: a bad one gives NaN."""
        on_host = isinstance(y, np.ndarray)
        if y.dtype.kind != "f":
            labels = places.contiguous(y, checks.INT64)
            if not on_host or not y.size or labels.view(np.uint64).max() < self.n_out:
                return labels
        valid = (y >= 0) & (y < self.n_out) & (y == np.floor(y))
        if on_host:
            ignored = False if weight is None else places.move(weight[..., 0] == 0, None)
            check_labels(y, valid | ignored, self.n_out)
        return places.contiguous(np.where(valid, y, np.int64(-1)), checks.INT64)

    def refuse_bad_data(self, operands: list[Array], what: str = "") -> None:
        """Refuse data that a fit cannot learn from: not finite, or with no meaning for the loss."""
        x, y, *rest = operands
        targets.refuse_one_class(self.objective.loss, self.n_out)
        lead = slice(len(self.rows.members) + len(self.rows.shape))
        checks.finite(x, f"{what}x", lead)
        ignored = None
        if self.weight_shape is not None:
            checks.finite(rest[0], f"{what}weight", lead)
            ignored = rest[0] == 0
        y = y.reshape(*x.shape[:-1], -1)
        if self.objective.labels:
            valid = (y >= 0) & (y < self.n_out)
            check_labels(y, valid if ignored is None else valid | ignored, self.n_out)
        else:
            checks.finite(y, f"{what}y", lead, ignored)
            targets.refuse_improbable(self.objective.loss, y, f"{what}y", ignored)

    def doubt_targets(self, operands: list[Array]) -> None:
        """Warn of targets that a fit can learn from, but that look like a mistake."""
        if self.objective.definition.categorical and not self.objective.labels and self.n_out > 1:
            ignored = None if self.weight_shape is None else operands[2] == 0
            targets.doubt_sums(operands[1], ignored)


def weight_axes(weight: Shape, y: Shape, lead: Shape) -> Shape:
    """The shape of `weight` with an axis for each of `lead` and one for features."""
    fits = len(weight) in (len(y), len(lead)) and all(
        length in (1, full) for length, full in zip(weight, y, strict=False)
    )
    if not fits and weight:
        raise ValueError(
            f"weight has shape {weight} but y has shape {y}; give it y's shape, in which any "
            f"axis may be 1, or {lead} for one weight a row"
        )
    return (*weight, *[1] * (len(lead) + 1 - len(weight)))


def check_labels(y: Array, valid: Array, n_classes: int) -> None:
    if not valid.all():
        targets.refuse_one_class("cross_entropy", n_classes)
        row = int(valid.argmin())
        raise ValueError(
            f"y has the label {y.ravel()[row]} in row {row}, but the chain has {n_classes} "
            f"outputs; number the classes from 0 to {n_classes - 1}"
        )


def check_penalty(penalty: Any) -> None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty is {penalty!r}; pass Penalty(l1=..., l2=...) or None")
