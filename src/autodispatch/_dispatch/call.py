"""A problem's cached prices and plans, and the choice among them that each call makes."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from autodispatch._dispatch import environment
from autodispatch._dispatch.pricing import quote
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings, record
from autodispatch._errors import DispatchWarning, RouteError
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Fault, Plan, Route
from autodispatch._routes.registry import ROUTES
from autodispatch._spec.problem import Problem

T = TypeVar("T")
_warned: set[str] = set()


class Call:
    """A problem whose data lies at `place`, priced under the settings in force when it was made.

    `direct` is the plan to run on host arrays if there is nothing left to decide or to record,
    provided that the weights are on the host.
    """

    def __init__(self, problem: Problem, place: Place) -> None:
        settings, self.environment = current_settings(), environment.current()
        self.problem, self.place, self.tracing = problem, place, settings.tracing
        self.choice = settings.choice or self.environment.choice
        quoted = quote(problem, "cpu" if place is None else "gpu", self.choice, self.environment)
        self.prices = quoted.prices
        if not self.prices:
            reasons = [
                f"{name}: {reason}"
                for name, reason in quoted.out.items()
                if self.choice in ("auto", name, ROUTES[name].device)
            ]
            raise RouteError(
                f"use({self.choice!r}) cannot run this {problem.task.op} ({'; '.join(reasons)}); "
                f"use 'auto' to let another route run it"
            )
        self._plans: dict[tuple[str, Problem], Plan] = {}
        best = ROUTES[next(iter(self.prices))]
        #: Whether the choice is the same wherever the weights are.
        self.settled = place is None and all(ROUTES[name].device == "cpu" for name in self.prices)
        on_host = place is None and best.device == "cpu" and not self.tracing
        self.direct = self.plan(best) if on_host else None

    def __call__(self, weights: Resident, *arrays: Array) -> None:
        """Run a problem that only reads the weights, which are its first operand."""
        if self.direct is not None and weights.host is not None:
            self.direct(weights.host, *arrays)
        else:
            self.run(lambda route, place: self.launch(route, weights.on(place), *arrays), [weights])

    def plan(self, route: Route, problem: Problem | None = None) -> Plan:
        """The route's plan for this problem, or for another that is part of the same job."""
        key = route.name, problem or self.problem
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = route.plan(key[1], self.environment.machine)
        return plan

    def launch(self, route: Route, *args: Array) -> None:
        """Run the plan, copying for a CPU route whichever arrays are on a GPU."""
        if route.device == "gpu" or self.place is None:
            self.plan(route)(*args)
            return
        operands = self.problem.task.program.operands
        staged = [
            places.buffer(array.shape, array.dtype, None)
            if operand.access == "write" and places.place_of(array) is not None
            else places.move(array, None)
            for operand, array in zip(operands, args, strict=False)
        ]
        self.plan(route)(*staged, *args[len(operands) :])
        for operand, array, on_host in zip(operands, args, staged, strict=False):
            if operand.access != "read" and array is not on_host:
                places.copy_into(array, on_host)

    def run(
        self, job: Callable[[Route, Place], T], residents: Sequence[Resident], writes: bool = False
    ) -> T:
        """Choose a route, and call `job` with it and the place where it works.

        After a fault on the GPU, `job` is called again for the CPU, so it must publish its
        results only when they are whole.
        """
        route = self.choose(residents, writes)
        try:
            result = job(route, self._place_for(route))
        except Fault as fault:
            route = self._fall_back(route, fault)
            result = job(route, None)
        if self.tracing:
            record(self.problem.task.op, route.name)
        return result

    def _place_for(self, route: Route) -> Place:
        if route.device == "cpu":
            return None
        return places.current_gpu() if self.place is None else self.place

    def choose(self, residents: Sequence[Resident], writes: bool) -> Route:
        """The cheapest route with the copies it needs now, unless staying has cost too much.

        As in renting skis, the residents move once the time lost by staying would have paid for
        the move, which is never worse than twice the best schedule in hindsight.
        """
        if self.settled:
            return ROUTES[next(iter(self.prices))]
        ledger = residents[0]
        moves, prices = {}, {}
        for name, price in self.prices.items():
            place = self._place_for(ROUTES[name])
            moves[name] = sum(self._copy(r, place) for r in residents if place not in r.copies)
            # After an update here, each other place that reads the weights must fetch them again.
            readers = ledger.read_at - {place} if writes else ()
            prices[name] = price + sum(self._copy(ledger, reader) for reader in readers)
        now = min(prices, key=lambda name: prices[name] + moves[name])
        best = min(prices, key=prices.__getitem__)
        forgone = (
            (ledger.forgone_writing if writes else ledger.forgone) + prices[now] - prices[best]
        )
        if now == best or forgone > moves[best]:
            now, forgone = best, 0.0
        if writes:
            ledger.forgone_writing = forgone
        else:
            ledger.forgone = forgone if now != best or moves[now] else ledger.forgone
            ledger.read_at.add(self._place_for(ROUTES[now]))
        return ROUTES[now]

    def _copy(self, resident: Resident, to: Place) -> float:
        return self.environment.model.copy_seconds("d2h" if to is None else "h2d", resident.n_bytes)

    def _fall_back(self, route: Route, fault: Fault) -> Route:
        environment.refresh()
        if self.choice != "auto":
            raise RouteError(f"route {route.name!r} failed: {fault}") from fault
        if type(fault).__name__ not in _warned:
            _warned.add(type(fault).__name__)
            warnings.warn(f"{fault}; running on the CPU instead", DispatchWarning, stacklevel=2)
        return ROUTES[next(iter(quote(self.problem, "cpu", "cpu", self.environment).prices))]
