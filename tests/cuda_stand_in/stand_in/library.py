"""Builds and loads the stand-in driver, whose source is in `driver/`."""

import ctypes
import functools
import os
from pathlib import Path

from . import toolchain

SONAME = "libcuda_stand_in.so"


def _record(names: str) -> type[ctypes.Structure]:
    fields = [(name, ctypes.c_int64) for name in names.split()]
    return type("Record", (ctypes.Structure,), {"_fields_": fields})


# These mirror driver/process.h.
Settings = _record("n_devices memory_bytes shuffle_seed has_driver use_mprotect")
Counts = _record(
    "launch graph_launch h2d d2h sync peak_bytes "
    "graph_kernels matmul tf32_matmul d2d h2d_bytes d2h_bytes malloc used_bytes"
)
MatmulMode = _record("compute_type math_mode algorithm")


def as_dict(record: ctypes.Structure) -> dict[str, int]:
    return {name: getattr(record, name) for name, *_ in record._fields_}


@functools.cache
def build() -> Path:
    """Return the driver's shared object, compiled as one unit so that headers are parsed once."""
    folder = toolchain.ROOT / "driver"
    source = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
    flags = [
        *("-std=c++17", "-O1", "-fopenmp-simd", "-Wall", "-Wextra", "-pthread"),
        *("-U_FORTIFY_SOURCE", "-fcf-protection=none"),  # both object to switching stacks
        *(f"-I{folder}", "-isystem", str(toolchain.wheel_folder("cuda_runtime") / "include")),
        *(f"-Wl,-soname,{SONAME}", "-Wl,-Bsymbolic-functions"),
    ]
    return toolchain.build(source, flags, header_folders=("driver", "device"))


def load(**settings: int) -> None:
    ctypes.CDLL(str(build()))
    driver().stand_in_settings()[0] = Settings(**settings)


def is_active() -> bool:
    """Tell whether this process runs on the stand-in."""
    try:
        driver()
    except RuntimeError:
        return False
    return True


@functools.cache
def driver() -> ctypes.CDLL:
    """Find the driver among the loaded libraries, so this package works under any import name."""
    try:
        found = ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD)
    except OSError:
        raise RuntimeError("not on the CUDA stand-in; start the program with run.py") from None
    found.stand_in_settings.restype = ctypes.POINTER(Settings)
    found.stand_in_counts.restype = ctypes.POINTER(Counts)
    found.stand_in_last_matmul.restype = ctypes.POINTER(MatmulMode)
    return found


def announce() -> None:
    """Let a program that looks for NVIDIA's driver by name find one. It has no functions."""
    ctypes.CDLL(
        str(toolchain.build("", ["-nostdlib", "-Wl,-soname,libcuda.so.1"], header_folders=()))
    )
