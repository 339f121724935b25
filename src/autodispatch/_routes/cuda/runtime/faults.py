"""The ways in which a GPU fails, and the record of those that last as long as the process."""

import sys
from types import TracebackType

from autodispatch._routes.protocol import Fault

_CUDA_OUT_OF_MEMORY, _CUBLAS_OUT_OF_MEMORY = 2, 3
#: Stands for every route in `set_aside`.
GPU = "gpu"
#: Why a route, or the GPU as a whole, is not to be used again.
set_aside: dict[str, str] = {}


class OutOfMemory(Fault):
    """Smaller chunks may succeed."""


class RouteFailed(Fault):
    """One route cannot run the call, but the device is sound."""


class DeviceLost(Fault):
    """CUDA has failed for the rest of the process."""


def lose_device(reason: str) -> DeviceLost:
    """Set the GPU aside. Later errors follow from the first, so that one stays the reason."""
    return DeviceLost(set_aside.setdefault(GPU, reason))


def as_fault(error: BaseException) -> Fault | None:
    """The fault that an exception amounts to, if it came from CUDA or one of its libraries."""
    cupy = sys.modules["cupy"]
    kind, status = type(error).__name__, getattr(error, "status", None)
    detail = str(error).strip().partition("\n")[0]
    from_cuda = isinstance(
        error, cupy.cuda.runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError
    )
    if (
        isinstance(error, cupy.cuda.memory.OutOfMemoryError)
        or (from_cuda and status == _CUDA_OUT_OF_MEMORY)
        or (kind == "CUBLASError" and status == _CUBLAS_OUT_OF_MEMORY)
    ):
        return OutOfMemory(f"the GPU is out of memory ({detail})")
    if from_cuda:
        return lose_device(f"the GPU failed ({detail}) and is set aside until the process ends")
    # These classes are known by name, because to import one may be to load its library.
    if kind in ("CUBLASError", "CompileException", "NVRTCError", "DynamicLibNotFoundError"):
        return RouteFailed(f"{kind}: {detail}")
    return None


class Translating:
    """A context that raises CuPy's errors as faults."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and (fault := as_fault(error)) is not None:
            raise fault from error


translating = Translating()
