"""Cuts a finish into stages, so that many blocks can share its passes over long vectors.

Blocks can wait for each other only between launches, so each stage is a launch. In a stage, the
blocks divide the features of each wide `Map` among them. Each block works out every scalar for
itself, and the first block alone stores scalars.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from autodispatch._ir.expr import FLAG, INDEX, nodes
from autodispatch._ir.liveness import lifetimes
from autodispatch._ir.program import (
    Block,
    Case,
    Map,
    Operand,
    Program,
    Read,
    Statement,
    Symbol,
    Tile,
    View,
    When,
    Write,
    formulas,
    targets,
    walk,
)

#: Which of its member's blocks this is.
BLOCK = Symbol(INDEX, 1, "block")


class Stage(NamedTuple):
    """`carried` has the tiles that later stages need, each with how the blocks' values combine.

    That is "sum" or "max", or None for the first block's value.
    """

    block: Block
    is_spread: bool
    carried: dict[Tile, str | None]


class _Touch(NamedTuple):
    home: Tile | Operand
    start: int
    stop: int
    writes: bool


class _Step(NamedTuple):
    """A statement, which may be skipped unless the flag `guard` holds."""

    statement: Statement
    guard: Tile | None

    @property
    def width(self) -> int:
        return self.statement.width if isinstance(self.statement, Map) else 1

    @property
    def is_first_blocks(self) -> bool:
        stores = any(isinstance(each, View) for each in targets(self.statement))
        return self.width == 1 and (stores or isinstance(self.statement, Write))

    def touches(self) -> Iterator[_Touch]:
        statement = self.statement
        read = [*nodes(formulas(statement)), self.guard]
        for variables, writes in ((read, False), (targets(statement), True)):
            for each in variables:
                if isinstance(each, Tile | View):
                    home = each.root if isinstance(each, Tile) else each.operand
                    yield _Touch(home, each.start, each.start + each.width, writes)
        if isinstance(statement, Read | Write):
            operand = statement.location.operand
            yield _Touch(operand, 0, operand.width, isinstance(statement, Write))

    def guarded(self) -> Statement:
        statement = self.statement if self.guard is None else When(self.guard, [self.statement])
        return Case(BLOCK, 0, [statement]) if self.is_first_blocks else statement


@lru_cache(maxsize=512)
def spreadable_features(program: Program) -> int:
    """How many features a finish passes over, or none if it cannot be cut into stages."""
    flat = (s for each in program.finish for s in (each.body if isinstance(each, When) else [each]))
    if not all(isinstance(each, Map | Read | Write) for each in flat):
        return 0
    if any(tile.width > 1 for tile in lifetimes(program.finish)):
        return 0
    return sum(each.width for each, _ in walk(program.finish) if isinstance(each, Map))


def stages_of(program: Program) -> list[Stage]:
    """Each statement goes in the earliest stage that it can, so more layers make no more stages."""
    levels = _levels(program.finish)
    if program.repeats and any(step.width > 1 for step in levels[-1]):
        levels.append([])  # The iteration can advance only when no other block will read it.
    blocks = [[step.guarded() for step in steps] for steps in levels]
    tiles = [lifetimes(block) for block in blocks]
    stages = []
    for number, steps in enumerate(levels):
        wide = [s.statement for s in steps if isinstance(s.statement, Map) and s.width > 1]
        ops = {each.target: each.op for statement in wide for each in statement.reductions}
        later = {tile for used in tiles[number + 1 :] for tile in used}
        known = (tile for used in tiles[: number + 1] for tile in used)
        carried: dict[Tile, str | None] = {tile: ops.get(tile) for tile in known if tile in later}
        stages.append(Stage(blocks[number], bool(wide), carried))
    return stages


def _steps(finish: Block) -> Iterator[_Step]:
    for statement in finish:
        if isinstance(statement, When):
            guard = Tile(FLAG, 1)
            yield _Step(Map(1, {guard: statement.condition}), None)
            yield from (_Step(each, guard) for each in statement.body)
        else:
            yield _Step(statement, None)


def _levels(finish: Block) -> list[list[_Step]]:
    levels: list[list[_Step]] = []
    history: dict[Tile | Operand, list[tuple[_Step, _Touch, int]]] = defaultdict(list)
    for step in _steps(finish):
        touches = list(step.touches())
        earliest = (
            then + _crosses_blocks(earlier, old, step, new)
            for new in touches
            for earlier, old, then in history[new.home]
            if (old.writes or new.writes) and old.start < new.stop and new.start < old.stop
        )
        if (level := max(earliest, default=0)) == len(levels):
            levels.append([])
        levels[level].append(step)
        for touch in touches:
            history[touch.home].append((step, touch, level))
    return levels


def _crosses_blocks(earlier: _Step, old: _Touch, later: _Step, new: _Touch) -> bool:
    """Whether, of two touches that must keep their order, one block's must wait for another's."""
    if earlier.is_first_blocks and later.is_first_blocks:
        return False
    if isinstance(old.home, Tile):
        return old.writes and (earlier.width > 1 or earlier.is_first_blocks)
    is_dealt_alike = old.start == new.start and (
        earlier.width == old.stop - old.start == new.stop - new.start == later.width > 1
    )
    return not is_dealt_alike
