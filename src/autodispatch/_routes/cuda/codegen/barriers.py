"""Finds where a block's threads must wait for each other, and so where they need not."""

from collections.abc import Hashable
from typing import NamedTuple

from autodispatch._ir.expr import nodes
from autodispatch._ir.program import (
    Accumulate,
    Map,
    Operand,
    Read,
    Statement,
    SumRows,
    Tile,
    Total,
    View,
    When,
    While,
    Write,
    formulas,
    targets,
)
from autodispatch._routes.cuda.plan.geometry import Arrangement


class Access(NamedTuple):
    """A span of an operand, or of shared memory if that is None.

    Two accesses with one `owner`, unless it is None, touch each element from the same thread.
    """

    operand: Operand | None
    start: int
    stop: int
    writes: bool
    owner: Hashable

    def races(self, other: "Access") -> bool:
        return (
            self.operand is other.operand
            and (self.writes or other.writes)
            and self.start < other.stop
            and other.start < self.stop
            and (self.owner is None or self.owner != other.owner)
        )


def accesses(statement: Statement, arrangement: Arrangement) -> set[Access]:
    """Of the statement itself, without those nested in it."""
    width = _dealt_width(statement)

    def access(variable: Tile | View, writes: bool) -> Access:
        is_dealt, start = variable.width == width, variable.start
        if isinstance(variable, View):
            owner = (start, width) if is_dealt else None
            return Access(variable.operand, start, start + variable.width, writes, owner)
        root = variable.root
        # Statements of width 1 give a whole row to one thread, whichever feature they touch.
        tile_owner = (root, start * (width != 1), width) if is_dealt else None
        offset = arrangement.offsets[root]
        return Access(None, offset, offset + arrangement.sizes[root], writes, tile_owner)

    read = [node for node in nodes(formulas(statement)) if isinstance(node, Tile | View)]
    found = {access(each, False) for each in read}
    found |= {access(each, True) for each in targets(statement)}
    if isinstance(statement, Read | Write):
        operand = statement.location.operand
        found.add(Access(operand, 0, operand.width, isinstance(statement, Write), None))
    elif isinstance(statement, Accumulate):
        matrix = statement.matrix
        cells = matrix.start, matrix.n_in, matrix.n_out
        found.add(Access(matrix.operand, matrix.start, matrix.stop, True, cells))
    elif isinstance(statement, SumRows):
        view = statement.target
        found.add(Access(view.operand, view.start, view.start + view.width, True, view.start))
    return found


def _dealt_width(statement: Statement) -> int | None:
    """The width of a statement that deals out its elements by `ThreadBlock::each` or `each_row`."""
    match statement:
        case Map(width, _, reductions) if width == 1 or not reductions:
            return width
        case Read(tile) | Write(tile):
            return tile.width
        case Total() | When() | While():
            return 1
    return None
