"""The right-hand side of an ODE, and its VJP, written into the solver's program where asked."""

from collections.abc import Mapping

from autodispatch._graph import layout
from autodispatch._graph.cotangents import vjp
from autodispatch._graph.graph import Graph, Port, Result
from autodispatch._graph.lowering import Lowering
from autodispatch._graph.node import REAL, cast, placeholder, zeros
from autodispatch._ir.builder import Builder
from autodispatch._ir.expr import WIDE, Expr
from autodispatch._ir.program import Tile
from autodispatch._programs.chains import Passage
from autodispatch._programs.operands import JoinedGradient, Leaves, declare_weights
from autodispatch._programs.structure import Structure

#: Formulas for a right-hand side's arguments, by their position.
Point = Mapping[int | str, Expr]


def chain_dynamics(structure: Structure, time_input: bool) -> Graph:
    """(u, [inputs], [t]) -> slope. Inputs and time stay float64 until they have been scaled."""
    n_state = structure.n_out
    widths = filter(None, (structure.n_in - n_state - time_input, int(time_input)))
    ports = Port((n_state,)), *(Port((width,), WIDE) for width in widths)
    pieces = [placeholder(i, port.width, port.dtype) for i, port in enumerate(ports)]
    x, exact = (layout.join(*(cast(each, dtype) for each in pieces)) for dtype in (REAL, WIDE))
    slope = Passage(structure)(x, exact if structure.scales_input and pieces[1:] else None)
    return Graph(ports, (structure.footprint,), (Result(slope, (n_state,)),), structure.dtype)


class Dynamics:
    """Declares the weights of a graph whose first argument is the state."""

    def __init__(self, p: Builder, graph: Graph) -> None:
        self.p, self.graph, self.weights = p, graph, declare_weights(p, graph.parts)
        self._slope, self._state = graph.results[0].node, graph.inputs[0]

    def slope(self, point: Point) -> Tile:
        return Lowering(self.p, Leaves(self.p, self.weights, point), [self._slope]).write()[0]

    def pullback(self, point: Point, bar: Tile, gradient: JoinedGradient | None = None) -> Lowering:
        """What gives the state's cotangent, from the slope's in `bar`, and adds to any gradient."""
        numbers = () if gradient is None else tuple(gradient.parts)
        seed = placeholder("bar", bar.width)
        pulled = vjp(self._slope, seed, [self._state, *self.graph.trainable(numbers)])
        sums = [] if gradient is None else gradient.sums(pulled, range(len(self.weights)))
        leaves = Leaves(self.p, self.weights, {**point, "bar": bar})
        state_bar = pulled.inputs.get(self._state) or zeros(bar.width)
        return Lowering(self.p, leaves, [state_bar], sums, varying=seed)
