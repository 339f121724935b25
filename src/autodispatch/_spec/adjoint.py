"""The reverse pass of a Runge-Kutta solve."""

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import (
    INDEX,
    WIDE,
    Expr,
    cast,
    maximum,
    where,
)
from autodispatch._spec.program import Tile
from autodispatch._spec.stages import (
    Entry,
    OdeTask,
    Stages,
    columns_of,
)


class Adjoint(Stages):
    """Differentiates the steps on the tape with their sizes held fixed."""

    def __init__(self, p: Builder, task: OdeTask) -> None:
        super().__init__(p, task, "read")
        self.state = p.rows("state", self.n_state, "update")
        self.cotangent = p.rows("cotangent", self.n_state)
        self.steps, self.stages = self.declare_tape()
        p.gradient = p.vector("gradient", task.structure.n_params, "write")
        self.u_bar = p.read(self.state)
        self.slope_bars = [p.full(self.n_state, 0) for _ in self.tableau.b]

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
                record = self.chain.rehearse(self.features(p.let(where(live, taped, 0)), held, t))
                pulled = self.chain.backward(record, bar, dx=True, dparams=True)
                p.assign({z_bar: pulled.columns(0, self.n_state)})
            for index, weights in enumerate(tableau.a):
                with p.case(back, last - index):
                    sums = {bars[j]: bars[j] + h * a * z_bar for j, a in enumerate(weights) if a}
                    p.assign({self.u_bar: self.u_bar + z_bar, **sums})
