"""A loop's tangent is a linear loop along its history, and the transpose of that runs backwards.

Each step reads its carries and any costly outputs from the tape, and works the rest out again.
"""

from collections.abc import Callable, Mapping, Sequence

from autodispatch._graph.layout import section
from autodispatch._graph.linear import Pullback, Term, WeightTerm
from autodispatch._graph.loop import OF_CARRIES, Scan, body_of, result_of, variable
from autodispatch._graph.node import Node, zeros
from autodispatch._graph.scan.tapes import is_worth_keeping

Jvp = Callable[[Sequence[Node], Mapping[Node, Node]], list[Node | None]]
Transpose = Callable[[Sequence[tuple[Node, Term]], Mapping[Node, Node]], Pullback]


def _beside(role: str, node: Node) -> Node:
    """A variable for something that has the size of a variable, or of some weights."""
    return variable((role, node.op, node.attrs), node.width, node.dtype)


class TangentLoop:
    """From the tangents of a loop's arguments, those of its results."""

    def __init__(self, loop: Node, given: Sequence[Node | None], jvp: Jvp) -> None:
        body = body_of(loop)
        primal = Scan.of(body, loop.args)
        inner = (*body.variables, *body.weights)
        outer = {each: t for each, t in zip(inner, given, strict=True) if t is not None}
        seeds = {each: _beside("tangent", each) for each in outer}
        while True:  # A carry that starts with no tangent may gain one from a step.
            tangents = jvp(body.results, seeds)
            updates = dict(zip(primal.carries, tangents, strict=False))
            if not (gained := [each for each, t in updates.items() if t and each not in seeds]):
                break
            seeds |= {each: _beside("tangent", each) for each in gained}

        history = {each: result_of("history", loop, i) for i, each in enumerate(primal.carries)}
        scan = Scan(body.length, body.reverse, {}, history | primal.sequences, dict(primal.shared))
        starts = dict(zip(primal.sequences, body.starts, strict=True))
        self._carries: dict[int, int] = {}
        for position, each in enumerate(inner):
            if (seed := seeds.get(each)) is None:
                continue
            if each in primal.carries:
                self._carries[position] = len(scan.carries)
                scan.carries[seed] = outer.get(each) or zeros(each.width, each.dtype)
                scan.updates.append(updates[each] or zeros(each.width, each.dtype))
            elif each in starts:
                scan.sequences[seed] = section(outer[each], starts[each], body.length * each.width)
            else:
                scan.shared[seed] = outer[each]
        self._outputs = {i: scan.output(t) for i, t in enumerate(tangents[body.n_carries :]) if t}
        _read_from_tape(scan, loop)
        self._loop = scan.close()

    def tangent_of(self, node: Node) -> Node | None:
        index = (self._carries if node.op in OF_CARRIES else self._outputs).get(node.attrs[0])
        return None if index is None else result_of(node.op, self._loop, index)


def _read_from_tape(scan: Scan, primal: Node) -> None:
    """In place of working out again what is costly, and is one of the primal loop's outputs."""
    body, items = body_of(primal), {}
    for index, output in enumerate(body.results[body.n_carries :]):
        if is_worth_keeping(output):
            items[output] = variable(("kept", index), output.width, output.dtype)
            scan.sequences[items[output]] = result_of("stacked", primal, index)
    scan.replace(items)


def transpose_loop(
    loop: Node,
    cotangents: Mapping[Node, Term],
    is_linear: Sequence[bool],
    origins: Mapping[Node, Node],
    transpose: Transpose,
) -> tuple[list[tuple[Node, Term]], list[WeightTerm]]:
    """What a `TangentLoop`'s arguments and the weights are owed of its results' cotangents."""
    body = body_of(loop)
    linear = Scan.of(body, loop.args)
    args = dict(zip(body.variables, loop.args, strict=False))
    inner = {each: each for each in linear.carries}
    for (each, arg), is_so in zip(args.items(), is_linear, strict=False):
        if is_so:
            is_weights = each in linear.shared and arg in origins and origins[arg].op == "weights"
            inner[each] = origins[arg] if is_weights else each

    scan = Scan(body.length, not body.reverse, {}, dict(linear.sequences), dict(linear.shared))
    seeds: list[tuple[Node, Term]] = []
    finals: dict[Node, Term] = {}
    for node, term in cotangents.items():
        (index,) = node.attrs
        source = body.variables[index] if node.op in OF_CARRIES else linear.outputs[index]
        if node.op == "final":
            finals[source] = term
        else:
            bar = variable((node.op, index), source.width, source.dtype)
            (scan.shared if node.op == "summed" else scan.sequences)[bar] = term.value
            seeds.append((source, term._replace(value=bar)))

    # The carries that have a cotangent, and whether it is masked. If nothing uses one's final
    # value, its cotangent starts as zeros, which must stay so whatever the last step's slopes are.
    updates = dict(zip(linear.carries, linear.updates, strict=True))
    masked = {each: term.masked for each, term in finals.items()}
    while True:
        carried = [(updates[c], Term(0, _beside("cotangent", c), m)) for c, m in masked.items()]
        pullback = transpose([*seeds, *carried], inner)
        reached = (each for each in updates if each in pullback.inputs)
        grown = masked | {
            each: masked.get(each, True) or each in pullback.masked for each in reached
        }
        if grown == masked:
            break
        masked = grown

    wanted: list[tuple[Node, str, int, int, bool]] = []
    for each in masked:
        nothing = zeros(each.width, each.dtype)
        if each in pullback.inputs:
            wanted.append((each, "final", len(scan.carries), 0, each in pullback.masked))
        scan.carries[_beside("cotangent", each)] = finals[each].value if each in finals else nothing
        scan.updates.append(pullback.inputs.get(each, nothing))
    starts = dict(zip(linear.sequences, body.starts, strict=True))
    for each, bar in pullback.inputs.items():
        if each not in updates:
            op = "stacked" if each in starts else "summed"
            wanted.append(
                (each, op, scan.output(bar), starts.get(each, 0), each in pullback.masked)
            )
    for _, *ends in pullback.terms:
        for end in filter(None, ends):
            scan.output(end)
    adjoint = scan.close()

    def each_step(end: Node) -> Node:
        return result_of("each_step", adjoint, scan.output(end))

    owed = [
        (args[each], Term(start, result_of(op, adjoint, index), is_masked))
        for each, op, index, start, is_masked in wanted
    ]
    terms = [
        WeightTerm(weights, source and each_step(source), each_step(delta))
        for weights, source, delta in pullback.terms
    ]
    return owed, terms
