"""A resumable Runge-Kutta solve of du/dt = chain(u, inputs, t), and its reverse pass.

Rows advance together, each with its own time and step size. Time is float64 and counts up from
zero: the caller's time is origin + direction t.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from autodispatch._spec.builder import Builder
from autodispatch._spec.controller import Controller
from autodispatch._spec.expr import (
    FLAG,
    INDEX,
    WIDE,
    Expr,
    Value,
    as_expr,
    cast,
    equal,
    is_finite,
    maximum,
    minimum,
    where,
)
from autodispatch._spec.passes import Passes, Record
from autodispatch._spec.problem import ChainTask
from autodispatch._spec.program import Access, Operand, Tile
from autodispatch._spec.tableaus import TABLEAUS, Tableau

T = TypeVar("T")
GOING, TOO_MANY_STEPS, STEP_TOO_SMALL, NOT_FINITE = range(4)
#: A step this close to a stop goes all the way, so that rounding leaves no sliver behind.
_STRETCH = 1 + 1e-6
_SMALLEST_RELATIVE_STEP = 2.0**-48


class Clock(NamedTuple, Generic[T]):
    """A row's progress. `cursor` is the next time to save; `taken` counts this call's steps."""

    origin: T
    direction: T
    t: T
    dt: T
    cursor: T
    attempts: T
    taken: T
    status: T


class Limits(NamedTuple, Generic[T]):
    """`window` bounds the attempts of one call. The chain sees time * time_mul + time_add."""

    rtol: T
    atol: T
    max_steps: T
    window: T
    time_mul: T
    time_add: T


class Entry(NamedTuple, Generic[T]):
    """A step on the tape. It saved times first..stop; unless `fresh`, it reused the last slope."""

    t: T
    dt: T
    end: T
    first: T
    stop: T
    fresh: T


def _columns(tile: Tile) -> list[Tile]:
    return [tile.columns(index, 1) for index in range(tile.width)]


def _combine(base: Expr, h: Expr, weights: Sequence[Value], slopes: Sequence[Expr]) -> Expr:
    """base + h sum_j weights_j slopes_j."""
    terms = [k * w for w, k in zip(weights, slopes, strict=False) if isinstance(w, Expr) or w]
    return base + h * sum(terms[1:], terms[0]) if terms else base


@dataclass(frozen=True)
class OdeTask(ChainTask):
    """Both passes begin with the operands weights, limits, times, [inputs], clock.

    times[i] holds the i-th time to save, and the next time after it at which a step must end.
    """

    op = "ode"
    kept = frozenset({"weights", "steps", "stages"})
    solver: str = "tsit5"
    time_input: bool = False

    @property
    def tableau(self) -> Tableau:
        return TABLEAUS[self.solver]

    @property
    def n_inputs(self) -> int:
        return self.structure.n_in - self.structure.n_out - self.time_input


class _Pass:
    """What the two passes share: their first operands, and how a stage reaches the chain."""

    def __init__(self, p: Builder, task: OdeTask) -> None:
        self.p, self.task, self.tableau = p, task, task.tableau
        self.n_state = task.structure.n_out
        self.chain = Passes(p, task.structure)
        self.limits = Limits(*p.vector("limits", len(Limits._fields), dtype=WIDE).scalars())
        self.times = p.rows("times", 2, dtype=WIDE)
        self.inputs = p.rows("inputs", task.n_inputs) if task.n_inputs else None
        access: Access = "read" if isinstance(task, Reverse) else "update"
        self.clocks = p.rows("clock", len(Clock._fields), access, WIDE)
        self.clock_tile = p.read(self.clocks)
        self.clock = Clock(*_columns(self.clock_tile))

    def slot(self, cursor: Expr) -> Expr:
        return minimum(maximum(cast(cursor, INDEX), 0), self.times.n_slots - 1)

    def time_at(self, cursor: Expr) -> list[Tile]:
        return _columns(self.p.read(self.times, slot=self.slot(cursor)))

    def held_inputs(self, cursor: Expr) -> list[Tile]:
        """The inputs in force on the way to time number `cursor`."""
        return [] if self.inputs is None else [self.p.read(self.inputs, slot=self.slot(cursor - 1))]

    def slope(self, u: Tile, held: list[Tile], t: Expr, record: Record | None = None) -> Tile:
        features = [self.chain.scale_input(self.p.join([u, *held]))]
        if self.task.time_input:
            time = self.clock.origin + self.clock.direction * t
            features.append(cast(time * self.limits.time_mul + self.limits.time_add, self.p.dtype))
        return self.chain.forward(self.p.join(features), record)

    def signed(self, dt: Expr) -> Tile:
        return self.p.let(cast(self.clock.direction * dt, self.p.dtype))

    def stage_time(self, stage: int, step: Entry[Tile]) -> Expr:
        c = self.tableau.c[stage]
        return step.end if c == 1 else step.t + c * step.dt

    def dense_weights(self, time: Expr, step: Entry[Tile]) -> Sequence[Value]:
        """The weights of the stages in the solution at `time`, within the step."""
        if not self.tableau.dense:
            return self.tableau.b
        theta = (time - step.t) / step.dt
        weights = []
        for coefficients in self.tableau.dense:
            weight = as_expr(0, WIDE)
            for coefficient in reversed(coefficients):
                weight = (weight + coefficient) * theta
            weights.append(cast(weight, self.p.dtype))
        return weights

    def declare_tape(self, written: bool) -> tuple[Operand, Operand]:
        """`steps[i]` is the i-th step's entry, and `stages[i * n_stages + j]` its j-th input."""
        p, width = self.p, len(Entry._fields)
        if written:
            return p.rows("steps", width, "update", WIDE), p.rows("stages", self.n_state, "update")
        return p.rows("steps", width, dtype=WIDE), p.rows("stages", self.n_state)


class _Solver(_Pass):
    def __init__(self, p: Builder, task: "Solve") -> None:
        super().__init__(p, task)
        self.state = p.rows("state", self.n_state, "update")
        self.solution = p.rows("solution", self.n_state, "update")
        self.tape = self.declare_tape(written=True) if task.taped else None
        self.controller = Controller(p, self.limits.rtol, self.limits.atol, self.tableau.order)
        self.u = p.read(self.state)
        self.slopes = [p.full(self.n_state, 0) for _ in self.tableau.b]

    def write(self) -> None:
        p, clock = self.p, self.clock
        if self.tableau.adaptive:
            self.choose_first_step()
        fresh, budget = p.full(1, True, FLAG), p.let(self.limits.window)
        p.assign({clock.taken: 0})
        unfinished = clock.cursor < cast(self.times.n_slots, WIDE)
        running = unfinished & equal(clock.status, GOING) & (budget > 0)
        with p.while_any(running):
            self.attempt(p.let(running), fresh)
            out_of_steps = unfinished & (clock.attempts >= self.limits.max_steps)
            failed = equal(clock.status, GOING) & out_of_steps
            p.assign(
                {budget: budget - 1, clock.status: where(failed, TOO_MANY_STEPS, clock.status)}
            )
        p.write(self.state, self.u)
        p.write(self.clocks, self.clock_tile)

    def choose_first_step(self) -> None:
        p, clock, u = self.p, self.clock, self.u
        unset = equal(clock.dt, 0)
        with p.when(unset):
            held, stop = self.held_inputs(clock.cursor), self.time_at(clock.cursor - 1)[1]
            probe, trial, initial = p.let(u), p.full(1, 0, WIDE), self.slopes[0]
            with p.repeat(2) as evaluation:
                slope = self.slope(probe, held, clock.t + trial)
                with p.case(evaluation, 0):
                    p.assign({trial: minimum(self.controller.trial_step(u, slope), stop - clock.t)})
                    p.assign({initial: slope, probe: u + self.signed(trial) * slope})
                with p.case(evaluation, 1):
                    first = self.controller.first_step(u, initial, trial, slope)
                    p.assign({clock.dt: where(unset, first, clock.dt)})

    def attempt(self, running: Tile, fresh: Tile) -> None:
        """Try one step on each running row, and move on those that pass."""
        p, clock, u, tableau = self.p, self.clock, self.u, self.tableau
        stop = self.time_at(clock.cursor - 1)[1]
        lands = p.let(clock.t + clock.dt * _STRETCH >= stop)
        dt, end = where(lands, stop - clock.t, clock.dt), where(lands, stop, clock.t + clock.dt)
        entry = p.join([clock.t, dt, end, clock.cursor, clock.cursor, cast(fresh, WIDE)])
        step = Entry(*_columns(entry))
        h = self.signed(step.dt)
        self.evaluate_stages(step, h, running, fresh)
        new_u = p.let(_combine(u, h, tableau.b, self.slopes))
        accepted = self.judge(step, h, new_u, running)
        self.save(step, h, accepted)
        if self.tape is not None:
            p.assign({step.stop: clock.cursor})
            p.write(self.tape[0], entry, running, slot=self.tape_slot())
        moved = {u: where(accepted, new_u, u)}
        if tableau.first_same_as_last:
            moved[self.slopes[0]] = where(accepted, self.slopes[-1], self.slopes[0])
            p.assign({fresh: (accepted & lands & running) | (~accepted & fresh)})
        p.assign(moved)
        p.assign(
            {
                clock.t: where(accepted, step.end, clock.t),
                clock.taken: clock.taken + cast(accepted, WIDE),
                clock.attempts: clock.attempts + cast(running, WIDE),
            }
        )

    def tape_slot(self) -> Expr:
        return cast(self.clock.taken, INDEX)

    def evaluate_stages(self, step: Entry[Tile], h: Tile, running: Tile, fresh: Tile) -> None:
        """Fill `slopes`. A loop, so that the chain's code is there once and not once a stage."""
        p, tableau = self.p, self.tableau
        held = self.held_inputs(step.first)
        z, t = p.full(self.n_state, 0), p.full(1, 0, WIDE)
        slope = p.let(self.slopes[0])
        with p.repeat(tableau.n_stages) as stage:
            for index, weights in enumerate(tableau.a):
                with p.case(stage, index):
                    p.assign({z: _combine(self.u, h, weights, self.slopes)})
                    if self.task.time_input:
                        p.assign({t: self.stage_time(index, step)})
            if self.tape is not None:
                p.write(self.tape[1], z, running, slot=self.tape_slot() * tableau.n_stages + stage)
            with p.when((stage > 0) | (fresh & running)):
                p.assign({slope: self.slope(z, held, t)})
            for index, target in enumerate(self.slopes):
                with p.case(stage, index):
                    p.assign({target: slope})

    def judge(self, step: Entry[Tile], h: Tile, new_u: Tile, running: Tile) -> Tile:
        """Which rows' steps pass. Sets the next step's size, and the status of a row that fails."""
        p, clock = self.p, self.clock
        if not self.tableau.adaptive:
            accepted = p.let(running & is_finite(p.reduce("sum", 0 * new_u)))
            p.assign({clock.status: where(running & ~accepted, NOT_FINITE, clock.status)})
            return accepted
        estimate = _combine(as_expr(0, p.dtype), h, self.tableau.error, self.slopes)
        error = p.let(self.controller.norm(estimate, maximum(abs(new_u), abs(self.u))))
        accepted = p.let(running & (error <= 1))
        proposal = step.dt * self.controller.growth(error)
        # A step cut short by a stop says nothing against the longer one that was planned.
        dt = where(accepted, maximum(proposal, clock.dt), proposal)
        stuck = running & ~accepted & ~(dt > clock.t * _SMALLEST_RELATIVE_STEP + 1e-300)
        cause = where(is_finite(error), as_expr(STEP_TOO_SMALL, WIDE), NOT_FINITE)
        p.assign(
            {
                clock.dt: where(running, dt, clock.dt),
                clock.status: where(stuck, cause, clock.status),
            }
        )
        return accepted

    def save(self, step: Entry[Tile], h: Tile, accepted: Tile) -> None:
        """Write the solution at each time that an accepted step reached."""
        p, cursor = self.p, self.clock.cursor
        time = self.time_at(cursor)[0]
        due = accepted & (time <= step.end) & (cursor < cast(self.times.n_slots, WIDE))
        with p.while_any(due):
            value = _combine(self.u, h, self.dense_weights(time, step), self.slopes)
            p.write(self.solution, value, due, slot=self.slot(cursor))
            p.assign({cursor: cursor + cast(due, WIDE)})
            p.assign({time: self.time_at(cursor)[0]})


class _Adjoint(_Pass):
    """Differentiates the steps on the tape with their sizes held fixed."""

    def __init__(self, p: Builder, task: "Reverse") -> None:
        super().__init__(p, task)
        self.state = p.rows("state", self.n_state, "update")
        self.cotangent = p.rows("cotangent", self.n_state)
        self.steps, self.stages = self.declare_tape(written=False)
        p.gradient = p.vector("gradient", task.structure.n_params, "write")
        self.u_bar = p.read(self.state)
        self.slope_bars = [p.full(self.n_state, 0) for _ in self.tableau.b]

    def write(self) -> None:
        p, remaining, bars = self.p, self.clock.taken, self.slope_bars
        with p.while_any(remaining > 0):
            live = p.let(remaining > 0)
            p.assign({remaining: maximum(remaining - 1, 0)})
            slot = p.let(cast(remaining, INDEX))
            step = Entry(*_columns(p.let(where(live, p.read(self.steps, slot=slot), 0))))
            h = self.signed(step.dt)
            seeds: dict[Tile, Expr] = {
                bar: h * b * self.u_bar for bar, b in zip(bars, self.tableau.b, strict=True)
            }
            if self.tableau.first_same_as_last:
                # What the next step owes to its first slope, it owes to this step's last.
                seeds[bars[-1]] = bars[0]
            p.assign(seeds)
            self.unsave(step, h)
            self.unwind_stages(step, h, live, slot)
        p.write(self.state, self.u_bar)

    def unsave(self, step: Entry[Tile], h: Tile) -> None:
        """Take in the cotangents of the times that this step saved."""
        p, cursor = self.p, step.stop
        due = cursor > step.first
        with p.while_any(due):
            weights = self.dense_weights(self.time_at(cursor - 1)[0], step)
            bar = where(due, p.read(self.cotangent, slot=self.slot(cursor - 1)), 0)
            sums = {
                slope_bar: slope_bar + where(due, h * weight, 0) * bar
                for slope_bar, weight in zip(self.slope_bars, weights, strict=True)
            }
            p.assign({self.u_bar: self.u_bar + bar, **sums})
            p.assign({cursor: cursor - cast(due, WIDE)})

    def unwind_stages(self, step: Entry[Tile], h: Tile, live: Tile, slot: Tile) -> None:
        p, tableau, bars = self.p, self.tableau, self.slope_bars
        held, last = self.held_inputs(step.first), tableau.n_stages - 1
        bar, t, z_bar = p.full(self.n_state, 0), p.full(1, 0, WIDE), p.full(self.n_state, 0)
        fresh = step.fresh > 0
        with p.repeat(tableau.n_stages) as back:
            for index in range(tableau.n_stages):
                with p.case(back, last - index):
                    if index:
                        p.assign({bar: bars[index]})
                    else:
                        owed = where(fresh, 0, bars[0])
                        p.assign({bar: where(fresh, bars[0], 0), bars[0]: owed, z_bar: 0})
                    if self.task.time_input:
                        p.assign({t: self.stage_time(index, step)})
            with p.when((back < last) | fresh):
                taped = p.read(self.stages, slot=slot * tableau.n_stages + (last - back))
                record = Record()
                self.slope(p.let(where(live, taped, 0)), held, t, record)
                pulled = self.chain.backward(record, bar, dx=True, dparams=True)
                p.assign({z_bar: pulled.columns(0, self.n_state)})
            for index, weights in enumerate(tableau.a):
                with p.case(back, last - index):
                    sums = {bars[j]: bars[j] + h * a * z_bar for j, a in enumerate(weights) if a}
                    p.assign({self.u_bar: self.u_bar + z_bar, **sums})


@dataclass(frozen=True)
class Solve(OdeTask):
    """..., state, solution, [steps, stages]: advance each row by up to a window of attempts."""

    taped: bool = False

    def write(self, p: Builder) -> None:
        _Solver(p, self).write()


@dataclass(frozen=True)
class Reverse(OdeTask):
    """..., state, cotangent, steps, stages -> gradient: go back over one window's tape.

    `clock` is as that window left it. `state` is the cotangent of the state: at the window's
    end on entry, and at its start on return.
    """

    def write(self, p: Builder) -> None:
        _Adjoint(p, self).write()
