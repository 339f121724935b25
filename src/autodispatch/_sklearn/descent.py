"""solver="sgd" and "adam": mini-batches, in the order in which scikit-learn would take them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from autodispatch._dispatch.call import Call
from autodispatch._errors import DivergenceError
from autodispatch._models.chain import Chain
from autodispatch._models.penalty import Penalty
from autodispatch._models.training import AUTO_BATCH_SIZE, Epochs
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route
from autodispatch._sklearn.convergence import Convergence
from autodispatch._sklearn.gradient import value_and_grad
from autodispatch._sklearn.network import Network, Samples
from autodispatch._sklearn.solvers import Solver, new_solver
from autodispatch._sklearn.tasks import MlpStep, MlpUpdate
from autodispatch._spec.problem import Problem


class Orders:
    """Each epoch's order of rows: a shuffle of the one before, or without `rng` the same."""

    def __init__(self, n_rows: int, rng: np.random.RandomState | None) -> None:
        self.rng, self._last = rng, np.arange(n_rows, dtype=np.int64)

    def draw(self, n_epochs: int) -> Array:
        orders = np.empty((n_epochs, len(self._last)), np.int64)
        for order in orders:
            if self.rng is not None:
                self.rng.shuffle(self._last)
            order[:] = self._last
        return orders


def descend(
    estimator: Any,
    network: Network,
    samples: Samples,
    rng: np.random.RandomState,
    score: Callable[[Network], float] | None,
    incremental: bool,
) -> tuple[Array, list[Warning]]:
    """Set the attributes that record the fit. Returns the parameters, and what to warn of."""
    chain, n_rows = network.chain(network.dtype()), len(samples.y)
    start = chain.copy()
    earlier = getattr(estimator, "_optimizer", None) if incremental else None
    solver = earlier.resumed(chain) if isinstance(earlier, Solver) else new_solver(estimator)
    estimator._optimizer = solver

    complaints: list[Warning] = []
    batch_rows = AUTO_BATCH_SIZE if estimator.batch_size == "auto" else int(estimator.batch_size)
    if batch_rows > n_rows and estimator.batch_size != "auto":
        message = f"Got `batch_size` {batch_rows} for {n_rows} samples. It is going to be clipped"
        complaints.append(UserWarning(message))

    monitor = Convergence(
        estimator,
        chain,
        1 if incremental else estimator.max_iter,
        n_rows,
        score and (lambda params: score(network.with_params(params))),
    )
    orders = Orders(n_rows, rng if estimator.shuffle else None)
    descent = _Descent(network, chain, samples, solver, min(batch_rows, n_rows), orders, monitor)
    run = descent.run_sparse if issparse(samples.x) else descent.run_dense
    try:
        run()
    except KeyboardInterrupt:
        complaints.append(UserWarning("Training interrupted by user."))
    except DivergenceError:
        if score is None:
            raise
        chain = start
        complaints.append(monitor.record_divergence())
    else:
        if not incremental and not monitor.stopped.all():
            message = (
                f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached and the "
                f"optimization hasn't converged yet."
            )
            complaints.append(ConvergenceWarning(message))
    return chain.params if monitor.best is None else monitor.best, complaints


class _OrderedEpochs(Epochs):
    """Epochs whose shuffles are drawn on the host."""

    def __init__(self, orders: Orders, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._orders = orders
        self._drawn: tuple[int, Array] = -1, None

    def _shuffle(self, route: Route, seed: int, order: Array) -> None:
        if self._drawn[0] != self.monitor.epoch:
            n_epochs = min(self.window, self.monitor.epochs_ahead)
            self._drawn = self.monitor.epoch, self._orders.draw(n_epochs)
        places.copy_into(order[: len(self._drawn[1])], self._drawn[1])


@dataclass(frozen=True)
class _Descent:
    """`chain` is `network` as it trains."""

    network: Network
    chain: Chain
    samples: Samples
    solver: Solver
    batch_rows: int
    orders: Orders
    monitor: Convergence

    @property
    def alpha(self) -> float:
        return float(self.monitor.estimator.alpha)

    def run_dense(self) -> None:
        chain, solver, monitor = self.chain, self.solver, self.monitor
        objective, *data = self.samples.bind(chain, self.network.output, Penalty(l2=self.alpha))
        seed = None if self.orders.rng is None else 0
        task = MlpStep(chain._structure, objective, solver._rule, shuffled=seed is not None)
        epochs = _OrderedEpochs(
            self.orders, chain, task, *data, solver, self.batch_rows, seed, monitor
        )
        try:
            epochs.run()
        except KeyboardInterrupt:
            monitor.record(epochs.losses[:, : epochs.position // epochs.n_batches])
            raise

    def run_sparse(self) -> None:
        """A batch at a time, as SciPy does the first layer's products."""
        chain, solver, n_params = self.chain, self.solver, self.chain._structure.n_params
        call = Call(Problem(MlpUpdate(n_params, n_params, chain.dtype.name, solver._rule), 0), None)

        def update(gradient: Array, route: Route, place: Place) -> None:
            solver._advance(chain, call.plan(route), place, [gradient])

        while not self.monitor.done:
            (order,), total = self.orders.draw(1), 0.0
            for rows in np.split(order, range(self.batch_rows, len(order), self.batch_rows)):
                current = self.network.with_params(chain._weights.on(None))
                with np.errstate(over="ignore", invalid="ignore"):  # The update refuses those.
                    loss, gradient = value_and_grad(current, self.samples.take(rows), self.alpha)
                residents = [chain._weights, solver._bind(chain).moments]
                call.run(partial(update, gradient), residents, writes=True)
                total += loss * len(rows)
            self.monitor.record(np.array([[total / len(order)]]))
