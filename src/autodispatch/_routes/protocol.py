"""What the dispatcher asks of a route."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from autodispatch._errors import RouteError
from autodispatch._ir.problem import Problem
from autodispatch._routes.machine import Machine

Device = Literal["cpu", "gpu"]
#: Amounts of work, by the name of a term of the cost model.
Work = dict[str, float]
#: Runs a problem on C-contiguous arrays of the operands' dtypes and sizes, in any shape. A CPU
#: route's plan takes host arrays; a GPU route's takes each operand from either side.
Plan = Callable[..., object]


class Declined(Exception):
    """A route cannot run this problem. The message says why."""


class Fault(RouteError):
    """A route failed during a call, which may be made again on another. The message says how."""


class CompileFailed(Fault):
    """There is no CPU kernel to be had for this problem."""


class Route(Protocol):
    name: str
    device: Device
    #: Seconds per unit of each term of `work`, for a machine that has not been calibrated.
    estimates: Mapping[str, float]

    def unavailable(self) -> str | None:
        """Why this process cannot use the route, as far as is known, or None if it can."""

    def check(self) -> str | None:
        """As `unavailable`, once the route has been tried."""

    def work(self, problem: Problem, machine: Machine) -> Work:
        """Count the work, with no device present and nothing compiled, or raise `Declined`."""

    def plan(self, problem: Problem, machine: Machine) -> Plan:
        """Compile, if need be, and return a callable that any thread may use, or raise `Fault`."""
