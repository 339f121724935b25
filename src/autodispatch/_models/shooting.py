"""The loss of an ODE against a series, by single or multiple shooting."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings, untraced
from autodispatch._models import checks
from autodispatch._models.batch import Layout, Rows, check_penalty
from autodispatch._models.chain import Chain
from autodispatch._models.flight import Flight
from autodispatch._models.penalty import Penalty
from autodispatch._models.refinement import pull_back
from autodispatch._models.series import Segments, Timeline
from autodispatch._routes import places
from autodispatch._routes.places import Array
from autodispatch._spec.problem import Problem
from autodispatch._spec.tasks import Compare

_segments = lru_cache(Segments)


class Goal(NamedTuple):
    """The arguments of `NeuralODE.value_and_grad`, as they were given."""

    ts: Any
    observed: Any
    u0: Any
    inputs: Any
    loss: str
    weight: Any
    penalty: Penalty | None
    segments: int
    starts: Any
    continuity: float


class Shooting:
    """A goal, checked once. All arrays are on the host, with an axis of rows."""

    def __init__(self, net: Chain, n_inputs: int, goal: Goal) -> None:
        self.net, dtype, n_state = net, net.dtype, net._structure.n_out
        observed = checks.floats(goal.observed, dtype, "observed")
        self.place, observed = places.place_of(observed), places.move(observed, None)
        if observed.ndim not in (2, 3) or observed.shape[-1] != n_state or not observed.size:
            raise ValueError(
                f"observed has shape {observed.shape} but the chain gives {n_state} slopes; "
                f"give it shape (T, {n_state}) or (T, rows, {n_state}), with times first"
            )
        #: () for one series, or (rows,).
        self.rows = observed.shape[1:-1]
        self.timeline = Timeline.of(goal.ts, goal.inputs, self.rows, n_inputs)
        if len(observed) != len(self.timeline.ts):
            raise ValueError(
                f"observed has {len(observed)} times but ts has {len(self.timeline.ts)}; "
                f"pass observed.T if times are in columns"
            )
        self.segments = _segments(len(observed), checks.whole(goal.segments, "segments"))
        self.continuity = checks.number(goal.continuity, "continuity")
        self.layout, (_, *self.data) = self._bind(observed, goal)
        self.observed, self.masked = observed, None
        if goal.weight is not None:
            self.masked = np.broadcast_to(self.data[1] == 0, observed.shape)
        self.starts = self._starts(goal.u0, goal.starts).reshape(-1, n_state)
        self.batch = self.segments.cut(self.timeline, self.n_series)

    def _bind(self, observed: Array, goal: Goal) -> tuple[Layout, list[Array]]:
        """As a chain's `_bind`, with every time of every series as a row of outputs."""
        net, shape, penalty = self.net, observed.shape, goal.penalty
        check_penalty(penalty)
        weight = weight_shape = None
        if goal.weight is not None:
            weight = checks.host_floats(goal.weight, net.dtype, "weight")
            weight_shape = weight.shape
        key = Compare, shape, str(goal.loss), weight_shape, penalty and penalty._penalised
        if (layout := net._prepared.get(key)) is None:
            rows = Rows((), shape[:-1])
            layout = Layout.of(rows, shape[-1], shape, weight_shape, goal.loss, penalty)
            net._prepared.keep(key, layout)
        return layout, layout.operands(observed, observed, weight, penalty)

    @property
    def n_series(self) -> int:
        return self.rows[0] if self.rows else 1

    def _starts(self, u0: Any, given: Any) -> Array:
        """(segments, [rows,] n): the starts that were given, or else the observations there."""
        firsts, shape = self.segments.bounds[:-1], self.observed.shape[1:]
        if given is not None:
            if u0 is not None:
                raise ValueError("starts already holds the first start; leave out u0")
            starts = _shaped(given, self.net.dtype, "starts", (len(firsts), *shape)).copy()
            unknown = ~np.isfinite(starts)
        else:
            starts = self.observed.take(firsts, axis=0)
            unknown = ~np.isfinite(starts)
            if self.masked is not None:
                unknown |= self.masked[firsts]
            if u0 is not None:
                starts[0] = _shaped(u0, self.net.dtype, "u0", shape)
                unknown[0] = ~np.isfinite(starts[0])
        if np.count_nonzero(unknown):
            segment = int(np.argwhere(unknown)[0, 0])
            raise ValueError(
                f"segment {segment} would start at time number {firsts[segment]} from a state "
                f"that is masked or not finite; pass a finite guess in starts (or u0), which "
                f"fit(learn_starts=True) can refine"
            )
        return starts

    def refuse_non_finite(self) -> None:
        if self.masked is not None:
            checks.finite(self.data[1], "weight", slice(1))
        checks.finite(self.observed, "observed", slice(1), self.masked)

    def compare(self, weights: Resident, predictions: Array) -> tuple[float, Array, Array]:
        """The loss with its penalty, its cotangent of the predictions, the penalty's gradient."""
        net, layout = self.net, self.layout
        key = Compare, layout, current_settings()
        if (call := net._prepared.get(key)) is None:
            problem = Problem(
                Compare(net._structure, layout.objective), layout.rows.count, extents=layout.extents
            )
            # The solution is on the host by now, so this small part of the work stays there.
            with untraced("cpu" if current_settings().choice != "numpy" else None):
                call = net._prepared.keep(key, Call(problem, None))
        value, cotangent = np.empty(()), np.empty_like(predictions)
        pull = [np.empty(net._params_shape, net.dtype)] if layout.objective.penalised else []
        call(weights, predictions, *self.data, value, cotangent, *pull)
        return float(value), cotangent, pull[0] if pull else None

    def evaluate(self, flight: Flight, gradient: bool) -> tuple[float, Array, Array]:
        """The objective along a flight from the starts, and if asked (dparams, dstarts)."""
        segments = self.segments
        solution = flight.solve(taped=gradient)
        value, cotangent, pull = self.compare(flight.resident, segments.predictions(solution))
        if segments.count > 1:
            gaps = segments.gaps(solution)
            value += self.continuity * float(np.mean(np.square(gaps, dtype=float)))
            cotangent = segments.cotangent(cotangent, gaps * (2 * self.continuity / gaps.size))
        if not gradient:
            return value, None, None
        dstarts, dparams = pull_back(flight, cotangent)
        return value, dparams if pull is None else dparams + pull, dstarts


def _shaped(value: Any, dtype: checks.Dtype, name: str, shape: tuple[int, ...]) -> Array:
    array = checks.host_floats(value, dtype, name)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; to match observed, give it {shape}")
    return array
