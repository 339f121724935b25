"""The problem that an operation's public name stands for, when nothing more is said."""

from functools import lru_cache

from autodispatch._ir.problem import Problem, Task
from autodispatch._programs.chains import chain_graph
from autodispatch._programs.criterion import Criterion, Gradient, Term
from autodispatch._programs.losses import LOSSES, supervised
from autodispatch._programs.structure import Structure
from autodispatch._programs.tasks import Forward, Jacobian, Vjp
from autodispatch._programs.training import Step

#: Profiles know an operation by its place here.
OPS = "forward", "grad", "vjp", "jacobian", "step", "ode"


def squared_error(structure: Structure) -> Criterion:
    term = Term(supervised(chain_graph(structure), LOSSES["mse"]), (0,), structure.n_out)
    return Criterion((term,), (structure.footprint,))


@lru_cache(maxsize=512)
def _standard_task(op: str, structure: Structure) -> Task:
    if op in ("grad", "step"):
        return (Gradient if op == "grad" else Step)(squared_error(structure))
    if op != "ode":
        return (Forward if op == "forward" else Vjp if op == "vjp" else Jacobian)(
            chain_graph(structure)
        )
    if structure.n_in < structure.n_out:
        raise ValueError(
            f"op 'ode' needs a chain whose input holds its output, but {structure} has "
            f"{structure.n_in} inputs and {structure.n_out} outputs"
        )
    from autodispatch._programs.ode.tasks import Solve

    return Solve(structure)


def standard_problem(
    op: str, structure: Structure, rows: int, members: int = 1, steps: int = 1
) -> Problem:
    """`op` with its defaults: the mean squared error, Adam, Tsit5."""
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(OPS)}")
    return Problem(_standard_task(op, structure), rows, members, steps)
