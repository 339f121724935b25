"""What a block of statements contains, for routes to count their work from."""

from dataclasses import dataclass
from functools import lru_cache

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


@dataclass
class Census:
    """Counts for one row, as `walk` counts statements.

    The matrices come with how often each is used. `arithmetic`, `functions` (transcendental, or
    a division or root) and `moved` are in elements; `operations` and `statements` are not.
    """

    products: list[tuple[Matrix, float]]
    pullbacks: list[tuple[Matrix, float]]
    accumulations: list[tuple[Matrix, float]]
    arithmetic: float = 0
    functions: float = 0
    moved: float = 0
    operations: float = 0
    statements: float = 0

    @property
    def matrices(self) -> list[tuple[Matrix, float]]:
        return [*self.products, *self.pullbacks, *self.accumulations]


def is_slow(node: Expr) -> bool:
    return isinstance(node, Apply) and (node.op in TRANSCENDENTAL or node.op in ("divide", "sqrt"))


def _take(block: Block) -> Census:
    census = Census([], [], [])
    for statement, runs in walk(block):
        census.statements += runs
        match statement:
            case Product(matrix, transposed):
                (census.pullbacks if transposed else census.products).append((matrix, runs))
            case Accumulate(matrix):
                census.accumulations.append((matrix, runs))
            case Read(tile) | Write(tile):
                census.moved += runs * tile.width
        for node in nodes(formulas(statement)):
            if isinstance(node, Apply):
                census.operations += runs
                if is_slow(node):
                    census.functions += runs * node.width
                else:
                    census.arithmetic += runs * node.width
    return census


@lru_cache(maxsize=512)
def census(program: Program) -> tuple[Census, Census]:
    """Of the program's body, and of its finish."""
    return _take(program.body), _take(program.finish)
