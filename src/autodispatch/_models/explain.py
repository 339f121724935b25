"""Which route a call would take, and why."""

import os
from typing import Any

from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.explanation import decide, working_routes
from autodispatch._dispatch.profile.document import Profile
from autodispatch._graph.cotangents import reached_parts
from autodispatch._graph.node import REAL
from autodispatch._ir.counts import layers_of
from autodispatch._ir.problem import Problem
from autodispatch._models.function.function import Function
from autodispatch._models.inputs import checks
from autodispatch._models.nn.network import Network
from autodispatch._models.parts.body import body_of
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.net import net_of
from autodispatch._programs.catalogue import OPS, standard_problem
from autodispatch._programs.criterion import Criterion, Gradient, Term
from autodispatch._programs.losses import LOSSES, supervised
from autodispatch._programs.structure import Structure
from autodispatch._programs.tasks import Forward, Jacobian, Vjp
from autodispatch._programs.training import Step
from autodispatch._routes.protocol import Device


def routes() -> list[str]:
    """The names of the routes that work in this process."""
    return working_routes()


def structure_like(model: Any, taker: str) -> Structure:
    """That of a model's chain. For a function, the nearest `mlp`'s."""
    if isinstance(model, Function):
        program = _function_problem(model, "forward", 1).task.program
        layers = layers_of(program) or [(1, 1)]
        return Structure.mlp([layers[0][0], *(n_out for _, n_out in layers)], "relu", program.dtype)
    return net_of(_weighted(model, taker)).structure


def _weighted(model: Any, taker: str) -> Model:
    """The model itself, or a NeuralODE's chain."""
    found = model.net if hasattr(type(model), "_problem") else model
    if not isinstance(found, Network | Function):
        raise TypeError(
            f"{taker} takes a Chain, an Ensemble, a Function or a NeuralODE, not {model!r}"
        )
    return found


def _function_problem(function: Function, op: str, rows: int) -> Problem:
    """ "grad" and "step" are of its mean, by all that is reached, or else of a squared error."""
    graph = body_of(function).graph
    if op == "forward":
        return Problem(Forward(graph), rows)
    result, floats = (
        graph.results[0].node,
        [i for i, x in enumerate(graph.inputs) if x.dtype == REAL],
    )
    wrt = tuple(sorted(reached_parts(graph)))
    needs = wrt if op in ("grad", "step") else floats if op == "jacobian" else op == "vjp"
    if (
        len(graph.results) > 1
        or result.dtype != REAL
        or not needs
        or (result.width > 1 and op in ("grad", "step") and len(graph.arguments) != 1)
    ):
        raise ValueError(f"{function!r} has no op {op!r}; explain its 'forward'")
    if op in ("jacobian", "vjp"):
        return Problem(
            Jacobian(graph, floats[0]) if op == "jacobian" else Vjp(graph, tuple(floats)), rows
        )
    loss = graph if result.width == 1 else supervised(graph, LOSSES["mse"])
    term = Term(loss, tuple(range(len(graph.parts))), result.width, 0 if graph.arguments else None)
    return Problem((Gradient if op == "grad" else Step)(Criterion((term,), graph.parts, wrt)), rows)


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
    """
    network = _weighted(model, "explain")
    checks.one_of(data_on, "data_on", ("cpu", "gpu"))
    rows, op = checks.whole(batch, "batch", 0), checks.one_of(op, "op", OPS)
    if isinstance(profile, str | os.PathLike):
        profile = Profile.load(profile)
    if not isinstance(profile, Profile | None):
        raise TypeError(f"profile is {profile!r}; pass a Profile, the path of one, or None")
    trainee = trainee_of(network)
    if isinstance(model, Function):
        problem = _function_problem(model, op, rows)
    elif model is network:
        problem = standard_problem(op, net_of(model).structure, rows, trainee.n_slots)
    elif op in ("forward", "ode"):
        problem = model._problem(rows)
    else:
        raise ValueError(f"a NeuralODE has no op {op!r}; explain its 'ode', or pass its net")
    question = f"{problem.task.label} of {model!r} on {rows:,} row{'s' * (rows != 1)}"
    return decide(question, problem, data_on, profile, trainee.snapshot())
