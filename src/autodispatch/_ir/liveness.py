"""When each tile holds a value, and so which tiles can share scratch memory."""

from collections.abc import Callable
from dataclasses import dataclass

from autodispatch._ir.expr import nodes
from autodispatch._ir.program import (
    Block,
    Compound,
    Repeat,
    Statement,
    Tile,
    While,
    formulas,
    targets,
)


@dataclass
class Lifetime:
    """A tile is live from statement number `born` until `last`, number `dies`, has run."""

    born: int
    dies: int
    last: Statement


def lifetimes(block: Block) -> dict[Tile, Lifetime]:
    """The lifetime of each whole tile, in order of birth."""
    lives: dict[Tile, Lifetime] = {}
    now = 0

    def visit(statement: Statement) -> None:
        nonlocal now
        began = now = now + 1
        for node in nodes([*formulas(statement), *targets(statement)]):
            if isinstance(node, Tile):
                life = lives.setdefault(node.root, Lifetime(now, now, statement))
                life.dies, life.last = now, statement
        if isinstance(statement, Compound):
            for inner in statement.body:
                visit(inner)
        if isinstance(statement, While | Repeat):
            # The next trip needs whatever came from outside the loop.
            for life in lives.values():
                if life.born < began <= life.dies:
                    life.dies, life.last = now, statement

    for statement in block:
        visit(statement)
    return lives


def pack(block: Block, size_of: Callable[[Tile], int]) -> tuple[dict[Tile, int], int]:
    """First-fit offsets for the whole tiles of `block`, and the size that holds them all."""
    lives = lifetimes(block)
    offsets: dict[Tile, int] = {}
    held: list[Tile] = []
    peak = 0
    for tile, life in lives.items():
        held = sorted((t for t in held if lives[t].dies >= life.born), key=offsets.__getitem__)
        offset = 0
        for other in held:
            if offset + size_of(tile) <= offsets[other]:
                break
            offset = max(offset, offsets[other] + size_of(other))
        offsets[tile] = offset
        held.append(tile)
        peak = max(peak, offset + size_of(tile))
    return offsets, peak
