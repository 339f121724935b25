"""The checks of `doctor` that need no GPU."""

from importlib import import_module

import numpy as np

from autodispatch._dispatch.profile.installed import examine, profile_path
from autodispatch._dispatch.settings import use
from autodispatch._models.nn.chain import mlp
from autodispatch._routes.cuda.doctor import Finding
from autodispatch._routes.cuda.runtime import device

_CALIBRATE = "autodispatch calibrate"


def check_kernels() -> Finding:
    net = mlp([5, 19, 3], "tanh", seed=0)
    x = np.random.default_rng(0).normal(size=(37, 5))
    with use("numpy"):
        expected = net(x)
    try:
        import_module("numba")  # Cached kernels would run without it.
        with use("numba"):
            agrees = np.allclose(net(x), expected, rtol=1e-4, atol=1e-5)
    except Exception as error:  # A broken install fails in ways that cannot be listed.
        detail = f"Its routes do not work ({type(error).__name__}: {error})."
        return Finding("Numba", False, detail, "pip install --force-reinstall numba llvmlite")
    detail = "Its kernels agree with NumPy." if agrees else "Its kernels disagree with NumPy."
    return Finding("Numba", agrees, detail)


def check_profile() -> tuple[Finding, bool]:
    """The finding, and whether it is a fault: a file that is there but cannot be used."""
    path, gpu = profile_path(), device.describe()
    try:
        profile, hint = examine(path, gpu)
    except FileNotFoundError:
        detail = f"There is none at {path}, so built-in estimates choose the routes."
        return Finding("profile", False, detail, _CALIBRATE), False
    except (OSError, ValueError) as error:
        return Finding("profile", False, f"{error}.", _CALIBRATE), True
    if gpu is not None and profile.fingerprint.gpu is None:
        hint = f"{path} has no timings of the GPU, which lies idle"
    if hint:
        return Finding("profile", False, f"{hint}.", _CALIBRATE), False
    return Finding("profile", True, f"{path} suits this machine."), False
