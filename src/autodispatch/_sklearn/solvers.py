"""The two stochastic solvers: their settings, their state and the schedule of their rate."""

import copy
from functools import partial
from math import prod
from typing import Any, Self

from autodispatch._models.parts.trainee import Trainee
from autodispatch._models.train.optimizers import Hyperparameters, Optimizer, updater_of
from autodispatch._models.train.updater import OptimizerState, moments_shape
from autodispatch._sklearn import rules

_ADAPTIVE_DIVISOR, _ADAPTIVE_FLOOR = 5, 1e-6


class Solver(Optimizer):
    """It keeps the estimator's arguments as they were when it was made, as scikit-learn's does."""

    #: The arguments that its rule takes after the rate.
    _taken: tuple[str, ...]

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        super().__init__(lr=arguments["learning_rate_init"], clip_norm=None)

    @property
    def _rule_settings(self) -> Any:  # type: ignore[override]
        return partial(_after_the_rate, [self._arguments[name] for name in self._taken])

    def __getstate__(self) -> dict[str, Any]:
        """Each call has a new chain, so there is none to stay bound to."""
        return {**super().__getstate__(), "tokens": ()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._arguments = saved.get("arguments", {})  # Where 0.2.0 pickled them.
        super().__setstate__(saved)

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

    def resumed(self, trainee: Trainee) -> Self:
        """A copy that goes on with these weights, from fresh moments if its own do not fit."""
        updater = updater_of(twin := copy.copy(self))
        if (state := updater.state) is not None:
            moments, updater.state = state.resident.on(None).astype(trainee.dtype), None
            if moments.size == prod(moments_shape(self._rule, trainee)):
                updater.state = OptimizerState.of(trainee.signature, moments, state.steps)
        return twin


def _after_the_rate(others: list[Any], given: Hyperparameters) -> list[Any]:
    return [given["lr"], *others]


class AdamSolver(Solver):
    _rule, _taken = rules.ADAM, ("beta_1", "beta_2", "epsilon")


class SgdSolver(Solver):
    _rule, _taken = rules.SGD, ("momentum", "nesterovs_momentum")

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
