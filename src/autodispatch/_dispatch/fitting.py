"""From measurements to a cost model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

from autodispatch._dispatch.correction import MOST_POINTS, Floats, coordinates
from autodispatch._dispatch.cost import (
    COPY_ESTIMATE,
    ENTRY_ESTIMATES,
    CostModel,
    RouteFit,
    count_work,
    entry_term,
    sizes,
)
from autodispatch._dispatch.measurement import DIRECTIONS, Copy, Measurement
from autodispatch._dispatch.regression import fit_correction, fit_rates
from autodispatch._routes.machine import Gpu, Machine, target, usable_cores
from autodispatch._routes.registry import ROUTES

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
            per_copy, per_byte = fit_rates(work, seconds, np.array(COPY_ESTIMATE))[0].tolist()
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
    machine = Machine(target().vectors, threads, _TYPICAL_GPU)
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
    estimates = dict(ROUTES[measurements[0].route].estimates)
    estimates |= {entry_term(each.op): ENTRY_ESTIMATES[each.op] for each in measurements}
    works = [
        count_work(each.route, each._case, machine, each.threads) | {entry_term(each.op): 1}
        for each in measurements
    ]
    return estimates, np.array([[work.get(term, 0) for term in estimates] for work in works], float)


def _misfit(measurements: list[Measurement], machine: Machine) -> float:
    design = _design(measurements, machine)[1] / [[each.seconds] for each in measurements]
    design = design[:, design.any(axis=0)]
    return float(nnls(design / design.max(axis=0), np.ones(len(design)), maxiter=1000)[1])


def _fit_route(measurements: list[Measurement], machine: Machine) -> RouteFit:
    measurements = _thinned(measurements, MOST_POINTS)
    estimates, work = _design(measurements, machine)
    seconds = np.array([each.seconds for each in measurements])
    rates, scale = fit_rates(work, seconds, np.array(list(estimates.values())))
    problems = [each._case.problem for each in measurements]
    # Rounded to keep a profile's file short.
    points = np.array([coordinates(problem) for problem in problems]).round(3)
    correction, left = fit_correction(points, np.log(seconds / (work @ rates)))
    timed = [sizes(problem) for problem in problems]
    reach = {name: max(each[name] for each in timed) for name in timed[0]}
    return RouteFit(
        dict(zip(estimates, rates.tolist(), strict=True)),
        scale,
        correction,
        reach | {"seconds": float(seconds.max())},
        float(np.median(abs(np.expm1(-left)))),
    )
