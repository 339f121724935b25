"""Reverse-mode derivatives, as the transpose of the linear graph that forward mode builds.

Frostig and others, "Decomposing reverse-mode automatic differentiation" (2021).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from autodispatch._graph import layout
from autodispatch._graph.graph import Graph
from autodispatch._graph.linear import Pullback, Term, WeightTerm
from autodispatch._graph.loop import RESULTS
from autodispatch._graph.node import (
    Node,
    ancestry,
    broadcast,
    cast,
    gated,
    placeholder,
    where,
)
from autodispatch._graph.scan.derivatives import transpose_loop
from autodispatch._graph.tangents import jvp


def vjp(root: Node, seed: Node, leaves: Sequence[Node]) -> Pullback:
    """Pull `seed`, the cotangent of `root`, back to some inputs and weights."""
    tangents = {
        leaf: placeholder(f"tangent {i}", leaf.width, leaf.dtype) for i, leaf in enumerate(leaves)
    }
    (tangent,) = jvp([root], tangents)
    seeds = [] if tangent is None else [(tangent, Term(0, broadcast(seed, root.width), False))]
    return _pull_back(seeds, {stand_in: leaf for leaf, stand_in in tangents.items()})


def _pull_back(seeds: Sequence[tuple[Node, Term]], origins: Mapping[Node, Node]) -> Pullback:
    """Through a graph that is linear in some tangents, which `origins` gives the leaves of."""
    result = Pullback({}, [], set())
    linear: dict[Node, None] = {}
    for node in ancestry(root for root, _ in seeds):
        if node in origins or any(arg in linear for arg in node.args):
            linear[node] = None
    owed: dict[Node, list[Term]] = defaultdict(list)
    for root, term in seeds:
        owed[root].append(term)
    of_loops: dict[Node, dict[Node, Term]] = defaultdict(dict)
    for node in reversed(linear):
        is_linear = [arg in linear for arg in node.args]
        if node in of_loops:
            debts, sums = transpose_loop(node, of_loops[node], is_linear, origins, _pull_back)
            result.terms.extend(sums)
            for arg, term in debts:
                owed[arg].append(term)
        if not (terms := owed.pop(node, None)):
            continue
        cotangent = layout.sum_of_sections(node.width, [term[:2] for term in terms])
        masked = any(term.masked for term in terms)
        if (leaf := origins.get(node)) is not None:
            if leaf.op == "weights":
                result.terms.append(WeightTerm(leaf, None, cotangent))
            else:
                result.inputs[leaf] = cotangent
                result.masked.update([leaf] * masked)
        elif node.op in RESULTS:
            of_loops[node.args[0]][node] = Term(0, cotangent, masked)
        elif node.op == "dense" and node.args[1] in origins:
            x, w = node.args
            ends = (cotangent, x) if node.attrs[0] else (x, cotangent)
            result.terms.append(WeightTerm(origins[w], *ends))
        else:
            for arg, term in _transpose(node, cotangent, masked, is_linear):
                if arg in linear:
                    owed[arg].append(term)
    return result


def _transpose(
    node: Node, bar: Node, masked: bool, is_linear: list[bool]
) -> Iterator[tuple[Node, Term]]:
    """What each argument of a linear node is owed of its cotangent `bar`."""
    args, x = node.args, node.args[is_linear.index(True)]

    def owe(arg: Node, value: Node, masks: bool = False) -> tuple[Node, Term]:
        fitted = layout.total(value) if arg.width == 1 else broadcast(value, arg.width)
        return arg, Term(0, fitted, masked or masks)

    def scaled(factor: Node) -> Node:
        return gated(bar, factor) if masked else bar * factor

    match node.op:
        case "add" | "broadcast" | "sum":
            yield from (owe(arg, bar) for arg in args)
        case "subtract":
            yield from (owe(args[0], bar), owe(args[1], -bar))
        case "negative":
            yield owe(x, -bar)
        case "cast":
            yield owe(x, cast(bar, x.dtype))
        case "multiply":
            yield owe(x, scaled(args[is_linear[0]]))
        case "divide":
            yield owe(x, scaled(1 / args[1]) if masked else bar / args[1])
        case "gated":
            yield owe(x, gated(bar, args[is_linear[0]]), masks=True)
        case "where":
            yield owe(args[1], where(args[0], bar, 0), masks=True)
            yield owe(args[2], where(args[0], 0, bar), masks=True)
        case "section":
            yield x, Term(node.attrs[0], bar, masked)
        case "join":
            for piece, stop in zip(args, accumulate(each.width for each in args), strict=True):
                yield owe(piece, layout.section(bar, stop - piece.width, piece.width))
        case "gather":
            inverse = layout.inverse_table(layout.table_of(node), x.width)
            yield owe(x, layout.reduce(bar, inverse, "sum"))
        case "dense":
            yield x, Term(0, layout.dense(bar, args[1], None, not node.attrs[0]), False)
        case _:
            raise TypeError(f"{node.op} is not linear, but a derivative's rule made it so")


@lru_cache(maxsize=512)
def reached_parts(graph: Graph) -> frozenset[int]:
    """Those that the gradient of the first result reaches, whatever is frozen."""
    graph = graph.with_parts(part._replace(frozen=()) for part in graph.parts)
    y, leaves = graph.results[0].node, graph.trainable(tuple(range(len(graph.parts))))
    return frozenset(term.weights.attrs[0] for term in vjp(y, placeholder("seed", 1), leaves).terms)
