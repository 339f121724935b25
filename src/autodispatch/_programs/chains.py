"""A chain as a graph: h = activation(h W + b) through its layers, between any `Scale`s."""

from functools import lru_cache

from autodispatch._graph import layout
from autodispatch._graph.graph import Graph, Port, Result
from autodispatch._graph.node import (
    REAL,
    Node,
    apply,
    cast,
    differentiated_as,
    placeholder,
    weights,
    where,
)
from autodispatch._graph.pointwise import minimum
from autodispatch._ir.expr import INDEX, WIDE
from autodispatch._programs.activations import SOFTMAX, softmax
from autodispatch._programs.structure import Structure

#: The largest float64 that is also an int64.
_LARGEST_INDEX = 2.0**63 - 1024


@lru_cache(maxsize=512)
def chain_graph(structure: Structure, x_dtype: str = REAL) -> Graph:
    """`x_dtype` may be float64 or int64, which a leading `Scale` meets unrounded."""
    x, exact = (placeholder(0, structure.n_in, dtype) for dtype in (REAL, x_dtype))
    result = Result(Passage(structure)(x, exact), (structure.n_out,))
    port = Port((structure.n_in,), x_dtype)
    return Graph((port,), (structure.footprint,), (result,), structure.dtype)


class Passage:
    """The way through a chain, or one member of an ensemble, that is part number `part`."""

    def __init__(self, structure: Structure, part: int = 0, member: int = 0) -> None:
        self.structure, self.part, self.origin = structure, part, member * structure.n_weights

    def __call__(self, x: Node, exact: Node | None = None) -> Node:
        """The output. If `exact` is given its values are used, and x only takes derivatives."""
        structure = self.structure
        h = self._scaled(x, exact or x)
        for index, (layer, matrix) in enumerate(
            zip(structure.layers, structure.matrices, strict=True)
        ):
            w = weights(self.part, self.origin + matrix.start, matrix.size)
            b = weights(self.part, self.origin + matrix.bias_start, matrix.n_out)
            h = layout.dense(h, w, b if matrix.bias else None)
            if layer.activation == SOFTMAX:
                h = softmax(h)
            elif layer.activation != "identity":
                h = apply(layer.activation, h, *self._constants(index, 1))
        if structure.scales_output:
            mul, add = self._constants("output", structure.n_out)
            h = h * mul + add
        return h

    def _constants(self, owner: int | str, width: int) -> list[Node]:
        place = self.structure.constants.get(owner, slice(0, 0))
        starts = range(self.origin + place.start, self.origin + place.stop, width)
        return [weights(self.part, start, width, fixed=True) for start in starts]

    def _scaled(self, x: Node, exact: Node) -> Node:
        """(x - centre) mul + rest, which is rounded to the chain's dtype only afterwards."""
        if not self.structure.scales_input:
            return x if exact is x else differentiated_as(cast(exact, REAL), x)
        constants = self._constants("input", x.width)
        offset, *remainder = self._float_parts(exact)
        mul, rest, *centre = (cast(each, offset.dtype) for each in constants)
        for piece in centre:
            offset = offset - piece
        return differentiated_as(cast(sum(remainder, offset) * mul + rest, REAL), x * constants[0])

    def _float_parts(self, x: Node) -> list[Node]:
        """Floats that add up to `x`, or to `x` as a float32 if the `Scale` rounds its input."""
        if x.dtype == REAL and self.structure.dtype == "float32":
            return [x]
        rounds = self._constants("rounds", 1)[0] > 0
        near = minimum(cast(x, WIDE), _LARGEST_INDEX) if x.dtype == INDEX else cast(x, WIDE)
        parts = [where(rounds, cast(cast(near, "float32"), WIDE), near)]
        if x.dtype == INDEX:
            parts.append(where(rounds, 0, cast(x - cast(near, INDEX), WIDE)))
        return parts
