"""Gradients that meet the tolerances, where the steps that suit the state are too long for them.

A solver sees only the error of the state. At or near rest that is tiny however long the step, while
the derivatives still decay, swing or grow at the system's own rates. So each row is screened, at
little cost, and those in doubt are solved on ever shorter steps until two gradients agree.
"""

import math
import warnings
from dataclasses import replace

import numpy as np

from autodispatch._errors import SolverError
from autodispatch._models.ode.integration import InitialValues, Integration
from autodispatch._programs.ode.stages import EPSILON, Clock, Strain
from autodispatch._programs.ode.tableaus import TSIT5
from autodispatch._routes.places import Array

#: (du0, dparams)
Gradient = tuple[Array, Array]

_ORDER = TSIT5.order
#: Tsit5 estimates a relative error of about this times z^5 for a step of z time constants.
_ERROR_CONSTANT = 8e-4
#: That estimate is of the fourth-order solution. The fifth-order one is better by this or more.
_LENIENCY = 5
#: A step's bend grows as z^2, so one that just meets rtol has a drift of 0.06 rtol^(3/5) bends.
_BLUR_POWER = (_ORDER - 2) / _ORDER
_ALLOWED_BLUR = _LENIENCY * _ERROR_CONSTANT ** (1 - _BLUR_POWER)
#: Tsit5 damps a decaying mode on steps of up to 3.5 time constants.
_STABLE_STRAIN = 3.0
#: A relative error below this many roundings cannot be told from them.
_ROUNDINGS = 32
_MOST_HALVINGS = 16
#: Agreement is shown by a solve with steps a half or a quarter as long as were needed.
_SPARE_STEPS = 4


def pull_back(integration: Integration, cotangent: Array) -> Gradient:
    """The gradient of sum(cotangent * solution), after the integration's taped solve."""
    du0, dparams = integration.reverse(cotangent)
    problems = integration.problems
    if not problems.task.tableau.adaptive:
        return du0, dparams
    (rows,) = _in_doubt(integration).nonzero()
    if rows.size:
        rows = rows[cotangent[1:, rows].any(axis=(0, 2))]
    if not rows.size or not np.isfinite(cotangent).all():
        return du0, dparams
    others = np.delete(np.arange(len(du0)), rows)

    def share(rows: Array) -> Gradient:
        return _solved(integration, problems.select(rows)).reverse(cotangent.take(rows, axis=1))

    with np.errstate(all="ignore"):
        coarse = share(rows) if others.size else (du0, dparams)
        du0[rows], fine = _refine(integration, rows, cotangent.take(rows, axis=1), coarse)
        if not others.size:
            return du0, fine
        # A slight correction spares solving the other rows again. A large one would leave its own
        # error behind, since rows solved apart need not take exactly the same steps.
        corrected = dparams + (fine - coarse[1])
        stable = Strain(*integration.strain.T).z.max() <= _STABLE_STRAIN
        if stable and _change(dparams, corrected, 0) <= _attainable(problems):
            return du0, corrected
        return du0, share(others)[1] + fine


def _solved(integration: Integration, problems: InitialValues) -> Integration:
    again = integration.along(problems)
    again.solve(taped=True)
    return again


def _rounding(problems: InitialValues) -> float:
    return _ROUNDINGS * EPSILON[problems.u0.itemsize]


def _attainable(problems: InitialValues) -> float:
    """The relative error to aim at."""
    return (problems.limits.rtol or problems.limits.atol) + _rounding(problems)


def _allowed_strain(problems: InitialValues) -> float:
    return math.pow(_LENIENCY * _attainable(problems) / _ERROR_CONSTANT, 1 / _ORDER)


def _in_doubt(integration: Integration) -> Array:
    """Which rows' steps may have been too long for their gradients."""
    clock, z = Clock(*integration.clock.T), Strain(*integration.strain.T).z
    outpaced = z > _allowed_strain(integration.problems)
    # The tolerances pass any error in slopes that hardly vary, as behind a last layer of about
    # zero. The gradient is an integral of what varies, so that must be resolved on its own scale.
    blurred = (
        clock.drift > _ALLOWED_BLUR * _attainable(integration.problems) ** _BLUR_POWER * clock.bend
    )
    return outpaced | blurred


def _refine(
    integration: Integration, rows: Array, cotangent: Array, gradient: Gradient
) -> Gradient:
    """Halve the steps of these rows until their gradient stops changing."""
    problems, strain = integration.problems.select(rows), Strain(*integration.strain[rows].T)
    rtol = _attainable(problems)
    floor = problems.limits.atol / rtol * abs(cotangent[1:]).max(axis=(0, 2))
    longest = np.minimum(_spans(problems.times), Clock(*integration.clock[rows].T).longest)
    missed, changes = strain.z > _STABLE_STRAIN, []
    for halvings in range(1, _MOST_HALVINGS + 1):
        hardest = missed & (problems.times[..., 1] == strain.stop)
        cap = strain.dt * np.minimum(1, _STABLE_STRAIN / strain.z)
        longest = np.where(hardest, np.minimum(longest, cap), longest) / 2
        try:
            finer = _solved(integration, _shortened(problems, longest, halvings))
        except SolverError as error:
            if strain.z.max() > 2 * _STABLE_STRAIN:
                raise SolverError(f"on the steps that its gradient needs, {error}") from None
            break
        (du0, dparams), gradient = gradient, finer.reverse(cotangent)
        changes.append(
            max(
                _change(du0, gradient[0], floor[:, None]),
                _change(dparams, gradient[1], floor.max()),
            )
        )
        # Agreement proves nothing about a step that was too long and has not become shorter.
        before, strain = strain, Strain(*finer.strain.T)
        missed = strain.z > np.clip(0.9 * before.z, _allowed_strain(problems), _STABLE_STRAIN)
        if not missed.any() and (changes[-1] <= rtol or _at_a_kink(changes, rtol)):
            return gradient
    warnings.warn(
        "the ODE's gradient had not settled on the shortest steps tried, and may miss the "
        "tolerances; raise max_steps, loosen rtol, use float64, or use more segments",
        RuntimeWarning,
        stacklevel=2,
    )
    return gradient


def _spans(times: Array) -> Array:
    """For each time, the length of the stretch between two stops that it begins or lies in."""
    time, stop = times[..., 0], times[..., 1]
    begins = np.ones(time.shape, bool)
    begins[1:] = stop[1:] != stop[:-1]
    return stop - np.maximum.accumulate(np.where(begins, time, 0))


def _shortened(problems: InitialValues, longest: Array, halvings: int) -> InitialValues:
    """The problems with steps of at most `longest`, and tolerances that halve the rest as often."""
    times = np.empty((*longest.shape, 3))
    times[..., :2], times[..., 2] = problems.times[..., :2], longest
    tighter = max(2.0 ** (-halvings * _ORDER), _rounding(problems) / _attainable(problems))
    limits = problems.limits
    limits = limits._replace(rtol=limits.rtol * tighter, atol=limits.atol * tighter)
    # Counting from below zero grants the spare steps, and leaves messages the caller's max_steps.
    clock = problems.clock.copy()
    Clock(*clock.T).attempts[:] = (1 - _SPARE_STEPS) * limits.max_steps
    return replace(problems, times=times, limits=limits, clock=clock)


def _change(old: Array, new: Array, floor: Array | float) -> float:
    """The largest change, relative to its own entry, to the mean of its row, and to `floor`."""
    size = abs(new).astype(float)
    scale = size + size.mean(axis=-1, keepdims=True) + floor + np.finfo(new.dtype).tiny
    return float(np.nan_to_num(abs(new - old) / scale, nan=math.inf).max())


def _at_a_kink(changes: list[float], rtol: float) -> bool:
    """Whether the gradient gains little from shorter steps, as where a `relu` switches.

    Two halvings gain a factor of a thousand if the slopes are smooth. Across a kink, a step that
    keeps the state within rtol keeps its derivatives only within about the root of that.
    """
    return len(changes) > 2 and changes[-3] / 64 < changes[-1] <= math.sqrt(rtol)
