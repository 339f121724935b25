"""The parts of a report. Each yields its findings as it goes, so that a crash loses few."""

import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from autodispatch._calibrate import agreement as comparisons
from autodispatch._calibrate.calibration import calibrate
from autodispatch._calibrate.timer import settle, time_call
from autodispatch._calibrate.workload import public_call
from autodispatch._cli import health
from autodispatch._dispatch.cost.measurement import Scenario
from autodispatch._dispatch.profile.document import Profile
from autodispatch._dispatch.profile.fingerprint import Fingerprint
from autodispatch._dispatch.settings import untraced
from autodispatch._models.explain import routes
from autodispatch._routes import places
from autodispatch._routes.cuda.runtime import device
from autodispatch._routes.machine import usable_cores
from autodispatch._routes.places import Place
from autodispatch._routes.registry import ROUTES

T = TypeVar("T")
Findings = Iterator[dict[str, Any]]
#: Takes its seconds, and a folder that all the parts share.
Part = Callable[[float, Path], Findings]

_PACKAGES = "cupy", "cuda-", "nvidia-", "nvmath", "scipy"
_VARIABLES = (
    *("AUTODISPATCH_USE", "OMP_NUM_THREADS", "NUMBA_CPU_NAME", "CUDA_LAUNCH_BLOCKING"),
    *("CUPY_ACCELERATORS", "CUPY_GPU_MEMORY_LIMIT", "CUPY_TF32"),
)
#: Not the UUID or the bus, which tell one card from another.
_GPU_PROPERTIES = (
    *("major", "minor", "multiProcessorCount", "totalGlobalMem", "l2CacheSize"),
    *("sharedMemPerBlockOptin", "regsPerMultiprocessor", "integrated"),
)
_PROFILE = "profile.json"
#: A call apiece from the jobs of `benchmarks/`, and a step that is large enough to fill a GPU.
_SHAPES = {
    "policy": Scenario("forward", (4, 128, 128, 2), 1),
    "replay": Scenario("grad", (4, 128, 128, 2), 64),
    "wide": Scenario("forward", (1024,) * 4, 1024),
    "narrow": Scenario("step", (4, 32, 16, 4), 10_000, activation="tanh"),
    "ensemble": Scenario("step", (8, 32, 32, 1), 32, members=64),
    "digits": Scenario("step", (784, 256, 256, 10), 2048),
    "trajectories": Scenario("ode", (2, 50, 2), 1000, activation="tanh"),
    "tabular": Scenario("step", (64, 100, 10), 200),
    "penalty": Scenario("grad", (20, 50, 8, 4), 1, activation="identity"),
    "heat": Scenario("ode", (100, 200, 100), 1, activation="tanh"),
}
_TIMINGS = 3
#: A calibration or a verification does its least however short its budget, but must have one.
_LEAST_SECONDS = 0.01


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def versions(seconds: float, folder: Path) -> Findings:
    here = Fingerprint.here(usable_cores(), None)
    installed = {(each.name or "").lower(): each.version for each in metadata.distributions()}
    yield {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": here.cpu,
        "vectors": here.hardware["vectors"],
        "cores": here.cores,
        "libraries": here.versions
        | {name: installed[name] for name in sorted(installed) if name.startswith(_PACKAGES)},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "gpus": [],
    }
    if (found := device.describe()) is not None:
        from cupy.cuda import runtime

        cards = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
        yield {
            "driver": found.driver,
            "gpus": [
                {"name": card["name"].decode(), **{key: card.get(key) for key in _GPU_PROPERTIES}}
                for card in cards
            ],
        }


def doctor(seconds: float, folder: Path) -> Findings:
    yield health.doctor().data


def agreement(seconds: float, folder: Path) -> Findings:
    return _on_every_route(comparisons.CHECKS, comparisons.compare, seconds)


def calibration(seconds: float, folder: Path) -> Findings:
    calibrate(max(seconds, _LEAST_SECONDS), save=False).save(folder / _PROFILE)
    yield json.loads((folder / _PROFILE).read_bytes())


def verify(seconds: float, folder: Path) -> Findings:
    profile = Profile.load(folder / _PROFILE) if (folder / _PROFILE).exists() else None
    yield health.verify(max(seconds, _LEAST_SECONDS), [], 0, profile).data


def benchmarks(seconds: float, folder: Path) -> Findings:
    shapes = {f"{name}: {case}": case for name, case in _SHAPES.items()}
    return _on_every_route(shapes, _time, seconds)


def _time(case: Scenario, route: str, place: Place) -> dict[str, Any]:
    def call_and_wait() -> None:
        call()
        device.synchronize()

    settle()
    with untraced(route):
        call = public_call(case, place)
        timed = partial(time_call, call if place is None else call_and_wait)
        first = timed(compiled=False)
        best = min(first.seconds, *(timed().seconds for _ in range(_TIMINGS - 1)))
    return {"seconds": best, "setup_seconds": first.setup}


def _on_every_route(
    cases: Mapping[str, T], measure: Callable[[T, str, Place], dict[str, Any]], seconds: float
) -> Findings:
    """With data on the host, and for a GPU route on the GPU too. The first case is always run."""
    deadline = perf_counter() + seconds
    ways: dict[str, tuple[str, Place]] = {route: (route, None) for route in routes()}
    for route in [route for route in ways if ROUTES[route].device == "gpu"]:
        ways[f"{route}, data on the GPU"] = route, places.current_gpu()
    for index, (name, case) in enumerate(cases.items()):
        found = {way: {"skipped": "out of time"} for way in ways}
        for way, (route, place) in ways.items():
            if not index or perf_counter() < deadline:
                # This is what stays, if the process dies.
                yield {name: found | {way: {"error": "it never returned"}}}
                try:
                    found[way] = measure(case, route, place)
                except Exception as error:  # The other routes and cases may still work.
                    found[way] = {"error": described(error)}
        yield {name: found}
