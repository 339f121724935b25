"""The Python loop above a back end's solver: windows of steps, checkpoints, and failures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._errors import SolverError
from autodispatch._ir.problem import Problem
from autodispatch._models.inputs.checks import FLOAT64
from autodispatch._programs.ode.stages import (
    NOT_FINITE,
    STEP_TOO_SMALL,
    TOO_MANY_STEPS,
    Clock,
    Entry,
    Limits,
    OdeTask,
    Strain,
)
from autodispatch._programs.ode.tasks import Reverse, Solve
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route

#: Attempts in the first window and in the longest. Each is twice as long as the one before.
_FIRST_WINDOW, _LONGEST_WINDOW = 32, 1024
solve_task, _reverse_task = lru_cache(Solve), lru_cache(Reverse)
_WINDOW = Limits._fields.index("window")
_FAILURES = {
    TOO_MANY_STEPS: "it used up max_steps={max_steps}; raise max_steps, or loosen rtol and atol "
    "(or raise dt). If that does not help, the system is stiff or blows up",
    STEP_TOO_SMALL: "its step shrank to nothing; loosen rtol and atol, or use float64. "
    "The solution may blow up here",
    NOT_FINITE: "its state is no longer finite; solve over a shorter time, rescale the state, "
    "lower dt, or use float64",
}


@dataclass(frozen=True)
class InitialValues:
    """Initial value problems, as host arrays. `times` and `inputs` may have one row for all.

    `times` is (T, rows, 3) as `OdeTask` has it, `clock` is (rows, fields), `u0` is (rows, n).
    """

    task: OdeTask
    limits: Limits[float]
    times: Array
    inputs: Array | None
    clock: Array
    u0: Array
    #: The rows that the caller knows: with multiple shooting, each segment repeats them.
    n_series: int
    #: If these are only some of the caller's problems: which, and out of how many.
    selection: tuple[Array, int] | None = None

    def select(self, rows: Array) -> "InitialValues":
        def part(array: Array) -> Array:
            return array if array.shape[1] == 1 else array.take(rows, axis=1)

        return replace(
            self,
            times=part(self.times),
            inputs=None if self.inputs is None else part(self.inputs),
            clock=self.clock[rows],
            u0=self.u0[rows],
            selection=(rows, len(self.u0)),
        )

    def name_of(self, row: int) -> str:
        """The row as the caller knows it."""
        numbers, total = self.selection or (range(len(self.u0)), len(self.u0))
        segment, series = divmod(int(numbers[row]), self.n_series)
        return f"row {series}" + f" of segment {segment}" * (total > self.n_series)


class _Checkpoint(NamedTuple):
    """The solver before window number `window`. `state` lies where the route works."""

    window: int
    clock: Array
    state: Array


class _Tape(NamedTuple):
    clock: Array
    steps: Array
    stages: Array


@dataclass
class _Trail:
    """What a stretch of windows leaves for the way back: all its tapes, or some checkpoints."""

    tapes: list[_Tape] | None = field(default_factory=list)
    checkpoints: list[_Checkpoint] = field(default_factory=list)
    spacing: int = 1
    stop: int = 0


@lru_cache
def _problem(task: OdeTask, rows: int, length: int, *given: tuple[int, ...]) -> Problem:
    """A window of `length` attempts, for times and any inputs of the `given` shapes."""
    n_times = given[0][0]
    extents = (
        *((name, *shape[:2]) for name, shape in zip(("times", "inputs"), given, strict=False)),
        ("solution", n_times, rows),
        ("cotangent", n_times, rows),
        ("steps", length, rows),
        ("stages", length * task.tableau.n_stages, rows),
    )
    return Problem(task, rows, 1, length, extents)  # type: ignore[arg-type]


class Integration:
    """One solve on one route, and perhaps its reverse pass.

    Half the workspace is for tapes. A solve whose tapes outgrow it keeps checkpoints instead, and
    runs from each again on the way back; checkpoints that outgrow a quarter are thinned in turn.
    """

    def __init__(
        self, call: Call, route: Route, place: Place, weights: Resident, problems: InitialValues
    ) -> None:
        self.call, self.route, self.place, self.problems = call, route, place, problems
        self.resident, self.weights, self.dtype = weights, weights.on(place), problems.u0.dtype
        self.n_rows, self.n_state = problems.u0.shape
        given = [problems.times] if problems.inputs is None else [problems.times, problems.inputs]
        self.given = {
            name: places.move(array, place)
            for name, array in zip(("times", "inputs"), given, strict=False)
        }
        self.given_shapes = [array.shape for array in given]
        self.empty: Callable[..., Array] = (
            np.empty if place is None else partial(places.buffer, place=place)
        )
        self.shape = len(problems.times), self.n_rows, self.n_state
        self.solution = self.empty(self.shape, self.dtype)
        self.n_stages = problems.task.tableau.n_stages
        self.step_bytes = self.n_stages * problems.u0.nbytes + 8 * len(Entry._fields) * self.n_rows
        self.budget = call.environment.machine.workspace_bytes // 2
        self.trail = _Trail()
        self.clock = problems.clock
        self.strain = np.zeros((self.n_rows, len(Strain._fields)))

    def along(self, problems: InitialValues) -> "Integration":
        """Another integration, with the same weights and on the same route."""
        return Integration(self.call, self.route, self.place, self.resident, problems)

    def solve(self, taped: bool = False) -> Array:
        """The solution on the host. Only after a `taped` solve can `reverse` follow."""
        problems = self.problems
        start = _Checkpoint(0, problems.clock, places.move(problems.u0, self.place))
        self.trail = self._integrate(start, None, taped)
        solution = places.move(self.solution, None)
        solution[0] = problems.u0
        return solution

    def reverse(self, cotangent: Array) -> tuple[Array, Array]:
        """(du0, dparams) of the steps taken, on the host, for a host cotangent of the solution."""
        state = places.move(np.zeros(self.shape[1:], self.dtype), self.place)
        parts = self._unwind(self.trail, state, places.move(cotangent, self.place))
        return places.move(state, None) + cotangent[0], parts

    def _length(self, window: int) -> int:
        planned = min(_FIRST_WINDOW << min(window, 16), _LONGEST_WINDOW)
        return max(1, min(planned, self.budget // self.step_bytes))

    def _launch(self, task: OdeTask, length: int, tape: Sequence[Array], **arrays: Array) -> None:
        plan = self.call.plan(self.route, _problem(task, self.n_rows, length, *self.given_shapes))
        limits = np.array(self.problems.limits)
        limits[_WINDOW] = length
        arrays |= dict(zip(("steps", "stages"), tape, strict=False))
        plan(
            *task.program.arrange(
                {"weights0": self.weights, "limits": limits, **self.given, **arrays}
            )
        )

    def _integrate(self, start: _Checkpoint, stop: int | None, taped: bool) -> _Trail:
        """Run windows from `start` until number `stop`, or until every row has arrived."""
        trail, task = _Trail([] if taped else None), self.problems.task
        window, clock, state = start
        tape_bytes = 0
        while True:
            if taped:
                self._checkpoint(trail, _Checkpoint(window, clock, state), window - start.window)
            clock, state = (
                clock.copy(),
                state.copy() if self.place is None else places.copy(state, self.place),
            )
            length = self._length(window)
            tape_bytes += length * self.step_bytes
            if trail.tapes and tape_bytes > self.budget:
                trail.tapes = None
            tape = [] if trail.tapes is None else self._blank_tape(length)
            solve = solve_task(task.structure, task.solver, task.time_input, bool(tape))
            self._launch(solve, length, tape, clock=clock, state=state, solution=self.solution)
            if trail.tapes is not None:
                trail.tapes.append(_Tape(clock, *tape))
            window = trail.stop = window + 1
            if self._arrived(clock) or window == stop:
                return trail

    def _blank_tape(self, length: int) -> list[Array]:
        return [
            self.empty((length, self.n_rows, len(Entry._fields)), FLOAT64),
            self.empty((length * self.n_stages, *self.shape[1:]), self.dtype),
        ]

    def _checkpoint(self, trail: _Trail, here: _Checkpoint, n_windows: int) -> None:
        if n_windows % trail.spacing:
            return
        trail.checkpoints.append(here)
        size = here.clock.nbytes + here.state.nbytes
        if len(trail.checkpoints) > max(4, self.budget // 2 // size):
            trail.checkpoints, trail.spacing = trail.checkpoints[::2], 2 * trail.spacing

    def _unwind(self, trail: _Trail, state: Array, cotangent: Array) -> Array:
        """Take `state`, the cotangent of the state, back over a trail. Returns its dparams."""
        task = self.problems.task
        total = None
        if trail.tapes is None:
            stop = trail.stop
            for checkpoint in reversed(trail.checkpoints):
                part = self._unwind(self._integrate(checkpoint, stop, True), state, cotangent)
                total, stop = part if total is None else total + part, checkpoint.window
        while trail.tapes:
            clock, *tape = trail.tapes.pop()
            part = np.empty(task.structure.n_params, self.dtype)
            reverse = _reverse_task(task.structure, task.solver, task.time_input)
            self._launch(
                reverse,
                len(tape[0]),
                tape,
                clock=clock,
                state=state,
                cotangent=cotangent,
                strain=self.strain,
                gradient=part,
            )
            total = part if total is None else total + part
        return total

    @property
    def attempts(self) -> int:
        """The most steps that any row has tried."""
        return int(Clock(*self.clock.T).attempts.max())

    def _arrived(self, table: Array) -> bool:
        self.clock, clock = table, Clock(*table.T)
        if np.count_nonzero(clock.status):
            failed = int(clock.status.nonzero()[0][0])
            time = clock.origin[failed] + clock.direction[failed] * clock.t[failed]
            cause = _FAILURES[int(clock.status[failed])]
            raise SolverError(
                f"{self.problems.name_of(failed)} stopped at t = {time:.12g}: "
                + cause.format(max_steps=int(self.problems.limits.max_steps))
            )
        return bool(clock.cursor.min() >= self.shape[0])
