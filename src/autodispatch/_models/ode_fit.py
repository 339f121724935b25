"""Fitting an ODE to a series: a solve, its reverse pass and an update, each epoch."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import untraced
from autodispatch._errors import DivergenceError, SolverError
from autodispatch._models.flight import Course, Flight
from autodispatch._models.lbfgs import LBFGS, minimise
from autodispatch._models.monitor import History, Monitor
from autodispatch._models.optimizers import Adam, check_optimizer
from autodispatch._models.shooting import Shooting
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route


class OdeFit:
    """Routed once. The solves run on that route; the updates, which are small, on the host."""

    route: Route
    place: Place

    def __init__(
        self,
        shooting: Shooting,
        call: Call,
        course: Course,
        rollout: Course,
        monitor: Monitor,
        learn_starts: bool,
    ) -> None:
        self.shooting, self.call, self.course, self.rollout = shooting, call, course, rollout
        self.net, self.monitor, self.learn_starts = shooting.net, monitor, learn_starts
        self.starts = shooting.starts.copy()

    def run(self, optimizer: Any) -> History:
        if not isinstance(optimizer, LBFGS):
            optimizer = Adam() if optimizer is None else check_optimizer(optimizer)
            optimizer._bind(self.net)

        def job(route: Route, place: Place) -> History:
            self.route, self.place = route, place
            (self._lbfgs if isinstance(optimizer, LBFGS) else self._descend)(optimizer)
            return self._history()

        return self.call.run(job, [self.net._weights])

    def _flight(self, weights: Resident, course: Course) -> Flight:
        return Flight(self.call, self.route, self.place, weights, course)

    def _evaluate(
        self, weights: Resident, starts: Array, gradient: bool = True
    ) -> tuple[float, Array, Array]:
        flight = self._flight(weights, replace(self.course, u0=starts))
        return self.shooting.evaluate(flight, gradient)

    def _descend(self, optimizer: Any) -> None:
        """An update stands once the weights that it gave have been solved with."""
        net, monitor = self.net, self.monitor
        for_starts = optimizer._without_state()
        good = net._weights, optimizer._state
        try:
            while not monitor.done:
                value, dparams, dstarts = self._evaluate(net._weights, self.starts)
                if not math.isfinite(value):
                    raise DivergenceError(f"the loss is {value}; lower lr, or rescale the data")
                good = net._weights, optimizer._state
                with untraced(self.route.name if self.place is None else "cpu"):
                    optimizer.update(net, dparams)
                    if self.learn_starts:
                        for_starts.lr, for_starts.weight_decay = optimizer.lr, 0
                        for_starts.update(self.starts, dstarts)
                monitor.record(np.array([[value]]))
            self._evaluate(net._weights, self.starts, gradient=False)
        except (SolverError, DivergenceError) as error:
            net._weights, optimizer._state = good
            raise type(error)(
                f"in epoch {monitor.epoch}, {error}. The chain keeps its last good weights; "
                f"a lower lr or more segments may help"
            ) from None

    def _lbfgs(self, options: LBFGS) -> None:
        net, n_params = self.net, self.net._structure.n_params

        def split(vector: Array) -> tuple[Array, Array]:
            starts = vector[n_params:].astype(net.dtype) if self.learn_starts else self.starts
            return vector[:n_params], starts.reshape(self.starts.shape)

        def join(params: Array, starts: Array) -> Array:
            return np.concatenate([params, starts.ravel()]) if self.learn_starts else params

        def objective(vector: Array) -> tuple[float, Array]:
            params, starts = split(vector)
            value, dparams, dstarts = self._evaluate(Resident(net._vector(params)), starts)
            return value, join(dparams, dstarts)

        def publish(vector: Array) -> None:
            net.params, self.starts = split(vector)

        minimise(options, objective, join(net.params, self.starts), publish, self.monitor)

    def _history(self) -> History:
        history, shooting, weights = self.monitor.history(), self.shooting, self.net._weights
        if self.learn_starts:
            history.starts = self.starts.reshape(-1, *shooting.observed.shape[1:])
        if shooting.segments.count > 1:
            course = replace(self.rollout, u0=self.starts[: shooting.n_series])
            try:
                solution = self._flight(weights, course).solve()
            except SolverError:
                history.rollout_loss = math.inf
            else:
                history.rollout_loss = shooting.compare(weights, solution)[0]
        return history
