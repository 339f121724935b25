"""Lets an optimizer update a plain array."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from autodispatch._dispatch.residency import Resident
from autodispatch._routes import places


class Parameters:
    """A caller's own array, seen as a model for the length of one update."""

    def __init__(self, array: Any) -> None:
        is_array = hasattr(array, "flags") and hasattr(array, "dtype")
        if not is_array or array.dtype not in (np.float32, np.float64) or not array.size:
            raise TypeError(
                f"update takes a Chain, an Ensemble, or a float32 or float64 array that is not "
                f"empty, but was given {array!r}"
            )
        if not getattr(array.flags, "writeable", True):
            raise ValueError("the array is read-only; pass the model itself, or a copy")
        self._array, self._dtype = array, array.dtype
        # A slice is a new object each time, so it is known by its base and its place there.
        base = array.base if type(array.base) is type(array) else array
        on_host = isinstance(array, np.ndarray)
        self._identity = base, (array.ctypes.data if on_host else array.data.ptr, array.strides)
        self._params_shape, self._n_weights = (array.size,), array.size
        self._signature = f"an array of {array.dtype} {array.shape}"
        self._weights = Resident(places.contiguous(array, array.dtype))
        self._diverged: tuple[int, ...] = ()
        self._writer = nullcontext()

    def write_back(self) -> None:
        place = places.place_of(self._array)
        new = self._weights.on(place)
        self._array[...] = new if place is None else places.deliver(new, place)
