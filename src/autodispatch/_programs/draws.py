"""Random numbers as a pure function of a key, a call, a row and a place.

So they need no state, and are the same on every route and however the rows are shared out (Salmon
and others, "Parallel random numbers: as easy as 1, 2, 3", 2011). Here a Feistel network turns the
row and the place into 64 bits, under round keys made of the key and the call.
"""

import math

from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import INDEX, WIDE, Expr, Value, cast, cos, log, sqrt
from autodispatch._ir.program import ITERATION, ROW, Feature, Tile

BITS = 32
_MASK = (1 << BITS) - 1
# Odd, and under 2^31, so that a product with 32 bits cannot overflow int64.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_ROUNDS = 4


def scramble(x: Expr) -> Expr:
    """A permutation of the low 32 bits, whose high bits each depend on all of those."""
    x = x & _MASK
    for multiplier in _MULTIPLIERS:
        x = (x ^ (x >> 15)) * multiplier & _MASK
    return x


def _mixed(x: Expr) -> Expr:
    x = scramble(x)
    return x ^ (x >> 15)


class Draws:
    """Declares a function's `key` of two 32-bit words, and its `count` of calls and steps."""

    def __init__(self, p: Builder, suffix: str = "") -> None:
        self.p = p
        self.key = p.vector(f"key{suffix}", 2, dtype=INDEX, kept=True)
        self.count = p.vector(f"count{suffix}", 1, dtype=WIDE, kept=True)

    def __call__(self, distribution: str, place: Value, width: int) -> Tile:
        p, call = self.p, cast(self.count.view(), INDEX) + ITERATION
        first, second = self.key.scalars()
        low = _mixed(first + call)
        keys = low, _mixed(second + (call >> BITS) + low)
        a, b = ROW & _MASK, Feature(INDEX, width) + place
        for index in range(_ROUNDS):
            a, b = b, a ^ _mixed(b + keys[index % 2] + index)
        if distribution == "uniform":
            return p.let(self._fraction(a, b))
        # Box and Muller (1958). The radius has all 32 bits near zero, and so reaches 6.7.
        radius = sqrt(-2 * log((cast(a, p.dtype) + 0.5) * 2.0**-BITS))
        return p.let(radius * cos(cast(b, p.dtype) * (2 * math.pi * 2.0**-BITS)))

    def _fraction(self, a: Expr, b: Expr) -> Expr:
        """The middle of one of as many equal parts of (0, 1) as the dtype can hold exactly."""
        bits, n_bits = (
            (b >> 9, 23) if self.p.dtype == "float32" else (b * (1 << 20) + (a >> 12), 52)
        )
        return (cast(bits, self.p.dtype) + 0.5) * 2.0**-n_bits
