"""How a graph's leaves and results meet a program's operands.

Part i is the operand `weights{i}`, and argument i is `x{i}`. No name comes from a user.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from autodispatch._graph.graph import Footprint, Graph
from autodispatch._graph.linear import Pullback, Sum
from autodispatch._graph.node import REAL, Node
from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import Expr
from autodispatch._ir.program import ROW, Operand, View
from autodispatch._programs.draws import Draws


def declare_weights(p: Builder, parts: Sequence[Footprint]) -> list[Operand]:
    widths = (part.n_members * part.n_weights for part in parts)
    return [p.vector(f"weights{i}", width, kept=True) for i, width in enumerate(widths)]


class Leaves:
    """Gives a lowering its leaves. `given` has formulas for inputs that are no operands."""

    def __init__(
        self, p: Builder, weights: Sequence[Operand], given: Mapping[int | str, Expr]
    ) -> None:
        self.p, self.weights, self.given = p, weights, dict(given)
        self.arguments: list[Operand] = []
        self.draws: Draws | None = None
        self.row: Expr = ROW

    @staticmethod
    def declared(
        p: Builder, graph: Graph, weights: Sequence[Operand], suffix: str = ""
    ) -> "Leaves":
        """With operands for the graph's arguments, and for any draws."""
        leaves = Leaves(p, weights, {})
        leaves.arguments = [
            p.rows(f"x{i}{suffix}", port.width, dtype="" if port.dtype == REAL else port.dtype)
            for i, port in enumerate(graph.arguments)
        ]
        leaves.draws = Draws(p, suffix) if graph.draws else None
        return leaves

    def __call__(self, leaf: Node) -> Expr:
        if leaf.op == "weights":
            part, start, _ = leaf.attrs
            return self.weights[int(part)].view(start, leaf.width)
        if leaf.op == "draw" and self.draws is not None:
            distribution, place = leaf.attrs
            return self.draws(distribution, place, leaf.width)
        (name,) = leaf.attrs
        if name in self.given:
            return self.given[name]
        return self.p.read(self.arguments[name], row=self.row)

    def has_windows(self, leaf: Node) -> bool:
        return leaf.op == "draw" or leaf.attrs[0] not in self.given

    def window(self, leaf: Node, start: Expr, width: int) -> Expr:
        """Part of a draw or an argument."""
        if leaf.op == "draw" and self.draws is not None:
            distribution, place = leaf.attrs
            return self.draws(distribution, start + place, width)
        return self.p.read(self.arguments[leaf.attrs[0]], width, row=self.row, column=start)


class JoinedGradient:
    """Declares the program's gradient: that of each of `parts`, one after another."""

    def __init__(self, p: Builder, parts: Mapping[int, Footprint], kept: bool = False) -> None:
        widths = [part.gradient_width for part in parts.values()]
        self.parts = parts
        self._starts = dict(zip(parts, accumulate([0, *widths]), strict=False))
        self._operand = p.gradient = p.vector("gradient", sum(widths), "write", kept=kept)

    def of(self, part: int) -> View:
        return self._operand.view(self._starts[part], self.parts[part].gradient_width)

    def span(self, part: int, start: int, width: int) -> View:
        """The gradient of some of a part's weights."""
        return self.of(part).columns(self.parts[part].gradient_start(start), width)

    def sums(self, pullback: Pullback, numbers: Sequence[int]) -> list[Sum]:
        """`numbers` says which of the program's parts each of the graph's is."""
        return [
            Sum(self.span(numbers[leaf.attrs[0]], leaf.attrs[1], leaf.width), source, delta)
            for leaf, source, delta in pullback.terms
        ]
