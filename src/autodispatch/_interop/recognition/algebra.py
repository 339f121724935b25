"""Arithmetic on sums. Each function gives an equal formula, as near to a chain's as it can."""

import math
from dataclasses import replace

import numpy as np

from autodispatch._graph.pointwise import SOFTPLUS_LINEAR_FROM
from autodispatch._interop.assembly import Linear
from autodispatch._interop.limits import MAX_BRANCH_TERMS, affordable, at_most
from autodispatch._interop.recognition import identities
from autodispatch._interop.recognition.identities import Mix, arguments, expand
from autodispatch._interop.recognition.lowering import activation, lower, then
from autodispatch._interop.recognition.sums import (
    NoChain,
    Steps,
    Sum,
    Term,
    equal,
    line,
    ratio,
    uniform,
)
from autodispatch._models.parts.layers import Clip
from autodispatch._programs.activations import SOFTMAX
from autodispatch._routes.places import Array

#: max(z, c) becomes relu(z - c) + c, whose rounding error grows with c.
_LARGEST_BOUND = 10
_NO_BOUND = float(np.finfo(np.float32).max)


def features(width: int) -> Sum:
    """The chain's input."""
    return Sum.of(Term("input", width, Steps("identity")))


def _argument(term: Term) -> Sum:
    return term.to or Sum.of(term)


def _term(function: str, z: Sum, constant: float = 0.0) -> Sum:
    steps = (step := activation(function, constant)) and then(lower(z), step)
    return Sum.of(Term(function, z.width, steps or None, z, constant))


def _rebuild(mix: Mix, z: Sum) -> Sum:
    total = z.constant(0)
    for function, coefficient in mix.items():
        if function in ("one", "z"):
            part = z if function == "z" else z.constant(1)
        else:
            part = _term(function, z, 1.0 if function == "elu" else 0.0)
        total += part.times(coefficient)
    return total


def apply(function: str, y: Sum, constant: float = 0.0) -> Sum:
    """An elementwise function of y."""
    for z in arguments(y):
        if (inner := expand(y, z)) and (mix := identities.composition(function, inner)):
            return _rebuild(mix, z)
    return _term(function, y, constant)


def linear(x: Sum, step: Linear) -> Sum:
    return Sum.of(Term("linear", step.w.shape[1], then(lower(x), step), x, linear=step))


def plus(p: Sum, q: Sum) -> Sum:
    """p + q. A constant added straight to a product x W is that layer's bias."""
    for y, bias in ((p, q), (q, p)):
        term = y.bare("linear")
        if term and term.linear and term.linear.b is None and not bias.terms:
            return linear(_argument(term), term.linear._replace(b=bias.offset))
    return p + q


def take(y: Sum, columns: Array) -> Sum:
    """These features of y. The choice passes back through activations to the layer before."""
    taken: dict[Term, Sum] = {}

    def from_sum(z: Sum) -> Sum:
        for term in z.terms:
            taken[term] = taken.get(term) or from_term(term)
        at_most(len(taken), MAX_BRANCH_TERMS, "elementwise operations in a row")
        parts = (taken[term].times(c[columns]) for term, c in z.terms.items())
        return sum(parts, Sum({}, z.offset[columns]))

    def from_term(term: Term) -> Sum:
        if term.width == 1:
            return Sum({term: np.ones(len(columns))}, np.zeros(len(columns)))
        if identities.is_elementwise(term):
            return _term(term.function, from_sum(_argument(term)), term.constant)
        if term.clip:
            return clip(from_sum(_argument(term)), *term.clip.values(term.width)[:, columns])
        affordable((term.width, len(columns)))
        w = np.equal.outer(np.arange(term.width), columns).astype(np.float64)
        return linear(Sum.of(term), Linear(w, incidental=True))

    return y if np.array_equal(columns, np.arange(y.width)) else from_sum(y)


def side_by_side(parts: list[Sum]) -> Sum:
    """The features of each part in turn."""
    width = sum(part.width for part in parts)
    total, start = Sum({}, np.zeros(width)), 0
    for part in parts:
        affordable((part.width, width))
        w = np.eye(part.width, width, k=start)
        total += linear(part, Linear(w, incidental=True))
        start += part.width
    return total


def multiply(p: Sum, q: Sum) -> Sum:
    if not p.terms or not q.terms:
        return p.times(q.offset) if p.terms else q.times(p.offset)
    for z in arguments(p, q):
        left, right = expand(p, z), expand(q, z)
        if left is not None and right is not None and (mix := identities.product(left, right)):
            return _rebuild(mix, z)
    if found := _as_softmax(p, q) or _as_softmax(q, p):
        return found
    raise NoChain


def _as_softmax(numerator: Sum, factor: Sum) -> Sum | None:
    """exp(z) * (1 / sum(exp(z)))."""
    inverse = factor.only("reciprocal")
    if inverse is None or factor.offset.any() or not (total := _argument(inverse).bare("linear")):
        return None
    summed = _argument(total)
    power, k = summed.bare("exp"), ratio(numerator, summed)
    if power is None or k is None or total.linear is None or total.linear.b is not None:
        return None
    if total.width > 1 or not equal(total.linear.w, 1):
        return None
    return softmax(_argument(power)).times(k * factor.terms[inverse])


def softmax(z: Sum) -> Sum:
    """Without what is added to all features alike, such as the row's maximum."""
    terms = {t: c for t, c in z.terms.items() if t.width == z.width or uniform(c) is None}
    return _term(SOFTMAX, replace(z, terms=terms))


def row_maximum(z: Sum) -> Sum:
    return Sum.of(Term("maximum", 1, None, z))


def _one_plus_exp(y: Sum) -> Sum | None:
    """z such that y = y.offset (1 + exp(z))."""
    term = y.only("exp")
    is_match = term and term.width == y.width and equal(y.terms[term], y.offset)
    return _argument(term) if term and is_match else None


def log(y: Sum) -> Sum:
    if z := _one_plus_exp(y):
        return apply("softplus", z) + y.constant(np.log(y.offset))
    if term := y.bare("sigmoid"):
        return -apply("softplus", -_argument(term))
    return _term("log", y)


def reciprocal(y: Sum) -> Sum:
    if not y.terms:
        return y.constant(1 / y.offset)
    if z := _one_plus_exp(y):
        return apply("sigmoid", -z).times(1 / y.offset)
    if y.width > 1 and len(y.terms) == 1 and not y.offset.any():
        ((term, coefficient),) = y.terms.items()
        if term.width == 1:  # A row's total, repeated for each feature.
            inverse = Term("reciprocal", 1, None, Sum.of(term))
            return Sum({inverse: 1 / coefficient}, y.offset)
    return _term("reciprocal", y)


def erf(y: Sum) -> Sum:
    return apply("cdf", y.times(math.sqrt(2))).times(2) - y.constant(1)


def clip(y: Sum, low: Array, high: Array) -> Sum:
    """Between fixed bounds. A lone bound of zero is a relu, which may be part of an activation."""
    low, high = np.where(low > -_NO_BOUND, low, -np.inf), np.where(high < _NO_BOUND, high, np.inf)
    if not y.terms:
        return y.constant(np.clip(y.offset, low, high))
    if (term := y.bare("clip")) and term.clip:
        y, (low, high) = _argument(term), np.clip(term.clip.values(y.width), low, high)
    if (high == np.inf).all() and (not low.any() or (low == -np.inf).all()):
        return y if low.any() else apply("relu", y)
    if (low == -np.inf).all() and not high.any():
        return -apply("relu", -y)
    bounds = np.minimum(low, high), high
    layer = Clip(*(each[0] if (each == each[0]).all() else each for each in bounds))
    return Sum.of(Term("clip", y.width, then(lower(y), layer), y, clip=layer))


def _check_bound(y: Sum) -> None:
    if not y.terms and not np.all(abs(y.offset) <= _LARGEST_BOUND):
        raise NoChain


def maximum(p: Sum, q: Sum) -> Sum:
    if not p.terms:
        p, q = q, p
    if not q.terms and np.all(q.offset <= -_NO_BOUND):
        return p
    _check_bound(q)
    return q + apply("relu", p - q)


def minimum(p: Sum, q: Sum) -> Sum:
    return -maximum(-p, -q)


def same(p: Sum, q: Sum) -> Sum:
    """p == q, which exporters write as a test that p is not NaN."""
    if p is not q:
        raise NoChain
    return p.constant(1) - _term("is_nan", p)


def where(condition: Sum, yes: Sum, no: Sum) -> Sum:
    """A condition is 1 where it holds and 0 elsewhere."""
    opposite = condition.constant(1) - condition
    if not condition.terms:
        if not (condition.offset.any() and opposite.offset.any()):
            return yes if condition.offset.any() else no
        return yes.times(condition.offset) + no.times(opposite.offset)
    for test, exception, rule in ((condition, yes, no), (opposite, no, yes)):
        if _keeps_nan(test, exception) or _is_softplus_tail(test, exception - rule):
            return rule
        _check_bound(exception)
    return no + multiply(condition, yes - no)


def _keeps_nan(test: Sum, exception: Sum) -> bool:
    """Whether the test picks out NaN only to give NaN, as a chain does anyway."""
    term = test.bare("is_nan")
    return bool(term and exception.terms and line(exception, _argument(term)))


def _is_softplus_tail(test: Sum, change: Sum) -> bool:
    """Whether softplus(z) is swapped for z only where ours is too."""
    for z in arguments(change):
        mix = expand(change, z) or {}
        if mix.keys() == {"z", "softplus"} and equal(mix["z"], -mix["softplus"]):
            for edge in arguments(test):
                step, found = expand(test, edge) or {}, line(edge, z)
                if step.keys() in ({"above"}, {"from"}) and found:
                    k, d = found
                    if np.all(k > 0) and np.all(-d / k >= SOFTPLUS_LINEAR_FROM * (1 - 1e-6)):
                        return True
    return False
