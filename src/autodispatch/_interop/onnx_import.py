"""An ONNX model as a chain: which output, which input, and which of its axes are rows."""

import math
import os
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autodispatch._interop.assembly import assemble
from autodispatch._interop.limits import FilePath, affordable, quoted
from autodispatch._interop.onnx_graph import algebra
from autodispatch._interop.onnx_graph.interpreter import (
    Interpreter,
    Known,
    Scope,
    needed,
    opsets_of,
)
from autodispatch._interop.onnx_graph.lowering import in_order, lower
from autodispatch._interop.onnx_graph.source import Source
from autodispatch._interop.onnx_graph.values import Flow
from autodispatch._interop.onnx_package import onnx
from autodispatch._models.nn.chain import Chain

#: Lengths for the input's free axes. As they are prime, a reshape cannot split or confuse them.
_STAND_INS = (13, 3, 5, 7)
_MAX_AXES = _MAX_OUTPUTS = 8
_MAX_GUESSES = 6
#: Operators whose results hold their inputs' values, unless they are a cast to float32.
_MOVES = {"Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVES |= {"ArrayFeatureExtractor", "Squeeze", "Transpose", "Unsqueeze"}

#: None is a free axis.
Shape = Sequence[int | None]


def from_onnx(path: FilePath, *, output: str | None = None) -> Chain:
    """The chain that an ONNX model computes, or a ValueError that names the node in the way.

    The chain takes and gives each row's features flat, in C order. `output` names the output to
    convert, where the model computes several.
    """
    name = os.fspath(path)
    try:
        with np.errstate(all="ignore"):
            return _convert(Source(path), output)
    except ValueError as error:
        raise ValueError(f"cannot convert {name}: {error}") from None


def _convert(source: Source, wanted: str | None) -> Chain:
    graph = source.model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in tensors]
    output = _choose_output(graph, inputs, wanted)
    nodes, names = needed(graph.node, [output.name])
    if (x := next((each for each in inputs if each.name in names), None)) is None:
        raise ValueError(f"its output {quoted(output.name)} depends on no input")
    if _element_type(x) not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        raise ValueError(f"its input {quoted(x.name)} is not a float32 or float64 tensor")
    is_double = onnx.TensorProto.DOUBLE in (_element_type(x), _element_type(output))
    dtypes = "float64" if is_double else "float32", _input_dtype(x, nodes)

    interpreter, failures = Interpreter(source), []
    for shape, n_row_axes in _readings(_declared_shape(x), _matrix_lengths(nodes, tensors)):
        start = interpreter.n_nodes
        try:
            flow = _stand_in(shape, n_row_axes)
            scope = Scope(ChainMap({**tensors, x.name: Known(flow)}), opsets_of(source.model))
            (result,) = interpreter.run(nodes, [output.name], scope)
            return _chain(flow, result, output.name, *dtypes)
        except ValueError as error:
            failures.append((interpreter.n_nodes - start, str(error)))
    # The reading that got furthest is the one that was meant.
    raise ValueError(max(failures, key=lambda failure: failure[0])[1])


def _element_type(value: Any) -> int:
    return int(value.type.tensor_type.elem_type)


def _input_dtype(x: Any, nodes: Sequence[Any]) -> str:
    """The type in which the model first computes with x, which it may have cast by then."""
    single = onnx.TensorProto.FLOAT
    unrounded = set() if _element_type(x) == single else {x.name}
    for node in nodes:
        if unrounded.isdisjoint(node.input) or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type not in _MOVES:
            return "float64"
        if not any(each.name == "to" and each.i == single for each in node.attribute):
            unrounded.update(node.output)
    return "float32"


def _choose_output(graph: Any, inputs: Sequence[Any], wanted: str | None) -> Any:
    """Labels, constants and inputs that are only passed through are not worth asking about."""
    types = onnx.TensorProto

    def is_computed(output: Any) -> bool:
        if _element_type(output) in (types.INT32, types.INT64, types.STRING, types.BOOL):
            return False
        nodes, names = needed(graph.node, [output.name])
        is_copy = all(node.op_type == "Identity" for node in nodes)
        return not is_copy and any(each.name in names for each in inputs)

    outputs = list(graph.output)
    if wanted is not None:
        found = [each for each in outputs if each.name == wanted]
    elif len(outputs) > _MAX_OUTPUTS:
        found = outputs
    else:
        found = list(filter(is_computed, outputs)) or outputs[:1]
    if len(found) != 1:
        raise ValueError(
            f"it has the outputs {quoted([each.name for each in outputs])}; "
            f"pass the name of one as output="
        )
    return found[0]


def _declared_shape(x: Any) -> Shape:
    if not x.type.tensor_type.HasField("shape"):
        return None, None
    shape = [d.dim_value if d.dim_value > 0 else None for d in x.type.tensor_type.shape.dim]
    if len(shape) > _MAX_AXES or shape.count(None) > len(_STAND_INS):
        raise ValueError(f"its input {quoted(x.name)} has too many axes: {quoted(shape)}")
    return shape


def _matrix_lengths(nodes: Sequence[Any], tensors: dict[str, Any]) -> list[int]:
    """The lengths of the first matrices that the graph uses."""
    matrices = (
        tensor
        for node in nodes
        for tensor in [*(tensors.get(name) for name in node.input), *(a.t for a in node.attribute)]
        if tensor is not None and len(tensor.dims) == 2
    )
    return list({n: None for tensor in matrices for n in tensor.dims if n > 0})[:_MAX_GUESSES]


def _readings(shape: Shape, widths: Sequence[int]) -> Iterator[tuple[Shape, int]]:
    """Each way to see the input as leading axes of rows, then fixed axes of features.

    A file does not say which is meant, but a dense layer accepts only one: it must take whole
    rows, one at a time.
    """
    if shape and shape[-1] is None:
        yield from (([*shape[:-1], width], len(shape) - 1) for width in widths)
    for n_row_axes in reversed(range(len(shape))):
        if shape[n_row_axes] is None:
            break
        if shape[n_row_axes] != 1:
            yield shape, n_row_axes
    yield shape, len(shape)


def _stand_in(shape: Shape, n_row_axes: int) -> Flow:
    primes = iter(_STAND_INS)
    lengths = affordable([next(primes) if n is None else n for n in shape])
    width = math.prod(lengths[n_row_axes:])
    rows = (np.arange(math.prod(lengths)) // width).reshape(lengths)
    return Flow(rows, algebra.features(width), math.prod(_STAND_INS[: shape.count(None)]))


def _chain(x: Flow, result: Known, name: str, dtype: str, input_dtype: str) -> Chain:
    y = result.value
    if not isinstance(y, Flow):
        raise ValueError(f"its output {quoted(name)} does not depend on the input's values")
    if result.fault:
        raise ValueError(
            f"{result.fault}: what it computes is not part of a dense chain, which has no "
            f"branches or skip connections, only our activations, and softmax only at its end"
        )
    if (np.diff(y.rows.ravel()) < 0).any():
        raise ValueError(f"its output {quoted(name)} does not have the rows first and in order")
    return assemble(x.formula.width, in_order(lower(y.formula)), dtype, input_dtype)
