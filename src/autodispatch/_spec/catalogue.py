"""The problem that an operation's public name stands for, when nothing more is said."""

from autodispatch._spec.ode import Solve
from autodispatch._spec.problem import ChainTask, Problem
from autodispatch._spec.structure import Structure
from autodispatch._spec.tasks import Forward, Gradient, Jacobian, Vjp
from autodispatch._spec.training import Step

OPS: dict[str, type[ChainTask]] = {
    task.op: task for task in (Forward, Gradient, Vjp, Jacobian, Step, Solve)
}


def standard_problem(
    op: str, structure: Structure, rows: int, members: int = 1, steps: int = 1
) -> Problem:
    """`op` with its defaults: the mean squared error, Adam, Tsit5."""
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(OPS)}")
    if op == "ode" and structure.n_in < structure.n_out:
        raise ValueError(
            f"op 'ode' needs a chain whose input holds its output, but {structure} has "
            f"{structure.n_in} inputs and {structure.n_out} outputs"
        )
    return Problem(OPS[op](structure), rows, members, steps)
