"""A function of one row: its arguments, the parts whose weights it reads, and its results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from autodispatch._graph.node import REAL, Node, ancestry, placeholder

Shape = tuple[int, ...]


class Port(NamedTuple):
    """An argument's shape for one row, and its dtype."""

    shape: Shape
    dtype: str = REAL

    @property
    def width(self) -> int:
        return prod(self.shape)


class Result(NamedTuple):
    node: Node
    shape: Shape


class Footprint(NamedTuple):
    """A part's vector: for each member, `n_params` that train and then constants, to `n_weights`.

    `matrices` are the (start, size) of a network's W, which is what a penalty applies to.
    `frozen` are those of the parameters that are not trained just now, in order.
    """

    n_params: int
    n_weights: int
    n_members: int = 1
    matrices: tuple[tuple[int, int], ...] = ()
    frozen: tuple[tuple[int, int], ...] = ()

    @property
    def trained(self) -> list[tuple[int, int]]:
        """The (start, size) of each stretch of a member's parameters that is not frozen."""
        starts = [0, *(start + size for start, size in self.frozen)]
        stops = [*(start for start, _ in self.frozen), self.n_params]
        return [(low, high - low) for low, high in zip(starts, stops, strict=True) if low < high]

    def is_frozen(self, start: int) -> bool:
        return any(0 <= start % self.n_weights - first < size for first, size in self.frozen)

    @property
    def gradient_width(self) -> int:
        return self.n_members * self.n_params

    def gradient_start(self, start: int) -> int:
        """Where the weight at `start` has its gradient, which leaves out the constants."""
        member, offset = divmod(start, self.n_weights)
        return member * self.n_params + offset


@dataclass(frozen=True)
class Graph:
    """Argument i is `placeholder(i)`, and a `weights` leaf names its part by position."""

    arguments: tuple[Port, ...]
    parts: tuple[Footprint, ...]
    results: tuple[Result, ...]
    dtype: str

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.results)

    @cached_property
    def inputs(self) -> list[Node]:
        return [placeholder(i, port.width, port.dtype) for i, port in enumerate(self.arguments)]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry(result.node for result in self.results)

    @cached_property
    def draws(self) -> int:
        """How many places for random numbers a row has."""
        return max((n.attrs[1] + n.width for n in self.nodes if n.op == "draw"), default=0)

    @cached_property
    def bounds(self) -> dict[int, int]:
        """For each argument that is used as an index, the shortest axis that it indexes."""
        found: dict[int, int] = {}
        for node in self.nodes:
            if node.op == "index_guard" and node.args[0].op == "input":
                (position,), (length,) = node.args[0].attrs, node.attrs
                found[position] = min(found.get(position, length), length)
        return found

    def with_parts(self, parts: Iterable[Footprint]) -> Graph:
        """The same, for its parts with other spans frozen."""
        given = tuple(parts)
        return self if given == self.parts else replace(self, parts=given)

    def trainable(self, parts: tuple[int, ...]) -> list[Node]:
        """The weights of those parts that a gradient may reach."""
        leaves = ((node, *node.attrs) for node in self.nodes if node.op == "weights")
        return [
            leaf
            for leaf, part, start, is_fixed in leaves
            if part in parts and not is_fixed and not self.parts[part].is_frozen(start)
        ]
