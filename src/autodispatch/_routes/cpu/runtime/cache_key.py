"""The name of a kernel in the cache: a digest of everything that its code depends on."""

import hashlib
import os
import sys
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path

import numpy as np

from autodispatch._routes.machine import Target
from autodispatch._routes.versions import installed_version

#: Numba's settings that cannot change the code, and that differ between a program and its workers.
_IDLE_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING_", "NUMBA_CACHE_", "NUMBA_CUDA_")


def cache_key(description: str, target: Target) -> str:
    settings = sorted(
        (name, value)
        for name, value in os.environ.copy().items()
        if name.startswith("NUMBA_") and not name.startswith(_IDLE_SETTINGS)
    )
    libraries = installed_version("numba"), installed_version("llvmlite"), np.__version__
    python = sys.implementation.cache_tag, object.__basicsize__
    facts = description, target, settings, libraries, python, _package_digest()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _package_digest() -> str:
    """Of every module, as source, bytecode or extension, or else of the file that holds them."""
    package, suffixes = sys.modules["autodispatch"], tuple(all_suffixes())
    modules: list[str] = []
    for folder, subfolders, names in os.walk(package.__path__[0], followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        # An editor's lock file is hidden, and may be a link to nowhere.
        names = [name for name in names if name.endswith(suffixes) and not name.startswith(".")]
        modules += [os.path.join(folder, name) for name in sorted(names)]
    files = modules or [getattr(package.__loader__, "archive", sys.executable)]
    return hashlib.sha256(b"".join(map(_digest, files))).hexdigest()


def _digest(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.readall()).digest()
