"""The trace of a model that is being imported: its weights, its batch, and what it has cost."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autodispatch._dispatch.settings import defining
from autodispatch._graph.graph import Footprint
from autodispatch._graph.node import Node, values_of, weights
from autodispatch._graph.trace import Trace, current_trace
from autodispatch._interop import limits
from autodispatch._routes.places import Array


class Weight(NamedTuple):
    """A trained tensor. It stands among the trace's parts until it is known which will hold it."""

    values: Array
    is_frozen: bool


class Norm(NamedTuple):
    """A layer normalisation of all of x."""

    x: Node
    gain: Node
    bias: Node
    eps: float


@dataclass
class Budget:
    """One file's, over every attempt to read it."""

    n_values: int = 0
    n_nodes: int = 0

    def spend(self, n_values: int = 0, n_nodes: int = 0) -> None:
        self.n_values += n_values
        self.n_nodes += n_nodes
        limits.at_most(self.n_values, limits.MAX_TOTAL_VALUES, "values to compute in all")
        limits.at_most(self.n_nodes, limits.MAX_NODES, "nodes to run")


@dataclass(eq=False)
class Recording(Trace):
    budget: Budget = field(default_factory=Budget)
    #: The prime length that stands in for any, for each free axis of the inputs.
    stand_ins: tuple[int, ...] = ()
    #: Whether it is of use only if it is a chain.
    is_for_chain: bool = False
    #: By their results.
    norms: dict[Node, Norm] = field(default_factory=dict)
    #: Weights and cells by where their values lie, so that what the model shares stays shared.
    made: dict[Hashable, Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = current_trace.set(self)
        try:
            with defining(), np.errstate(all="ignore"):
                yield
        finally:
            current_trace.reset(token)

    def leaf(self, values: Array, is_frozen: bool = False) -> Node:
        """The node of a trained tensor."""
        if (key := place_of(values)) not in self.made:
            self.check(values)
            self.made[key] = weights(len(self.parts), 0, values.size)
            self.parts.append(Weight(values, is_frozen))
            self.footprints.append(Footprint(values.size, values.size))
        return self.made[key]  # type: ignore[no-any-return]

    def check_may_be_function(self) -> None:
        """For what no chain does."""
        if self.is_for_chain:
            raise ValueError("it is no chain")

    def check(self, values: Array) -> None:
        self.budget.spend(values.size)
        if not np.isfinite(values.astype(self.dtype, copy=False)).all():
            raise ValueError(f"some of its weights are not finite in {self.dtype}")

    def weight_of(self, node: Node) -> Weight | None:
        """The trained tensor of which the node is all or a span."""
        part = self.parts[node.attrs[0]] if node.op == "weights" else None
        return part if isinstance(part, Weight) else None

    def values_of(self, node: Node) -> Array | None:
        """A node's numbers, if it is a constant or trained."""
        if (weight := self.weight_of(node)) is None:
            return values_of(node)
        return weight.values.ravel()[node.attrs[1] : node.attrs[1] + node.width]


def place_of(values: Array) -> Hashable:
    """The same for two arrays only if they are one view. Whoever keeps it must keep the array."""
    return values.__array_interface__["data"][0], values.shape, values.strides


def recording() -> Recording:
    if not isinstance(trace := current_trace.get(), Recording):
        raise RuntimeError("no model is being imported")
    return trace
