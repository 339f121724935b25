"""The process-wide state that decisions depend on, and the caches that a change to it empties."""

import os
import weakref
from dataclasses import dataclass, replace
from functools import cache
from operator import index
from typing import Any

from autodispatch._dispatch.cost.model import CostModel
from autodispatch._dispatch.profile.document import Profile
from autodispatch._dispatch.profile.installed import installed_profile
from autodispatch._dispatch.settings import check_choice
from autodispatch._routes.cpu.runtime import availability
from autodispatch._routes.cuda.runtime import device, faults
from autodispatch._routes.machine import (
    DEFAULT_WORKSPACE_BYTES,
    MOST_THREADS,
    Machine,
    target,
    usable_cores,
)

_CACHED_CALLS = 1024


@dataclass(frozen=True)
class Environment:
    machine: Machine
    model: CostModel
    #: What AUTODISPATCH_USE asks for.
    choice: str = "auto"
    #: Whether a GPU is yet to be asked for. Until then `machine.gpu` is the profile's word for it.
    gpu_asleep: bool = False
    #: Which GPU `machine` describes, if that matters.
    gpu_number: int | None = None

    def on_gpu(self, number: int | None) -> "Environment":
        """With this GPU, or else the current one. Timings of one kind say nothing of another."""
        if (found := device.describe()) is None or faults.why_set_aside(faults.GPU, None):
            return self
        number = faults.current_device() if number is None else number
        if faults.why_set_aside(faults.GPU, number):
            return replace(self, gpu_number=number)
        machine = replace(self.machine, gpu=device.limits(number))
        model = self.model if device.name(number) == found.name else CostModel()
        return replace(self, machine=machine, model=model, gpu_number=number)

    @staticmethod
    def of(profile: Profile) -> "Environment":
        """The machine that a profile describes, wherever it is."""
        return Environment(profile.fingerprint.machine, profile.model)


@dataclass
class _Process:
    threads: int = MOST_THREADS
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    gpu_started: bool = False
    adopted: Profile | None = None


class Cache(dict[Any, Any]):
    """A bounded dict of whatever was decided under the current environment."""

    def __init__(self) -> None:
        _caches[id(self)] = self

    def keep(self, key: Any, value: Any) -> Any:
        if len(self) >= _CACHED_CALLS:
            self.clear()  # Cheaper than ordering entries on every hit.
        self[key] = value
        return value


_process = _Process()
_caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()


def configured_choice() -> str:
    return check_choice(os.environ.get("AUTODISPATCH_USE") or "auto", "AUTODISPATCH_USE")


@cache
def current() -> Environment:
    found = device.describe() if _process.gpu_started else None
    profile = _process.adopted or installed_profile(found)
    gpu = found.gpu if found else None
    if profile is not None and not _process.gpu_started:
        gpu = profile.fingerprint.gpu
    threads = min(_process.threads, usable_cores())
    machine = Machine(target().vectors, threads, gpu, _process.workspace_bytes)
    model = CostModel() if profile is None else profile.model
    return Environment(machine, model, configured_choice(), gpu_asleep=not _process.gpu_started)


def start_gpu() -> Environment:
    """Look for the GPU. That imports CuPy and rules out forking, so it waits to be wanted."""
    if not _process.gpu_started:
        _process.gpu_started = True
        refresh()
    return current()


def current_gpu() -> int | None:
    """None until a GPU has been looked for and found."""
    return faults.current_device() if _process.gpu_started and device.describe() else None


def adopt(profile: Profile | None) -> None:
    """Route by a profile that is in no file, or, given None, by the installed one again."""
    _process.adopted = profile
    refresh()


def refresh() -> None:
    """Forget every decision, and read the machine and its profile again at the next call."""
    current.cache_clear()
    for reference in _caches.valuerefs():
        if (decided := reference()) is not None:
            decided.clear()


def _limit(value: int | None, default: int, name: str) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes a whole number or None, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} takes at least 1, not {value}; pass None for the default")
    return index(value)


def set_threads(n: int | None) -> None:
    """Use at most `n` threads, the caller's included. None lifts the bound.

    Affinity, a cgroup quota and OMP_NUM_THREADS bound them too.
    """
    _process.threads = min(_limit(n, MOST_THREADS, "set_threads"), MOST_THREADS)
    refresh()


def set_workspace(n_bytes: int | None) -> None:
    """Bound the temporary memory of one call, on any device. None restores 256 MiB.

    It also frees the workspace that the CPU kernels keep between calls.
    """
    _process.workspace_bytes = _limit(n_bytes, DEFAULT_WORKSPACE_BYTES, "set_workspace")
    refresh()
    if availability.known_failure() is None:
        from autodispatch._routes.cpu.runtime.native import free_workspace

        free_workspace()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=refresh)
