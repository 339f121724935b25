"""Lets a call that repeats a recent one go straight to its kernel, with no checks in Python."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from autodispatch._routes.cpu.abi import MOST_AXES, Door, Slot, SlotKind, Words
from autodispatch._routes.protocol import Plan

#: A loop may go round this many kinds of call, and find each of them open.
_MOST_DOORS = 8


class Like(NamedTuple):
    """Any plain C-contiguous array of this shape and dtype. One that is `written` overlaps none."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    written: bool = False


class Carrying(NamedTuple):
    """That very object, for which the plan is given `operand`."""

    owner: object
    operand: object


def table(
    plan: Plan | None, arguments: Sequence[object], results: Sequence[object]
) -> Words | None:
    """Describe a call of `plan`, if that is a bare kernel.

    An argument is a `Like` or `Carrying`, the plan's next operand, or else must be that object.
    A result is a `Like` or `float`, which are its remaining operands, or else is that object.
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
    words[: Door.SLOTS] = (
        id(header),
        id(np.ndarray),
        runtime().new_array,
        len(arguments),
        len(results),
    )
    for item, slot in zip(items, words[Door.SLOTS :].reshape(-1, Slot.SIZE), strict=True):
        if isinstance(item, Like):
            kind = SlotKind.OUT if item.written else SlotKind.ARRAY
            n_bytes = prod(item.shape) * item.dtype.itemsize
            fields = [kind, id(item.dtype), 0, n_bytes, len(item.shape), *item.shape]
        elif isinstance(item, Carrying):
            fields = [SlotKind.SAME, id(item.owner), id(item.operand)]
        else:
            fields = [SlotKind.FLOAT if item is float else SlotKind.SAME, id(item)]
        slot[: len(fields)] = fields
    return words


def _closed(*arguments: object) -> None:
    return None


class Shortcuts:
    """`enter(*arguments)` gives a tuple of results if a door fits the arguments, or else None."""

    def __init__(self) -> None:
        self.enter: Callable[..., tuple[Any, ...] | None] = _closed
        self._tables: list[Words] = []

    def open(self, door: Words) -> None:
        if self.enter is _closed:
            from autodispatch._routes.cpu.runtime import runtime

            self.enter = runtime().entrance(self._tables)
        self._tables[:] = [door, *[each for each in self._tables if each is not door]][:_MOST_DOORS]

    def clear(self) -> None:
        self._tables.clear()
