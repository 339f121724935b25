"""Runs a graph's nodes on constants and flows, within a budget, and names the node that fails."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from autodispatch._interop import limits
from autodispatch._interop.limits import quoted
from autodispatch._interop.onnx_erf import ERF
from autodispatch._interop.onnx_graph import layout, pointwise, products
from autodispatch._interop.onnx_graph.lowering import lower
from autodispatch._interop.onnx_graph.node import Node, constant
from autodispatch._interop.onnx_graph.source import Source
from autodispatch._interop.onnx_graph.values import NEEDS_BATCH_SIZE, Flow, Free, Value, holds_sizes
from autodispatch._interop.onnx_package import onnx

_OPERATORS = {**layout.OPERATORS, **pointwise.OPERATORS, **products.OPERATORS}
#: The newest opsets whose changes to these operators have been allowed for.
_NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
#: tf2onnx writes Keras's gelu with TensorFlow's Erfc, which ONNX never defined.
_SCHEMA_OF = {"Erfc": "Erf"}

_CARRY_SIZES = {"Cast", "CastLike", "Identity", "Squeeze", "Unsqueeze"}
#: The input that gives the shape of each operator's result, and so may hold the batch's size.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Slice": 2, "Tile": 1}
#: What may be done to such a shape, as the first input or as any.
_ON_FIRST_SIZES = {"Gather", "Reshape", "ReduceProd", "Shape", "Size", "Slice", "Split"}
_ON_ANY_SIZES = {*_CARRY_SIZES, "Concat", "Div", "Equal", "Mul", "Where"}
#: What may be done to a constant that has been repeated for each row of the batch.
_ON_REPEATED = {*_CARRY_SIZES, *pointwise.OPERATORS, "Expand"}

#: What a malformed node makes NumPy or an operator raise.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError)


class Refusal(ValueError):
    """Its message already names the node."""


class Known(NamedTuple):
    """`fault` names the node since which a flow has not been a chain's. More may yet mend it."""

    value: Value
    fault: str | None = None
    is_repeated: bool = False


@dataclass(frozen=True)
class Scope:
    """The names of a graph or a function. A tensor is decoded when a node first reads it."""

    names: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0


def opsets_of(owner: Any) -> dict[str, int]:
    return {"": 1} | {_domain(each.domain): each.version for each in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def needed(nodes: Sequence[Any], outputs: Iterable[str]) -> tuple[list[Any], set[str]]:
    """The nodes that these outputs depend on, in order, and every name that those read."""
    names, kept = set(outputs), []
    for node in reversed(nodes):
        if names.intersection(filter(None, node.output)):
            kept.append(node)
            names.update(_reads(node))
    return kept[::-1], names


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


class Interpreter:
    """One file's. The budget covers every run, and `n_nodes` tells how far a run got."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._functions = {(f.domain, f.name, f.overload): f for f in source.model.functions}
        self._inputs = {each.name for each in source.model.graph.input}
        self.n_nodes = self._n_values = 0

    def run(self, nodes: Sequence[Any], outputs: Sequence[str], scope: Scope) -> list[Known]:
        limits.at_most(scope.depth, limits.MAX_NESTING, "levels of nested graphs")
        live = needed(nodes, outputs)[0]
        self.n_nodes += len(nodes) - len(live)
        for node in live:
            label = f"node {quoted(node.name or node.output[0])} ({quoted(node.op_type)[1:-1]})"
            try:
                self.n_nodes += 1
                limits.at_most(self.n_nodes, limits.MAX_NODES, "nodes to run")
                results = self._node(node, label, scope)
            except Refusal:
                raise
            except ValueError as error:
                raise Refusal(f"{label}: {error}") from None
            except _MALFORMED as error:
                raise Refusal(f"{label}: it is malformed: {quoted(error)}") from None
            for name, result in zip(node.output, results, strict=False):
                if name in scope.names.maps[0]:
                    raise Refusal(f"{label}: {quoted(name)} already has a value")
                if name:
                    scope.names[name] = result
        return [self._look_up(name, scope) for name in outputs]

    def _look_up(self, name: str, scope: Scope) -> Known:
        if name not in scope.names:
            if name in self._inputs:
                raise ValueError(f"it reads a second input, {quoted(name)}, and a chain has one")
            raise ValueError(f"nothing that a chain can compute gives {quoted(name)} a value")
        if not isinstance(known := scope.names[name], Known):
            known = scope.names[name] = Known(self._source.decode(known))
            self._spend(known.value)
        return known

    def _spend(self, value: Value) -> None:
        self._n_values += value.size
        if isinstance(value, Flow):
            self._n_values += sum(t.linear.w.size for t in value.formula.terms if t.linear)
        limits.at_most(self._n_values, limits.MAX_TOTAL_VALUES, "values to compute in all")

    def _node(self, node: Any, label: str, scope: Scope) -> list[Known]:
        inputs = [self._look_up(name, scope) if name else None for name in node.input]
        attributes = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function is not None and function != ERF:
            names = {n: k for n, k in zip(function.input, inputs, strict=False) if k is not None}
            given = {each.name: each for each in function.attribute_proto} | attributes
            inner = Scope(ChainMap(names), opsets_of(function), given, scope.depth + 1)
            return self.run(function.node, function.output, inner)

        domain = _domain(node.domain) if function is None else ""
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        values = [None if known is None else known.value for known in inputs]
        if name == "If":
            branch = "then_branch" if constant(values[0], "condition").item() else "else_branch"
            graph = attributes[branch].g
            tensors = scope.names.new_child({each.name: each for each in graph.initializer})
            inner = replace(scope, names=tensors, depth=scope.depth + 1)
            return self.run(graph.node, [each.name for each in graph.output], inner)

        schema = _schema(name, domain, node.op_type, scope)
        is_repeated = _check_batch_free(name, inputs)
        n_outputs = len(node.output) if name == "Split" else sum(map(bool, node.output))
        results = _OPERATORS[name](Node(schema, values, attributes, n_outputs, self._source.decode))
        fault = next((known.fault for known in inputs if known and known.fault), label)
        return [
            self._known(value, fault, is_repeated)
            for value in (results if isinstance(results, list) else [results])
        ]

    def _known(self, value: Value, fault: str, is_repeated: bool) -> Known:
        self._spend(value)
        if isinstance(value, Flow):
            formula = value.formula
            if not all(np.isfinite(c).all() for c in (formula.offset, *formula.terms.values())):
                raise ValueError("it scales or shifts by something that is not finite")
            return Known(value, None if lower(formula) else fault)
        if holds_sizes(value):
            limits.at_most(value.size, limits.MAX_SIZES, "sizes in a shape")
            if any(abs(each) > 2**63 for each in value.flat):
                raise ValueError("it overflows")
            if not any(isinstance(each, Free) for each in value.flat):
                value = np.array(value.tolist(), None if value.size else np.int64)
        return Known(value, None, is_repeated)


def _schema(name: str, domain: str, op_type: str, scope: Scope) -> Any:
    if name not in _OPERATORS:
        raise ValueError("a chain has no such operation")
    version = scope.opsets.get(domain, 1)
    try:
        schema = onnx.defs.get_schema(_SCHEMA_OF.get(op_type, op_type), version, domain)
    except onnx.defs.SchemaError:
        raise ValueError(f"opset {version} has no such operator") from None
    installed = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    if version > installed or schema.since_version > _NEWEST_OPSETS[domain]:
        raise ValueError(f"opset {version} is too new; upgrade onnx and autodispatch")
    return schema


def _check_batch_free(name: str, inputs: Sequence[Known | None]) -> bool:
    """Refuse a node that would let the stand-in batch's size show in the chain.

    Returns whether a constant that it gives is repeated for each row.
    """
    given = {position: known for position, known in enumerate(inputs) if known}
    has_flow = any(isinstance(known.value, Flow) for known in given.values())
    is_repeated = False
    for position, known in given.items():
        if holds_sizes(known.value):
            is_shape = position == _SHAPE_INPUT.get(name)
            is_data = name in _ON_ANY_SIZES or (name in _ON_FIRST_SIZES and position == 0)
            is_allowed = is_shape or (is_data and not has_flow)
            is_repeated |= is_shape
        else:
            is_bias = (name, position) == ("Gemm", 2)
            is_allowed = not known.is_repeated or name in _ON_REPEATED or is_bias
            is_repeated |= known.is_repeated
        if not is_allowed:
            raise ValueError(NEEDS_BATCH_SIZE)
    return is_repeated
