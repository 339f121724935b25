"""Fitting an ODE to a series: a solve, its reverse pass and an update, each epoch."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import untraced
from autodispatch._errors import DivergenceError, SolverError
from autodispatch._models.ode.integration import InitialValues, Integration
from autodispatch._models.ode.shooting import Shooting
from autodispatch._models.train import own_gradients
from autodispatch._models.train.lbfgs import LBFGS, minimise
from autodispatch._models.train.loop import Course
from autodispatch._models.train.monitor import History, Monitor
from autodispatch._models.train.updater import Updater
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route


class OdeFit(Course):
    """Routed once. The solves run on that route; the updates, which are small, on the host."""

    route: Route
    place: Place

    def __init__(
        self,
        shooting: Shooting,
        call: Call,
        problems: InitialValues,
        rollout: InitialValues,
        monitor: Monitor,
        learn_starts: bool,
    ) -> None:
        self.shooting, self.call, self.problems, self.rollout = shooting, call, problems, rollout
        super().__init__(monitor)
        self.net, self.learn_starts = shooting.net, learn_starts
        self.starts = shooting.starts.copy()

    def run(self, optimizer: Any) -> History:
        def job(route: Route, place: Place) -> History:
            self.route, self.place = route, place
            return self._completed(Course.run(self, optimizer))

        with self.trainee.writer:
            return self.call.run(job, [self.net.resident])

    def _integration(self, weights: Resident, problems: InitialValues) -> Integration:
        return Integration(self.call, self.route, self.place, weights, problems)

    def _evaluate(
        self, weights: Resident, starts: Array, gradient: bool = True
    ) -> tuple[float, Array, Array]:
        integration = self._integration(weights, replace(self.problems, u0=starts))
        return self.shooting.evaluate(integration, gradient)

    def descend(self, updater: Updater, loop: Callable[[], None]) -> None:
        """An update stands once the weights that it gave have been solved with."""
        self.for_starts = Updater(updater.rule, {}, updater.rule_settings)
        self.good = self.net.resident, updater.state
        try:
            loop()
            self._evaluate(self.net.resident, self.starts, gradient=False)
        except (SolverError, DivergenceError) as error:
            self.net.resident, updater.state = self.good
            raise type(error)(
                f"in epoch {self.monitor.epoch}, {error}. The chain keeps its last good weights; "
                f"a lower lr or more segments may help"
            ) from None

    def advance(self, updater: Updater) -> Array:
        weights = self.net.resident
        value, dparams, dstarts = self._evaluate(weights, self.starts)
        if not math.isfinite(value):
            raise DivergenceError(f"the loss is {value}; lower lr, or rescale the data")
        self.good = weights, updater.state
        with untraced(self.route.name if self.place is None else "cpu"):
            own_gradients.update(updater, self.net.owner(), dparams)
            if self.learn_starts:
                self.for_starts.hyperparameters = {**updater.hyperparameters, "weight_decay": 0}
                self.for_starts.retune()
                own_gradients.update(self.for_starts, self.starts, dstarts)
        return np.array([[value]])

    def search(self, options: LBFGS) -> None:
        net, n_params = self.net, self.trainee.width

        def starts_in(vector: Array) -> Array:
            starts = vector[n_params:].astype(net.dtype) if self.learn_starts else self.starts
            return starts.reshape(self.starts.shape)

        def join(params: Array, starts: Array) -> Array:
            return np.concatenate([params, starts.ravel()]) if self.learn_starts else params

        def objective(vector: Array) -> tuple[float, Array]:
            weights = Resident(net.vector(vector[:n_params]))
            value, dparams, dstarts = self._evaluate(weights, starts_in(vector))
            return value, join(dparams, dstarts)

        def follow(vector: Array) -> None:
            self.starts = starts_in(vector)

        minimise(options, objective, join(self.trainee.params(), self.starts), follow, self.monitor)

    def _completed(self, history: History) -> History:
        shooting, weights = self.shooting, self.net.resident
        if self.learn_starts:
            history.starts = self.starts.reshape(-1, *shooting.observed.shape[1:])
        if shooting.segments.count > 1:
            problems = replace(self.rollout, u0=self.starts[: shooting.n_series])
            try:
                solution = self._integration(weights, problems).solve()
            except SolverError:
                history.rollout_loss = math.inf
            else:
                history.rollout_loss = shooting.compare(weights, solution)[0]
        return history
