"""Restarts the interpreter with a sanitizer's runtime, which has to be loaded before all else."""

import os
import sys

from . import toolchain

EXIT_CODE = 66

_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
_OPTIONS = {
    "ASAN_OPTIONS": f"exitcode={EXIT_CODE}:detect_leaks=0:detect_stack_use_after_return=0",
    # Only kernels are instrumented, so memcpy and the like elsewhere would seem to race.
    "TSAN_OPTIONS": f"exitcode={EXIT_CODE}:halt_on_error=1:ignore_interceptors_accesses=1"
    ":report_thread_leaks=0:report_signal_unsafe=0:detect_deadlocks=0:die_after_fork=0",
}
_SAVED_PRELOAD = "CUDA_STAND_IN_SAVED_PRELOAD"


def preload(sanitizer: str) -> None:
    """Return only in a process that has the runtime of `sanitizer`."""
    if _SAVED_PRELOAD in os.environ:
        os.environ["LD_PRELOAD"] = os.environ.pop(_SAVED_PRELOAD)  # spare g++ and other children
        return

    # A sanitizer intercepts C++ exceptions, and so needs libstdc++ from the start.
    names = (_RUNTIMES[sanitizer], "libstdc++.so")
    libraries = [toolchain.ask_compiler(f"-print-file-name={name}") for name in names]
    if not os.path.isabs(libraries[0]):
        sys.exit(f"g++ has no {names[0]}; install the package that provides it")

    additions = {
        **_OPTIONS,
        "LD_PRELOAD": ":".join(libraries),
        # It also intercepts dlopen, and NVRTC then misses the library that lies beside it.
        "LD_LIBRARY_PATH": str(toolchain.wheel_folder("cuda_nvrtc") / "lib"),
    }
    environment = {**os.environ, _SAVED_PRELOAD: os.environ.get("LD_PRELOAD", "")}
    for name, value in additions.items():
        environment[name] = ":".join(filter(None, (value, os.environ.get(name))))
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
