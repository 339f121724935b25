"""Warnings about an ensemble that goes on training, but hardly as its caller means."""

from typing import Any

import numpy as np

from autodispatch._models.batch import Layout
from autodispatch._models.caution import warn
from autodispatch._models.network import Network
from autodispatch._routes.places import Array


def doubt_clones(model: Network, optimizer: Any, layout: Layout, operands: list[Array]) -> None:
    """Warn if nothing in this training would set an ensemble's members apart."""
    if len(model._blueprints) == 1 or model._diverged or model._weights.home is not None:
        return
    per_member = [model._weights.on(None), np.atleast_1d(getattr(optimizer, "lr", 0))]
    if layout.rows.members:
        per_member += operands[: 3 if layout.objective.weight_width else 2]
    if all(map(_all_alike, per_member)):
        model._warn_once(
            "all members of this ensemble have the same weights, data and rate, so they will stay "
            "the same; give each chain its own seed, or its own data with per_member=True"
        )


def _all_alike(array: Array) -> bool:
    # NaN, which a masked target may be, counts as like NaN.
    first = array[0]
    return all(((each == first) | (np.isnan(each) & np.isnan(first))).all() for each in array[1:])


def report_frozen(model: Network, before: tuple[int, ...]) -> None:
    """Warn of members that have diverged since the model's list of them was `before`."""
    if frozen := [member for member in model._diverged if member not in before]:
        warn(
            f"training turned non-finite in member(s) {frozen}, now frozen at their last finite "
            f"weights; lower lr, set clip_norm, or check the data, and assign params to thaw them"
        )
