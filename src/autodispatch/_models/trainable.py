"""The calls of a chain and an ensemble that reach beyond reading the weights."""

import os
from typing import Any

import numpy as np

from autodispatch._dispatch.settings import untraced
from autodispatch._models import checks
from autodispatch._models.batch import Layout, Shape
from autodispatch._models.network import Network
from autodispatch._models.optimizers import Adam, Optimizer, check_optimizer
from autodispatch._models.penalty import Penalty
from autodispatch._models.stepping import step
from autodispatch._routes.places import Array
from autodispatch._spec.losses import LOSSES
from autodispatch._spec.tasks import Gradient

_OPS = ("forward", "grad", "vjp", "jacobian", "step")


class Trainable(Network):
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
        """
        checks.one_of(op, "op", _OPS)
        categorical = LOSSES[checks.one_of(loss, "loss", LOSSES)].categorical
        rule = Adam() if optimizer is None else check_optimizer(optimizer)
        structure = self._structure
        shapes: list[Shape] = [(checks.whole(batch, "batch", 0),)]
        if batch == 1 and weight is None:
            shapes.append(())
        # Only a call that repeats gets a shortcut or a graph.
        for rows in 2 * shapes:
            x, y = (np.zeros((*rows, n), self._dtype) for n in (structure.n_in, structure.n_out))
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
                        if op == "grad":
                            self._evaluate(Gradient, *arguments)
                        else:
                            step(self.copy(), rule._without_state(), *arguments)

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the model, and an optimizer's state if given, to a safetensors file."""
        from autodispatch._interop.files import save

        save(self, path, optimizer)
