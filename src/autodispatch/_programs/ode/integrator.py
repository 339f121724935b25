"""A resumable Runge-Kutta solve: attempt a step, judge it, and save the times that it passed."""

import math
from collections.abc import Sequence

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import (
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
from autodispatch._ir.problem import ITEMSIZE
from autodispatch._ir.program import Tile
from autodispatch._programs.ode.controller import Controller
from autodispatch._programs.ode.stages import (
    EPSILON,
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


def _combine(base: Expr, h: Expr, weights: Sequence[Value], slopes: Sequence[Expr]) -> Expr:
    """base + h sum_j weights_j slopes_j."""
    terms = [k * w for w, k in zip(weights, slopes, strict=False) if isinstance(w, Expr) or w]
    return base + h * sum(terms[1:], terms[0]) if terms else base


class Integrator(Stages):
    def __init__(self, p: Builder, task: OdeTask, taped: bool) -> None:
        super().__init__(p, task, "update")
        self.state = p.rows("state", self.n_state, "update")
        self.solution = p.rows("solution", self.n_state, "update")
        self.tape = self.declare_tape() if taped else None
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
        _, stop, longest = self.time_at(clock.cursor - 1)
        planned = minimum(clock.dt, longest)
        lands = p.let(clock.t + planned * _STRETCH >= stop)
        dt, end = where(lands, stop - clock.t, planned), where(lands, stop, clock.t + planned)
        entry = p.join([clock.t, dt, end, clock.cursor, clock.cursor, cast(fresh, WIDE)])
        step = Entry(*columns_of(entry))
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
        if self.tape is not None:
            self.tally(step, h, estimate, accepted)
        return accepted

    def tally(self, step: Entry[Tile], h: Tile, estimate: Expr, accepted: Tile) -> None:
        """Add an accepted step to the row's drift and bend."""
        p, clock, first, last = self.p, self.clock, self.slopes[0], self.slopes[-1]
        moved, bend = self.size(h * last), self.size(h * (last - first))
        # With rounding, so that a straight line has more drift than bend.
        drift = self.size(estimate) + EPSILON[ITEMSIZE[p.dtype]] * moved
        if self.task.time_input:
            # A state at rest says nothing of how fast the chain's derivatives vary with time.
            drift = where(moved > 0, drift, math.inf)
        p.assign(
            {
                clock.bend: clock.bend + where(accepted, bend, 0),
                clock.drift: clock.drift + where(accepted, drift, 0),
                clock.longest: maximum(clock.longest, where(accepted, step.dt, 0)),
            }
        )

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
