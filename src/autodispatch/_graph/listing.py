"""A graph as a flat list of plain data: for pickles and files, to print, and to digest."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from autodispatch._graph import node as nodes
from autodispatch._graph.graph import Footprint, Graph, Port, Result
from autodispatch._graph.loop import RESULTS, Body, Scan, body_of, variable
from autodispatch._graph.node import FLOATS, REAL, Node, ancestry, require, values_of
from autodispatch._graph.rewriting import build
from autodispatch._ir.expr import FLAG, INDEX
from autodispatch._ir.ordering import postorder

#: "nodes" has [op, arguments by their place, attributes, dtype, width] for each, in order.
#: A loop's body is among them, and the loop is in its `Scan.flat` form.
Listing = dict[str, Any]
#: Sees a node's op, arguments and stated width before it is built, and may refuse it. Of a
#: loop it sees the nodes of its body.
Admit = Callable[[str, Sequence[Node], int], None]
_MOST_LINES_SHOWN = 200


def listing_of(graph: Graph) -> Listing:
    @cache
    def flat(node: Node) -> tuple[Sequence[Node], Sequence[Any]]:
        return (
            Scan.of(body_of(node), node.args).flat()
            if node.op == "scan"
            else (node.args, node.attrs)
        )

    order = postorder((result.node for result in graph.results), lambda node: flat(node)[0])
    places = {node: place for place, node in enumerate(order)}
    return {
        "dtype": graph.dtype,
        "arguments": [[list(shape), dtype] for shape, dtype in graph.arguments],
        "parts": [[*part[:3], [*map(list, part.matrices)]] for part in graph.parts],
        "nodes": [
            [node.op, [places[arg] for arg in args], list(attrs), node.dtype, node.width]
            for node, (args, attrs) in zip(order, map(flat, order), strict=True)
        ],
        "results": [[places[node], list(shape)] for node, shape in graph.results],
    }


def graph_of(listing: Listing, admit: Admit = lambda op, args, width: None) -> Graph:
    """Every node is built by its primitive's own function, and so is checked as if traced."""
    ports = tuple(Port(tuple(shape), dtype) for shape, dtype in listing["arguments"])
    parts = tuple(Footprint(*part[:3], tuple(map(tuple, part[3]))) for part in listing["parts"])  # type: ignore[call-arg]
    built: list[Node] = []
    for op, places, attrs, dtype, width in listing["nodes"]:
        require(all(0 <= place < len(built) for place in places), "arguments come before their use")
        args = [built[place] for place in places]
        require(op in RESULTS or all(arg.op != "scan" for arg in args), "a loop is no value")
        if op == "scan":
            scan = Scan.from_flat(args, *attrs)
            admit(op, ancestry([*scan.updates, *scan.outputs]), width)
            node = scan.close()
        elif args:
            admit(op, args, width)
            node = build(op, args, attrs)
        else:
            node = _leaf(op, attrs, dtype, width, ports, parts)
        require((node.dtype, node.width) == (dtype, width), "a node has its stated dtype and width")
        built.append(node)
    results = tuple(Result(built[place], tuple(shape)) for place, shape in listing["results"])
    require(all(Port(shape).width == node.width for node, shape in results), "shapes fit results")
    graph = Graph(ports, parts, results, listing["dtype"])
    require(all(node.op != "variable" for node in graph.nodes), "variables stay in their loops")
    return graph


def _leaf(
    op: str,
    attrs: list[Any],
    dtype: str,
    width: int,
    ports: tuple[Port, ...],
    parts: tuple[Footprint, ...],
) -> Node:
    require(width > 0 and dtype in (*FLOATS, INDEX, FLAG), "leaves have a width and a dtype")
    match op, attrs:
        case "input", [int(position)] if 0 <= position < len(ports):
            return nodes.placeholder(position, ports[position].width, ports[position].dtype)
        case "weights", [int(number), int(start), bool(fixed)] if 0 <= number < len(parts):
            part = parts[number]
            member, offset = divmod(start, part.n_weights)
            is_inside = offset + width <= (part.n_weights if fixed else part.n_params)
            require(0 <= member < part.n_members and is_inside, "weights lie within their part")
            return nodes.weights(number, start, width, fixed)
        case "draw", ["normal" | "uniform" as distribution, int(place)] if place >= 0:
            require(place + width < 1 << 31, "a row has under 2^31 draws")
            return nodes.draw(distribution, place, width)
        case "literal", [str(text)]:
            value = float.fromhex(text)
            require(dtype in FLOATS or abs(value) < 2.0**63, "an integer is finite")
            require(dtype in FLOATS or value.is_integer(), "an integer is whole")
            require(dtype != FLAG or value in (0, 1), "a flag is 0 or 1")
            return nodes.literal(value, dtype)
        case "constant", [bytes(data)] if len(data) == 8 * width:
            return nodes.constant(
                np.frombuffer(data, "int64" if dtype == INDEX else "float64"), dtype
            )
        case "iota", []:
            return nodes.iota(width)
        case "variable", [int(number)]:
            return variable(number, width, dtype)
    raise ValueError(f"the graph has a leaf that is not known: {op!r:.40}")


def digest(graph: Graph) -> bytes:
    """The same in every process."""
    return hashlib.sha256(repr(listing_of(graph)).encode()).digest()


def show(graph: Graph, arguments: list[str], parts: list[str]) -> list[str]:
    """A line for each node that is no leaf, and one for the results. A loop's body is indented."""
    numbers = count()

    def block(roots: Sequence[Node], names: dict[Node, str]) -> Iterator[str]:
        for node in ancestry(roots, skip=names.__contains__):
            if not node.args and node.op != "scan":
                names[node] = _leaf_name(node, arguments, parts)
                continue
            names[node], terms = f"v{next(numbers)}", [names[arg] for arg in node.args]
            if node.op == "scan":
                yield from loop(names[node], body_of(node), terms)
                continue
            terms += [str(each) for each in node.attrs if not isinstance(each, bytes | bool)]
            op = f"{node.op}_transposed" if node.op == "dense" and node.attrs[0] else node.op
            kind = "" if node.dtype == REAL else node.dtype
            yield f"{names[node]}: {kind}[{node.width}] = {op}({', '.join(terms)})"

    def loop(name: str, body: Body, terms: list[str]) -> Iterator[str]:
        names = {each: f"v{next(numbers)}" for each in body.variables}
        bindings = ["{} = {}"] * body.n_carries
        bindings += [f"{{}} in {{}}[{start}:]" if start else "{} in {}" for start in body.starts]
        heads = [*map(str.format, bindings, names.values(), terms)]
        names |= {each: terms[i] for i, each in enumerate(body.variables) if i >= len(heads)}
        steps = f"{body.length} steps{' backwards' * body.reverse}"
        yield f"{name} = scan({', '.join([steps, *heads])}):"
        yield from (f"  {line}" for line in block(body.results, names))
        ends = [names[each] for each in body.results]
        carried, given = ", ".join(ends[: body.n_carries]), ", ".join(ends[body.n_carries :])
        yield f"  carry ({carried}), give ({given})"

    names: dict[Node, str] = {}
    lines = list(block([result.node for result in graph.results], names))
    if (n_more := len(lines) - _MOST_LINES_SHOWN) > 0:
        lines[_MOST_LINES_SHOWN:] = [f"... and {n_more:,} more"]
    return [*lines, "return " + ", ".join(names[result.node] for result in graph.results)]


def _leaf_name(node: Node, arguments: list[str], parts: list[str]) -> str:
    if node.op == "input":
        return arguments[int(node.attrs[0])]
    if node.op == "weights":
        return f"{parts[node.attrs[0]]}[{node.attrs[1]}:{node.attrs[1] + node.width}]"
    if (values := values_of(node)) is None:
        return f"{node.attrs[0] if node.attrs else node.op}({node.width})"
    return f"{values[0]:g}" if node.width == 1 else f"constants({node.width})"
