"""`Ensemble.fit(n_jobs=...)`: ranges of members, fitted by joblib's workers and put together."""

import copy
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import Record, current_settings, record, trace, untraced
from autodispatch._errors import DivergenceError
from autodispatch._models.lbfgs import LBFGS
from autodispatch._models.memberwise import fit_in_turn
from autodispatch._models.monitor import History, Monitor
from autodispatch._models.optimizers import Adam, Optimizer, State, check_optimizer, ownership
from autodispatch._models.recipe import Recipe, joined
from autodispatch._models.training import Epochs
from autodispatch._models.workers import fair_share_of_cores
from autodispatch._routes import places

if TYPE_CHECKING:
    from autodispatch._models.ensemble import Ensemble


class Share(NamedTuple):
    """Copies, which are a worker's own. `first_step` is the whole ensemble's, and keys shuffles."""

    model: "Ensemble"
    optimizer: Optimizer | LBFGS
    first_step: int


class Outcome(NamedTuple):
    share: Share
    history: History
    calls: list[Record]


def is_parallel(n_jobs: Any, callback: object) -> bool:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral):
        raise TypeError(f"n_jobs must be a whole number or None, not {n_jobs!r}")
    if n_jobs == 0:
        raise ValueError("n_jobs is 0; pass a number of workers, or -1 for all of them")
    if n_jobs != 1 and callback is not None:
        raise ValueError(
            f"a callback cannot follow members that train apart under n_jobs={n_jobs}; "
            f"leave out one of the two, or stop early with validation and patience"
        )
    return n_jobs != 1


def fit_shared(
    model: "Ensemble", recipe: Recipe, optimizer: Any, n_jobs: int, progress: bool | None
) -> History:
    """Nothing changes unless every share comes back."""
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.parallel import get_active_backend

    recipe.check(model)
    if not isinstance(optimizer, LBFGS):
        optimizer = Adam() if optimizer is None else check_optimizer(optimizer)
    if recipe.seed is None:
        recipe = replace(recipe, seed=secrets.randbits(32))
    n_shares = max(1, min(effective_n_jobs(n_jobs), len(model)))
    edges = [len(model) * i // n_shares for i in range(n_shares + 1)]
    ranges = [slice(*pair) for pair in pairwise(edges)]
    streams = get_active_backend()[0].supports_return_generator
    parallel = Parallel(n_jobs, batch_size=1, return_as="generator" if streams else "list")
    work, choice = delayed(_fit_share), current_settings().choice

    with model._writer, Monitor(model, recipe.epochs, progress=progress) as monitor:
        old = model._weights
        jobs = [
            work(_cut(model, optimizer, members), recipe.of(members, on_host=True), choice)
            for members in ranges
        ]
        outcomes: list[Outcome] = []
        monitor.show(0)
        for outcome in parallel(jobs):
            outcomes.append(outcome)
            monitor.show(monitor.epochs * len(outcomes) / n_shares)
        _publish(model, old, optimizer, [outcome.share for outcome in outcomes])
        for call in [call for outcome in outcomes for call in outcome.calls][:1]:
            record(*call)
        return joined([outcome.history for outcome in outcomes], model._diverged)


def _cut(model: "Ensemble", optimizer: Optimizer | LBFGS, members: slice) -> Share:
    part = model.copy()
    part._adopt(model._structure, model._blueprints[members], model._weights.on(None)[members])
    numbers = range(len(model))[members]
    part._diverged = tuple(numbers.index(i) for i in model._diverged if i in numbers)
    if isinstance(optimizer, LBFGS):
        return Share(part, optimizer, 0)
    optimizer._settings(model._members)
    state, own = optimizer._bind(model), copy.copy(optimizer)
    if np.ndim(optimizer.lr):
        own.lr = optimizer.lr[members]
    moments = Resident(places.copy(state.moments.on(None)[members], None))
    own._state = State(part._signature, moments, state.steps[members].copy())
    return Share(part, own, int(state.steps.max()))


class _ShareEpochs(Epochs):
    """The epochs that these members would have had among the rest, who may not all diverge."""

    def __init__(self, first_step: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first_step = first_step

    def _advance(self, *arguments: Any, **keywords: Any) -> None:
        with suppress(DivergenceError):
            super()._advance(*arguments, **keywords)


def _fit_share(share: Share, recipe: Recipe, choice: str | None) -> Outcome:
    """Runs in a worker, and so by that machine's profile unless the caller has forced a route."""
    # A scheduler may run a task twice, and a worker's thread gets the caller's objects themselves.
    model, optimizer = share.model.copy(), copy.copy(share.optimizer)
    with fair_share_of_cores(), untraced(choice), trace() as calls:
        if isinstance(optimizer, LBFGS):
            history = fit_in_turn(model, recipe, optimizer)
        else:
            history = recipe.run(model, optimizer, loop=partial(_ShareEpochs, share.first_step))
    return Outcome(Share(model, optimizer, share.first_step), history, calls)


def _publish(
    model: "Ensemble", old: Resident, optimizer: Optimizer | LBFGS, shares: list[Share]
) -> None:
    """Params that a signal handler has assigned since the weights were `old` have the last word."""
    parts = [share.model for share in shares]
    weights = Resident(model._vector(np.concatenate([part.params for part in parts])))
    frozen = [member in part._diverged for part in parts for member in range(len(part))]
    diverged = tuple(np.flatnonzero(frozen).tolist())
    if isinstance(optimizer, LBFGS):
        if model._weights is old:
            model._weights, model._diverged = weights, diverged
        return
    states = [own._bind(part) for part, own, _ in shares if isinstance(own, Optimizer)]
    moments = places.copy(np.concatenate([state.moments.on(None) for state in states]), None)
    steps = np.concatenate([state.steps for state in states])
    bound = State(model._signature, Resident(moments), steps), ownership(model)
    # No calls from here on, not even of __setattr__, so that no signal can come between.
    if model._weights is old:
        model._weights, model._diverged = weights, diverged
    optimizer.__dict__["_state"], optimizer.__dict__["_owner"] = bound
