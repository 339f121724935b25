"""Finds the GPU, if there is one, and says why not otherwise."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.machine import Gpu

NO_CUPY = "CuPy is not installed"
NO_DRIVER = "there is no NVIDIA driver, or it is too old for this CuPy"
NO_DEVICE = "the NVIDIA driver sees no GPU"
FORKED = (
    "this process was forked after CUDA had started, so the GPU is set aside "
    "(start workers with 'spawn' to use it)"
)
#: By the status that the CUDA runtime returns.
_REASONS = {3: FORKED, 34: NO_DRIVER, 35: NO_DRIVER, 100: NO_DEVICE}


@dataclass(frozen=True)
class GpuInfo:
    """`driver` is the newest version of CUDA that the driver supports, such as "12.4"."""

    name: str
    driver: str
    cupy: str
    gpu: Gpu


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def might_have_gpu() -> bool:
    """Whether CuPy and a driver seem to be here. It neither imports CuPy nor starts CUDA."""
    if _is_hidden():
        return False
    if probe.cache_info().currsize:
        return describe() is not None
    if sys.modules.get("cupy") is not None:
        with_driver: bool = sys.modules["cupy"].cuda.runtime.driverGetVersion() > 0
        return with_driver
    return find_spec("cupy") is not None and _has_driver_library()


@cache
def _has_driver_library() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def probe() -> GpuInfo | str:
    """The current device, or why there is none."""
    if find_spec("cupy") is None:
        return NO_CUPY
    if _is_hidden():
        return NO_DEVICE
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be imported ({' '.join(str(error).split())[:200]})"
    runtime = cupy.cuda.runtime
    try:
        if not runtime.getDeviceCount():
            return NO_DEVICE
        number = runtime.getDevice()
        card, version = name(number), runtime.driverGetVersion()
    except RuntimeError as error:
        reason = _REASONS.get(getattr(error, "status", 0), f"CUDA does not start ({error})")
        return str(faults.lose_device(reason, None)) if reason == FORKED else reason
    note_start()
    driver = f"{version // 1000}.{version % 1000 // 10}"
    return GpuInfo(card, driver, cupy.__version__, limits(number))


def describe() -> GpuInfo | None:
    """The device that was current when first asked. Silently None if there is none to use."""
    found = probe()
    return found if isinstance(found, GpuInfo) else None


@cache
def limits(number: int) -> Gpu:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(number)
    shared_bytes = max(properties["sharedMemPerBlockOptin"], properties["sharedMemPerBlock"])
    return Gpu(properties["multiProcessorCount"], shared_bytes)


@cache
def name(number: int) -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(number)["name"].decode())


def synchronize() -> None:
    """Wait for all the work queued on the current device."""
    import cupy

    with faults.translating:
        cupy.cuda.runtime.deviceSynchronize()


@cache
def note_start() -> None:
    """CUDA has started, and so no forked child can use it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: faults.lose_device(FORKED, None))
