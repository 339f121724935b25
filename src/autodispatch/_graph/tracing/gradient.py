"""Derivatives by a function's arguments, inside the function."""

from typing import Any

from autodispatch._graph.derivatives import (
    KINK_WARNING,
    Partials,
    by_forward,
    by_reverse,
    passes_through,
)
from autodispatch._graph.node import REAL, ancestry
from autodispatch._graph.trace import current_trace, refusal
from autodispatch._graph.tracing.traced import Traced, real


def grad(y: Any, x: Any) -> Any:
    """dy/dx, of shape (*y.shape, *x.shape), for an argument `x` or an element or slice of one.

    It nests to any order, and only the entries that are used are computed.
    """
    if (trace := current_trace.get()) is None:
        raise refusal(
            "ad.grad works only while a function is traced; call the function itself, or use "
            "its jacobian or hessian"
        )
    argument, positions = x.origin if isinstance(x, Traced) else (None, None)
    if argument is None or positions is None or (argument.op, argument.dtype) != ("input", REAL):
        raise refusal(
            "ad.grad differentiates by a float argument of the function, or by an element or slice "
            "of one; pass that, and not a value worked out from it"
        )
    y = real(y)
    if trace.loops and any(node.op == "variable" for node in ancestry([y.node])):
        raise refusal(
            "ad.grad cannot see how a scan's carry and x depend on an argument; take it after the "
            "scan, or in an ad.function of its own that the body calls"
        )
    # The slope of a relu shows that y is a derivative already.
    if KINK_WARNING not in trace.warnings and passes_through(y.node, argument, ("step", "leak")):
        trace.warnings.append(KINK_WARNING)
    trace.partials = trace.partials or Partials()
    if y.size < positions.size and not trace.forward_only:
        trace.used_reverse = True
        matrix = by_reverse(y.node, argument, positions.ravel())
    else:
        matrix = by_forward(y.node, argument, positions.ravel(), trace.partials)
    return Traced(matrix, (*y.shape, *x.shape))
