"""A program prepared for the interpreter: its formulas compiled, and its tiles' deaths known."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

from autodispatch._ir.expr import INDEX, Expr, as_expr
from autodispatch._ir.liveness import lifetimes, pack
from autodispatch._ir.problem import ITEMSIZE
from autodispatch._ir.program import (
    MEMBER,
    ROW,
    Block,
    Compound,
    ForRows,
    Gather,
    Product,
    Program,
    Read,
    Statement,
    Tile,
    Write,
    formulas,
    walk,
)
from autodispatch._routes.arrays.formulas import Formulas
from autodispatch._routes.places import Array

#: Room for the temporaries of a formula, in arrays the size of the widest tile.
_TEMPORARIES = 3
_UNUSED = as_expr(0, INDEX)


class Evaluator(Protocol):
    """As `Formulas`. Arrays are 0-d, or 3-d and broadcast to (members, rows, width)."""

    leaves: list[Expr]

    def __call__(self, *leaves: Array) -> list[Array]: ...


#: (roots, a leaf whose array may be overwritten) -> their evaluator
Compiler = Callable[[Sequence[Expr], Expr | None], Evaluator]


class Script:
    def __init__(self, program: Program, compile_formulas: Compiler = Formulas) -> None:
        self.program = program
        self.row_ranges = {rows: Formulas(formulas(rows)) for rows in program.row_sets}
        self.evaluators: dict[Statement, Evaluator] = {}
        self.deaths: dict[Statement, list[Tile]] = defaultdict(list)
        for block in (program.body, program.finish):
            self._compile(block, compile_formulas)
            for tile, life in lifetimes(block).items():
                self.deaths[life.last].append(tile)
        self.bytes_per_row = bytes_per_row(program)

    def _compile(self, block: Block, compile_formulas: Compiler) -> None:
        for statement in block:
            disposable = statement.result if isinstance(statement, Product) else None
            roots = formulas(statement.epilogue if isinstance(statement, Product) else statement)
            if isinstance(statement, Read | Write):
                # These two usually become slices, so the interpreter makes them only if it must.
                roots = [_UNUSED if root in (ROW, MEMBER) else root for root in roots]
            if not isinstance(statement, ForRows):
                self.evaluators[statement] = compile_formulas(roots, disposable)
            if isinstance(statement, Compound):
                self._compile(statement.body, compile_formulas)


@lru_cache(maxsize=512)
def bytes_per_row(program: Program) -> int:
    """The most memory that the interpreter holds for each row of a chunk."""
    sizes = {tile: tile.width * ITEMSIZE[tile.dtype] for tile in lifetimes(program.body)}
    live_bytes = pack(program.body, sizes.__getitem__)[1]
    gathers = (each for each, _ in walk(program.body) if isinstance(each, Gather))
    gathered = [each.n_terms * sizes[each.target] for each in gathers]
    return live_bytes + _TEMPORARIES * max([1, *sizes.values(), *gathered])
