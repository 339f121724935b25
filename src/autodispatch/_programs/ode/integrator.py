"""A resumable Runge-Kutta solve: attempt a step, judge it, and save the times that it passed."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import starmap
from operator import add, mul

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import (
    FLAG,
    INDEX,
    WIDE,
    Expr,
    as_expr,
    cast,
    equal,
    is_finite,
    maximum,
    minimum,
    where,
)
from autodispatch._ir.program import Access, Operand, Tile
from autodispatch._programs.ode.controller import Controller
from autodispatch._programs.ode.misfit import Misfit
from autodispatch._programs.ode.stages import (
    BAD_START,
    GOING,
    NOT_FINITE,
    STEP_TOO_SMALL,
    TOO_MANY_STEPS,
    Entry,
    OdeTask,
    Stages,
    columns_of,
)

#: A step this close to a stop goes all the way, so that rounding leaves no sliver behind.
_STRETCH = 1 + 1e-6
_SMALLEST_RELATIVE_STEP = 2.0**-48
_HEADROOM = 16


def _combine(h: Expr, weights: Sequence[float], slopes: Sequence[Expr]) -> Expr:
    """h sum_j weights_j slopes_j.

    Weights of up to 50 add up to 1 or less, so they meet only differences from the first slope.
    """
    first, *others = slopes
    terms = (w * (k - first) for w, k in zip(weights[1:], others, strict=False) if w)
    return h * reduce(add, [*terms, math.fsum(weights) * first])


class Integrator(Stages):
    """`results` are the numbers that the finish hands over, by their operands' names."""

    def __init__(self, p: Builder, task: OdeTask) -> None:
        super().__init__(p, task)
        self.controller = Controller(p, self.limits.rtol, self.limits.atol, self.tableau.order)
        self.u = p.read(p.rows("state", self.n_state, kept=True))
        self.slopes = [p.full(self.n_state, 0) for _ in self.tableau.b]
        self.is_first = p.let(self.window.is_first > 0)
        self.unfinished = self.clock.cursor < cast(self.times.n_slots, WIDE)
        self.saved = self.declare_saved("update" if task.resumes else "write")
        self.misfit = (
            None if task.loss is None else Misfit(p, task.loss, self.clock.loss, self.saved)
        )
        self.results: dict[str, Expr] = {}

    def declare_saved(self, access: Access) -> Operand | None:
        return self.p.rows("saved", self.n_state, access) if self.task.loss is None else None

    def write(self) -> None:
        self.write_body()
        self.p.finish()
        outputs = (self.p.vector(name, 1, "write", WIDE).view() for name in self.results)
        self.p.assign(dict(zip(outputs, self.results.values(), strict=True)))

    def write_body(self) -> None:
        p, clock = self.p, self.clock
        with p.when(self.is_first):
            self.begin()
        fresh, budget = p.full(1, True, FLAG), p.let(self.window.length)
        p.assign({clock.taken: 0})
        running = self.unfinished & equal(clock.status, GOING) & (budget > 0)
        with p.while_any(running):
            self.attempt(p.let(running), fresh)
            out_of_steps = self.unfinished & (clock.attempts >= self.limits.max_steps)
            failed = equal(clock.status, GOING) & out_of_steps
            p.assign(
                {budget: budget - 1, clock.status: where(failed, TOO_MANY_STEPS, clock.status)}
            )
        if self.misfit is not None:
            self.misfit.join(self.u, self.start, ~self.unfinished & (clock.taken > 0))
            self.results["loss"] = p.total(clock.loss)
        self.results["unfinished"] = p.total(self.unfinished | ~equal(clock.status, GOING))
        for name, tile in (("new_clock", self.clock_tile), ("new_state", self.u)):
            p.write(p.rows(name, tile.width, "write", tile.dtype, kept=True), tile)

    def begin(self) -> None:
        p, clock = self.p, self.clock
        is_bad = ~is_finite(p.reduce("sum", 0 * self.u))
        p.assign(
            {
                clock.status: where(self.is_first & is_bad, BAD_START, clock.status),
                clock.dt: where(self.is_first, self.limits.dt, clock.dt),
            }
        )
        self.record(self.u, p.full(1, 0, INDEX), self.is_first)
        if self.tableau.adaptive:
            self.choose_first_step()

    def record(self, value: Expr, slot: Expr, due: Expr) -> None:
        """Take the solution at time number `slot`, in the rows that are `due`."""
        if self.misfit is not None:
            self.misfit.record(value, slot, due)
        elif self.saved is not None and self.saved.access != "read":
            self.p.write(self.saved, value, due, slot=slot)

    def note_stage(self, z: Tile, stage: Expr, running: Tile) -> None:
        """For a pass that will come back: the input of a stage."""

    def note_step(self, entry: Tile, h: Tile, running: Tile, accepted: Tile) -> None:
        """And a step that has been judged and saved."""

    def choose_first_step(self) -> None:
        p, clock, u = self.p, self.clock, self.u
        unset = equal(clock.dt, 0)
        with p.when(unset):
            held, stop = self.held_inputs(clock.cursor), self.bounds_at(clock.cursor)[0]
            probe, trial, initial = p.let(u), p.full(1, 0, WIDE), self.slopes[0]
            with p.repeat(2) as evaluation:
                slope = self.dynamics.slope(self.point(probe, held, clock.t + trial))
                with p.case(evaluation, 0):
                    p.assign({trial: minimum(self.controller.trial_step(u, slope), stop - clock.t)})
                    p.assign({initial: slope, probe: u + self.signed(trial) * slope})
                with p.case(evaluation, 1):
                    first = self.controller.first_step(u, initial, trial, slope)
                    p.assign({clock.dt: where(unset, first, clock.dt)})

    def attempt(self, running: Tile, fresh: Tile) -> None:
        """Try one step on each running row, and move on those that pass."""
        p, clock, u, tableau = self.p, self.clock, self.u, self.tableau
        stop, longest = self.bounds_at(clock.cursor)
        planned = minimum(clock.dt, longest)
        lands = p.let(clock.t + planned * _STRETCH >= stop)
        dt, end = where(lands, stop - clock.t, planned), where(lands, stop, clock.t + planned)
        entry = p.join([clock.t, dt, end, clock.cursor, clock.cursor, cast(fresh, WIDE)])
        step = Entry(*columns_of(entry))
        h = self.signed(step.dt)
        self.evaluate_stages(step, h, running, fresh)
        new_u = p.let(u + _combine(h, tableau.b, self.slopes))
        accepted = self.judge(step, h, new_u, running)
        self.save(step, h, accepted)
        self.note_step(entry, h, running, accepted)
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

    def evaluate_stages(self, step: Entry[Tile], h: Tile, running: Tile, fresh: Tile) -> None:
        """Fill `slopes`. A loop, so that the system's code is there once and not once a stage."""
        p, tableau = self.p, self.tableau
        held = self.held_inputs(step.first)
        z, t = p.full(self.n_state, 0), p.full(1, 0, WIDE)
        slope = p.let(self.slopes[0])
        with p.repeat(tableau.n_stages) as stage:
            for index, weights in enumerate(tableau.a):
                with p.case(stage, index):
                    p.assign({z: self.u + _combine(h, weights, self.slopes) if index else self.u})
                    if self.has_time:
                        p.assign({t: self.stage_time(index, step)})
            self.note_stage(z, stage, running)
            with p.when((stage > 0) | (fresh & running)):
                p.assign({slope: self.dynamics.slope(self.point(z, held, t))})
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
        # A slope that is about to overflow fails now, or the steps would creep up to it for ever.
        magnitude = maximum(abs(new_u), abs(self.u)) + 0 * (_HEADROOM * self.slopes[0])
        error = p.let(self.controller.norm(self.estimate(h), magnitude))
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

    def estimate(self, h: Tile) -> Expr:
        """Of the error of the step whose `slopes` these are."""
        return _combine(h, self.tableau.error, self.slopes)

    def save(self, step: Entry[Tile], h: Tile, accepted: Tile) -> None:
        """Record the solution at each time that an accepted step reached."""
        p = self.p
        cursor = p.let(cast(self.clock.cursor, INDEX))
        time = self.time_at(cursor)
        due = p.let(accepted & (time <= step.end) & self.unfinished)
        with p.when(due):
            terms = [p.let(_combine(h, each, self.slopes)) for each in self.tableau.interpolant]
            with p.while_any(due):
                pairs = zip(self.basis(time, step, due), terms, strict=True)
                self.record(self.u + reduce(add, starmap(mul, pairs)), self.slot(cursor), due)
                p.assign({cursor: cursor + cast(due, INDEX)})
                following = self.time_at(cursor)
                goes_on = due & (following <= step.end) & (cursor < self.times.n_slots)
                p.assign({time: following, due: goes_on})
            p.assign({self.clock.cursor: cast(cursor, WIDE)})
