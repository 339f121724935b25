"""Times, inputs and observations, checked, and cut into segments for multiple shooting."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from autodispatch._models.inputs import checks
from autodispatch._models.inputs.checks import FLOAT64
from autodispatch._routes.places import Array

#: A loop passes the same times again and again. Up to this many are checked only once.
_REMEMBERED_TIMES = 4096


@dataclass(frozen=True)
class Timeline:
    """`ts` is (T, rows) and `inputs` (T, rows, m), in float64. Either may have one row for all."""

    ts: Array
    inputs: Array | None
    _times: dict[bool, Array] = field(default_factory=dict)

    @staticmethod
    def of(ts: Any, inputs: Any, rows: tuple[int, ...], n_inputs: int) -> "Timeline":
        """`rows` is the shape of the state without its features: () or (rows,)."""
        ts = checks.host_floats(ts, FLOAT64, "ts")
        if not ts.ndim or not len(ts) or ts.shape[1:] not in ((), rows):
            wanted = "(T,)" + (f", or (T, {rows[0]}) for each row's own" if rows else "")
            raise ValueError(f"ts has shape {ts.shape}; give one or more times, shaped {wanted}")
        ts = ts.reshape(len(ts), -1) if ts.size else np.arange(len(ts), dtype=float)[:, None]
        plain = _remembered(ts.tobytes(), len(ts)) if ts.size <= _REMEMBERED_TIMES else _checked(ts)
        if inputs is None:
            if n_inputs:
                raise ValueError(
                    f"the chain takes {n_inputs} more feature(s) than the state and any time; "
                    f"pass them as inputs, set time_input=True, or narrow its first layer"
                )
            return plain
        inputs = checks.host_floats(inputs, FLOAT64, "inputs")
        if not n_inputs or inputs.shape not in ((len(ts), n_inputs), (len(ts), *rows, n_inputs)):
            raise ValueError(
                f"inputs has shape {inputs.shape}, but there are {len(ts)} times and the chain's "
                f"widths leave {n_inputs} feature(s) for inputs; give shape (T, m) or (T, rows, m) "
                f"to a chain that takes the state, then m inputs, then t if time_input"
            )
        checks.finite(inputs[:-1], "inputs", slice(1))
        return Timeline(ts, inputs if inputs.ndim == 3 else inputs[:, None])

    def times(self, every_time_stops: bool) -> Array:
        """The solver's `times`: each time counted from the first, the next stop, and no cap."""
        if (times := self._times.get(every_time_stops)) is not None:
            return times
        elapsed = abs(self.ts - self.ts[0])
        following = np.concatenate([elapsed[1:], elapsed[-1:]])
        if every_time_stops:
            stops = following
        elif self.inputs is None:
            stops = elapsed[-1]
        else:
            changes = np.ones(self.inputs.shape[:2], bool)
            changes[:-1] = (self.inputs[1:] != self.inputs[:-1]).any(axis=2)
            stops = np.minimum.accumulate(np.where(changes, following, elapsed[-1])[::-1])[::-1]
        times = np.empty((*np.broadcast_shapes(elapsed.shape, stops.shape), 3))
        times[..., 0], times[..., 1], times[..., 2] = elapsed, stops, np.inf
        self._times[every_time_stops] = times
        return times


@lru_cache(maxsize=16)
def _remembered(content: bytes, n_times: int) -> Timeline:
    return _checked(np.frombuffer(content).reshape(n_times, -1))


def _checked(ts: Array) -> Timeline:
    gaps = ts[1:] - ts[:-1]
    good = gaps * np.sign(gaps[:1]) > 0
    if not (good.all() and np.isfinite(ts).all()):
        checks.finite(ts, "ts", slice(1))
        index, row = np.argwhere(~good)[0]
        raise ValueError(
            f"ts must be strictly increasing or decreasing, but ts[{index}] is {ts[index, row]} "
            f"and ts[{index + 1}] is {ts[index + 1, row]}"
            + f" in row {row}" * (ts.shape[1] > 1)
            + "; sort the times and drop repeated ones"
        )
    return Timeline(ts, None)


@dataclass(frozen=True)
class Segments:
    """`count` windows of times that share their end points, as equal as can be, longer first.

    They are solved as one batch of count x rows rows. A shorter one repeats its last time.
    """

    n_times: int
    count: int

    def __post_init__(self) -> None:
        if self.count > max(1, self.n_times - 1):
            raise ValueError(
                f"segments={self.count} is more than the {self.n_times - 1} intervals between "
                f"{self.n_times} times; use fewer segments"
            )

    @cached_property
    def bounds(self) -> Array:
        length, n_longer = divmod(self.n_times - 1, self.count)
        return np.array([i * length + min(i, n_longer) for i in range(self.count + 1)])

    @cached_property
    def _times(self) -> Array:
        """Which time each (place in a window, window) is."""
        offsets = np.arange(self.bounds[1] + 1)[:, None]
        return np.minimum(self.bounds[:-1] + offsets, self.bounds[1:])

    @cached_property
    def _sources(self) -> tuple[Array, Array]:
        """The (place, window) that predicts each time: the window that ends at it or spans it."""
        times = np.arange(self.n_times)
        window = np.maximum(np.searchsorted(self.bounds, times) - 1, 0)
        return times - self.bounds[window], window

    def cut(self, timeline: Timeline, n_rows: int) -> Timeline:
        def windows(array: Array) -> Array:
            full = np.broadcast_to(array, (self.n_times, n_rows, *array.shape[2:]))
            return full[self._times].reshape(len(self._times), -1, *array.shape[2:])

        if self.count == 1:
            return timeline
        return Timeline(
            windows(timeline.ts), None if timeline.inputs is None else windows(timeline.inputs)
        )

    def _by_window(self, batch: Array) -> Array:
        return batch.reshape(len(batch), self.count, -1, batch.shape[-1])

    def predictions(self, solution: Array) -> Array:
        """(T, rows, n) from the batch's solution."""
        return solution if self.count == 1 else self._by_window(solution)[self._sources]

    def gaps(self, solution: Array) -> Array:
        """Each window's end less the next one's start."""
        windows = self._by_window(solution)
        return windows[-1, :-1] - windows[0, 1:]

    def cotangent(self, of_predictions: Array, of_gaps: Array) -> Array:
        """The cotangent of the batch's solution."""
        _, n_rows, n_state = of_predictions.shape
        batch = np.zeros((len(self._times), self.count * n_rows, n_state), of_predictions.dtype)
        windows = self._by_window(batch)
        windows[self._sources] = of_predictions
        windows[-1, :-1] += of_gaps
        windows[0, 1:] -= of_gaps
        return batch
