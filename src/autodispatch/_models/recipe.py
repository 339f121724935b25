"""The arguments of an ensemble's fit, as plain data that can be cut down to some of its members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from autodispatch._models import checks, training
from autodispatch._models.batch import Layout
from autodispatch._models.monitor import Callback, History
from autodispatch._models.penalty import Penalty
from autodispatch._models.trainable import Trainable
from autodispatch._routes import places
from autodispatch._routes.places import Array

Bound = tuple[Layout, list[Array]]


class Data(NamedTuple):
    """`arrays` is (x, y) or (x, y, weight)."""

    arrays: Any
    per_member: bool

    def of(self, members: int | slice, on_host: bool) -> "Data":
        """For one member as a chain, or for a range of them. The arrays have been checked."""
        arrays = [checks.real_array(array, "data") for array in self.arrays if array is not None]
        if self.per_member:
            all_alike = 0 if isinstance(members, int) else slice(None)
            arrays = [a[members if len(a) > 1 else all_alike] if a.ndim else a for a in arrays]
        if on_host:
            arrays = [places.move(places.contiguous(a, a.dtype), None) for a in arrays]
        return Data(arrays, self.per_member and isinstance(members, slice))


@dataclass(frozen=True)
class Recipe:
    data: Data
    validation: Data | None
    loss: str
    penalty: Penalty | None
    epochs: int
    batch_size: Any
    shuffle: bool
    seed: int | None
    patience: int | None

    def of(self, members: int | slice, on_host: bool = False) -> "Recipe":
        validation = self.validation and self.validation.of(members, on_host)
        return replace(self, data=self.data.of(members, on_host), validation=validation)

    def _bind(self, model: Trainable) -> tuple[Bound, Bound | None]:
        x, y, weight = (*self.data.arrays, None)[:3]
        arrays, per_member = self.validation or (None, False)
        return (
            model._bind(x, y, self.loss, weight, self.penalty, self.data.per_member),
            model._bind_validation(arrays, self.loss, per_member),
        )

    def check(self, model: Trainable) -> None:
        """Refuse bad data before it is cut, so that an error names the caller's own rows."""
        for bound, what in zip(self._bind(model), ("", "validation "), strict=True):
            if bound is not None:
                bound[0].refuse_bad_data(bound[1], what)

    def run(
        self,
        model: Trainable,
        optimizer: Any,
        callback: Callback | None = None,
        progress: bool | None = False,
        loop: Callable[..., training.Epochs] | None = None,
    ) -> History:
        data, validation = self._bind(model)
        return training.fit(
            model,
            *data,
            optimizer=optimizer,
            epochs=self.epochs,
            batch_size=self.batch_size,
            shuffle=self.shuffle,
            seed=self.seed,
            validation=validation,
            patience=self.patience,
            callback=callback,
            progress=progress,
            loop=loop,
        )


def joined(parts: Sequence[History], diverged: Sequence[int]) -> History:
    """The histories of consecutive members or ranges of them, padded with NaN to one length."""

    def stack(curves: list[Array]) -> Array:
        rows = [row for curve in curves for row in np.atleast_2d(curve)]
        table = np.full((len(rows), max(map(len, rows))), np.nan)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table

    loss, validation_loss = [part.loss for part in parts], [part.validation_loss for part in parts]
    return History(stack(loss), stack(validation_loss), list(diverged))
