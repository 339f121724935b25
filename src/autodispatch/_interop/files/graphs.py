"""A graph in a file: the operations that it may name, and what it may cost to rebuild.

This reads each value as its own type. `listing.graph_of` then checks each node by its shape rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from autodispatch._graph.graph import Footprint, Graph
from autodispatch._graph.layout import is_stored
from autodispatch._graph.listing import Listing, graph_of, listing_of
from autodispatch._graph.loop import LOOP, body_of
from autodispatch._graph.node import FLOATS, REAL, Node, require, values_of
from autodispatch._interop import limits
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._ir.expr import FLAG, INDEX

_DTYPES = REAL, "float32", "float64", INDEX, FLAG


class _Operation(NamedTuple):
    """`describe(dtype, *attributes)` and `read(entry, dtype, width)` convert its attributes.

    It takes any of `n_args` arguments.
    """

    n_args: Sequence[int]
    describe: Callable[..., Fields] = lambda dtype: {}
    read: Callable[[Entry, str, int], list[Any]] = lambda entry, dtype, width: []


def _plain(n_args: Sequence[int], **readers: Callable[[Entry, str], Any]) -> _Operation:
    """One whose attributes are these keys, in this order."""
    return _Operation(
        n_args,
        lambda dtype, *attrs: dict(zip(readers, attrs, strict=True)),
        lambda entry, dtype, width: [read(entry, key) for key, read in readers.items()],
    )


def _one_of(*words: str) -> Callable[[Entry, str], str]:
    return partial(Entry.word, vocabulary=words)


def _stored_as(dtype: str) -> str:
    return INDEX if dtype == INDEX else "float64"


def _describe_gather(dtype: str, table: bytes, n_terms: int, reducer: str) -> Fields:
    positions = np.frombuffer(table, INDEX).reshape(-1, n_terms)
    return {"reduce": reducer, TENSORS: {"table": positions}}


def _read_gather(entry: Entry, dtype: str, width: int) -> list[Any]:
    table = entry.tensor("table", INDEX, (width, None))
    return [table.tobytes(), max(table.shape[1], 1), entry.word("reduce", ("sum", "max"))]


_ELEMENTWISE = {
    1: """negative absolute sign floor square sqrt exp expm1 log log1p sin cos tan arctan sinh cosh
        tanh erf erfc length relu step sigmoid softplus silu gelu stop_gradient logical_not""",
    2: """add subtract multiply divide maximum minimum copysign fmod mod power hypot logaddexp
        arctan2 leaky_relu leak elu gated differentiated_as less less_equal equal bitwise_and
        bitwise_or bitwise_xor""",
    3: "where clip",
}
#: Files keep these names for ever. Integer division is not among them, as it traps on zero.
OPERATIONS = {
    "input": _plain([0], argument=Entry.whole),
    "weights": _plain([0], part=Entry.whole, start=Entry.whole, fixed=Entry.flag),
    "draw": _plain([0], distribution=_one_of("normal", "uniform"), place=Entry.whole),
    "literal": _plain([0], value=Entry.text),
    "constant": _Operation(
        [0],
        lambda dtype, data: {TENSORS: {"values": np.frombuffer(data, _stored_as(dtype))}},
        lambda entry, dtype, width: [entry.tensor("values", _stored_as(dtype), [width]).tobytes()],
    ),
    "iota": _Operation([0]),
    **{op: _Operation([n]) for n, names in _ELEMENTWISE.items() for op in names.split()},
    "cast": _Operation([1], lambda dtype, to: {}, lambda entry, dtype, width: [dtype]),
    "broadcast": _Operation([1], lambda dtype, to: {}, lambda entry, dtype, width: [width]),
    "section": _Operation(
        [1],
        lambda dtype, start, width: {"start": start},
        lambda entry, dtype, width: [entry.whole("start"), width],
    ),
    "join": _Operation(range(2, limits.MAX_GRAPH_LINKS)),
    "gather": _Operation([1], _describe_gather, _read_gather),
    "sum": _Operation([1]),
    "max": _Operation([1]),
    "dense": _plain([2, 3], transposed=Entry.flag),
    "index_guard": _plain([1], length=Entry.whole),
    "scan": _plain(
        range(1, limits.MAX_GRAPH_LINKS),
        length=Entry.whole,
        reverse=Entry.flag,
        carries=Entry.whole,
        sequences=Entry.whole,
        shared=Entry.whole,
    ),
    "variable": _plain([0], number=Entry.whole),
    **dict.fromkeys(("final", "history", "stacked", "summed"), _plain([1], number=Entry.whole)),
}


def describe(graph: Graph) -> Fields:
    """Its owner's entry says what its dtype and its parts are."""
    return _describe_listing(listing_of(graph))


def _describe_listing(listing: Listing) -> Fields:
    return {
        "arguments": [{"shape": shape, "dtype": dtype} for shape, dtype in listing["arguments"]],
        "nodes": [_describe_node(*node) for node in listing["nodes"]],
        "results": [{"node": place, "shape": shape} for place, shape in listing["results"]],
    }


def _describe_node(op: str, places: list[int], attrs: list[Any], dtype: str, width: int) -> Fields:
    if op not in OPERATIONS:
        raise ValueError(f"its graph has the operation {op!r}, which no file can hold; pickle it")
    own = OPERATIONS[op].describe(dtype, *attrs)
    return {"op": op, "of": places, "dtype": dtype, "width": width, **own}


def read(entry: Entry, parts: Sequence[Footprint], dtype: str) -> Graph:
    """Its arguments and results are those that a traced function can have."""
    graph = graph_of(_read_listing(entry, parts, dtype), partial(_admit, entry))
    require(
        all(port.dtype == REAL or port == ((), INDEX) for port in graph.arguments),
        "an argument is of reals, or is one index",
    )
    require(
        graph.results and all(node.dtype in (REAL, INDEX, FLAG) for node, _ in graph.results),
        "there are results, each of reals, indices or flags",
    )
    for loop in (node for node in graph.nodes if node.op == "scan"):
        limits.at_most(body_of(loop).n_steps, limits.MAX_LOOP_STEPS, "steps in a loop")
    return graph


def _read_listing(entry: Entry, parts: Sequence[Footprint], dtype: str) -> Listing:
    arguments, results = (
        entry.entries(key, limits.MAX_PORTS, key) for key in ("arguments", "results")
    )
    nodes = entry.entries("nodes", limits.MAX_GRAPH_NODES, "nodes")
    return {
        "dtype": dtype,
        "arguments": [[_shape(each), each.word("dtype", _DTYPES)] for each in arguments],
        "parts": parts,
        "nodes": [_read_node(each, place) for place, each in enumerate(nodes)],
        "results": [[each.whole("node", 0, len(nodes)), _shape(each)] for each in results],
    }


def _shape(entry: Entry) -> list[int]:
    shape = entry.wholes("shape", 1)
    limits.at_most(len(shape), limits.MAX_AXES, "axes in a shape")
    _spend_values(entry, int(np.prod(limits.affordable(shape))))
    return shape


def _read_node(entry: Entry, place: int) -> list[Any]:
    op = entry.word("op", OPERATIONS)
    dtype = entry.word("dtype", [LOOP] if op == "scan" else _DTYPES)
    places, width = entry.wholes("of", 0, place), entry.whole("width", 1, 2**63)
    require(len(places) in OPERATIONS[op].n_args, f"{op} has its number of arguments")
    entry.spend(len(places), limits.MAX_GRAPH_LINKS, "links between nodes")
    if op not in ("weights", "constant"):  # The file's own size bounds these.
        _spend_values(entry, *limits.affordable([width]))
    return [op, places, OPERATIONS[op].read(entry, dtype, width), dtype, width]


def _spend_values(entry: Entry, count: int) -> None:
    entry.spend(count, limits.MAX_TOTAL_VALUES, "values for each row")


def _admit(entry: Entry, op: str, args: Sequence[Node], width: int) -> None:
    """Before a node is built. Simplifying could take any time, so most is refused as not done."""
    if op == "scan":  # Loops may share a body in the file, but each is compiled with its own.
        nested = sum(body_of(node).n_nodes for node in args if node.op == "scan")
        entry.spend(len(args) + nested, limits.MAX_GRAPH_LINKS, "nodes in the bodies of loops")
        return
    x = args[0]
    if op == "join":
        require(sum(arg.width for arg in args) == width, "a join is as wide as its pieces")
        are_written = [arg.dtype in FLOATS and values_of(arg) is not None for arg in args]
        is_simple = all(arg.op != "join" for arg in args) and not any(
            map(all, pairwise(are_written))
        )
        require(is_simple, "a join holds no join, and no two constants side by side")
    elif op == "section":
        require(x.op not in ("join", "gather"), "a section is not of a join or a gather")
    elif op in ("gather", "dense"):
        require(op == "gather" or is_stored(args[1]), "a matrix is weights or a constant")
        entry.spend(len(x.args) * (op == "gather"), limits.MAX_GRAPH_LINKS, "links between nodes")
        _spend_values(entry, x.width)
