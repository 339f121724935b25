"""Compiles CUDA source, and packs arguments as kernels take them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.places import Array

#: A kernel must opt in to more dynamic shared memory than this, on each device.
_DEFAULT_SHARED_BYTES = 48 << 10


@lru_cache(maxsize=2048)
def load(source: str, name: str, number: int, shared_bytes: int = 0) -> Any:
    """A kernel for device `number`, which must be current. CuPy caches modules on disk."""
    kernel = cupy.RawKernel(source, name)
    try:
        kernel.compile()
    except Exception as error:  # Missing headers and an unwritable cache raise plain errors.
        raise faults.as_fault(error) or faults.RouteFailed(
            f"CuPy cannot compile ({error})"
        ) from error
    if shared_bytes > _DEFAULT_SHARED_BYTES:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel


def structure(fields: Iterable[int]) -> Array:
    """A struct of `long long`. CuPy passes an array of one element by value."""
    words = np.array(list(fields), np.int64)
    return words.view(f"V{words.nbytes}")
