"""A penalty on the size of the weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autodispatch._models.inputs import checks
from autodispatch._programs.criterion import Penalised
from autodispatch._routes.places import Array


@dataclass(frozen=True)
class Penalty:
    """Adds l1 * sum|w| + l2 * sum(w^2) / 2 to a loss, over the biases too if `biases`."""

    l1: float = 0
    l2: float = 0
    biases: bool = False

    def __post_init__(self) -> None:
        checks.number(self.l1, "l1"), checks.number(self.l2, "l2")


def check_penalty(penalty: Any) -> None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty is {penalty!r}; pass Penalty(l1=..., l2=...) or None")


def penalised(penalty: Penalty | None) -> Penalised:
    return None if penalty is None else "all" if penalty.biases else "weights"


def penalty_operands(penalty: Penalty | None) -> dict[str, Array]:
    return {} if penalty is None else {"penalty": np.array([penalty.l1, penalty.l2], float)}
