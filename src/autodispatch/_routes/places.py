"""Arrays on the host or on a GPU, and moving them between the two."""

import ctypes
from functools import cache
from math import prod
from typing import Any

import numpy as np

#: A NumPy or a CuPy array.
Array = Any
#: None for the host, or a GPU's number.
Place = int | None

_CACHE_LINE = 64
#: The allocator gives larger arrays back to the system, and then every page of the next faults.
LARGEST_REUSED_BYTES = 16 << 20
# glibc does so from 128 KiB until it has seen a larger block freed, as most programs show it sooner
# or later. Until then, faults were a quarter of a short fit. This block's pages are never touched.
np.empty(LARGEST_REUSED_BYTES, np.uint8)


def place_of(array: Array) -> Place:
    return None if isinstance(array, np.ndarray) else int(array.device.id)


@cache
def _gpu() -> Any:
    from autodispatch._routes.cuda.runtime import memory

    return memory


def current_gpu() -> int:
    """The GPU that runs a call whose data is on the host."""
    return int(_gpu().current_device())


def from_foreign(value: object) -> Array:
    """Another library's GPU array as a CuPy array, without a copy."""
    return _gpu().from_foreign(value)


def contiguous(array: Array, dtype: np.dtype[Any]) -> Array:
    """The array itself if it is C-contiguous with this dtype, or else such a copy beside it."""
    if isinstance(array, np.ndarray):
        return np.asarray(array, dtype, order="C")
    return _gpu().contiguous(array, dtype)


def result(shape: tuple[int, ...], dtype: np.dtype[Any], place: Place) -> Array:
    """An uninitialised array for the caller to own."""
    return np.empty(shape, dtype) if place is None else _gpu().result(shape, dtype, place)


def buffer(shape: tuple[int, ...], dtype: np.dtype[Any], place: Place) -> Array:
    """An uninitialised array for us to keep. No vector load from it straddles two cache lines."""
    if place is not None:
        return _gpu().buffer(shape, dtype, place)
    raw = np.empty(prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _CACHE_LINE
    return np.ndarray(shape, dtype, raw, offset)


def copy_into(target: Array, source: Array) -> None:
    """Copy between C-contiguous arrays of one shape and dtype, wherever each lies."""
    if isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
        target[...] = source
    else:
        _gpu().copy_into(target, source)


def copy(array: Array, place: Place) -> Array:
    duplicate = buffer(array.shape, array.dtype, place)
    copy_into(duplicate, array)
    return duplicate


def move(array: Array, place: Place) -> Array:
    """The array itself if it lies at `place`, or else a copy that does."""
    return array if place_of(array) == place else copy(array, place)


def deliver(array: Array, place: Place) -> Array:
    """A copy for the caller to own."""
    owned = result(array.shape, array.dtype, place)
    copy_into(owned, array)
    return owned


def together(arrays: list[Array]) -> list[Array]:
    """The arrays on the first GPU that any of them is on, or else as they are."""
    place = next((at for at in map(place_of, arrays) if at is not None), None)
    return arrays if place is None else [move(array, place) for array in arrays]
