"""Step sizes: Hairer, Norsett and Wanner, "Solving Ordinary Differential Equations I", II.4."""

from dataclasses import dataclass

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import (
    WIDE,
    Expr,
    cast,
    exp,
    is_finite,
    log,
    maximum,
    minimum,
    sqrt,
    where,
)

_SAFETY, _MOST_SHRINK, _MOST_GROWTH = 0.9, 0.2, 10.0
_TINY = 1e-30


@dataclass(frozen=True)
class Controller:
    """Sizes of steps and errors are float64, one per row."""

    p: Builder
    rtol: Expr
    atol: Expr
    order: int

    def norm(self, value: Expr, magnitude: Expr) -> Expr:
        """The root mean square of value / (atol + rtol magnitude); NaN if either is not finite."""
        atol, rtol = cast(self.atol, value.dtype), cast(self.rtol, value.dtype)
        ratio = value / maximum(atol + rtol * magnitude, _TINY)
        squares = self.p.reduce("sum", ratio * ratio + 0 * magnitude)
        return sqrt(cast(squares, WIDE) / value.width)

    def _root(self, x: Expr) -> Expr:
        return exp(log(maximum(x, _TINY)) / self.order)

    def trial_step(self, u: Expr, slope: Expr) -> Expr:
        """A step that changes u by about a hundredth."""
        size, speed = self.norm(u, abs(u)), self.norm(slope, abs(u))
        return where((size > 1e-5) & (speed > 1e-5) & is_finite(speed), 0.01 * size / speed, 1e-6)

    def first_step(self, u: Expr, slope: Expr, trial: Expr, trial_slope: Expr) -> Expr:
        """A first step, from the slopes before and after an Euler step of size `trial`."""
        bend = maximum(self.norm(trial_slope - slope, abs(u)) / trial, self.norm(slope, abs(u)))
        step = where(bend <= 1e-15, maximum(1e-3 * trial, 1e-6), self._root(0.01 / bend))
        return where(is_finite(bend), minimum(step, 100 * trial), trial)

    def growth(self, error: Expr) -> Expr:
        """The ratio of the next step to one that had this error. An accepted step never shrinks."""
        ratio = minimum(_SAFETY / self._root(error), _MOST_GROWTH)
        after_rejection = where(is_finite(error), maximum(ratio, _MOST_SHRINK), _MOST_SHRINK)
        return where(error <= 1, maximum(ratio, 1), after_rejection)
