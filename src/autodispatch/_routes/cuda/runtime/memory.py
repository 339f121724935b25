"""The GPU's side of `places`."""

from math import prod
from typing import Any

import cupy
import numpy as np

from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.cuda.runtime.foreign import borrow, is_borrowed
from autodispatch._routes.cuda.runtime.session import on_device, session
from autodispatch._routes.places import Array

current_device = faults.current_device


def from_foreign(value: Any) -> Array:
    return value if isinstance(value, cupy.ndarray) else borrow(value)


def contiguous(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    with on_device(array.device.id):
        converted = array.astype(dtype, order="C")
        if is_borrowed(array):
            cupy.cuda.get_current_stream().synchronize()
        return converted


def result(shape: tuple[int, ...], dtype: np.dtype[Any], number: int) -> Array:
    with on_device(number):
        return cupy.empty(shape, dtype)


def buffer(shape: tuple[int, ...], dtype: np.dtype[Any], number: int) -> Array:
    with session(number) as station:
        return cupy.ndarray(shape, dtype, station.allocate(prod(shape) * dtype.itemsize))


def copy_into(target: Array, source: Array) -> None:
    if isinstance(target, np.ndarray):
        with session(source.device.id) as station:
            station.download(target, source.data)
            station.wait()
    elif isinstance(source, np.ndarray):
        with session(target.device.id) as station:
            station.upload(target.data, source)
    elif source.device.id == target.device.id:
        with session(target.device.id) as station:
            target.data.copy_from_device_async(source.data, source.nbytes, station.stream)
            if is_borrowed(source) or is_borrowed(target):
                station.wait()
    else:  # Through the host, which orders the copy with the work on both devices.
        on_host = np.empty(source.shape, source.dtype)
        copy_into(on_host, source)
        copy_into(target, on_host)
