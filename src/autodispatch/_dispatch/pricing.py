"""What each route would cost: a pure function of the problem and the environment."""

from dataclasses import dataclass

from autodispatch._dispatch.cost import CostModel
from autodispatch._dispatch.environment import Environment
from autodispatch._routes.protocol import Declined, Device, Route
from autodispatch._routes.registry import ROUTES
from autodispatch._spec.problem import Problem


@dataclass(frozen=True)
class Quote:
    """Seconds by part for each route that can run a problem, and why each other one is out."""

    parts: dict[str, dict[str, float]]
    out: dict[str, str]

    @property
    def prices(self) -> dict[str, float]:
        """Cheapest first."""
        totals = {name: sum(parts.values()) for name, parts in self.parts.items()}
        return dict(sorted(totals.items(), key=lambda item: item[1]))


def quote(
    problem: Problem, data_on: Device, choice: str, environment: Environment, *, here: bool = True
) -> Quote:
    """Prices with the data's copies, but not the weights'. Unless `here`, no device is asked."""
    result = Quote({}, {})
    model = environment.model
    for name, route in ROUTES.items():
        try:
            _admit(route, data_on, choice, model)
            if here and (reason := route.unavailable()):
                raise Declined(reason)
            parts = model.parts(route, problem, route.work(problem, environment.machine))
        except Declined as declined:
            result.out[name] = str(declined)
        else:
            if route.device != data_on:
                parts["copies"] = _copy_seconds(problem, route.device, model)
            result.parts[name] = parts
    return result


def _admit(route: Route, data_on: Device, choice: str, model: CostModel) -> None:
    if choice not in ("auto", route.name, route.device):
        raise Declined(f"use({choice!r}) is in force")
    compared = any(model.knows(other) for other in ROUTES.values() if other.device == "gpu")
    if choice == "auto" and route.device != data_on and not compared:
        raise Declined(f"no GPU has been calibrated, so data on the {data_on.upper()} stays there")


def _copy_seconds(problem: Problem, device: Device, model: CostModel) -> float:
    """To bring the caller's inputs to `device`, and to take the results back."""
    seconds = 0.0
    for operand in problem.task.program.operands:
        if operand.name not in problem.task.kept:
            n_bytes = problem.n_bytes(operand)
            if operand.access != "write":
                seconds += model.copy_seconds("h2d" if device == "gpu" else "d2h", n_bytes)
            if operand.access != "read":
                seconds += model.copy_seconds("d2h" if device == "gpu" else "h2d", n_bytes)
    return seconds
