"""Says when a formula is a chain, and by which steps."""

import numpy as np

from autodispatch._interop.assembly import Affine, Linear, Step, activation_of
from autodispatch._interop.limits import MAX_BRANCH_TERMS, affordable
from autodispatch._interop.recognition.identities import Mix, arguments, expand
from autodispatch._interop.recognition.sums import Steps, Sum, Term, cancelling, equal, uniform
from autodispatch._models.parts.layers import ELU, Activation, LeakyReLU
from autodispatch._programs.activations import ACTIVATIONS, SOFTMAX
from autodispatch._routes.places import Array


def activation(function: str, constant: float = 0.0) -> Activation | None:
    return activation_of(function, constant) if function in (*ACTIVATIONS, SOFTMAX) else None


def then(steps: Steps | None, step: Step | None) -> Steps | None:
    """One step more, unless a chain cannot take it: only a Scale can follow a softmax."""
    if steps is None or step is None:
        return None
    before: Steps | None = steps
    while before is not None and isinstance(before.last, Affine):
        before = before.earlier
    if before is not None and before.last == SOFTMAX and not isinstance(step, Affine):
        return None
    return Steps(step, steps)


def in_order(steps: Steps | None) -> list[Step]:
    backwards = []
    while steps is not None:
        backwards.append(steps.last)
        steps = steps.earlier
    return backwards[::-1]


def lower(y: Sum) -> Steps | None:
    """The steps by which a chain computes y, if one does."""
    if len(y.terms) == 1:
        ((term, coefficient),) = y.terms.items()
        if term.width == y.width:
            return then(term.steps, Affine(coefficient, y.offset))
    for z in arguments(y):
        if (mix := expand(y, z)) and (found := _as_activation(mix)):
            scale, function = found
            return then(then(lower(z), function), Affine(scale, mix.get("one", 0)))
    return _as_one_matrix(y)


def _as_activation(mix: Mix) -> tuple[Array, Activation] | None:
    """(c, f) such that the mix is c f(z) and a constant."""
    functions = mix.keys() - {"one"}
    if functions == {"z"}:
        return mix["z"], "identity"
    for other, kind in (("z", LeakyReLU), ("elu", ELU)):
        if other in functions and functions <= {other, "relu"}:
            # Both are c z above 0, and differ from relu by a c times `other` below it.
            c = cancelling(mix[other], mix.get("relu", 0))
            a = uniform(mix[other][c != 0] / c[c != 0])
            return (c, kind(a)) if a is not None and equal(mix[other], a * c) else None
    if len(functions) == 1 and (function := activation(name := functions.pop())):
        return mix[name], function
    return None


def _shift_of_input(y: Sum) -> Affine | None:
    """If y is the input, shifted and scaled, the step that must stay out of the weights."""
    term = y.only("input")
    if term is None or term.width != y.width or not y.offset.any():
        return None
    mul = y.terms[term]
    return Affine(np.where(mul != 0, mul, 1), y.offset)


def _as_one_matrix(y: Sum) -> Steps | None:
    """For branches that are all linear in one same term, such as x W1 + x W2 or [1 - p, p].

    The sum is pulled back through one linear term at a time, as a gradient would be.
    """
    if sum(term.linear is None for term in y.terms) > 1:
        return None
    waiting: list[tuple[Term, Array]] = []
    for term, coefficient in y.terms.items():
        affordable((term.width, y.width))
        waiting.append((term, coefficient[None] if term.width == 1 else np.diag(coefficient)))
    source: Term | None = None
    w, b, scaling = 0, y.offset, None
    for _ in range(MAX_BRANCH_TERMS):
        if not waiting:
            steps = source.steps if source else None
            matrix = Linear(w, b if b.any() else None, True)
            if scaling is None:
                return then(steps, matrix)
            return then(then(steps, scaling), matrix.after(scaling))
        term, outer = waiting.pop()
        if term.linear is None or term.to is None:
            if source not in (None, term):
                return None
            source, w = term, w + outer
            continue
        affordable((term.to.width, y.width))
        inner, scaling = term.linear.w @ outer, scaling or _shift_of_input(term.to)
        b = b + term.to.offset @ inner + (0 if term.linear.b is None else term.linear.b @ outer)
        for each, coefficient in term.to.terms.items():
            part = coefficient[:, None] * inner
            waiting.append((each, part.sum(0, keepdims=True) if each.width == 1 else part))
    return None
