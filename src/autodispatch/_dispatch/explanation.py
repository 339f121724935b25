"""The decision that a call would make, with its reasons."""

from collections.abc import Sequence

from autodispatch._dispatch import environment
from autodispatch._dispatch.cost import CostModel
from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.environment import Environment
from autodispatch._dispatch.pricing import Quote, knows_gpu, price, quote
from autodispatch._dispatch.profile import Profile
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings
from autodispatch._errors import RouteError
from autodispatch._routes.protocol import Device
from autodispatch._routes.registry import ROUTES
from autodispatch._spec.problem import Problem


def decide(
    question: str,
    problem: Problem,
    data_on: Device,
    profile: Profile | None,
    residents: Sequence[Resident],
) -> Decision:
    choice = current_settings().choice or environment.current().choice
    if profile is None:
        if knows_gpu(environment.current().model):
            environment.start_gpu()
        quoted = quote(problem, data_on, choice, environment.current())
        model = environment.current().model
    else:
        quoted, model = price(problem, data_on, choice, Environment.of(profile)), profile.model
    if not quoted.parts:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in quoted.out.items())
        raise RouteError(f"no route can run {question} ({reasons})")
    notes = _doubts(problem, quoted, model)
    route = next(iter(quoted.prices))
    return Decision(question, route, quoted.prices, quoted.parts, quoted.out, tuple(notes))


def _doubts(problem: Problem, quoted: Quote, model: CostModel) -> list[str]:
    """Which prices rest on no timing of a problem like this one."""
    doubts: dict[str, list[str]] = {}
    for name, parts in quoted.parts.items():
        seconds = sum(parts.values()) - parts.get("copies", 0)
        if not model.knows(ROUTES[name]):
            doubt = "Built-in estimates, until `autodispatch calibrate` has timed them"
        elif excess := model.beyond_reach(ROUTES[name], problem, seconds):
            doubt = f"Outside the measured range ({excess})"
        else:
            continue
        doubts.setdefault(doubt, []).append(name)
    notes = [f"{doubt}: {', '.join(names)}." for doubt, names in doubts.items()]
    if problem.task.op == "ode":
        notes.append(f"Priced for {problem.steps} solver step{'s' * (problem.steps > 1)}.")
    return notes
