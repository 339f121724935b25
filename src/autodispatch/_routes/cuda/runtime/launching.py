"""Compiles CUDA source, and queues launches and copies, or adds them to a graph."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.cuda.runtime.graphs import recording
from autodispatch._routes.places import Array

#: A kernel must opt in to more dynamic shared memory than this, on each device.
_DEFAULT_SHARED_BYTES = 48 << 10


class Kernel(cupy.RawKernel):  # type: ignore[misc]
    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int = 0
    ) -> None:
        if (chain := recording.get()) is None:
            super().__call__(grid, block, args, shared_mem=shared_mem)
        else:
            chain.add_launch(self.kernel.ptr, grid, block, args, shared_mem)


def copy(target: int, source: int, n_bytes: int, direction: int) -> None:
    """Between pinned memory and the device, on the current stream."""
    if (chain := recording.get()) is None:
        stream = cupy.cuda.get_current_stream().ptr
        cupy.cuda.runtime.memcpyAsync(target, source, n_bytes, direction, stream)
    else:
        chain.add_copy(target, source, n_bytes, direction)


@lru_cache(maxsize=2048)
def load(source: str, name: str, number: int, shared_bytes: int = 0) -> Any:
    """A kernel for device `number`, which must be current. CuPy caches modules on disk."""
    kernel = Kernel(source, name)
    try:
        kernel.compile()
    except Exception as error:  # Missing headers and an unwritable cache raise plain errors.
        raise faults.as_fault(error, number) or faults.RouteFailed(
            f"CuPy cannot compile ({error})"
        ) from error
    if shared_bytes > _DEFAULT_SHARED_BYTES:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel


def structure(fields: Iterable[int]) -> Array:
    """A struct of `long long`. CuPy passes an array of one element by value."""
    words = np.array(list(fields), np.int64)
    return words.view(f"V{words.nbytes}")
