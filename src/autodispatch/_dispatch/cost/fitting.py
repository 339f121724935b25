"""From measurements to a cost model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

from autodispatch._dispatch.cost.correction import MOST_POINTS, Floats, coordinates
from autodispatch._dispatch.cost.measurement import DIRECTIONS, Copy, Measurement
from autodispatch._dispatch.cost.model import (
    COPY_ESTIMATE,
    SHARED,
    CostModel,
    RouteFit,
    count_work,
    entry_term,
    estimates_of,
    kind_of,
    sizes,
)
from autodispatch._dispatch.cost.regression import fit_correction, fit_rates, scale_of
from autodispatch._ir.problem import Problem
from autodispatch._routes.machine import Gpu, Machine, target, usable_cores
from autodispatch._routes.registry import ROUTES

#: In the built-in estimates, which were fitted for the CPU and only guessed for the GPU.
_CONFIDENCE = {"cpu": 3.5, "gpu": 0.4}
#: An operation and dtype that was timed on this many chains gets rates of its own.
_FEWEST_CHAINS, _KIND_CONFIDENCE = 3, 3.0
#: The multiprocessors of common GPUs, from the K80's 13 to the RTX 5090's 170.
_MULTIPROCESSORS = [13, 20, 24, 28, 40, 46, 56, 58, 60, 64, 68, 72, 80, 82, 84, 104, 108, 110]
_MULTIPROCESSORS += [114, 120, 128, 132, 142, 148, 170]
#: An A100, for when the timings cannot tell.
_TYPICAL_GPU = Gpu(n_multiprocessors=108, shared_bytes=163 << 10)


def fit_model(
    measurements: Sequence[Measurement], machine: Machine, copies: Sequence[Copy] = ()
) -> CostModel:
    # These matrices are small, and BLAS's threads would go on spinning into the next timing.
    with threadpool_limits(1, user_api="blas"):
        fits = {name: _fit_route(own, machine) for name, own in _by_route(measurements).items()}
    copy_rates = {}
    for direction in DIRECTIONS:
        if own := [copy for copy in copies if copy.direction == direction]:
            work = np.array([(1.0, copy.n_bytes) for copy in own])
            seconds = np.array([copy.seconds for copy in own])
            rates = fit_rates(work, seconds, np.array(COPY_ESTIMATE), _CONFIDENCE["gpu"])
            per_copy, per_byte = rates.tolist()
            copy_rates[direction] = per_copy, per_byte
    return CostModel(machine, fits, copy_rates)


def fit_by_hand(measurements: Iterable[Measurement]) -> CostModel:
    """With no fingerprint to go by, the machine is inferred from the measurements."""
    if not isinstance(measurements, Iterable):
        raise TypeError(f"fit takes a list of Measurements, not {measurements!r}")
    listed = list(measurements)
    for each in listed:
        if not isinstance(each, Measurement):
            raise TypeError(f"fit takes a list of Measurements, but it holds {each!r}")
    if not listed:
        raise ValueError("fit was given no measurements; pass at least one")
    threads = max(each.threads or max(2, usable_cores()) for each in listed)
    # Nor is it known where such calls were cut into chunks, if they were.
    machine = Machine(target().vectors, threads, _TYPICAL_GPU, workspace_bytes=1 << 62)
    if on_cupy := _thinned(_by_route(listed).get("cupy", []), 200):
        gpus = (replace(_TYPICAL_GPU, n_multiprocessors=n) for n in _MULTIPROCESSORS)
        candidates = [replace(machine, gpu=gpu) for gpu in gpus]
        machine = min(candidates, key=lambda each: _misfit(on_cupy, each))
    return fit_model(listed, machine)


def _by_route(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    groups = defaultdict(list)
    for each in measurements:
        groups[each.route].append(each)
    return {name: groups[name] for name in ROUTES if name in groups}


def _thinned(measurements: list[Measurement], most: int) -> list[Measurement]:
    """At most `most`, spread evenly from the quickest to the slowest."""
    if len(measurements) <= most:
        return measurements
    ordered = sorted(measurements, key=lambda each: each.seconds)
    return [ordered[round(place)] for place in np.linspace(0, len(ordered) - 1, most)]


def _design(measurements: list[Measurement], machine: Machine) -> tuple[dict[str, float], Floats]:
    """The estimates of one route's terms, and how much of each term each measurement has."""
    estimates = estimates_of(ROUTES[measurements[0].route], [each.op for each in measurements])
    works = [
        count_work(each.route, each._case, machine, each.threads) | {entry_term(each.op): 1}
        for each in measurements
    ]
    return estimates, np.array([[work.get(term, 0) for term in estimates] for work in works], float)


def _misfit(measurements: list[Measurement], machine: Machine) -> float:
    design = _design(measurements, machine)[1] / [[each.seconds] for each in measurements]
    design = design[:, design.any(axis=0)]
    return float(nnls(design / design.max(axis=0), np.ones(len(design)), maxiter=1000)[1])


def _redundancy(problems: list[Problem]) -> float:
    """Timings of one chain share their error, and so say less than as many of different chains."""
    return math.sqrt(len(problems) / len({problem.task for problem in problems}))


def _fit_route(measurements: list[Measurement], machine: Machine) -> RouteFit:
    measurements = _thinned(measurements, MOST_POINTS)
    estimates, work = _design(measurements, machine)
    seconds = np.array([each.seconds for each in measurements])
    problems = [each._case.problem for each in measurements]
    confidence = _CONFIDENCE[ROUTES[measurements[0].route].device]
    prior = np.array(list(estimates.values()))
    scale = scale_of(work, seconds, prior)
    shared = fit_rates(work, seconds, scale * prior, confidence * _redundancy(problems))
    rates, counted = {SHARED: shared}, work @ shared
    kinds = np.array([kind_of(problem) for problem in problems])
    for kind in dict.fromkeys(kinds.tolist()) if len(set(kinds)) > 1 else ():
        own = np.flatnonzero(kinds == kind)
        if len({problems[index].task for index in own}) >= _FEWEST_CHAINS:
            confidence = _KIND_CONFIDENCE * _redundancy([problems[index] for index in own])
            rates[kind] = fit_rates(work[own], seconds[own], shared, confidence)
            counted[own] = work[own] @ rates[kind]
    # Rounded to keep a profile's file short.
    points = np.array([coordinates(problem) for problem in problems]).round(3)
    correction, left = fit_correction(points, np.log(seconds / counted), _redundancy(problems))
    timed = [sizes(problem) for problem in problems]
    reach = {name: float(max(each[name] for each in timed)) for name in timed[0]}
    return RouteFit(
        {kind: dict(zip(estimates, own.tolist(), strict=True)) for kind, own in rates.items()},
        scale,
        correction,
        reach | {"seconds": float(seconds.max())},
        float(np.median(abs(np.expm1(-left)))),
    )
