"""Lets a call that repeats a recent one go straight to its kernel, with no checks in Python."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from autodispatch._routes.cpu.abi import MOST_AXES, Door, Slot, SlotKind, Words
from autodispatch._routes.protocol import Plan

#: A loop may go round this many kinds of call, and find each of them open.
_MOST_DOORS = 8
_BYTE = np.dtype(np.uint8)


class Like(NamedTuple):
    """Any plain C-contiguous array of this shape and dtype.

    An argument of the kind OUT overlaps no other. A result of the kind ALIGNED is a buffer of ours.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    kind: SlotKind = SlotKind.ARRAY


class Carrying(NamedTuple):
    """That very object, for which the plan is given `operand`."""

    owner: object
    operand: object


def table(
    plan: Plan | None,
    arguments: Sequence[object],
    results: Sequence[object],
    positions: Iterable[int],
) -> Words | None:
    """Describe a call of `plan`, if that is a bare kernel.

    An argument is an operand if it is a `Like` or `Carrying`, and a result if it is a `Like` or
    `float`. Any other is that very object. The operands have these `positions` among the plan's.
    """
    header = getattr(plan, "__self__", None)
    items = [*arguments, *results]
    if not isinstance(header, Words) or any(
        isinstance(item, Like) and len(item.shape) > MOST_AXES for item in items
    ):
        return None
    from autodispatch._routes.cpu.runtime import runtime

    words = np.zeros(Door.SLOTS + len(items) * Slot.SIZE, np.int64).view(Words)
    words.keeps = header, items
    makers = id(np.ndarray), runtime().new_array, id(_BYTE)
    words[: Door.SLOTS] = header.ctypes.data, *makers, len(arguments), len(results)
    position = iter(positions)
    for item, slot in zip(items, words[Door.SLOTS :].reshape(-1, Slot.SIZE), strict=True):
        if isinstance(item, Like):
            sizes = prod(item.shape) * item.dtype.itemsize, len(item.shape), *item.shape
            fields = [item.kind, id(item.dtype), 0, next(position), *sizes]
        elif isinstance(item, Carrying):
            fields = [SlotKind.SAME, id(item.owner), id(item.operand), next(position)]
        elif item is float:
            fields = [SlotKind.FLOAT, 0, 0, next(position)]
        else:
            fields = [SlotKind.SAME, id(item)]
        slot[: len(fields)] = fields
    return words


def _closed(*arguments: object) -> None:
    return None


class Shortcuts:
    """`enter(*arguments)` gives a tuple of results if a door fits the arguments, or else None."""

    def __init__(self) -> None:
        self.enter: Callable[..., tuple[Any, ...] | None] = _closed
        self._tables: tuple[Words, ...] = ()

    def open(self, door: Words) -> None:
        from autodispatch._routes.cpu.runtime import runtime

        tables = (door, *[each for each in self._tables if each is not door])[:_MOST_DOORS]
        # A new function, since another thread may be going through the doors of the old one.
        self.enter, self._tables = runtime().entrance(tables), tables

    def clear(self) -> None:
        self.enter, self._tables = _closed, ()
