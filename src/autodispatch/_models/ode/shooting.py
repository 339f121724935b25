"""The loss of an ODE against a series, by single or multiple shooting."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from autodispatch._dispatch.residency import Holder, Resident
from autodispatch._dispatch.settings import current_settings, untraced
from autodispatch._graph.graph import Footprint, Graph, Port, Result
from autodispatch._graph.node import placeholder
from autodispatch._models.inputs import checks
from autodispatch._models.ode.integration import Integration
from autodispatch._models.ode.refinement import pull_back
from autodispatch._models.ode.series import Segments, Timeline
from autodispatch._models.parts.net import Net
from autodispatch._models.supervised.source import Supervised
from autodispatch._models.train.penalty import Penalty
from autodispatch._programs.criterion import Criterion
from autodispatch._routes import places
from autodispatch._routes.places import Array

_segments = lru_cache(Segments)


class _Held(Holder):
    def __init__(self, resident: Resident) -> None:
        self.resident = resident


class _Comparison(Supervised):
    """The loss of given predictions, with their cotangent. Only a penalty reads the weights."""

    def criterion(self, *arguments: Any, **_: Any) -> Criterion:
        plain = super().criterion(*arguments)
        return replace(plain, wrt=plain.wrt if plain.penalised else (), dx=True)


@lru_cache(maxsize=256)
def _comparison(part: Footprint, n_state: int, dtype: str) -> _Comparison:
    identity = Result(placeholder(0, n_state), (n_state,))
    return _Comparison(Graph((Port((n_state,)),), (part,), (identity,), dtype))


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

    def __init__(self, net: Net, n_inputs: int, goal: Goal) -> None:
        self.net, dtype, n_state = net, net.dtype, net.structure.n_out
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
        self.source = _comparison(net.footprint, n_state, dtype.name)
        weight = None if goal.weight is None else checks.host_floats(goal.weight, dtype, "weight")
        given = False, observed, observed, weight, goal.loss, goal.penalty
        #: The observations, their weights, the loss and the penalty.
        self.data = self.source.convert(*given)[2:]
        self.observed, self.masked = observed, None
        if weight is not None:
            layout = self.source.layout(*given[:5])
            self.masked = np.broadcast_to(self.data[1].reshape(layout.weight) == 0, observed.shape)
        self.starts = self._starts(goal.u0, goal.starts).reshape(-1, n_state)
        self.batch = self.segments.cut(self.timeline, self.n_series)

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
        self.source.refuse_bad_data((False, np.zeros_like(self.observed), *self.data))

    def compare(self, weights: Resident, predictions: Array) -> tuple[float, Array, Array]:
        """The loss with its penalty, its cotangent of the predictions, the penalty's gradient."""
        # The solution is on the host by now, so this small part of the work stays there.
        with untraced("cpu" if current_settings().choice != "numpy" else None):
            given = False, predictions.reshape(self.observed.shape), *self.data, _Held(weights)
            value, pull, cotangent = self.source.gradient.call(*given)
        return value, cotangent.reshape(predictions.shape), pull

    def evaluate(self, integration: Integration, gradient: bool) -> tuple[float, Array, Array]:
        """The objective along an integration from the starts, and if asked (dparams, dstarts)."""
        segments = self.segments
        solution = integration.solve(taped=gradient)
        value, cotangent, pull = self.compare(integration.resident, segments.predictions(solution))
        if segments.count > 1:
            gaps = segments.gaps(solution)
            value += self.continuity * float(np.mean(np.square(gaps, dtype=float)))
            cotangent = segments.cotangent(cotangent, gaps * (2 * self.continuity / gaps.size))
        if not gradient:
            return value, None, None
        dstarts, dparams = pull_back(integration, cotangent)
        return value, dparams if pull is None else dparams + pull, dstarts


def _shaped(value: Any, dtype: checks.Dtype, name: str, shape: tuple[int, ...]) -> Array:
    array = checks.host_floats(value, dtype, name)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; to match observed, give it {shape}")
    return array
