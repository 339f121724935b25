"""A recording as a `Function`: runs of layers become chains, and other weights `Parameter`s."""

import keyword
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autodispatch._graph import layout
from autodispatch._graph.graph import Port, Result
from autodispatch._graph.node import Node, ancestry, values_of, weights
from autodispatch._graph.rewriting import build
from autodispatch._graph.tracing.traced import Traced, lift
from autodispatch._interop import limits
from autodispatch._interop.assembly import activation_of, shortest
from autodispatch._interop.batched.recording import Recording, Weight
from autodispatch._ir.ordering import postorder
from autodispatch._models.function.arguments import RESERVED
from autodispatch._models.function.function import Function, function_of
from autodispatch._models.nn.chain import Chain
from autodispatch._models.parts.body import Body
from autodispatch._models.parts.layers import Activation, Dense, LayerNorm
from autodispatch._models.parts.parameter import Parameter
from autodispatch._programs.activations import ACTIVATIONS


class _Layer(NamedTuple):
    """`leaves` are a matrix or a gain, and any bias. Only a normalisation has an `eps`."""

    leaves: tuple[Node, ...]
    n_out: int
    activation: Activation
    is_transposed: bool = False
    eps: float | None = None


@dataclass
class _Run:
    """Layers that always come together, and for each time that they do, their input by result."""

    layers: list[_Layer]
    inputs: dict[Node, Node] = field(default_factory=dict)


def function_from(
    recording: Recording,
    arguments: Sequence[tuple[str, Port]],
    results: Sequence[Result],
    returns_tuple: bool,
) -> Function:
    roots = [result.node for result in results]
    nodes = ancestry(roots)
    used = {node.attrs[0] for node in nodes if node.op == "input"}
    if not used:
        raise ValueError("its outputs do not depend on the values of its inputs")
    positions = sorted(used)
    chains: dict[Node, tuple[Chain, Node]] = {}
    for run in _Finder(recording, nodes, roots).runs():
        chain = _chain(run.layers, recording)
        chains.update({end: (chain, start) for end, start in run.inputs.items()})
    order = postorder(roots, lambda node: [chains[node][1]] if node in chains else node.args)
    owners = {
        node.attrs[0]: _owner(recording.parts[node.attrs[0]], recording.dtype)
        for node in {node.attrs[0]: node for node in order if node.op == "weights"}.values()
    }

    def body(*given: Traced) -> Any:
        new: dict[Node, Node] = {}
        for node in order:
            if node in chains:
                chain, start = chains[node]
                new[node] = lift(chain(Traced(new[start], (start.width,)))).node
            elif node.op == "input":
                new[node] = given[positions.index(node.attrs[0])].node
            elif node.op == "weights":
                new[node] = _span(owners[node.attrs[0]], node)
            else:
                args = [new[arg] for arg in node.args]
                new[node] = build(node.op, args, node.attrs) if args else node
        values = tuple(Traced(new[node], shape) for node, shape in results)
        return values if returns_tuple else values[0]

    traced = Body.traced(body, [arguments[i][1] for i in positions], recording.dtype, None)
    return function_of(traced, _identifiers([arguments[i][0] for i in positions]), "model")


def _owner(part: Any, dtype: str) -> Any:
    """A `Parameter`, the values of what is frozen, or the part of a cell."""
    if not isinstance(part, Weight):
        return part
    return part.values if part.is_frozen else Parameter(part.values, dtype)


def _span(owner: Any, leaf: Node) -> Node:
    _, start, is_fixed = leaf.attrs
    if isinstance(owner, Parameter | np.ndarray):
        return layout.section(lift(owner).node, start, leaf.width)
    return weights(owner.position_in_trace(), start, leaf.width, is_fixed)


def _identifiers(names: Sequence[str]) -> list[str]:
    """Names that a call can use, and that are safe wherever they are printed."""
    made: dict[str, None] = {}
    for given in names:
        name = re.sub(r"\W", "_", given[:64] if isinstance(given, str) else "", flags=re.ASCII)
        name = name if name.isidentifier() else f"x{name}"
        if keyword.iskeyword(name) or name in RESERVED or name in made:
            name += f"_{len(made)}"
        while name in made:
            name += "_"
        made[name] = None
    return [*made]


def _chain(layers: Sequence[_Layer], recording: Recording) -> Chain:
    def built(layer: _Layer) -> Dense | LayerNorm:
        first, *bias = (recording.parts[leaf.attrs[0]].values.ravel() for leaf in layer.leaves)
        if layer.eps is not None:
            eps = shortest(layer.eps, recording.dtype)
            return LayerNorm(layer.n_out, layer.activation, eps).with_weights(first, *bias)
        w = (
            first.reshape(layer.n_out, -1).T
            if layer.is_transposed
            else first.reshape(-1, layer.n_out)
        )
        return Dense(len(w), layer.n_out, layer.activation, bool(bias)).with_weights(w, *bias)

    chain = Chain(*map(built, layers), dtype=recording.dtype, seed=0)
    weights = (recording.parts[layer.leaves[0].attrs[0]] for layer in layers)
    if frozen := [index for index, weight in enumerate(weights) if weight.is_frozen]:
        chain.frozen = frozen
    return chain


class _Finder:
    def __init__(self, recording: Recording, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        self._recording, self._nodes, self._roots = recording, nodes, set(roots)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        self._spans: dict[int, int] = defaultdict(int)
        for node in nodes:
            if node.op == "weights":
                self._spans[node.attrs[0]] += 1
            for arg in dict.fromkeys(node.args):
                self._readers[arg].append(node)

    def runs(self) -> list[_Run]:
        uses: dict[_Layer, dict[Node, Node]] = defaultdict(dict)
        for node in self._nodes:
            if found := self._layer_at(node):
                layer, start, end = found
                uses[layer][end] = start
        limits.at_most(len(uses), limits.MAX_LAYERS, "layers")
        by_ends: dict[frozenset[Node], _Run] = {}
        for layer, inputs in uses.items():
            if any(len(self._readers[leaf]) != len(inputs) for leaf in layer.leaves):
                continue  # Something else reads its weights too.
            starts, run = frozenset(inputs.values()), _Run([layer], inputs)
            if starts in by_ends and all(self._feeds_only(x, y) for y, x in inputs.items()):
                earlier = by_ends.pop(starts)
                run = _Run(
                    [*earlier.layers, layer], {y: earlier.inputs[x] for y, x in inputs.items()}
                )
            by_ends[frozenset(inputs)] = run
        return [*by_ends.values()]

    def _feeds_only(self, x: Node, end: Node) -> bool:
        """Whether nothing reads x but the layer that ends there."""
        inside = set(ancestry([end], skip=lambda node: node is x))
        return x not in self._roots and inside.issuperset(self._readers[x])

    def _next(self, node: Node) -> Node | None:
        """The one node that reads it, if that is as wide."""
        readers = self._readers[node]
        is_single = len(readers) == 1 and node not in self._roots
        return readers[0] if is_single and readers[0].width == node.width else None

    def _are_whole(self, *leaves: Node) -> bool:
        """Whether each is all of a trained tensor, and they are frozen together or not at all."""
        found = [self._recording.weight_of(leaf) for leaf in leaves]
        return len({weight and weight.is_frozen for weight in found}) == 1 and all(
            weight
            and weight.values.size == leaf.width
            and self._spans[leaf.attrs[0]] == 1
            and leaf not in self._roots
            for weight, leaf in zip(found, leaves, strict=True)
        )

    def _layer_at(self, node: Node) -> tuple[_Layer, Node, Node] | None:
        """A layer, its input and its result."""
        if (norm := self._recording.norms.get(node)) and self._are_whole(norm.gain, norm.bias):
            if self._next(node.args[0]) is not node or norm.gain is norm.bias:
                return None
            layer, start = (
                _Layer((norm.gain, norm.bias), node.width, "identity", eps=norm.eps),
                norm.x,
            )
        elif node.op == "dense" and len(node.args) == 2 and self._are_whole(node.args[1]):
            start, w = node.args
            layer = _Layer((w,), node.width, "identity", node.attrs[0])
            if (total := self._next(node)) and total.op == "add":
                b = total.args[total.args[0] is node]
                if b.width == node.width and b is not w and self._are_whole(w, b):
                    layer, node = layer._replace(leaves=(w, b)), total
        else:
            return None
        if (after := self._next(node)) and after.op in ACTIVATIONS and after.args[0] is node:
            constants = [values_of(each) for each in after.args[1:]]
            if all(each is not None and each.size == 1 and np.isfinite(each) for each in constants):
                given = (
                    shortest(each[0], self._recording.dtype)
                    for each in constants
                    if each is not None
                )
                layer, node = layer._replace(activation=activation_of(after.op, *given)), after
        return layer, start, node
