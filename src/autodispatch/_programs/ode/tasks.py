"""The two tasks of a neural ODE. `OdeTask` lists the operands that they begin with."""

from dataclasses import dataclass

from autodispatch._ir.builder import Builder
from autodispatch._programs.ode.adjoint import Adjoint
from autodispatch._programs.ode.integrator import Integrator
from autodispatch._programs.ode.stages import OdeTask


@dataclass(frozen=True)
class Solve(OdeTask):
    """..., state, solution, [steps, stages]: advance each row by up to a window of attempts."""

    taped: bool = False

    def write(self, p: Builder) -> None:
        Integrator(p, self, self.taped).write()


@dataclass(frozen=True)
class Reverse(OdeTask):
    """..., state, cotangent, steps, stages, strain -> gradient: go back over one window's tape.

    `clock` is as that window left it. `state` is the cotangent of the state: at the window's
    end on entry, and at its start on return. `strain` is the worst of all windows so far.
    """

    def write(self, p: Builder) -> None:
        Adjoint(p, self).write()
