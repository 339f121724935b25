"""L-BFGS for an ensemble. Each member has its own line searches, so they take turns."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from autodispatch._dispatch.residency import Resident
from autodispatch._errors import DivergenceError
from autodispatch._models.chain import Chain
from autodispatch._models.lbfgs import LBFGS
from autodispatch._models.monitor import Callback, History, Monitor
from autodispatch._models.recipe import Recipe, joined
from autodispatch._models.tracing import traced_as_one_fit

if TYPE_CHECKING:
    from autodispatch._models.ensemble import Ensemble


def fit_in_turn(
    model: "Ensemble",
    recipe: Recipe,
    options: LBFGS,
    callback: Callback | None = None,
    progress: bool | None = False,
) -> History:
    """A member whose loss is not finite at the start is frozen, even if it is the last."""
    trained: dict[int, Chain] = {}

    def publish() -> None:
        params = model.params.copy()
        for member, chain in trained.items():
            params[member] = chain.params
        model._weights = Resident(model._vector(params))

    def report(callback: Callback, member: int, epoch: int, loss: float) -> object:
        publish()
        for finished in trained.keys() - {member}:  # The callback is free to assign those.
            del trained[finished]
        return callback(epoch, np.where(np.arange(len(model)) == member, loss, np.nan))

    recipe.check(model)
    histories = [History(np.empty(0), np.empty(0))] * len(model)
    monitor = Monitor(model, recipe.epochs, callback, progress)
    with model._writer, monitor, traced_as_one_fit(), ExitStack() as at_any_end:
        at_any_end.callback(publish)
        for member in sorted(set(range(len(model))) - set(model._diverged)):
            chain = trained[member] = model[member]
            own_callback = callback and partial(report, callback, member)
            try:
                histories[member] = recipe.of(member).run(chain, options, own_callback)
            except DivergenceError:
                model._diverged = tuple(sorted((*model._diverged, member)))
            monitor.show(monitor.epochs * (member + 1) / len(model))
        return joined(histories, model._diverged)
