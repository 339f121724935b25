"""Formulas for a row's features: sums of terms, with a coefficient for each feature."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autodispatch._interop.assembly import Linear, Step
from autodispatch._models.parts.layers import Clip
from autodispatch._routes.places import Array

#: Coefficients are float64. Two that differ by less than this share of their size are equal.
_ROUNDING = 1e-14
#: The longest spelling of an activation has half as many.
_MAX_TERMS = 16


class NoChain(ValueError):
    """The formula has left what a chain can compute, for good."""


class Steps(NamedTuple):
    """A way from the input to a value, last step first, so that ways can share their starts."""

    last: Step
    earlier: Steps | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """The input, or `function` applied `to` a sum. `steps` is None if no chain computes it."""

    function: str
    width: int
    steps: Steps | None
    to: Sum | None = None
    constant: float = 0.0
    linear: Linear | None = None
    clip: Clip | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Sum:
    """offset + sum(coefficient * term). A term of width 1 is the same in every feature."""

    terms: dict[Term, Array]
    offset: Array

    @staticmethod
    def of(term: Term) -> Sum:
        return Sum({term: np.ones(term.width)}, np.zeros(term.width))

    @property
    def width(self) -> int:
        return len(self.offset)

    def constant(self, values: Any) -> Sum:
        """A sum of this width with no terms."""
        return Sum({}, np.zeros(self.width) + values)

    def only(self, function: str) -> Term | None:
        """Its term, if it has just one, of this function."""
        return next(
            (t for t in self.terms if t.function == function and len(self.terms) == 1), None
        )

    def bare(self, function: str) -> Term | None:
        """The term of this function that it is, neither scaled nor shifted."""
        term = self.only(function)
        is_bare = term and term.width == self.width and np.all(self.terms[term] == 1)
        return term if is_bare and not self.offset.any() else None

    def times(self, factor: Any) -> Sum:
        terms = {term: coefficient * factor for term, coefficient in self.terms.items()}
        return Sum({term: c for term, c in terms.items() if c.any()}, self.offset * factor)

    def __add__(self, other: Sum) -> Sum:
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = cancelling(terms.get(term, 0), coefficient)
        if len(terms) > _MAX_TERMS:
            raise NoChain
        return Sum(terms, cancelling(self.offset, other.offset)).times(1)

    def __neg__(self) -> Sum:
        return self.times(-1)

    def __sub__(self, other: Sum) -> Sum:
        return self + -other


def cancelling(p: Any, q: Any) -> Array:
    """p + q, and exactly 0 where only rounding is left."""
    total = p + q
    return np.where(abs(total) < _ROUNDING * abs(p), 0.0, total)


def equal(p: Any, q: Any) -> bool:
    return not cancelling(p, -q).any()


def uniform(values: Array) -> float | None:
    """The one value that all of these have."""
    return float(values.flat[0]) if values.size and equal(values, values.flat[0]) else None


def line(y: Sum, x: Sum) -> tuple[Array, Array] | None:
    """(k, d) such that y = k x + d, feature by feature."""
    if not y.terms:
        return np.zeros(y.width), y.offset
    if y.width != x.width or not y.terms.keys() <= x.terms.keys():
        return None
    k = np.full(y.width, np.nan)
    for term, coefficient in x.terms.items():
        k = np.where(np.isnan(k) & (coefficient != 0), y.terms.get(term, 0) / coefficient, k)
    # Where x is constant any k will do. One that leaves d at 0 keeps a product a product.
    fallback = np.where(x.offset != 0, y.offset / x.offset, k[np.isnan(k).argmin()])
    k = np.where(np.isnan(k), fallback, k)
    rest = y - x.times(k)
    return None if rest.terms else (k, rest.offset)


def ratio(y: Sum, x: Sum) -> Array | None:
    """k such that y = k x."""
    found = line(y, x)
    return None if found is None or found[1].any() else found[0]
