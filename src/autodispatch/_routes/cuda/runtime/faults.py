"""The ways in which a GPU fails, and the record of those that last as long as the process."""

import sys
from types import TracebackType

from autodispatch._routes.protocol import Fault

_CUDA_OUT_OF_MEMORY, _CUBLAS_OUT_OF_MEMORY = 2, 3
#: The statuses that CUDA's manual says a context never recovers from: it did not start or has been
#: shut down, its memory is damaged, a kernel went wrong, or the cause is unknown.
_STICKY = {3, 4, 214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911, 999}
#: Another process has the device to itself, or another thread is capturing a graph.
_BUSY = {46, *range(900, 909)}
#: Stands for every route in `set_aside`.
GPU = "gpu"
#: Why a route is not to be used again on a device. None stands for every device.
set_aside: dict[tuple[str, int | None], str] = {}


class OutOfMemory(Fault):
    """Smaller chunks may succeed."""


class RouteFailed(Fault):
    """One route cannot run the call, but the device is sound."""


class Busy(Fault):
    """The device is sound, and the same call may succeed later."""


class DeviceLost(Fault):
    """A device has failed for the rest of the process."""


def why_set_aside(route: str, number: int | None) -> str | None:
    return (
        set_aside.get((GPU, None)) or set_aside.get((GPU, number)) or set_aside.get((route, number))
    )


def lose_device(reason: str, number: int | None) -> DeviceLost:
    """Set a GPU aside. Later errors follow from the first, so that one stays the reason."""
    return DeviceLost(why_set_aside(GPU, number) or set_aside.setdefault((GPU, number), reason))


def current_device() -> int:
    """Never fails. A GPU that has will say so when it is used, where a call can fall back."""
    import cupy

    try:
        return int(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError:
        return 0


def as_fault(error: BaseException, number: int | None = None) -> Fault | None:
    """The fault of a device, by default the current one, that an exception from CUDA amounts to."""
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
    if from_cuda and status in _STICKY:
        number = current_device() if number is None else number
        reason = f"GPU {number} failed ({detail}) and is set aside until the process ends"
        return lose_device(reason, number)
    if from_cuda and status in _BUSY:
        return Busy(f"the GPU is busy ({detail})")
    # These classes are known by name, because to import one may be to load its library.
    libraries = "CUBLASError", "CompileException", "NVRTCError", "DynamicLibNotFoundError"
    if from_cuda or kind in libraries:
        return RouteFailed(f"{kind}: {detail}")
    return None


class Translating:
    """A context that raises CuPy's errors as faults of a device, by default the current one."""

    def __init__(self, number: int | None = None) -> None:
        self._number = number

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and (fault := as_fault(error, self._number)) is not None:
            raise fault from error


translating = Translating()
