"""The two stochastic solvers: their settings, their state and the schedule of their rate."""

import copy
from typing import Any, Self

from autodispatch._dispatch.residency import Resident
from autodispatch._models.chain import Chain
from autodispatch._models.optimizers import Optimizer, State
from autodispatch._routes import places
from autodispatch._spec.rules import RULES

_ADAPTIVE_DIVISOR, _ADAPTIVE_FLOOR = 5, 1e-6


class Solver(Optimizer):
    """It keeps the estimator's arguments as they were when it was made, as scikit-learn's does."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(lr=arguments["learning_rate_init"], clip_norm=None)
        self._arguments = arguments

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "arguments": self._arguments}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self._arguments = saved["arguments"]

    @property
    def learning_rate(self) -> float:
        """As scikit-learn's optimizers name it."""
        return float(self.lr)

    @property
    def changes_every_epoch(self) -> bool:
        return False

    def end_epoch(self, rows_seen: int) -> None:
        """Set the rate for the next epoch."""

    def on_plateau(self) -> tuple[bool, str]:
        """Whether to stop now that progress has stalled, and how to say so."""
        return True, "Stopping."

    def resumed(self, chain: Chain) -> Self:
        """A copy that goes on with `chain`, from fresh moments if its size is not theirs."""
        twin = copy.copy(self)
        if (state := twin._state) is not None:
            moments = state.moments.on(None)
            twin._state = None
            if moments.size == RULES[self._rule].n_moments * chain._structure.n_params:
                resident = Resident(places.contiguous(moments, chain.dtype))
                twin._state = State(chain._signature, resident, state.steps)
        return twin


class AdamSolver(Solver):
    _rule = "adam"

    def _rule_settings(self) -> list[Any]:
        return [self.lr, *(self._arguments[name] for name in ("beta_1", "beta_2", "epsilon"))]


class SgdSolver(Solver):
    _rule = "sgd"

    def _rule_settings(self) -> list[Any]:
        return [self.lr, self._arguments["momentum"], self._arguments["nesterovs_momentum"]]

    @property
    def changes_every_epoch(self) -> bool:
        return bool(self._arguments["learning_rate"] == "invscaling")

    def end_epoch(self, rows_seen: int) -> None:
        if self.changes_every_epoch:
            decay = (rows_seen + 1) ** self._arguments["power_t"]
            self.lr = float(self._arguments["learning_rate_init"]) / decay

    def on_plateau(self) -> tuple[bool, str]:
        if self._arguments["learning_rate"] != "adaptive":
            return super().on_plateau()
        if self.lr <= _ADAPTIVE_FLOOR:
            return True, "Learning rate too small. Stopping."
        self.lr /= _ADAPTIVE_DIVISOR
        return False, f"Setting learning rate to {self.lr:f}"


_ARGUMENTS = (
    *("learning_rate_init", "learning_rate", "power_t", "momentum", "nesterovs_momentum"),
    *("beta_1", "beta_2", "epsilon"),
)


def new_solver(estimator: Any) -> Solver:
    kind = AdamSolver if estimator.solver == "adam" else SgdSolver
    return kind({name: getattr(estimator, name) for name in _ARGUMENTS})
