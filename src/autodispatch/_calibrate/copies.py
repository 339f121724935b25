"""Timing copies between the host and a GPU."""

from functools import partial

import numpy as np

from autodispatch._calibrate.timer import time_call
from autodispatch._dispatch.cost.measurement import DIRECTIONS, Copy
from autodispatch._routes import places
from autodispatch._routes.cuda.runtime import device
from autodispatch._routes.places import Array
from autodispatch._routes.protocol import Fault

_SIZES = [1 << exponent for exponent in range(6, 27, 2)]


def _copy_and_wait(target: Array, source: Array) -> None:
    places.copy_into(target, source)
    device.synchronize()


def time_copies(longest_seconds: float) -> list[Copy]:
    """Of ordinary host arrays, from 64 bytes up, until one takes longer than `longest_seconds`."""
    copies: list[Copy] = []
    try:
        for n_bytes in _SIZES:
            on_host = np.ones(n_bytes // 4, np.float32)
            on_gpu = places.copy(on_host, places.current_gpu())
            for direction, pair in zip(
                DIRECTIONS, [(on_gpu, on_host), (on_host, on_gpu)], strict=True
            ):
                call = partial(_copy_and_wait, *pair)
                seconds = min(time_call(call).seconds for _ in range(2))
                copies.append(Copy(direction, n_bytes, seconds))
            if copies[-1].seconds > longest_seconds:
                break
    except Fault:  # No room for the next size. The smaller ones will do.
        pass
    return copies
