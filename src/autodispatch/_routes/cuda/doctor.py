"""What the GPU routes need, whether it is here, and the command that mends it."""

from importlib import metadata
from typing import NamedTuple

from autodispatch._routes.cuda import ROUTES
from autodispatch._routes.cuda.runtime import device

_NEWEST_CUDA = 13
_DRIVER_CHECK = "nvidia-smi"


class Finding(NamedTuple):
    """`remedy` is a shell command, or None if all is well or no command would help."""

    what: str
    ok: bool
    detail: str
    remedy: str | None = None


def diagnose() -> list[Finding]:
    """Findings on "CuPy", "driver", "NVRTC", "cuBLAS" and each route, as far as they can go."""
    found = device.probe()
    if isinstance(found, str) and found.startswith("CuPy"):
        detail = f"{found}. With a driver older than CUDA 13, take cupy-cuda12x instead."
        return [Finding("CuPy", False, detail, f'pip install "cupy-cuda{_NEWEST_CUDA}x[ctk]"')]
    import cupy

    findings = [Finding("CuPy", True, f"CuPy {cupy.__version__} is installed.")]
    if isinstance(found, str):
        detail = (
            f"{found[0].upper()}{found[1:]}. The driver comes from NVIDIA or your distribution, "
            f"and CUDA_VISIBLE_DEVICES can hide a GPU; this command shows what is there."
        )
        return [*findings, Finding("driver", False, detail, _DRIVER_CHECK)]
    findings.append(Finding("driver", True, f"{found.name}, with a CUDA {found.driver} driver."))
    findings += [_nvrtc(), _cublas()]
    for route in ROUTES:
        reason = route.check()
        detail = f"{reason[0].upper()}{reason[1:]}." if reason else "It agrees with the CPU."
        findings.append(Finding(route.name, reason is None, detail))
    return findings


def _nvrtc() -> Finding:
    import cupy

    try:
        cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing").compile()
    except Exception as error:  # What is raised depends on which piece is missing.
        return _missing("NVRTC", "nvrtc,cudart", "Both GPU routes compile with it", error)
    return Finding("NVRTC", True, "It compiles kernels.")


def _cublas() -> Finding:
    import cupy

    try:
        cupy.cuda.device.get_cublas_handle()
    except (ImportError, RuntimeError) as error:
        return _missing("cuBLAS", "cublas", "The cupy route multiplies with it", error)
    return Finding("cuBLAS", True, "It loads.")


def _missing(what: str, extras: str, need: str, error: Exception) -> Finding:
    cause = str(error).strip().partition("\n")[0]
    wheels = [name for name in metadata.packages_distributions().get("cupy", ()) if "cuda" in name]
    major = 12 if any("12" in name for name in wheels) else _NEWEST_CUDA
    remedy = f'pip install "cuda-toolkit[{extras}]=={major}.*"'
    return Finding(what, False, f"{what} is missing or broken ({cause}). {need}.", remedy)
