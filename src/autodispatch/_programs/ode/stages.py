"""What a solve of du/dt = chain(u, inputs, t) and its reverse pass share.

Rows advance together, each with its own time and step size. Time is float64 and counts up from
zero: the caller's time is origin + direction t.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import (
    INDEX,
    WIDE,
    Expr,
    Value,
    as_expr,
    cast,
    maximum,
    minimum,
)
from autodispatch._ir.problem import Task
from autodispatch._ir.program import Access, Operand, Tile
from autodispatch._programs.ode.dynamics import Dynamics, Point, chain_dynamics
from autodispatch._programs.ode.tableaus import TABLEAUS, Tableau
from autodispatch._programs.structure import Structure

T = TypeVar("T")
GOING, TOO_MANY_STEPS, STEP_TOO_SMALL, NOT_FINITE = range(4)
#: The relative spacing of floats, by their size in bytes.
EPSILON = {4: 2.0**-23, 8: 2.0**-52}


class Clock(NamedTuple, Generic[T]):
    """A row's progress. `cursor` is the next time to save; `taken` counts this call's steps.

    A taped adaptive solve adds up its steps' estimated errors in `drift` and their departures from
    a straight line in `bend`, and keeps the size of the `longest`.
    """

    origin: T
    direction: T
    t: T
    dt: T
    cursor: T
    attempts: T
    taken: T
    status: T
    drift: T
    bend: T
    longest: T


class Limits(NamedTuple, Generic[T]):
    """`window` bounds the attempts of one call."""

    rtol: T
    atol: T
    max_steps: T
    window: T


class Entry(NamedTuple, Generic[T]):
    """A step on the tape. It saved times first..stop; unless `fresh`, it reused the last slope."""

    t: T
    dt: T
    end: T
    first: T
    stop: T
    fresh: T


class Strain(NamedTuple, Generic[T]):
    """A row's hardest step: `z` is its size `dt` times the fastest rate, on the way to `stop`."""

    z: T
    dt: T
    stop: T


def columns_of(tile: Tile) -> list[Tile]:
    return [tile.columns(index, 1) for index in range(tile.width)]


@dataclass(frozen=True)
class OdeTask(Task):
    """Both passes begin with the operands weights, limits, times, [inputs], clock.

    times[i] holds the i-th time to save, the next time after it at which a step must end, and the
    longest step allowed on the way there.
    """

    label = "ode"
    guesses_steps = True

    structure: Structure
    solver: str = "tsit5"
    time_input: bool = False

    @property
    def dtype(self) -> str:
        return self.structure.dtype

    @property
    def tableau(self) -> Tableau:
        return TABLEAUS[self.solver]

    @property
    def n_inputs(self) -> int:
        return self.structure.n_in - self.structure.n_out - self.time_input


class Stages:
    """The first operands, and how a stage reaches the chain. `access` is to the clock and tape."""

    def __init__(self, p: Builder, task: OdeTask, access: Access) -> None:
        self.p, self.task, self.tableau = p, task, task.tableau
        self.n_state = task.structure.n_out
        self.dynamics = Dynamics(p, chain_dynamics(task.structure, task.time_input))
        self.limits = Limits(*p.vector("limits", len(Limits._fields), dtype=WIDE).scalars())
        self.times = p.rows("times", 3, dtype=WIDE)
        self.inputs = p.rows("inputs", task.n_inputs, dtype=WIDE) if task.n_inputs else None
        self.clocks = p.rows("clock", len(Clock._fields), access, WIDE)
        self.clock_tile = p.read(self.clocks)
        self.clock = Clock(*columns_of(self.clock_tile))

    def slot(self, cursor: Expr) -> Expr:
        return minimum(maximum(cast(cursor, INDEX), 0), self.times.n_slots - 1)

    def time_at(self, cursor: Expr) -> list[Tile]:
        return columns_of(self.p.read(self.times, slot=self.slot(cursor)))

    def held_inputs(self, cursor: Expr) -> list[Tile]:
        """The inputs in force on the way to time number `cursor`."""
        return [] if self.inputs is None else [self.p.read(self.inputs, slot=self.slot(cursor - 1))]

    def point(self, u: Tile, held: list[Tile], t: Expr) -> Point:
        """The arguments of the right-hand side."""
        time = self.clock.origin + self.clock.direction * t
        return dict(enumerate([u, *held, *[time] * self.task.time_input]))

    def size(self, value: Expr) -> Expr:
        """The largest magnitude, which cannot overflow as a sum of squares would."""
        return cast(self.p.reduce("max", abs(value)), WIDE)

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

    def declare_tape(self) -> tuple[Operand, Operand]:
        """`steps[i]` is the i-th step's entry, and `stages[i * n_stages + j]` its j-th input."""
        p, access = self.p, self.clocks.access
        steps = p.rows("steps", len(Entry._fields), access, WIDE, kept=True)
        return steps, p.rows("stages", self.n_state, access, kept=True)
