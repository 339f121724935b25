"""`step`: one fused update, in full or by a shortcut."""

from math import prod
from typing import Any

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings
from autodispatch._models import checks
from autodispatch._models.batch import Layout
from autodispatch._models.decisions import Prepared
from autodispatch._models.network import Network
from autodispatch._models.optimizers import Optimizer, State, check_optimizer
from autodispatch._models.penalty import Penalty
from autodispatch._routes import places
from autodispatch._routes.cpu.abi import SlotKind
from autodispatch._routes.cpu.shortcuts import Like
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route
from autodispatch._spec.problem import Problem
from autodispatch._spec.training import DIVERGED, STATUS, STEPS, Step

#: The operands in the order that the shortcut takes them, and then gives them.
_ARGUMENTS = "weights", "moments", "settings", "clock", "losses", "x", "y", "weight", "penalty"
_RESULTS = "new_weights", "new_moments", "gradient"


def step(
    model: Network,
    optimizer: Any,
    per_member: bool,
    x: Any,
    y: Any,
    weight: Any,
    loss: Any,
    penalty: Penalty | None,
) -> Any:
    """One update on the whole batch. Returns the loss before it."""
    losses = _by_shortcut(model, optimizer, per_member, x, y, weight, loss, penalty)
    if losses is None:
        bound = model._bind(x, y, loss, weight, penalty, per_member)
        losses = _in_full(model, check_optimizer(optimizer), *bound, penalty)
    return model._as_loss(losses)


def _in_full(
    model: Network,
    optimizer: Optimizer,
    layout: Layout,
    operands: list[Array],
    penalty: Penalty | None,
) -> Array:
    place = places.place_of(operands[0])
    key = optimizer._rule, layout, place, current_settings()
    if (prepared := model._prepared.get(key)) is None:
        task = Step(model._structure, layout.objective, optimizer._rule)
        problem = Problem(task, layout.some_rows(), prod(model._members), extents=layout.extents)
        prepared = model._prepared.keep(key, Prepared(Call(problem, place)))

    def job(route: Route, at: Place) -> Array:
        losses = np.zeros(model._members)
        data = [places.move(array, None) for array in operands] if at is None else operands
        gradient = places.buffer(model._params_shape, model._dtype, at)
        optimizer._advance(model, prepared.call.plan(route), at, [gradient, losses, *data, 0, 1])
        return losses

    with model._writer:
        residents = [model._weights, optimizer._bind(model).moments]
        losses = prepared.call.run(job, residents, writes=True)
    if prepared.call.direct is not None and (batch := layout.as_arguments(operands, penalty)):
        _offer(model, prepared, optimizer, batch)
    return losses if place is None else places.deliver(losses, place)


def _offer(model: Network, prepared: Prepared, optimizer: Optimizer, batch: list[Any]) -> None:
    members, moments = model._members, optimizer._moments_shape(model)
    clock, losses = Like((prod(members), 2), checks.INT64), Like(members, checks.FLOAT64)
    arguments = [Like(moments, model._dtype), optimizer._settings(members), clock, losses, *batch]
    shapes = (*members, model._n_weights), moments, model._params_shape
    results = (Like(shape, model._dtype, SlotKind.ALIGNED) for shape in shapes)
    model._offer(prepared, optimizer._rule, arguments, *results, names=(*_ARGUMENTS, *_RESULTS))


def _by_shortcut(model: Network, optimizer: Any, *batch: Any) -> Array | None:
    """The losses, if a step like this has lately run on a kernel, and this one is committed.

    Otherwise nothing has changed. A bad label, too, ends as an update that is not committed.
    """
    owner = optimizer._owner if isinstance(optimizer, Optimizer) else None
    if owner is None or owner[0]() is not model:
        return None
    with model._writer:
        weights, state = model._weights, optimizer._state
        # Readers on a GPU have a say in where an update runs.
        if state is None or model._diverged or weights.worth:
            return None
        clock, losses = state.clock(), np.zeros(model._members)
        own = weights.host, state.moments.host, optimizer._settings(model._members), clock, losses
        done = model._shortcuts.enter(optimizer._rule, current_settings(), *own, *batch)
        if done is None or DIVERGED in clock[:, STATUS].tolist():
            return None
        new = Resident(done[0]), State(state.serves, Resident(done[1]), clock[:, STEPS])
        # No calls from here on, not even of __setattr__, so that no signal can come between.
        if model._weights is not weights:  # A signal handler has assigned params.
            return None
        model._weights, optimizer.__dict__["_state"] = new
    return losses
