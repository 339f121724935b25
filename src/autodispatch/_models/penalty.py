"""A penalty on the size of the weights."""

from dataclasses import dataclass, field

import numpy as np

from autodispatch._models import checks
from autodispatch._routes.places import Array
from autodispatch._spec.objective import Penalised


@dataclass(frozen=True)
class Penalty:
    """Adds l1 * sum|w| + l2 * sum(w^2) / 2 to a loss, over the biases too if `biases`."""

    l1: float = 0
    l2: float = 0
    biases: bool = False
    _penalised: Penalised = field(init=False, repr=False, compare=False)
    _operand: Array = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        strengths = checks.number(self.l1, "l1"), checks.number(self.l2, "l2")
        object.__setattr__(self, "_penalised", "all" if self.biases else "weights")
        object.__setattr__(self, "_operand", np.array(strengths))
