"""The calls of a chain and an ensemble that reach beyond reading the weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from autodispatch._dispatch.settings import untraced
from autodispatch._models import checks, columns
from autodispatch._models.batch import Layout, Shape
from autodispatch._models.network import Network
from autodispatch._models.optimizers import Adam, Optimizer, check_optimizer
from autodispatch._models.penalty import Penalty
from autodispatch._models.stepping import step
from autodispatch._routes.places import Array
from autodispatch._spec.losses import LOSSES
from autodispatch._spec.tasks import Evaluate, Gradient

_OPS = ("forward", "loss", "grad", "vjp", "jacobian", "step", "update", "blend")


class Trainable(Network):
    def _by_name(self, x: Any, validation: Any) -> tuple[Any, Any, columns.Columns | None]:
        """A fit's x and validation data with their columns in order, and the names of those."""
        known, names = self._columns, columns.names_of(x, self._structure.n_in)
        if names is None or sorted(names) == sorted(known or ()):
            names = known
        x = columns.in_order(x, known or names)
        if isinstance(validation, tuple | list) and validation:
            validation = columns.in_order(validation[0], names), *validation[1:]
        return x, validation, names

    @contextmanager
    def _learning(self, names: columns.Columns | None) -> Iterator[None]:
        """Around a fit. The model keeps these names, unless the fit fails before any update."""
        with self._writer:
            before, weights, self._columns = self._columns, self._weights, names
            try:
                yield
            except BaseException:
                if self._weights is weights:
                    self._columns = before
                raise

    def _bind_validation(
        self, validation: Any, loss: str, per_member: bool
    ) -> tuple[Layout, list[Array]] | None:
        if validation is None:
            return None
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise TypeError("validation must be a pair (x, y), or (x, y, weight)")
        x, y, weight = (*validation, None)[:3]
        try:
            return self._bind(x, y, loss, weight, None, per_member)
        except ValueError as error:
            raise ValueError(f"in validation, {error}") from None

    def prepare(
        self,
        batch: int,
        op: str = "forward",
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        optimizer: Optimizer | None = None,
        wrt: str = "both",
    ) -> None:
        """Compile and decide now, so that no later call of this kind on `batch` rows pauses.

        The keywords are those that the later calls will have. Nothing about the model changes.
        For "update" and "blend", which take no rows, any `batch` will do.
        """
        checks.one_of(op, "op", _OPS)
        categorical = LOSSES[checks.one_of(loss, "loss", LOSSES)].categorical
        rule = Adam() if optimizer is None else check_optimizer(optimizer)
        structure = self._structure
        shapes: list[Shape] = [(checks.whole(batch, "batch", 0),)]
        if op in ("update", "blend"):
            for _ in range(2):
                with untraced():
                    if op == "blend":
                        self.copy().blend(self, 0.5)
                    else:
                        rule._without_state().update(self.copy(), np.ones_like(self.params))
            return
        if batch == 1 and weight is None:
            shapes.append(())
        # A leading Scale has other kernels for float64 input.
        dtypes = {checks.FLOAT64, self._dtype} if structure.scales_input else {self._dtype}
        # Only a call that repeats gets a shortcut or a graph.
        for dtype, rows in product(dtypes, 2 * shapes):
            x = np.zeros((*rows, structure.n_in), dtype)
            y = np.zeros((*rows, structure.n_out), self._dtype)
            with untraced():
                if op == "forward":
                    self._forward(x, None, False)
                elif op == "jacobian":
                    self._jacobian(x, False)
                elif op == "vjp":
                    self._vjp(x, y, wrt, False)
                else:
                    labels = [np.zeros(rows, int)] if categorical and np.ndim(weight) < 2 else []
                    for target in [y, *labels]:
                        arguments = False, x, target, weight, loss, penalty
                        if op == "step":
                            step(self.copy(), rule._without_state(), *arguments)
                        else:
                            self._evaluate(Gradient if op == "grad" else Evaluate, *arguments)

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the model, and an optimizer's state if given, to a safetensors file."""
        from autodispatch._interop.files import save

        save(self, path, optimizer)
