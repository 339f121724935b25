"""Optimizers in a file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodispatch._interop import limits
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.functions import read_parts
from autodispatch._interop.files.saving import Saving
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.trainee import Trainee
from autodispatch._models.train.bfgs import BFGS, Memory, remembered, with_memory
from autodispatch._models.train.curvature import InverseHessian
from autodispatch._models.train.optimizers import Optimizer, updater_of
from autodispatch._models.train.ownership import require_own
from autodispatch._models.train.updater import OptimizerState, moments_shape


def describe(optimizer: Optimizer, saving: Saving) -> Fields:
    updater = updater_of(optimizer)
    fields = dict(updater.hyperparameters)
    if (state := saving.value(updater, "state")) is None:
        return fields
    fields[TENSORS] = {"moments": np.array(state.resident.on(None)), "steps": state.steps}
    return fields | _owners(state, saving)


def _owners(state: OptimizerState | Memory, saving: Saving) -> Fields:
    """It is for `parts` of the file, or else for whichever are like those that it `serves`."""
    places = {
        id(part.token): saving.place(part.owner())
        for model in saving.objects
        if isinstance(model, Model)
        for part in trainee_of(model).parts
    }
    if state.tokens and all(id(token) in places for token in state.tokens):
        return {"parts": [places[id(token)] for token in state.tokens]}
    return {"serves": state.serves}


def read(make: Callable[..., Optimizer], entry: Entry, trainee: Trainee | None = None) -> Optimizer:
    """`make(lr)` gives one of its type. Version 1 does not say its `trainee`, and so is told."""
    optimizer = make(0)
    updater = updater_of(optimizer)
    for name in [*updater.hyperparameters]:
        setattr(optimizer, name, entry[name])
    if not entry.has_tensor("steps"):
        return optimizer
    if trainee is None and "parts" in entry:
        trainee = Trainee(read_parts(entry))
    tokens: tuple[Any, ...] = ()
    if trainee is None:  # Its shapes are checked when it meets its parts.
        steps, serves = entry.tensor("steps", "int64", [None]), entry.text("serves")
        moments = entry.tensor("moments", None, [None, None])
    else:
        steps, serves = entry.tensor("steps", "int64", [trainee.n_slots]), trainee.signature
        moments = entry.tensor("moments", trainee.dtype, moments_shape(updater.rule, trainee))
        tokens = trainee.tokens
    if not steps.size or steps.min() < 0:
        raise ValueError(f"its tensor {entry.path}steps holds no counts of steps")
    updater.state = OptimizerState.of(serves, moments, steps, tokens)
    return optimizer


def describe_bfgs(optimizer: BFGS, saving: Saving) -> Fields:
    """Each member has the upper triangle of its matrix by columns, which is empty before a fit."""
    if (memory := remembered(optimizer)) is None:
        return {"tol": optimizer.tol}
    members = [{TENSORS: {"triangle": matrix.packed()}} for matrix in memory.matrices]
    return {"tol": optimizer.tol, "members": members} | _owners(memory, saving)


def read_bfgs(entry: Entry) -> BFGS:
    if "members" not in entry:
        return BFGS(entry["tol"])
    matrices = []
    for member in entry.entries("members", limits.MAX_MEMBER_LAYERS, "matrices"):
        triangle = member.tensor("triangle", "float64", [None])
        if len(triangle) != math.comb(math.isqrt(2 * len(triangle)) + 1, 2):
            raise ValueError(f"its tensor {member.path}triangle is no triangle of a matrix")
        matrices.append(InverseHessian(triangle))
    if "parts" not in entry:
        return with_memory(entry["tol"], Memory(entry.text("serves"), tuple(matrices)))
    trainee = Trainee(read_parts(entry))
    return with_memory(entry["tol"], Memory(trainee.signature, tuple(matrices), trainee.tokens))


def check_serves(optimizer: Optimizer | BFGS, model: Model) -> None:
    """Refuse another model's optimizer. A function's may serve any of its parts."""
    state = remembered(optimizer) if isinstance(optimizer, BFGS) else updater_of(optimizer).state
    if state is None:
        return
    trainee = trainee_of(model)
    if any(token.claimed for token in state.tokens):
        is_own = all(token in trainee.tokens for token in state.tokens)
    else:
        is_own = {*state.serves.split(" and ")} <= {part.signature for part in trainee.parts}
    if trainee.apart or not is_own:
        require_own(state.serves, state.tokens, trainee)
