"""What has been checked and decided for the models of one structure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.environment import Cache
from autodispatch._routes.cpu.shortcuts import Carrying, Like, Shortcuts, table
from autodispatch._spec.structure import Structure

#: Calls of one shape that differ in other ways, as by their Penalty, each have a door.
_MOST_VARIANTS = 16


@dataclass
class Prepared:
    """What a call needs, for arguments of shapes that have passed their checks once."""

    call: Call
    shape: tuple[int, ...] = ()
    #: By arguments: None after their first call, which may be their last, and then their door.
    doors: dict[object, Any] = field(default_factory=dict)


class Decisions(Cache):
    """Calls by their shapes, and native shortcuts for the latest. Both last until a refresh."""

    def __init__(self) -> None:
        super().__init__()
        self.shortcuts = Shortcuts()

    def clear(self) -> None:
        super().clear()
        self.shortcuts.clear()

    def offer(
        self,
        prepared: Prepared,
        arguments: Sequence[Any],
        results: Sequence[Any],
        names: Sequence[str] = (),
    ) -> None:
        """Let later calls like this one, which has just run, skip Python.

        Arrays stand for any of their shape and dtype; `float` for a loss. `names` are those
        of the operands in the order that they come here, if that is not the program's.
        """
        doors, described = prepared.doors, [*map(_describe, arguments)]
        key = tuple(each if isinstance(each, Like) else id(_owner(each)) for each in described)
        if key not in doors:
            if len(doors) >= _MOST_VARIANTS:
                doors.clear()
            doors[key] = None
            return
        if (door := doors.get(key)) is None:
            own = [operand.name for operand in prepared.call.problem.task.program.operands]
            positions = [own.index(name) for name in names or own if name in own]
            results = [*map(_describe, results)]
            door = doors[key] = table(prepared.call.direct, described, results, positions)
        if door is not None:
            self.shortcuts.open(door)


def _owner(item: Any) -> object:
    return item.owner if isinstance(item, Carrying) else item


def _describe(item: Any) -> object:
    return Like(item.shape, item.dtype) if isinstance(item, np.ndarray) else item


@lru_cache(maxsize=256)
def decisions_for(structure: Structure, members: tuple[int, ...]) -> Decisions:
    """Shared, so that a short-lived model does not decide everything anew."""
    return Decisions()
