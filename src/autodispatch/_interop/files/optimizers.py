"""SGD, Adam and AdamW in a file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.functions import read_parts
from autodispatch._interop.files.saving import Saving
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.trainee import Trainee
from autodispatch._models.train.optimizers import Optimizer, updater_of
from autodispatch._models.train.updater import OptimizerState, moments_shape


def describe(optimizer: Optimizer, saving: Saving) -> Fields:
    """Its state is for `parts` of the file, or else for whichever are like those it `serves`."""
    updater = updater_of(optimizer)
    fields = dict(updater.hyperparameters)
    if (state := saving.value(updater, "state")) is None:
        return fields
    fields[TENSORS] = {"moments": np.array(state.resident.on(None)), "steps": state.steps}
    places = {
        id(part.token): saving.place(part.owner())
        for model in saving.objects
        if isinstance(model, Model)
        for part in trainee_of(model).parts
    }
    if state.tokens and all(id(token) in places for token in state.tokens):
        return fields | {"parts": [places[id(token)] for token in state.tokens]}
    return fields | {"serves": state.serves}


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


def check_serves(optimizer: Optimizer, model: Model) -> None:
    """Refuse another model's optimizer. A function's may serve any of its parts."""
    updater, trainee = updater_of(optimizer), trainee_of(model)
    if (state := updater.state) is None:
        return
    if any(token.claimed for token in state.tokens):
        is_own = all(token in trainee.tokens for token in state.tokens)
    else:
        is_own = {*state.serves.split(" and ")} <= {part.signature for part in trainee.parts}
    if trainee.apart or not is_own:
        updater.state_for(trainee)
