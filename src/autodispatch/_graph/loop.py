"""A loop as a node, whose body is a graph of its own.

The body's only leaves are its `variable`s, weights and constants. So it captures nothing, and no
pass over the graph around it sees inside. A loop has no value itself: its `RESULTS` have.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from autodispatch._graph.layout import section
from autodispatch._graph.node import FLOATS, LEAVES, Node, ancestry, intern, require

#: Of a carry: its last value, and the one that each step began with.
OF_CARRIES = frozenset({"final", "history"})
#: Of an output: all the steps' side by side, and their sum. "each_step" is only for the terms of
#: a gradient, and stands for one term from each step.
OF_OUTPUTS = frozenset({"stacked", "summed", "each_step"})
RESULTS = OF_CARRIES | OF_OUTPUTS
#: The leaves that mean the same inside a body as outside.
GLOBALS = frozenset({"weights", "constant", "literal", "iota"})
#: The dtype of a loop itself.
LOOP = "loop"
_DEEPEST = 16


def variable(name: object, width: int, dtype: str) -> Node:
    return intern("variable", (), (name,), dtype, width)


def _with_variables(roots: Sequence[Node], variables: Mapping[Node, Node]) -> list[Node]:
    """The roots with variables in place of some nodes. That leaves nothing new to simplify."""
    new = dict(variables)
    for node in ancestry(roots, skip=variables.__contains__):
        args = tuple(new[arg] for arg in node.args)
        new[node] = intern(node.op, args, node.attrs, node.dtype, node.width)
    return [new[root] for root in roots]


class Body(NamedTuple):
    """A loop's attribute. Its arguments are one for each of the `variables`, and then `weights`.

    The variables are `n_carries` carries, then an item of each sequence, then those that all steps
    share. A sequence lies in its argument from one of `starts` on, so that a slice needs no copy.
    The `results` are the carries' next values, and then the outputs.
    """

    length: int
    reverse: bool
    n_carries: int
    starts: tuple[int, ...]
    variables: tuple[Node, ...]
    results: tuple[Node, ...]
    weights: tuple[Node, ...]
    #: With the loops inside it: how deep they nest, their nodes, and the most steps of any body.
    depth: int
    n_nodes: int
    n_steps: int


def body_of(loop: Node) -> Body:
    return loop.attrs[0]  # type: ignore[no-any-return]


@dataclass
class Scan:
    """A loop taken apart. Each dict gives the value outside the body for a variable inside it.

    Step t has the t-th item of each sequence, and its outputs go t-th too, even in `reverse`.
    """

    length: int
    reverse: bool = False
    carries: dict[Node, Node] = field(default_factory=dict)
    sequences: dict[Node, Node] = field(default_factory=dict)
    shared: dict[Node, Node] = field(default_factory=dict)
    updates: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)

    @staticmethod
    def of(body: Body, args: Sequence[Node]) -> Scan:
        bound = list(zip(body.variables, args, strict=False))
        n, stop = body.n_carries, body.n_carries + len(body.starts)
        sequences = {
            item: stretch(whole, start, body.length * item.width)
            for (item, whole), start in zip(bound[n:stop], body.starts, strict=True)
        }
        ends = list(body.results[:n]), list(body.results[n:])
        return Scan(
            body.length, body.reverse, dict(bound[:n]), sequences, dict(bound[stop:]), *ends
        )

    def flat(self) -> tuple[list[Node], list[int]]:
        """As the nodes that it links to, inside and out, and the numbers that part those."""
        groups = self.carries, self.sequences, self.shared
        sequences = {item: section(*_span(xs), xs.width) for item, xs in self.sequences.items()}
        bound = self.carries | sequences | self.shared
        links = [*bound.values(), *bound, *self.updates, *self.outputs]
        return links, [self.length, self.reverse, *map(len, groups)]

    @staticmethod
    def from_flat(links: Sequence[Node], length: int, reverse: bool, *counts: int) -> Scan:
        n_bound, n_carries = sum(counts), counts[0]
        require(min(counts) >= 0 and len(links) >= 2 * n_bound + n_carries, "a loop is whole")
        pairs = list(zip(links[n_bound : 2 * n_bound], links, strict=False))
        carries, sequences, shared = (
            dict(pairs[a:b]) for a, b in pairwise([0, *accumulate(counts)])
        )
        ends = list(links[2 * n_bound :])
        return Scan(length, reverse, carries, sequences, shared, ends[:n_carries], ends[n_carries:])

    def output(self, node: Node) -> int:
        """Its number among the outputs, which it joins if it is new."""
        if node not in self.outputs:
            self.outputs.append(node)
        return self.outputs.index(node)

    def replace(self, variables: Mapping[Node, Node]) -> None:
        """Put variables in place of some of the body's nodes."""
        self.updates = _with_variables(self.updates, variables)
        self.outputs = _with_variables(self.outputs, variables)

    def close(self) -> Node:
        """The node. It numbers the variables, so that equal loops are one, and drops the unused."""
        nodes = dict.fromkeys(ancestry([*self.updates, *self.outputs]))
        self._check(list(nodes))
        spans = {item: _span(whole) for item, whole in self.sequences.items() if item in nodes}
        bound = self.carries | {item: whole for item, (whole, _) in spans.items()}
        bound |= {each: value for each, value in self.shared.items() if each in nodes}
        new = {each: variable(i, each.width, each.dtype) for i, each in enumerate(bound)}
        nested = [body_of(node) for node in nodes if node.op == "scan"]
        body = Body(
            self.length,
            self.reverse,
            len(self.carries),
            starts=tuple(start for _, start in spans.values()),
            variables=tuple(new[each] for each in bound),
            results=tuple(_with_variables([*self.updates, *self.outputs], new)),
            weights=tuple(node for node in nodes if node.op == "weights"),
            depth=1 + max((each.depth for each in nested), default=0),
            n_nodes=len(nodes) + sum(each.n_nodes for each in nested),
            n_steps=self.length * max((each.n_steps for each in nested), default=1),
        )
        require(body.depth <= _DEEPEST, f"loops nest at most {_DEEPEST} deep")
        return intern("scan", (*bound.values(), *body.weights), (body,), LOOP, 1)

    def _check(self, nodes: list[Node]) -> None:
        require(0 < self.length < 1 << 62, "a loop has steps")
        bound = self.carries | self.sequences | self.shared
        n_variables = len(self.carries) + len(self.sequences) + len(self.shared)
        is_distinct = len(bound) == n_variables and all(each.op == "variable" for each in bound)
        require(is_distinct, "a loop binds each of its variables once")
        free = (node for node in nodes if node.op in LEAVES and node not in bound)
        require(all(node.op in GLOBALS for node in free), "a loop's body captures nothing")
        require(len(self.updates) == len(self.carries), "each carry has a next value")
        for each, value in (*bound.items(), *zip(self.carries, self.updates, strict=True)):
            width = each.width * (self.length if each in self.sequences else 1)
            require((value.dtype, value.width) == (each.dtype, width), "values fit a loop")


def stretch(sequence: Node, start: int, width: int) -> Node:
    """A section for a `Scan` to hold, which is not simplified.

    That would make a new leaf of some weights, which a derivative under way has no tangent for.
    """
    whole, first = _span(sequence)
    if width == whole.width:
        return whole
    return intern("section", (whole,), (first + start, width), whole.dtype, width)


def _span(sequence: Node) -> tuple[Node, int]:
    return (sequence.args[0], sequence.attrs[0]) if sequence.op == "section" else (sequence, 0)


def result_of(op: str, loop: Node, index: int) -> Node:
    """One of the `RESULTS`, for the carry or the output with this number."""
    require(loop.op == "scan", "only a loop has results")
    body = body_of(loop)
    among = body.results[: body.n_carries] if op in OF_CARRIES else body.results[body.n_carries :]
    require(0 <= index < len(among), "a loop has the result that is asked of it")
    dtype, width = among[index].dtype, among[index].width
    require(op != "summed" or dtype in FLOATS, "floats are summed")
    n_steps = body.length if op in ("history", "stacked") else 1
    return intern(op, (loop,), (index,), dtype, n_steps * width)
