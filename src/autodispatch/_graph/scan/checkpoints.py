"""Bounds a loop's tape, by making a long loop a loop of short ones.

The outer loop's history is then the checkpoints, and its derivative runs each inner loop again.
With L levels the tape of n steps holds L n^(1/L) carries, for L - 1 more forward passes (Griewank,
"Achieving logarithmic growth of temporal and spatial complexity...", 1992).
"""

from dataclasses import replace
from functools import reduce
from itertools import count
from math import ceil
from operator import add

from autodispatch._graph.layout import join
from autodispatch._graph.loop import Scan, body_of, result_of, stretch, variable
from autodispatch._graph.node import FLOATS, Node, literal

#: Numbers on one level's tape, for a row. A block of rows then has up to 5 MB of it on the CPU.
#: In a smaller workspace, routes take fewer rows at once.
MOST_TAPED = 16384
#: So many steps are taped however wide the carry, or a wide one would be recomputed many times.
_ALWAYS_TAPED = 100


def _most_steps(loop: Node) -> int:
    body = body_of(loop)
    width = sum(each.width for each in body.variables[: body.n_carries])
    return max(_ALWAYS_TAPED, MOST_TAPED // width) if width else body.length


def is_long(loop: Node) -> bool:
    return body_of(loop).length > _most_steps(loop)


def _inner_length(length: int, most: int) -> int:
    """For the fewest levels, about equally long. One that leaves no remainder needs less code."""
    levels = next(n for n in count(2) if most**n >= length)
    even = min(most, ceil(length ** (1 / levels)))
    exact = (n for n in range(ceil(length / most ** (levels - 1)), most + 1) if length % n == 0)
    return min(exact, key=lambda n: max(n / even, even / n), default=even)


def in_stages(op: str, loop: Node, index: int) -> Node:
    """A result, from a loop of loops and then a loop over the steps that are left."""
    scan = Scan.of(body_of(loop), loop.args)
    size = _inner_length(scan.length, _most_steps(loop))
    n_left = scan.length % size
    n_nested = scan.length - n_left
    nested = _nested(_some_steps(scan, n_left * scan.reverse, n_nested), size)
    position = index + len(scan.carries) + len(scan.outputs) * (op == "summed")
    if op == "final":
        pieces = [result_of(op, nested, index)]
    elif op == "history":
        pieces = [result_of("stacked", nested, index)]
    else:
        pieces = [result_of(op, nested, position)]
    if n_left:
        rest = _some_steps(scan, 0 if scan.reverse else n_nested, n_left)
        rest.carries = {each: result_of("final", nested, i) for i, each in enumerate(scan.carries)}
        pieces.append(result_of(op, rest.close(), index))
    if op == "summed":
        return reduce(add, pieces)
    return pieces[-1] if op == "final" else join(*pieces[:: -1 if scan.reverse else 1])


def _some_steps(scan: Scan, first: int, length: int) -> Scan:
    sequences = {
        item: stretch(whole, first * item.width, length * item.width)
        for item, whole in scan.sequences.items()
    }
    return replace(scan, length=length, sequences=sequences)


def _nested(scan: Scan, size: int) -> Node:
    """Its outputs are the inner loop's histories, then its outputs stacked, and then summed."""
    items = {
        each: variable(("items", *each.attrs), size * each.width, each.dtype)
        for each in scan.sequences
    }
    carries, shared = ({each: each for each in own} for own in (scan.carries, scan.shared))
    inner = replace(scan, length=size, carries=carries, sequences=items, shared=shared).close()
    numbers = range(len(carries))
    outputs = [result_of("history", inner, i) for i in numbers]
    outputs += [result_of("stacked", inner, i) for i in range(len(scan.outputs))]
    outputs += [
        result_of("summed", inner, i) if each.dtype in FLOATS else literal(0)
        for i, each in enumerate(scan.outputs)
    ]
    return replace(
        scan,
        length=scan.length // size,
        sequences={items[each]: whole for each, whole in scan.sequences.items()},
        updates=[result_of("final", inner, i) for i in numbers],
        outputs=outputs,
    ).close()
