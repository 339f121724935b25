"""Describes a kind of call to the native entry, which then makes such calls without Python."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from math import prod
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from autodispatch._routes.cpu.abi import MOST_AXES, Signature, Slot, SlotKind, Words
from autodispatch._routes.protocol import Plan

_BYTE = np.dtype(np.uint8)


class Item(NamedTuple):
    """An argument or a result, with the words of its `Slot`."""

    kind: SlotKind
    identity: object = None
    position: int = -1
    dtype: np.dtype[Any] = _BYTE
    shape: tuple[int, ...] = ()
    bound: int = 0


def signature(
    plan: Plan | None,
    arguments: Sequence[Item],
    results: Item | list[Item],
    constants: Mapping[int, np.ndarray[Any, Any]],
    variable: ContextVar[Any],
    path: tuple[MemberDescriptorType, MemberDescriptorType],
) -> Words | None:
    """None unless `plan` is a bare kernel. It holds while `variable` is what it is now."""
    header, is_tuple = getattr(plan, "__self__", None), isinstance(results, list)
    given = results if isinstance(results, list) else [results]
    items = [*arguments, *given]
    if not isinstance(header, Words) or any(len(item.shape) > MOST_AXES for item in items):
        return None
    from autodispatch._routes.cpu.runtime.native import runtime

    named = variable, variable.get(), *path
    words = np.zeros(Signature.SLOTS + (len(items) + len(constants)) * Slot.SIZE, np.int64)
    words[: Signature.SLOTS] = (
        *(header.ctypes.data, id(np.ndarray), runtime().new_array or 0, id(_BYTE), *map(id, named)),
        *(is_tuple, len(arguments), len(given), len(constants)),
    )
    slots = iter(words[Signature.SLOTS :].reshape(-1, Slot.SIZE))
    for (kind, identity, position, dtype, shape, bound), slot in zip(items, slots, strict=False):
        sizes = prod(shape) * dtype.itemsize, len(shape), *shape
        slot[: Slot.SHAPE + len(shape)] = kind, id(identity), position, id(dtype), bound, *sizes
    for (position, array), slot in zip(constants.items(), slots, strict=True):
        slot[Slot.OBJECT], slot[Slot.POSITION] = array.ctypes.data, position
    table = words.view(Words)
    table.keeps = header, items, constants, named
    return table


def native_entry(
    otherwise: Callable[..., Any], signatures: tuple[Words, ...]
) -> Callable[..., Any]:
    from autodispatch._routes.cpu.runtime.native import runtime

    return runtime().entry(otherwise, signatures)
