"""A chain as the right-hand side of an ordinary differential equation."""

import math
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from autodispatch._dispatch.call import Call, call_for
from autodispatch._dispatch.settings import untraced
from autodispatch._ir.problem import Problem
from autodispatch._models.inputs import checks
from autodispatch._models.nn.chain import Chain
from autodispatch._models.ode.fitting import OdeFit
from autodispatch._models.ode.integration import InitialValues, Integration, solve_task
from autodispatch._models.ode.refinement import pull_back
from autodispatch._models.ode.series import Timeline
from autodispatch._models.ode.shooting import Goal, Shooting
from autodispatch._models.parts.model import trainee_of
from autodispatch._models.parts.net import net_of
from autodispatch._models.parts.part import refuse_in_a_body
from autodispatch._models.train.hyperparameters import warn_of_unknown_setting
from autodispatch._models.train.lbfgs import LBFGS
from autodispatch._models.train.monitor import Callback, History, Monitor
from autodispatch._models.train.optimizers import Optimizer
from autodispatch._models.train.penalty import Penalty
from autodispatch._programs.ode.stages import GOING, Clock, Limits
from autodispatch._programs.ode.tableaus import TABLEAUS
from autodispatch._programs.ode.tasks import Solve
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place

T = TypeVar("T")
#: What an adaptive solve is priced at, since its steps are not known until it has run.
_TYPICAL_STEPS = 20
#: A taped solve and its reverse pass, in solves.
_GRADIENT_COST = 4
_AT_START = Clock(*[0.0] * len(Clock._fields))._replace(cursor=1, status=GOING)
_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "solver": lambda value, name: checks.one_of(value, name, TABLEAUS),
    "rtol": checks.number,
    "atol": checks.number,
    "dt": checks.positive_or_none,
    "max_steps": checks.whole,
    "time_input": lambda value, name: bool(value),
}


@dataclass(eq=False)
class NeuralODE:
    """du/dt = net(u, inputs, t). It uses and trains `net` itself, not a copy.

    "tsit5" controls each row's error by `rtol` and `atol`, and starts with `dt` if that is given.
    "rk4" and "euler" take steps of `dt`, cut short at each time in `ts`. `max_steps` bounds the
    attempts of one row, rejected ones included.
    """

    net: Chain
    solver: str = "tsit5"
    _: KW_ONLY
    rtol: float = 1e-3
    atol: float = 1e-6
    dt: float | None = None
    max_steps: int = 10_000
    time_input: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "net" and not isinstance(value, Chain):
            raise TypeError(f"a NeuralODE takes a Chain, not {value!r}")
        if name not in self.__dataclass_fields__:
            warn_of_unknown_setting(self, name, _CHECKS)
        object.__setattr__(self, name, _CHECKS[name](value, name) if name in _CHECKS else value)

    def __post_init__(self) -> None:
        self._task()

    def _task(self) -> Solve:
        """The task for the attributes as they now are, if they agree with each other."""
        refuse_in_a_body("solve an ODE with the weights of a part")
        structure = net_of(self.net).structure
        task = solve_task(structure, self.solver, self.time_input, False)
        if task.n_inputs < 0:
            raise ValueError(
                f"the chain has widths {structure.widths}, but a state of {structure.n_out} needs "
                f"at least {structure.n_out + self.time_input} inputs: the state, then any inputs, "
                f"then t if time_input; widen its first layer"
            )
        if self.dt is None and not task.tableau.adaptive:
            raise ValueError(f"solver {self.solver!r} takes fixed steps; give their size as dt")
        if not (self.rtol or self.atol):
            raise ValueError("rtol and atol are both 0; raise one of them")
        return task

    def __call__(self, u0: Any, ts: Any, inputs: Any = None) -> Array:
        """The state at each of `ts`, from `u0` at `ts[0]`: (T, n), or (T, rows, n).

        `ts` is (T,) or (T, rows), strictly monotonic. `inputs` is (T, m) or (T, rows, m), and each
        value holds until the next time. A row whose `u0` has a NaN is NaN throughout.
        """
        u0, place, timeline = self._initial(u0, ts, inputs)
        shape = (len(timeline.ts), *u0.shape)
        if not u0.size:
            return places.result(shape, u0.dtype, place)
        starts, unknown = _known_rows(u0)
        solution = self._integrate(self._problems(timeline, starts), place, Integration.solve)
        solution[:, unknown] = np.nan
        return _for_caller(solution.reshape(shape), place)

    def vjp(self, u0: Any, ts: Any, cotangent: Any, inputs: Any = None) -> tuple[Array, Array]:
        """(du0, dparams) of sum(cotangent * self(u0, ts)), to within the tolerances."""
        u0, place, timeline = self._initial(u0, ts, inputs)
        cotangent = checks.host_floats(cotangent, u0.dtype, "cotangent")
        if cotangent.shape != (shape := (len(timeline.ts), *u0.shape)):
            raise ValueError(
                f"cotangent has shape {cotangent.shape}; give it the solution's shape, {shape}"
            )
        starts, unknown = _known_rows(u0)

        def differentiate(integration: Integration) -> tuple[Array, Array]:
            integration.solve(taped=True)
            return pull_back(integration, cotangent.reshape(integration.shape))

        du0, dparams = starts.copy(), np.zeros(net_of(self.net).params_shape, u0.dtype)
        if u0.size:
            problems = self._problems(timeline, starts)
            du0, dparams = self._integrate(problems, place, differentiate, _GRADIENT_COST)
        if unknown.any():
            du0[unknown] = dparams[:] = np.nan
        return _for_caller(du0.reshape(u0.shape), place), _for_caller(dparams, place)

    def loss(
        self,
        ts: Any,
        observed: Any,
        *,
        u0: Any = None,
        inputs: Any = None,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        segments: int = 1,
        starts: Any = None,
        continuity: float = 1.0,
    ) -> Any:
        """The value that `value_and_grad` gives, alone."""
        goal = Goal(ts, observed, u0, inputs, loss, weight, penalty, segments, starts, continuity)
        return self._objective(goal, gradient=False)[0]

    def value_and_grad(
        self,
        ts: Any,
        observed: Any,
        *,
        u0: Any = None,
        inputs: Any = None,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        segments: int = 1,
        starts: Any = None,
        continuity: float = 1.0,
    ) -> tuple[Any, Array]:
        """The mean loss over all of `observed`, and its gradient by the chain's parameters.

        With `segments`, each window of times starts from its first observation, or from `starts`,
        and `continuity` times the mean squared gap between a window's end and the next one's
        start is added.
        """
        goal = Goal(ts, observed, u0, inputs, loss, weight, penalty, segments, starts, continuity)
        return self._objective(goal, gradient=True)

    def fit(
        self,
        ts: Any,
        observed: Any,
        *,
        u0: Any = None,
        inputs: Any = None,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        segments: int = 1,
        starts: Any = None,
        continuity: float = 1.0,
        optimizer: Optimizer | LBFGS | None = None,
        epochs: int = 100,
        learn_starts: bool = False,
        callback: Callback | None = None,
        progress: bool | None = None,
    ) -> History:
        """Minimise `value_and_grad`'s objective, by one step an epoch.

        `learn_starts` trains the segments' starts too, into `History.starts`. If a solve fails,
        the chain keeps the last weights that solved, and `SolverError` is raised.
        """
        goal = Goal(ts, observed, u0, inputs, loss, weight, penalty, segments, starts, continuity)
        shooting = Shooting(net_of(self.net), self._task().n_inputs, goal)
        shooting.refuse_non_finite()
        monitor = Monitor(trainee_of(self.net), epochs, callback, progress)
        problems = self._problems(shooting.batch, shooting.starts, shooting.n_series)
        rollout = self._problems(shooting.timeline, shooting.starts[: shooting.n_series])
        call = self._call(problems, shooting.place, _GRADIENT_COST * max(1, monitor.epochs))
        return OdeFit(shooting, call, problems, rollout, monitor, learn_starts).run(optimizer)

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the chain and these settings, and any optimizer's state, to a safetensors file."""
        from autodispatch._interop.files.contents import save_model

        save_model(self, path, optimizer)

    def _objective(self, goal: Goal, gradient: bool) -> tuple[Any, Array]:
        shooting = Shooting(net_of(self.net), self._task().n_inputs, goal)
        problems = self._problems(shooting.batch, shooting.starts, shooting.n_series)
        place, n_solves = shooting.place, _GRADIENT_COST if gradient else 1
        evaluate = partial(shooting.evaluate, gradient=gradient)
        value, dparams, _ = self._integrate(problems, place, evaluate, n_solves)
        if place is None:
            return value, dparams
        loss = places.deliver(np.array(value), place)
        return loss, places.deliver(dparams, place) if gradient else None

    def _initial(self, u0: Any, ts: Any, inputs: Any) -> tuple[Array, Place, Timeline]:
        structure = self._task().structure
        u0, n_state = checks.floats(u0, self.net.dtype, "u0"), structure.n_out
        if u0.ndim not in (1, 2) or u0.shape[-1] != n_state:
            raise ValueError(
                f"u0 has shape {u0.shape} but the chain, of widths {structure.widths}, "
                f"gives {n_state} slopes; give it shape ({n_state},) or (rows, {n_state})"
            )
        timeline = Timeline.of(ts, inputs, u0.shape[:-1], self._task().n_inputs)
        return places.move(u0, None), places.place_of(u0), timeline

    def _problems(
        self, timeline: Timeline, starts: Array, n_series: int | None = None
    ) -> InitialValues:
        task, ts = self._task(), timeline.ts
        clock = np.empty((len(starts), len(Clock._fields)))
        clock[:] = _AT_START._replace(dt=self.dt or 0)
        clock[:, 0], clock[:, 1] = ts[0], np.copysign(1, ts[-1] - ts[0])
        limits = Limits(self.rtol, self.atol, self.max_steps, window=0.0)
        times = timeline.times(every_time_stops=not task.tableau.dense)
        return InitialValues(
            task, limits, times, timeline.inputs, clock, starts, n_series or len(starts)
        )

    def _problem(self, rows: int, n_solves: int = 1, times: Array | None = None) -> Problem:
        """What is priced. Only a fixed step and the `times` make the number of steps known."""
        task, steps = self._task(), _TYPICAL_STEPS
        if times is not None and self.dt is not None and not task.tableau.adaptive:
            span = times[-1, :, 0].max()
            steps = min(self.max_steps, max(len(times), math.ceil(span / self.dt)))
        extents = (("solution", 1 if times is None else len(times), rows),)
        return Problem(task, rows, 1, steps * n_solves, extents)

    def _call(self, problems: InitialValues, place: Place, n_solves: int) -> Call:
        return call_for(self._problem(len(problems.u0), n_solves, problems.times), place)

    def _integrate(
        self,
        problems: InitialValues,
        place: Place,
        use: Callable[[Integration], T],
        n_solves: int = 1,
    ) -> T:
        """Route a job whose caller's data lies at `place`."""
        call, weights = self._call(problems, place, n_solves), net_of(self.net).resident
        return call.run(
            lambda route, at: use(Integration(call, route, at, weights, problems)), [weights]
        )

    def _attempts(self, u0: Any, ts: Any) -> int:
        """Solve, and return the most steps that any row tried."""

        def count(integration: Integration) -> int:
            integration.solve()
            return integration.attempts

        u0, place, timeline = self._initial(u0, ts, None)
        with untraced():
            return self._integrate(self._problems(timeline, _known_rows(u0)[0]), place, count)


def _known_rows(u0: Array) -> tuple[Array, Array]:
    """u0 as (rows, n) with a good row in place of each that has a NaN, and which those are."""
    starts = u0.reshape(-1, u0.shape[-1])
    unknown = np.isnan(starts).any(axis=1)
    if unknown.any():
        starts = np.where(unknown[:, None], np.nan_to_num(starts[unknown.argmin()]), starts)
    return starts, unknown


def _for_caller(array: Array, place: Place) -> Array:
    return array if place is None else places.deliver(array, place)
