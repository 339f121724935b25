"""The reverse pass of a Runge-Kutta solve."""

import math

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import (
    INDEX,
    WIDE,
    Expr,
    cast,
    equal,
    is_finite,
    maximum,
    sin,
    sqrt,
    where,
)
from autodispatch._ir.program import Feature, Tile
from autodispatch._programs.ode.stages import (
    Entry,
    OdeTask,
    Stages,
    Strain,
    columns_of,
)
from autodispatch._programs.operands import JoinedGradient

_TINY = 1e-30


class _Suspect:
    """Each row's step with the highest score so far, if any had one above zero."""

    def __init__(self, p: Builder) -> None:
        self.p, self.slot, self.score = p, p.full(1, 0, WIDE), p.full(1, 0, WIDE)

    def offer(self, slot: Tile, score: Expr) -> None:
        higher = score > self.score
        self.p.assign(
            {
                self.slot: where(higher, cast(slot, WIDE), self.slot),
                self.score: where(higher, score, self.score),
            }
        )


class Adjoint(Stages):
    """Differentiates the steps on the tape with their sizes held fixed.

    Those sizes suit the state, which need not stir every mode that its derivatives do. So the pass
    also measures the `Strain` of the longest step, and of the one that changed the cotangent most.
    """

    def __init__(self, p: Builder, task: OdeTask) -> None:
        super().__init__(p, task, "read")
        self.state = p.rows("state", self.n_state, "update")
        self.cotangent = p.rows("cotangent", self.n_state)
        self.steps, self.stages = self.declare_tape()
        self.strain = p.rows("strain", len(Strain._fields), "update", WIDE)
        self.gradient = JoinedGradient(p, dict(enumerate(self.dynamics.graph.parts)))
        self.u_bar = p.read(self.state)
        self.slope_bars = [p.full(self.n_state, 0) for _ in self.tableau.b]
        self.hardest, self.longest = _Suspect(p), _Suspect(p)

    def write(self) -> None:
        p, remaining, bars = self.p, self.clock.taken, self.slope_bars
        with p.while_any(remaining > 0):
            live = p.let(remaining > 0)
            p.assign({remaining: maximum(remaining - 1, 0)})
            slot = p.let(cast(remaining, INDEX))
            step = Entry(*columns_of(p.let(where(live, p.read(self.steps, slot=slot), 0))))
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
        if self.tableau.adaptive:
            self.measure_suspects()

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
                point = self.point(p.let(where(live, taped, 0)), held, t)
                (pulled,) = self.dynamics.pullback(point, bar, self.gradient).write()
                p.assign({z_bar: pulled})
            for index, weights in enumerate(tableau.a):
                with p.case(back, last - index):
                    sums = {bars[j]: bars[j] + h * a * z_bar for j, a in enumerate(weights) if a}
                    p.assign({self.u_bar: self.u_bar + z_bar, **sums})
                    # The last stage that every step unwinds has amplified fast modes the most.
                    if tableau.adaptive and index == 1:
                        self.note_suspects(step.dt, bar, z_bar, live, slot)

    def note_suspects(self, dt: Tile, bar: Tile, z_bar: Tile, live: Tile, slot: Tile) -> None:
        size = self.size(bar)
        change = dt * self.size(z_bar) / maximum(size, _TINY)
        self.hardest.offer(slot, where(is_finite(change) | ~live, change, math.inf))
        self.longest.offer(slot, where(size > 0, dt, 0))

    def measure_suspects(self) -> None:
        """A loop, so that the chain's code is there once."""
        p, hardest, longest = self.p, self.hardest, self.longest
        slot, found = p.let(hardest.slot), p.let(hardest.score > 0)
        with p.repeat(2):
            with p.when(found):
                self.measure_strain(p.let(cast(slot, INDEX)), found)
            p.assign({slot: longest.slot, found: ~equal(longest.slot, slot) & (longest.score > 0)})

    def measure_strain(self, slot: Tile, found: Tile) -> None:
        """z = dt (|J^4 v| / |v|)^(1/4) at one step, for a v that has some of every mode.

        An even power sees an oscillator's frequency, whatever the units of its two states.
        """
        p, n_stages = self.p, self.tableau.n_stages
        step = Entry(*columns_of(p.let(where(found, p.read(self.steps, slot=slot), 0))))
        end = p.let(where(found, p.read(self.stages, slot=slot * n_stages + (n_stages - 1)), 0))
        index = cast(Feature(INDEX, self.n_state), p.dtype)
        probe, power = p.let(sin(1.3 + index * (index + 3.4))), p.full(1, 1, WIDE)
        pullback = self.dynamics.pullback(
            self.point(end, self.held_inputs(step.first), step.end), probe
        )
        pullback.write_invariants()
        with p.repeat(4):
            (pulled,) = pullback.write()
            growth = self.size(pulled)
            p.assign({power: power * step.dt * growth})
            p.assign({probe: pulled / cast(maximum(growth, _TINY), p.dtype)})
        z, worst = sqrt(sqrt(power)), Strain(*columns_of(p.read(self.strain)))
        strain = Strain(z, step.dt, stop=self.time_at(step.first - 1)[1])
        p.write(self.strain, p.join(strain), found & (z > worst.z))
