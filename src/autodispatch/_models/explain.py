"""Which route a call would take, and why."""

import os
from typing import Any

from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.explanation import decide, working_routes
from autodispatch._dispatch.profile import Profile
from autodispatch._models import checks
from autodispatch._models.network import Network
from autodispatch._routes.protocol import Device
from autodispatch._spec.catalogue import OPS, standard_problem


def routes() -> list[str]:
    """The names of the routes that work in this process."""
    return working_routes()


def network_of(model: Any, taker: str) -> Network:
    """The model itself, or a NeuralODE's chain."""
    network = model.net if hasattr(model, "_problem") else model
    if not isinstance(network, Network):
        raise TypeError(f"{taker} takes a Chain, an Ensemble or a NeuralODE, not {model!r}")
    return network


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
    network = network_of(model, "explain")
    checks.one_of(data_on, "data_on", ("cpu", "gpu"))
    rows, op = checks.whole(batch, "batch", 0), checks.one_of(op, "op", OPS)
    if isinstance(profile, str | os.PathLike):
        profile = Profile.load(profile)
    if not isinstance(profile, Profile | None):
        raise TypeError(f"profile is {profile!r}; pass a Profile, the path of one, or None")
    if model is network:
        problem = standard_problem(op, network._structure, rows, len(network._blueprints))
    elif op in ("forward", "ode"):
        problem = model._problem(rows)
    else:
        raise ValueError(f"a NeuralODE has no op {op!r}; explain its 'ode', or pass its net")
    question = f"{problem.task.op} of {model!r} on {rows:,} row{'s' * (rows != 1)}"
    return decide(question, problem, data_on, profile, network._weights)
