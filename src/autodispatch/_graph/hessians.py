"""The graph of a Hessian, by whichever of three schemes takes the fewest multiply-adds.

Each works out one triangle, which fills both. For n inputs and m outputs, a network's product is
made once for the value, n times for the tangents, and then:

- n (n + 1) / 2 times by forward mode twice;
- m (n + 1) times by forward mode over reverse;
- m times if each layer's own curvature is weighed by that layer's cotangent, which takes
  m n (n + 1) / 2 dot products instead (Gower and Mello's edge pushing, 2012).
"""

from functools import reduce
from operator import add

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.cotangents import vjp
from autodispatch._graph.derivatives import along, gradient
from autodispatch._graph.node import Array, Node, ancestry, constant, zeros
from autodispatch._graph.tangents import jvp

#: A dot product's multiply-add loads both its numbers, and costs about this many of a product's.
_DOT_COST = 3
#: More dot products than this take too long to compile.
_MOST_DOTS = 256


def passes(n_in: int, n_out: int) -> tuple[int, int]:
    """Those of the first two schemes."""
    return n_in * (n_in + 1) // 2, n_out * (n_in + 1)


def hessian(y: Node, x: Node) -> Node:
    """(y.width, x.width, x.width), flat."""
    n_pairs, n_reverse = passes(x.width, y.width)
    schemes = [_by_pairs(y, x, []) if n_pairs <= n_reverse else _over_reverse(y, x)]
    if cuts := _cuts(y, x):
        schemes.append(_by_pairs(y, x, cuts))
    return min(schemes, key=_cost)


def _cuts(y: Node, x: Node) -> list[Node]:
    """The products that dot products can stand in for, and would be cheaper than."""
    nodes = ancestry([y])
    cuts = [node for node in nodes if node.op == "dense" and node.width > _DOT_COST * y.width]
    n_dots = passes(x.width, y.width)[0] * y.width * (len(cuts) - 1)  # The first needs none.
    if not 0 < n_dots <= _MOST_DOTS or any(node.op == "scan" for node in nodes):
        return []
    # After an `ad.grad`, a product's tangent may be a value too, whose derivative must not stop.
    tangents = (each for unit in _units(x) for each in _tangent_products(cuts, x, unit))
    return cuts if set(nodes).isdisjoint(tangents) else []


def _units(x: Node) -> list[Node]:
    return [constant(row) for row in np.eye(x.width)]


def _tangent_products(cuts: list[Node], x: Node, direction: Node) -> list[Node]:
    return [each for each in jvp(cuts, {x: direction}) if each and each.op == "dense"]


def _cost(root: Node) -> int:
    nodes = ancestry([root])
    return sum(n.args[1].width if n.op == "dense" else n.width * bool(n.args) for n in nodes)


def _triangle(y: Node, x: Node) -> tuple[Array, Array, Array]:
    """For each entry of the Hessian: its output, and the larger and the smaller of its inputs."""
    output, *inputs = np.indices((y.width, x.width, x.width))
    return output, np.maximum(*inputs), np.minimum(*inputs)


def _over_reverse(y: Node, x: Node) -> Node:
    gradients = layout.join(*(gradient(y, x, k) for k in range(y.width)))
    columns = layout.join(*(along(gradients, x, k) for k in range(x.width)))
    output, i, j = _triangle(y, x)
    return layout.take(columns, (i * y.width + output) * x.width + j)


def _by_pairs(y: Node, x: Node, cuts: list[Node]) -> Node:
    """Forward mode twice, in which second derivatives stop at the products in `cuts`."""
    units, sources = _units(x), [cut.args[0] for cut in cuts]
    cotangents = [_cotangents(y, unit, cuts) for unit in _units(y)] if cuts else []
    pairs = []
    for row, unit in enumerate(units):
        slopes = jvp([y, *sources], {x: unit})
        ends = [slope or zeros(end.width) for slope, end in zip(slopes, [y, *sources], strict=True)]
        stops = dict.fromkeys(_tangent_products(cuts, x, unit))
        for other in units[: row + 1]:
            direct, *curvatures = jvp(ends, {**stops, x: other})
            terms = [direct or zeros(y.width)]
            for cut, curvature in zip(cuts, curvatures, strict=True):
                if curvature is not None:
                    dots = (layout.total(own[cut] * curvature) for own in cotangents)
                    terms.append(layout.join(*dots))
            pairs.append(reduce(add, terms))
    output, i, j = _triangle(y, x)
    return layout.take(layout.join(*pairs), (i * (i + 1) // 2 + j) * y.width + output)


def _cotangents(y: Node, seed: Node, cuts: list[Node]) -> dict[Node, Node]:
    """What each of these products, which are in order, passes back to its input."""
    owed, passed = vjp(y, seed, cuts).inputs, {}
    for cut in reversed(cuts):
        source, w, *_ = cut.args
        passed[cut] = layout.dense(owed.get(cut) or zeros(cut.width), w, None, not cut.attrs[0])
        for earlier, term in vjp(source, passed[cut], cuts).inputs.items():
            owed[earlier] = owed[earlier] + term if earlier in owed else term
    return passed
