"""What a block of statements contains, for routes to count their work from."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from autodispatch._routes.sizes import ceil_div
from autodispatch._spec.expr import TRANSCENDENTAL, Apply, Expr, nodes
from autodispatch._spec.program import (
    Accumulate,
    Block,
    Matrix,
    Product,
    Program,
    Read,
    Write,
    formulas,
    walk,
)

#: Primitives whose members cost about the same, and more than an addition.
_FAMILIES = {
    **dict.fromkeys(("divide", "sqrt"), "divisions"),
    **dict.fromkeys(("exp", "expm1", "tanh", "log", "log1p"), "exponentials"),
    **dict.fromkeys(("sin", "cos"), "sines"),
    "erfc": "error_functions",
    "where": "selections",
}


@dataclass
class Census:
    """Counts for one row, as `walk` counts statements.

    The matrices come with how often each is used. `arithmetic`, `functions` (transcendental, or
    a division or root), `families` and `moved` are in elements; `operations` and `statements` are
    not.
    """

    products: list[tuple[Matrix, float]]
    pullbacks: list[tuple[Matrix, float]]
    accumulations: list[tuple[Matrix, float]]
    arithmetic: float = 0
    functions: float = 0
    moved: float = 0
    operations: float = 0
    statements: float = 0
    families: Counter[str] = field(default_factory=Counter)

    @property
    def matrices(self) -> list[tuple[Matrix, float]]:
        return [*self.products, *self.pullbacks, *self.accumulations]


def is_slow(node: Expr) -> bool:
    return isinstance(node, Apply) and (node.op in TRANSCENDENTAL or node.op in ("divide", "sqrt"))


def _take(block: Block, lanes: int) -> Census:
    census = Census([], [], [])
    for statement, runs in walk(block):
        census.statements += runs
        match statement:
            case Product(matrix, transposed):
                (census.pullbacks if transposed else census.products).append((matrix, runs))
            case Accumulate(matrix):
                census.accumulations.append((matrix, runs))
            case Read(tile) | Write(tile):
                census.moved += runs * ceil_div(tile.width, lanes)
        for node in nodes(formulas(statement)):
            if isinstance(node, Apply):
                census.operations += runs
                size = round(runs) * ceil_div(node.width, lanes)
                if node.op in _FAMILIES:
                    census.families[_FAMILIES[node.op]] += size
                if is_slow(node):
                    census.functions += size
                else:
                    census.arithmetic += size
    return census


@lru_cache(maxsize=1024)
def census(program: Program, lanes: int = 1) -> tuple[Census, Census]:
    """Of the program's body, and of its finish. Given `lanes`, elements are counted by vectors."""
    return _take(program.body, lanes), _take(program.finish, lanes)
