"""The problem that an operation's public name stands for, when nothing more is said."""

from collections.abc import Callable
from functools import lru_cache

from autodispatch._graph.cotangents import reached_parts
from autodispatch._graph.graph import Graph
from autodispatch._graph.node import REAL
from autodispatch._ir.problem import Problem, Task
from autodispatch._programs.chains import chain_graph
from autodispatch._programs.criterion import Criterion, Gradient, Term
from autodispatch._programs.hessian import Hessian
from autodispatch._programs.losses import LOSSES, supervised
from autodispatch._programs.structure import Structure
from autodispatch._programs.tasks import Forward, Jacobian, Vjp
from autodispatch._programs.training import Step

#: Profiles know an operation by its place here.
OPS = "forward", "grad", "vjp", "jacobian", "step", "ode"
#: A Hessian can be asked about too. It is never measured, and takes a Jacobian's corrections.
PRICED_OPS = *OPS, "hessian"
_OF_A_GRAPH: dict[str, Callable[[Graph], Task]] = {
    "forward": Forward,
    "vjp": Vjp,
    "jacobian": Jacobian,
    "hessian": Hessian,
}


def squared_error(structure: Structure, train: bool = False) -> Criterion:
    graph = chain_graph(structure, train=train)
    term = Term(supervised(graph, LOSSES["mse"]), (0,), structure.n_out)
    return Criterion((term,), (structure.footprint,))


@lru_cache(maxsize=512)
def _standard_task(op: str, structure: Structure) -> Task:
    if op in ("grad", "step"):
        return (Gradient if op == "grad" else Step)(squared_error(structure, op == "step"))
    if op != "ode":
        return _OF_A_GRAPH[op](chain_graph(structure))
    if structure.n_in < structure.n_out:
        raise ValueError(
            f"op 'ode' needs a chain whose input holds its output, but {structure} has "
            f"{structure.n_in} inputs and {structure.n_out} outputs"
        )
    from autodispatch._programs.ode.systems import chain_system
    from autodispatch._programs.ode.tasks import Solve

    return Solve(chain_system(structure, False))


def standard_problem(
    op: str, structure: Structure, rows: int, members: int = 1, steps: int = 1
) -> Problem:
    """`op` with its defaults: the mean squared error, Adam, Tsit5."""
    if op not in PRICED_OPS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(PRICED_OPS)}")
    return Problem(_standard_task(op, structure), rows, members, steps)


def function_task(op: str, graph: Graph) -> Task:
    """`op` on a function, by its first float argument or by all that it has."""
    if op == "forward":
        return Forward(graph)
    if op == "ode":
        raise ValueError("a function has no op 'ode'; make a NeuralODE of it, and pass that")
    if len(graph.results) > 1 or graph.results[0].node.dtype != REAL:
        raise ValueError(f"op {op!r} needs a function with one result, of floats; return just that")
    if op in ("grad", "step"):
        return (Gradient if op == "grad" else Step)(_function_criterion(graph))
    floats = tuple(i for i, port in enumerate(graph.arguments) if port.dtype == REAL)
    if op == "vjp":
        return Vjp(graph, floats)
    if not floats:
        raise ValueError(f"op {op!r} needs a function with an argument of floats; give it one")
    return (Jacobian if op == "jacobian" else Hessian)(graph, floats[0])


def _function_criterion(graph: Graph) -> Criterion:
    """The mean of a number, or else the squared error of a vector, by all that it reaches."""
    if not (wrt := tuple(sorted(reached_parts(graph)))):
        raise ValueError("the gradient reaches no part; use a network or a Parameter in the body")
    if (width := graph.results[0].node.width) > 1 and len(graph.arguments) != 1:
        raise ValueError(
            "the function gives no single number to minimise; return one, as np.sum does"
        )
    loss = graph if width == 1 else supervised(graph, LOSSES["mse"])
    term = Term(loss, tuple(range(len(graph.parts))), width, 0 if graph.arguments else None)
    return Criterion((term,), graph.parts, wrt)
