"""Runs a graph's nodes on constants and flows, within a budget, and names the node that fails."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from autodispatch._graph.node import zeros
from autodispatch._interop import limits
from autodispatch._interop.batched import tensors
from autodispatch._interop.batched.recording import recording
from autodispatch._interop.batched.tensors import NEEDS_BATCH_SIZE, Flow, Free, Value, holds_sizes
from autodispatch._interop.limits import quoted
from autodispatch._interop.onnx_erf import ERF
from autodispatch._interop.onnx_graph import layout, pointwise, products, recurrent
from autodispatch._interop.onnx_graph.node import Node, constant
from autodispatch._interop.onnx_graph.source import Source
from autodispatch._interop.onnx_package import onnx

_OPERATORS = layout.OPERATORS | pointwise.OPERATORS | products.OPERATORS | recurrent.OPERATORS
#: The newest opsets whose changes to these operators have been allowed for.
_NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
#: tf2onnx writes Keras's gelu with TensorFlow's Erfc, which ONNX never defined.
_SCHEMA_OF = {"Erfc": "Erf"}
_DRAWS = "Bernoulli", "Multinomial", "Random"

#: The input that gives the shape of each operator's result, and so may hold the batch's size.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Slice": 2, "Tile": 1}
#: What may be done to such a shape, as the first input or as any.
_ON_FIRST_SIZES = {"Gather", "Reshape", "ReduceProd", "Shape", "Size", "Slice", "Split"}
_ON_ANY_SIZES = {"Cast", "CastLike", "Identity", "Squeeze", "Unsqueeze"}
_ON_ANY_SIZES |= {"Concat", "Div", "Equal", "Mul", "Where"}

#: What a malformed node makes NumPy or an operator raise.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError)


class Refusal(ValueError):
    """Its message already names the node."""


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


def needed(
    nodes: Sequence[Any], outputs: Iterable[str], *, for_shapes: bool = True
) -> tuple[list[Any], set[str]]:
    """The nodes that these outputs depend on, in order, and every name that those read.

    Without `for_shapes`, that leaves out whatever only supplies a shape.
    """
    names, kept = set(outputs), []
    for node in reversed(nodes):
        if names.intersection(filter(None, node.output)):
            kept.append(node)
            if for_shapes or node.op_type not in ("Shape", "Size") or _domain(node.domain):
                names.update(reads(node))
    return kept[::-1], names


def reads(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from reads(inner)


class Interpreter:
    """One file's. It runs within a `Recording`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._functions = {(f.domain, f.name, f.overload): f for f in source.model.functions}

    def run(self, nodes: Sequence[Any], outputs: Sequence[str], scope: Scope) -> list[Value]:
        limits.at_most(scope.depth, limits.MAX_NESTING, "levels of nested graphs")
        live, budget = needed(nodes, outputs)[0], recording().budget
        budget.spend(n_nodes=len(nodes) - len(live))
        valued = needed(live, outputs, for_shapes=False)[1]
        for node in live:
            try:
                budget.spend(n_nodes=1)
                results = self._node(node, scope, valued.isdisjoint(filter(None, node.output)))
                for name, result in zip(node.output, results, strict=False):
                    if name in scope.names.maps[0]:
                        raise ValueError(f"{quoted(name)} already has a value")
                    if name:
                        scope.names[name] = result
                if any(name in valued for name in node.output[len(results) :] if name):
                    raise ValueError(f"only its first {len(results)} output(s) can be converted")
            except Refusal:
                raise
            except ValueError as error:
                raise Refusal(f"{_label(node)}: {error}") from None
            except _MALFORMED as error:
                raise Refusal(f"{_label(node)}: it is malformed: {quoted(error)}") from None
        return [self._look_up(name, scope) for name in outputs]

    def _look_up(self, name: str, scope: Scope) -> Value:
        if name not in scope.names:
            raise ValueError(f"nothing gives {quoted(name)} a value")
        if isinstance(value := scope.names[name], onnx.TensorProto):
            value = scope.names[name] = self._source.decode(value)
            recording().budget.spend(value.size)
        return value

    def _node(self, node: Any, scope: Scope, is_for_shape: bool) -> list[Value]:
        inputs = [self._look_up(name, scope) if name else None for name in node.input]
        try:
            return self._results(node, inputs, scope)
        except ValueError:
            if is_for_shape and (results := _hollow_results(node, inputs, scope)):
                return results
            raise

    def _results(self, node: Any, inputs: list[Any], scope: Scope) -> list[Value]:
        attributes = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function is not None and function != ERF:
            names = {n: x for n, x in zip(function.input, inputs, strict=False) if x is not None}
            given = {each.name: each for each in function.attribute_proto} | attributes
            inner = Scope(ChainMap(names), opsets_of(function), given, scope.depth + 1)
            return self.run(function.node, function.output, inner)

        domain = _domain(node.domain) if function is None else ""
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        if name == "If":
            _check_sizes(name, inputs)
            branch = "then_branch" if constant(inputs[0], "condition").item() else "else_branch"
            graph = attributes[branch].g
            stored = scope.names.new_child({each.name: each for each in graph.initializer})
            inner = replace(scope, names=stored, depth=scope.depth + 1)
            return self.run(graph.node, [each.name for each in graph.output], inner)

        if name.startswith(_DRAWS):
            raise ValueError("it draws random numbers; name outputs that do not with output=")
        if name not in _OPERATORS:
            raise ValueError("this operator is not one of those that convert")
        to_half = name == "Cast" and attributes["to"].i == onnx.TensorProto.FLOAT16
        if to_half and not self._source.has_halves:
            raise ValueError(
                "it rounds to float16 in a model of wider types, and nothing here does"
            )
        schema = _schema(domain, node.op_type, scope.opsets.get(domain, 1))
        _check_sizes(name, inputs)
        n_outputs = len(node.output) if name == "Split" else sum(map(bool, node.output))
        results = _OPERATORS[name](Node(schema, inputs, attributes, n_outputs, self._source.decode))
        return [*map(_settled, results if isinstance(results, list) else [results])]


def _label(node: Any) -> str:
    name = node.name or next(filter(None, node.output))
    return f"node {quoted(name)} ({quoted(node.op_type)[1:-1]})"


def _settled(value: Value) -> Value:
    """Paid for, and a plain constant if it holds sizes of which none is free."""
    recording().budget.spend(value.size)
    if isinstance(value, Flow) or not holds_sizes(value):
        return value
    limits.at_most(value.size, limits.MAX_SIZES, "sizes in a shape")
    if any(abs(each) > 2**63 for each in value.flat):
        raise ValueError("it overflows")
    if any(isinstance(each, Free) for each in value.flat):
        return value
    return np.array(value.tolist(), None if value.size else np.int64)


@lru_cache(maxsize=256)
def _schema(domain: str, op_type: str, version: int) -> Any:
    try:
        schema = onnx.defs.get_schema(_SCHEMA_OF.get(op_type, op_type), version, domain)
    except onnx.defs.SchemaError:
        raise ValueError(f"opset {version} has no such operator") from None
    installed = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    if version > installed or schema.since_version > _NEWEST_OPSETS[domain]:
        raise ValueError(f"opset {version} is too new; upgrade onnx and autodispatch")
    return schema


def _check_sizes(name: str, inputs: Sequence[Value | None]) -> None:
    """Refuse a node that would let the stand-in batch's size show in the results."""
    has_flow = any(isinstance(each, Flow) for each in inputs)
    for position, value in enumerate(inputs):
        if holds_sizes(value) and position != _SHAPE_INPUT.get(name):
            is_data = name in _ON_ANY_SIZES or (name in _ON_FIRST_SIZES and position == 0)
            if has_flow or not is_data:
                raise ValueError(NEEDS_BATCH_SIZE)


def _hollow_results(node: Any, inputs: Sequence[Value | None], scope: Scope) -> list[Value] | None:
    """Zeros in the shapes that ONNX infers, for a node whose values nothing reads."""
    helper = onnx.helper
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
    has_graphs = any(each.HasField("g") or each.ref_attr_name for each in node.attribute)
    if _domain(node.domain) or has_graphs or any(map(holds_sizes, given.values())):
        return None
    types = {
        name: helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(
                np.dtype("float32") if x.dtype.kind == "f" else x.dtype
            ),
            [str(n) if isinstance(n, Free) else n for n in tensors.lengths(x)],
        )
        for name, x in given.items()
    }
    data = {
        name: onnx.numpy_helper.from_array(x.astype("float32") if x.dtype.kind == "f" else x)
        for name, x in given.items()
        if not isinstance(x, Flow) and x.size <= limits.MAX_SIZES
    }
    try:
        schema = _schema("", node.op_type, scope.opsets[""])
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    results = []
    for name in node.output:
        tensor = inferred[name].tensor_type if name in inferred else None
        if tensor is None or not tensor.HasField("shape"):
            return None
        if not all(d.dim_value > 0 or d.dim_param.isdigit() for d in tensor.shape.dim):
            return None
        shape = [d.dim_value or Free(d.dim_param) for d in tensor.shape.dim]
        hollow = tensors.expand(Flow.shared(zeros(1), ()), shape)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        results.append(tensors.elementwise(lambda z, to=dtype: z.astype(to), hollow))
    return results
