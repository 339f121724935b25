"""Forward-mode derivatives: the one place where each primitive's derivative is written.

A tangent of None is zero, and builds nothing.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.node import (
    FLOATS,
    Node,
    ancestry,
    broadcast,
    cast,
    equal,
    gated,
    is_number,
    where,
    zeros,
)
from autodispatch._graph.pointwise import POINTWISE
from autodispatch._graph.rewriting import build
from autodispatch._graph.scan.derivatives import TangentLoop
from autodispatch._graph.scan.tapes import with_tapes

Tangent = Node | None

#: Each is linear in all its arguments together.
_LINEAR = frozenset({"negative", "cast", "broadcast", "section", "join", "sum"})


def jvp(roots: Sequence[Node], seeds: Mapping[Node, Tangent]) -> list[Tangent]:
    """The roots' tangents, given those of some leaves, or of any other nodes."""
    tangents, roots = dict(seeds), with_tapes(roots)
    loops: dict[Node, TangentLoop] = {}
    for node in ancestry(roots, skip=seeds.__contains__):
        given = [tangents.get(arg) for arg in node.args]
        if node.op == "scan" and any(given):
            loops[node] = TangentLoop(node, given, jvp)
        elif node.args and node.args[0] in loops:
            if tangent := loops[node.args[0]].tangent_of(node):
                tangents[node] = tangent
        elif node.dtype in FLOATS and any(given):
            tangent = _rule(node, given)
            if tangent is not None and not is_number(tangent, 0):
                tangents[node] = broadcast(tangent, node.width)
    return [tangents.get(root) for root in roots]


def _sum(terms: Iterable[Tangent]) -> Tangent:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _rule(y: Node, tangents: list[Tangent]) -> Tangent:
    args = y.args
    if y.op in _LINEAR or (y.op == "gather" and y.attrs[2] == "sum"):
        filled = [t or zeros(arg.width, arg.dtype) for arg, t in zip(args, tangents, strict=True)]
        return build(y.op, filled, y.attrs)
    match y.op, args, tangents:
        case "add", _, _:
            return _sum(tangents)
        case "subtract", _, (da, db):
            return da - db if da and db else da or (db and -db)
        case "multiply", (a, b), (da, db):
            return _sum([da and da * b, db and a * db])
        case "divide", (_, b), (da, db):
            return _sum([da and da / b, db and db * (-y / b)])
        case "where", (condition, _, _), (_, da, db):
            return where(condition, da or 0, db or 0)
        case "max" | "gather", (x,), (Node() as dx,):
            return _of_maximum(y, x, dx)
        case "dense", (x, w, *_), (dx, dw, *db):
            (transposed,) = y.attrs
            pairs = (dx, w), (x, dw)
            return _sum(
                [*(a and b and layout.dense(a, b, None, transposed) for a, b in pairs), *db]
            )
    function = POINTWISE[y.op]
    return _sum(
        gated(slope, tangent) if function.gates and isinstance(slope, Node) else slope * tangent
        for slope, tangent in zip(function.slopes(y, *args), tangents, strict=True)
        if slope is not None and tangent is not None
    )


def _of_maximum(y: Node, x: Node, dx: Node) -> Node:
    """The mean tangent of the entries that tie for the maximum."""
    table = np.arange(x.width)[None] if y.op == "max" else layout.table_of(y)
    groups = np.arange(table.size).reshape(table.shape)
    owners = groups // table.shape[1]
    hits = cast(equal(layout.take(x, table), layout.take(y, owners)), x.dtype)
    shares = hits / layout.take(layout.reduce(hits, groups, "sum"), owners)
    return layout.reduce(gated(shares, layout.take(dx, table)), groups, "sum")
