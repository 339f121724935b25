"""Finds statements that are alike but for where their variables lie, and so can share their code.

A kernel then grows with its distinct shapes of statement, and not with its layers or members.
"""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from autodispatch._ir.expr import nodes
from autodispatch._ir.fingerprint import Transcript
from autodispatch._ir.program import (
    Accumulate,
    Map,
    Matrix,
    Product,
    Program,
    Simple,
    Symbol,
    Tile,
    View,
    formulas,
    walk,
)

Variable = Tile | View | Matrix

#: A pass with fewer nodes than this is no longer than the call would be.
_FEWEST_NODES = 8


class Routine(NamedTuple):
    """Statements of one `pattern` do the same to their `variables`, taken in order."""

    pattern: str
    variables: list[Variable]


class _Pattern(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self.variables: list[Variable] = []

    def describe(self, item: Any) -> str:
        if not isinstance(item, Variable):
            return super().describe(item)
        self.variables.append(item)
        if isinstance(item, Matrix):
            return f"Matrix{item.n_in, item.n_out, item.bias}"
        layout = (item.root.width, item.parent is None) if isinstance(item, Tile) else ()
        return f"{type(item).__name__}{item.dtype, item.width, layout}"


def _routine(statement: Simple) -> Routine | None:
    used = nodes(formulas(statement))
    is_long = isinstance(statement, Map) and len(used) >= _FEWEST_NODES
    counts = any(isinstance(node, Symbol) and node.name == "counter" for node in used)
    if counts or not (is_long or isinstance(statement, Product | Accumulate)):
        return None
    pattern = _Pattern()
    pattern.spell(statement)
    return Routine(pattern.digest(), pattern.variables)


@lru_cache(maxsize=512)
def shared_routines(program: Program) -> dict[Simple, Routine]:
    """For each statement of the body that has its like there."""
    found = {each: routine for each, _ in walk(program.body) if (routine := _routine(each))}
    uses = Counter(routine.pattern for routine in found.values())
    return {each: routine for each, routine in found.items() if uses[routine.pattern] > 1}


def n_distinct_products(program: Program) -> int:
    routines = shared_routines(program)
    products = (each for each, _ in walk(program.body) if isinstance(each, Product | Accumulate))
    return len({routines[each].pattern if each in routines else each for each in products})
