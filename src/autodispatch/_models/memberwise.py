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
    seen = model._weights

    def catch_up() -> None:
        """Hand the chains any params that a callback or a signal handler has assigned."""
        nonlocal seen
        if model._weights is not seen:
            seen = model._weights
            for member, chain in trained.items():
                chain.params = model.params[member]

    def publish() -> None:
        nonlocal seen
        params = model.params.copy()
        for member, chain in trained.items():
            params[member] = chain.params
        if model._succeed(seen, new := Resident(model._vector(params))):
            seen = new

    def report(member: int, epoch: int, loss: float) -> object:
        verdict = None
        if callback is not None:
            publish()
            for finished in trained.keys() - {member}:
                del trained[finished]
            verdict = callback(epoch, np.where(np.arange(len(model)) == member, loss, np.nan))
        catch_up()
        return verdict

    recipe.check(model)
    histories = [History(np.empty(0), np.empty(0))] * len(model)
    monitor = Monitor(model, recipe.epochs, callback, progress)
    with model._writer, monitor, traced_as_one_fit(), ExitStack() as at_any_end:
        at_any_end.callback(publish)
        for member in sorted(set(range(len(model))) - set(model._diverged)):
            catch_up()
            chain = trained[member] = model[member]
            try:
                histories[member] = recipe.of(member).run(chain, options, partial(report, member))
            except DivergenceError:
                model._diverged = tuple(sorted((*model._diverged, member)))
            monitor.show(monitor.epochs * (member + 1) / len(model))
        return joined(histories, model._diverged)
