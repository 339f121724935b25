"""`fit`: the one Python loop above every back end's compiled one."""

import secrets
import time
from collections.abc import Callable
from math import ceil, prod
from typing import Any

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.settings import current_settings, record, trace, untraced
from autodispatch._models import checks
from autodispatch._models.batch import Layout
from autodispatch._models.lbfgs import LBFGS, minimise
from autodispatch._models.monitor import Callback, History, Monitor
from autodispatch._models.network import Network
from autodispatch._models.optimizers import Adam, Optimizer, check_optimizer
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Plan, Route
from autodispatch._spec.problem import Problem
from autodispatch._spec.shuffle import Shuffle, shuffle_key
from autodispatch._spec.tasks import Evaluate, Gradient
from autodispatch._spec.training import Step

AUTO_BATCH_SIZE = 200
#: How long compiled code runs before Python looks at Ctrl-C and the progress bar.
_SECONDS_PER_ADVANCE = 0.1
#: Epochs are shuffled and run in windows of about this many rows, or one at a time if longer.
_ROWS_PER_WINDOW = 1 << 18


def fit(
    model: Network,
    layout: Layout,
    operands: list[Array],
    *,
    optimizer: Any,
    epochs: int,
    batch_size: Any,
    shuffle: bool,
    seed: int | None,
    validation: tuple[Layout, list[Array]] | None,
    patience: int | None,
    callback: Callback | None,
    progress: bool | None,
    loop: "Callable[..., Epochs] | None" = None,
) -> History:
    n_rows = layout.some_rows()
    layout.refuse_bad_data(operands)
    validate = None if validation is None else _validator(model, *validation)
    with model._writer, Monitor(model, epochs, callback, progress, validate, patience) as monitor:
        if isinstance(optimizer, LBFGS):
            if batch_size not in ("auto", None) and checks.whole(batch_size, "batch_size") < n_rows:
                raise ValueError(f"LBFGS uses the full batch; leave out batch_size={batch_size}")
            _fit_lbfgs(model, layout, operands, optimizer, monitor)
        else:
            optimizer = Adam() if optimizer is None else check_optimizer(optimizer)
            batch_rows = _batch_rows(batch_size, n_rows)
            key = _shuffle_seed(seed) if shuffle and batch_rows < n_rows else None
            task = Step(model._structure, layout.objective, optimizer._rule, key is not None)
            loop = loop or Epochs
            loop(model, task, layout, operands, optimizer, batch_rows, key, monitor).run()
        return monitor.history()


def _batch_rows(batch_size: Any, n_rows: int) -> int:
    if batch_size is None:
        return n_rows
    if isinstance(batch_size, str):
        checks.one_of(batch_size, "batch_size", ["auto"])
        return min(AUTO_BATCH_SIZE, n_rows)
    return min(checks.whole(batch_size, "batch_size"), n_rows)


def _shuffle_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbits(32)
    return int(np.random.SeedSequence(checks.whole(seed, "seed", 0)).generate_state(1)[0])


def _validator(model: Network, layout: Layout, operands: list[Array]) -> Callable[[], Array]:
    layout.some_rows()
    layout.refuse_bad_data(operands, "validation ")

    def validate() -> Array:
        with untraced():
            (loss,) = model._objective(Evaluate, layout, operands)
        return checks.host_floats(loss, checks.FLOAT64, "loss")

    return validate


def _fit_lbfgs(
    model: Network, layout: Layout, operands: list[Array], options: LBFGS, monitor: Monitor
) -> None:
    trial = model.copy()
    route = None

    def objective(vector: Array) -> tuple[float, Array]:
        nonlocal route
        trial.params = vector
        with untraced(route), trace() as calls:
            loss, gradient = trial._objective(Gradient, layout, operands)
        route = calls[0].route
        return float(loss), places.move(gradient, None)

    minimise(options, objective, model.params, None, monitor)
    record("grad", str(route))


class Epochs:
    """A fit by mini-batches. It is routed once, and can go on from any published step."""

    def __init__(
        self,
        model: Network,
        task: Step,
        layout: Layout,
        operands: list[Array],
        optimizer: Optimizer,
        batch_rows: int,
        seed: int | None,
        monitor: Monitor,
    ) -> None:
        self.model, self.operands, self.optimizer = model, operands, optimizer
        self.seed, self.monitor, self.n_rows = seed, monitor, layout.rows.count
        self.n_batches = ceil(self.n_rows / batch_rows)
        members = prod(model._members)
        fitting = max(1, min(monitor.epochs, _ROWS_PER_WINDOW // max(self.n_rows, members)))
        self.window = 1 if monitor.wants_every_epoch else fitting
        extents = ("losses", members, self.window), ("order", self.window, self.n_rows)
        n_steps = max(1, monitor.epochs * self.n_batches)
        problem = Problem(task, batch_rows, members, n_steps, (*layout.extents, *extents))
        place = places.place_of(operands[0])
        key = problem, place, current_settings()
        self.call: Call = model._prepared.get(key) or model._prepared.keep(
            key, Call(problem, place)
        )
        self.losses = np.zeros((members, self.window))
        #: Steps run in the current window, and the optimizer's count when the fit began.
        self.position, self.first_step = 0, int(optimizer._bind(model).steps.max())

    def run(self) -> None:
        model, optimizer = self.model, self.optimizer
        optimizer._settings(model._members)
        self.call.run(self._job, [model._weights, optimizer._bind(model).moments], writes=True)
        model._weights.on(None)
        optimizer._bind(model).moments.on(None)

    def _job(self, route: Route, place: Place) -> None:
        model, monitor, call = self.model, self.monitor, self.call
        plan = call.plan(route)
        gradient = places.buffer(model._params_shape, model._dtype, place)
        data = [places.move(array, place) for array in self.operands]
        if self.seed is not None:
            data.append(places.buffer((self.window, self.n_rows), checks.INT64, place))
        # The clock sets only how often Python looks in. No result depends on that.
        seconds_per_step = call.prices.get(route.name, np.inf) / call.problem.steps
        while not monitor.done:
            n_epochs = min(self.window, monitor.epochs_ahead)
            if not self.position:
                self.losses.fill(0)
            if self.seed is not None:
                self._shuffle(route, self.seed, data[-1])
            while self.position < n_epochs * self.n_batches:
                n_steps = max(1, int(_SECONDS_PER_ADVANCE / seconds_per_step))
                if place is not None:  # Wait for a GPU at most once an epoch.
                    n_steps = ceil(n_steps / self.n_batches) * self.n_batches
                n_steps = min(n_steps, n_epochs * self.n_batches - self.position)
                began, losses = time.perf_counter(), self.losses.copy()
                arguments = [gradient, losses, *data, self.position, self.position + n_steps]
                self._advance(plan, place, arguments, n_steps)
                self.position, self.losses = self.position + n_steps, losses
                seconds_per_step = (time.perf_counter() - began + 1e-9) / n_steps
                monitor.show(monitor.epoch + self.position / self.n_batches)
            self.position = 0
            monitor.record(self.losses[:, :n_epochs])

    def _shuffle(self, route: Route, seed: int, order: Array) -> None:
        """Write the order of rows for the epochs ahead: the same again if a fault repeats this."""
        first_step = self.first_step + self.monitor.epoch * self.n_batches
        key = shuffle_key(seed, first_step, self.n_batches, self.n_rows)
        shuffle = Problem(Shuffle(), self.n_rows, self.window, extents=(("key", 1, 1),))
        self.call.plan(route, shuffle)(np.array(key, checks.INT64), order)

    def _advance(self, plan: Plan, place: Place, arguments: list[Any], n_steps: int) -> None:
        self.optimizer._advance(self.model, plan, place, arguments, n_steps, self.monitor.stopped)
