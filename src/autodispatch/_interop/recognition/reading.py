"""A graph's nodes as sums, and so the steps of the chain that it is."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.node import FLOATS, Node, ancestry, apply
from autodispatch._interop.assembly import Linear, Step
from autodispatch._interop.batched.recording import Recording
from autodispatch._interop.recognition import algebra
from autodispatch._interop.recognition.lowering import in_order, lower
from autodispatch._interop.recognition.sums import NoChain, Sum
from autodispatch._ir.expr import FLAG
from autodispatch._programs.activations import SOFTMAX, before
from autodispatch._routes.places import Array

_EXTREMES = "maximum", "minimum", "clip"


def steps_of(result: Node, recording: Recording) -> list[Step] | None:
    """The steps by which a chain computes a node from its one input, if a chain does.

    A bound is a fixed `Clip`, unless only as a relu does it combine with the rest, as it does in
    z - min(z, 1).
    """
    has_bounds = any(node.op in (*_EXTREMES, "where") for node in ancestry([result]))
    for has_clips in (True, False)[: 1 + has_bounds]:
        with suppress(ValueError):
            if steps := lower(_Reading(recording, has_clips).read(result)):
                return in_order(steps)
    return None


def _not(p: Sum) -> Sum:
    return p.constant(1) - p


def _less(strict: bool, p: Sum, q: Sum) -> Sum:
    if not p.terms and not q.terms:
        return p.constant((np.less if strict else np.less_equal)(p.offset, q.offset))
    if q.terms:
        return algebra.apply("above" if strict else "from", q - p)
    return _not(algebra.apply("from" if strict else "above", p - q))


def _with_constant(function: str, z: Sum, a: Sum) -> Sum:
    if a.terms or np.ptp(a.offset):
        raise NoChain
    return algebra.apply(function, z, float(a.offset[0]))


_ELEMENTWISE: dict[str, Callable[..., Sum]] = {
    **{
        name: partial(algebra.apply, name)
        for name in ("relu", "tanh", "sigmoid", "softplus", "silu", "gelu", "sin", "exp")
    },
    **{name: partial(_with_constant, name) for name in ("leaky_relu", "elu")},
    **dict.fromkeys(("cast", "stop_gradient"), lambda z: z),
    "absolute": lambda z: algebra.apply("leaky_relu", z, -1.0),
    "add": algebra.plus,
    "clip": lambda z, low, high: algebra.minimum(algebra.maximum(z, low), high),
    "cos": lambda z: algebra.apply("sin", z + z.constant(math.pi / 2)),
    "divide": lambda p, q: algebra.multiply(p, algebra.reciprocal(q)),
    "equal": algebra.same,
    "erf": algebra.erf,
    "erfc": lambda z: _not(algebra.erf(z)),
    "less": partial(_less, True),
    "less_equal": partial(_less, False),
    "log": algebra.log,
    "logical_not": _not,
    "maximum": algebra.maximum,
    "minimum": algebra.minimum,
    "multiply": algebra.multiply,
    "negative": operator.neg,
    "subtract": operator.sub,
    "where": algebra.where,
}


def _logits(node: Node) -> Node | None:
    """Of a softmax, or of the exponential of its logarithm."""
    if node.op == "exp" and node.args[0].op == "subtract":
        z = node.args[0].args[0]
        return z if node.args[0] is z - apply("log", layout.total(apply("exp", z))) else None
    return before(SOFTMAX, node)


def _origin(node: Node) -> tuple[Node, Array] | None:
    """The one node from which a node only picks, and the positions that it picks."""
    if node.op == "section":
        return node.args[0], node.attrs[0] + np.arange(node.width)
    if node.op == "gather" and node.attrs[1] == 1:
        return node.args[0], layout.table_of(node)[:, 0]
    if node.op == "broadcast":
        source, positions = _origin(node.args[0]) or (node.args[0], np.zeros(1, int))
        return source, positions.repeat(node.width)
    if node.op == "join":
        pieces = [_origin(piece) or (piece, np.arange(piece.width)) for piece in node.args]
        if len({source for source, _ in pieces}) == 1:
            return pieces[0][0], np.concatenate([positions for _, positions in pieces])
    return None


def _as_extreme(node: Node) -> tuple[str, tuple[Node, ...]]:
    """Its operation and arguments, with where(a < b, a, b) as minimum(a, b)."""
    if node.op == "where" and node.args[0].op in ("less", "less_equal"):
        compared, branches = node.args[0].args, node.args[1:]
        if branches in (compared, compared[::-1]):
            return "minimum" if branches == compared else "maximum", branches
    return node.op, node.args


class _Reading:
    def __init__(self, recording: Recording, has_clips: bool) -> None:
        self._recording, self._has_clips = recording, has_clips
        self._sums: dict[Node, Sum] = {}

    def read(self, result: Node) -> Sum:
        """A node that is no sum matters only if a later one asks for it."""
        for node in ancestry([result]):
            if (values := self._recording.values_of(node)) is not None:
                self._sums[node] = Sum({}, values.astype(np.float64))
                continue
            with suppress(NoChain):
                y = self._sum(node)
                self._recording.budget.spend(sum(t.linear.w.size for t in y.terms if t.linear))
                if all(np.isfinite(each).all() for each in (y.offset, *y.terms.values())):
                    self._sums[node] = y
        return self._known(result)

    def _known(self, node: Node) -> Sum:
        if node not in self._sums:
            raise NoChain
        return self._sums[node]

    def _sum(self, node: Node) -> Sum:
        if (logits := _logits(node)) is not None:
            return algebra.softmax(self._known(logits))
        if origin := _origin(node):
            if origin[1].min() == layout.ABSENT:
                raise NoChain
            return algebra.take(self._known(origin[0]), origin[1])
        args = [*map(self._known, node.args)]
        match node.op:
            case "input":
                return algebra.features(node.width)
            case "dense" if not args[1].terms and not node.attrs[0]:
                return algebra.linear(args[0], Linear(args[1].offset.reshape(-1, node.width)))
            case "join" if not any(each.terms for each in args):
                return Sum({}, np.concatenate([each.offset for each in args]))
            case "join" if all(each.terms for each in args):
                return algebra.side_by_side(args)
            case "sum":
                return _total(args[0], 1.0)
            case "multiply" | "divide" if self._is_mean(node):
                summed = node.args[0].args[0]
                return _total(self._known(summed), 1 / summed.width)
            case "max":
                return algebra.row_maximum(args[0])
            case "cast" if node.dtype not in FLOATS and node.args[0].dtype != FLAG:
                raise NoChain
        return self._elementwise(node)

    def _is_mean(self, node: Node) -> bool:
        total, factor = node.args[0], self._recording.values_of(node.args[1])
        if total.op != "sum" or factor is None or node.width > 1:
            return False
        count = total.args[0].width
        return bool(factor == (count if node.op == "divide" else 1 / count))

    def _elementwise(self, node: Node) -> Sum:
        if node.op not in _ELEMENTWISE:
            raise NoChain
        op, operands = _as_extreme(node)
        if self._has_clips and op in _EXTREMES:
            z, *bounds = self._widened(operands, node.width)
            if op != "clip" and not z.terms:
                z, bounds = bounds[0], [z]
            if not any(bound.terms for bound in bounds):
                none = np.full(node.width, np.inf)
                low = -none if op == "minimum" else bounds[0].offset
                return algebra.clip(z, low, none if op == "maximum" else bounds[-1].offset)
        return _ELEMENTWISE[node.op](*self._widened(node.args, node.width))

    def _widened(self, nodes: tuple[Node, ...], width: int) -> list[Sum]:
        sums = {node: self._known(node) for node in nodes}
        spread = np.zeros(width, int)
        sums = {n: y if y.width == width else algebra.take(y, spread) for n, y in sums.items()}
        return [sums[node] for node in nodes]


def _total(x: Sum, weight: float) -> Sum:
    return algebra.linear(x, Linear(np.full((x.width, 1), weight), incidental=True))
