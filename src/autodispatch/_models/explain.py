"""Which route a call would take, and why."""

import os
from typing import Any

from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.explanation import decide, working_routes
from autodispatch._dispatch.profile.document import Profile
from autodispatch._ir.problem import Problem
from autodispatch._models.function.cells import Cell, graph_of
from autodispatch._models.function.function import Function
from autodispatch._models.inputs import checks
from autodispatch._models.nn.network import Network
from autodispatch._models.parts.body import body_of
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.net import net_of
from autodispatch._programs.catalogue import PRICED_OPS, function_task, standard_problem
from autodispatch._routes.protocol import Device


def routes() -> list[str]:
    """The names of the routes that work in this process."""
    return working_routes()


def weighted(model: Any, taker: str) -> Model:
    """The model itself, or a NeuralODE's chain or function."""
    found = model.net if hasattr(type(model), "_problem") else model
    if not isinstance(found, Network | Function | Cell):
        raise TypeError(
            f"{taker} takes a Chain, an Ensemble, a Function, a cell or a NeuralODE, not {model!r}"
        )
    return found


def explain(
    model: Any,
    batch: int,
    op: str = "forward",
    *,
    data_on: Device = "cpu",
    profile: Profile | str | os.PathLike[str] | None = None,
) -> Decision:
    """The route that the next `op` would take on `batch` rows that lie on the "cpu" or the "gpu".

    Nothing is compiled or timed. Given a `profile`, or its path, the answer is for that machine,
    with the weights already in place. A NeuralODE's "forward" is its solve, which is "ode".
    A function's "grad" and "step" are those of its `mean`, by all the parts that it reaches.
    """
    question, problem = posed(model, batch, op)
    checks.one_of(data_on, "data_on", ("cpu", "gpu"))
    if isinstance(profile, str | os.PathLike):
        profile = Profile.load(profile)
    if not isinstance(profile, Profile | None):
        raise TypeError(f"profile is {profile!r}; pass a Profile, the path of one, or None")
    weights = trainee_of(weighted(model, "explain")).snapshot()
    return decide(question, problem, data_on, profile, weights)


def posed(model: Any, batch: int, op: str) -> tuple[str, Problem]:
    """The call in words, and as a problem to price."""
    network = weighted(model, "explain")
    rows, op = checks.whole(batch, "batch", 0), checks.one_of(op, "op", PRICED_OPS)
    if isinstance(model, Function):
        body = body_of(model)
        graph = body.training.graph if op == "step" and body.training else body.graph
        problem = Problem(function_task(op, graph), rows)
    elif isinstance(model, Cell):
        if op != "forward":
            raise ValueError(f"a cell has no op {op!r}; explain a function that uses it")
        problem = Problem(function_task(op, graph_of(model)), rows)
    elif model is network:
        problem = standard_problem(op, net_of(model).structure, rows, trainee_of(model).n_slots)
    elif op in ("forward", "ode"):
        problem = model._problem(rows)
    else:
        raise ValueError(f"a NeuralODE has no op {op!r}; explain its 'ode', or pass its net")
    return f"{problem.task.label} of {model!r} on {rows:,} row{'s' * (rows != 1)}", problem
