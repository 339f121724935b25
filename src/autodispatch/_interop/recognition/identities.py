"""The identities by which a formula is seen to be an activation, however it is spelt.

A sum is rewritten as a `Mix` of a few functions of one argument z. Besides the activations there
are "one", "z", "exp", "cdf" (the normal distribution's), "above" (z > 0) and "from" (z >= 0).
Here "elu" has alpha 1.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autodispatch._interop.recognition.sums import (
    Sum,
    Term,
    cancelling,
    equal,
    line,
    ratio,
    uniform,
)

Mix = dict[str, Any]

#: f(-z).
_REFLECTED: dict[str, Mix] = {
    **{f: {f: 1, "z": -1} for f in ("silu", "gelu", "softplus")},
    **{f: {f: -1, "one": 1} for f in ("sigmoid", "cdf")},
    **{f: {f: -1} for f in ("tanh", "sin")},
    "above": {"one": 1, "from": -1},
    "from": {"one": 1, "above": -1},
}
_STEPS = ("above", "from")
_ELEMENTWISE = {*_REFLECTED, "relu", "leaky_relu", "elu", "exp"}

#: f(z) g(z).
_PRODUCTS: dict[tuple[str, str], Mix] = {
    ("z", "sigmoid"): {"silu": 1},
    ("z", "cdf"): {"gelu": 1},
    ("exp", "sigmoid"): {"exp": 1, "sigmoid": -1},
    **{(f, step): {"relu": 1} for f in ("z", "relu", "elu") for step in _STEPS},
    **{("exp", step): {"exp": 1, "one": -1, "elu": -1, "relu": 1, step: 1} for step in _STEPS},
}

#: f(g(z)), as (f, g, the result).
_COMPOSITIONS: list[tuple[str, Mix, Mix]] = [
    ("exp", {"z": 1, "relu": -1}, {"elu": 1, "relu": -1, "one": 1}),  # exp(min(z, 0))
    ("softplus", {"z": 1, "relu": -2}, {"softplus": 1, "relu": -1}),  # softplus(-|z|)
]


def is_elementwise(term: Term) -> bool:
    return term.function in _ELEMENTWISE


def arguments(*sums: Sum) -> Iterator[Sum]:
    """The values of which these might be functions, the least altered first."""
    for term in {term: None for each in sums for term in each.terms}:
        if term.to is not None and is_elementwise(term):
            z = term.to
            if len(z.terms) == 1 and (scale := uniform(*z.terms.values())) not in (None, 1):
                yield z.times(1 / scale)
            yield z
            yield -z


def combined(parts: Iterable[tuple[Any, Mix]]) -> Mix:
    """sum(factor * mix), without the functions that cancel."""
    total: Mix = {}
    for factor, mix in parts:
        for function, coefficient in mix.items():
            total[function] = cancelling(total.get(function, 0), factor * coefficient)
    return {function: coefficient for function, coefficient in total.items() if coefficient.any()}


def expand(y: Sum, z: Sum) -> Mix | None:
    """y as a mix of functions of z."""
    if y.width != z.width:
        return None
    parts, others = [], {}
    for term, coefficient in y.terms.items():
        if (mix := _expand_term(term, z)) is None:
            others[term] = coefficient
        else:
            parts.append((coefficient, mix))
    if (rest := line(Sum(others, y.offset), z)) is None:
        return None
    return combined([*parts, (1, {"z": rest[0], "one": rest[1]})])


def _expand_term(term: Term, z: Sum) -> Mix | None:
    if term.to is None or not is_elementwise(term) or (k := ratio(term.to, z)) is None:
        return None
    function, a = term.function, term.constant
    if function in ("relu", "leaky_relu"):  # a k z + (1 - a) relu(k z)
        return {"relu": (1 - a) * abs(k), "z": a * k + (1 - a) * np.minimum(k, 0)}
    if function in _STEPS:
        k = np.sign(k)
    if equal(k, 1):
        return {"elu": a, "relu": 1 - a} if function == "elu" else {function: 1}
    return _REFLECTED.get(function) if equal(k, -1) else None


def product(p: Mix, q: Mix) -> Mix | None:
    parts = []
    for f, a in p.items():
        for g, b in q.items():
            trivial = {f if g == "one" else g: 1} if "one" in (f, g) else None
            if (mix := trivial or _PRODUCTS.get((f, g)) or _PRODUCTS.get((g, f))) is None:
                return None
            parts.append((a * b, mix))
    return combined(parts)


def composition(function: str, inner: Mix) -> Mix | None:
    for outer, wanted, result in _COMPOSITIONS:
        if outer == function and not combined([(1, inner), (-1, wanted)]):
            return result
    if function == "relu" and inner.keys() == {"exp", "one"} and equal(inner["exp"], -inner["one"]):
        # k (exp(z) - 1) has the sign of k z.
        negative_part = {"elu": 1, "relu": -1}
        k = inner["exp"]
        return combined([(np.maximum(k, 0), {"exp": 1, "one": -1}), (-abs(k), negative_part)])
    return None
