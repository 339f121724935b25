"""The operators that make constants, report shapes, or move elements without changing them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from autodispatch._interop.limits import affordable
from autodispatch._interop.onnx_graph import algebra
from autodispatch._interop.onnx_graph.node import Node, constant
from autodispatch._interop.onnx_graph.values import MIXES_ROWS, Flow, Free, Value, holds_sizes, move
from autodispatch._interop.onnx_package import onnx
from autodispatch._routes.places import Array

#: Exporters write "to the end" as the largest int32 or int64, or as tf2onnx's 10^9.
_TO_THE_END = 10**9


def _constant(node: Node) -> Array:
    kinds = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}
    for kind, dtype in kinds.items():
        if (value := node.get(f"value_{kind}")) is not None:
            return np.array(value, dtype)
    if (value := node.get("value")) is None:
        raise ValueError("it is sparse or holds text")
    return value


def _constant_of_shape(node: Node) -> Array:
    value = node.get("value", np.float32(0)).reshape(())
    return np.broadcast_to(value, affordable(node.whole_numbers("input")))


def _lengths(x: Value) -> Array:
    is_flow = isinstance(x, Flow)
    return np.array(
        [Free(n) if is_flow and x.is_free(i) else n for i, n in enumerate(x.shape)], object
    )


def _cast(x: Any, dtype: Any) -> Value:
    if holds_sizes(x):
        kind = np.dtype(dtype).type
        values = [each if isinstance(each, Free) else kind(each).item() for each in np.ravel(x)]
        return np.array(values, object).reshape(x.shape)
    if not isinstance(x, Flow):
        return x.astype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"it rounds to {np.dtype(dtype)}, and a chain is float32 or float64")
    return x


def _cast_to(node: Node) -> Value:
    to = node.get("to")
    code = onnx.TensorProto.DataType.Value(to.decode()) if isinstance(to, bytes) else to
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind not in "fiub":
        raise ValueError(f"it casts to {dtype}, which is not a type of real number that NumPy has")
    return _cast(node.x, dtype)


def _cast_like(node: Node) -> Value:
    x, like = node.inputs
    if isinstance(like, Flow):
        return x if isinstance(x, Flow) else _cast(x, np.float64)
    return _cast(x, np.int64 if holds_sizes(like) else like.dtype)


def _dropout(node: Node) -> Value:
    if (node.get("training_mode") or not node.get("is_test", 1)) and node.get("ratio", 0.5):
        raise ValueError("it is in training mode; export the model in evaluation mode")
    return node.x


def _reshape(node: Node) -> Value:
    x, asked = node.x, node.whole_numbers("shape")
    keeps = not node.get("allowzero")
    shape = [x.shape[i] if n == 0 and keeps else int(n) for i, n in enumerate(asked)]
    y = move(x, lambda array: array.reshape(shape))
    if isinstance(y, Flow):
        for axis, n in enumerate(asked):
            # A length that is a multiple of the batch's must be written as one, and hold rows.
            if n > 0 and math.gcd(n, y.free) > 1 and isinstance(n, Free) != y.spans_rows(axis):
                raise ValueError(MIXES_ROWS)
    return y


def _flatten(node: Node) -> Value:
    n_rows = math.prod(node.x.shape[: node.get("axis")])
    return move(node.x, lambda array: array.reshape(n_rows, -1))


def _unsqueeze(node: Node) -> Value:
    return move(node.x, lambda array: np.expand_dims(array, node.whole_numbers("axes")))


def _expand(node: Node) -> Value:
    asked = node.whole_numbers("shape")
    shape = affordable(np.broadcast_shapes(node.x.shape, tuple(asked)))
    y = move(node.x, lambda array: np.broadcast_to(array, shape))
    free = (axis - len(asked) for axis, n in enumerate(asked) if isinstance(n, Free))
    if isinstance(y, Flow) and not all(map(y.spans_rows, free)):
        raise ValueError(MIXES_ROWS)
    return y


def _tile(node: Node) -> Value:
    repeats = node.whole_numbers("repeats")
    if isinstance(node.x, Flow) and holds_sizes(node.get("repeats")):
        raise ValueError(MIXES_ROWS)
    affordable(n * times for n, times in zip(node.x.shape, repeats, strict=True))
    return move(node.x, lambda array: np.tile(array, repeats))


def _check_not_free(x: Value, axis: int) -> None:
    """Whatever it picks from the stand-in batch, it would pick something else from another."""
    if isinstance(x, Flow) and x.is_free(axis):
        raise ValueError(MIXES_ROWS)


def _take(x: Value, indices: Array, axis: int) -> Value:
    _check_not_free(x, axis)
    affordable((x.size // x.shape[axis], indices.size))
    return move(x, lambda array: np.array(np.take(array, indices, axis), array.dtype))


def _slice(node: Node) -> Value:
    x, starts, ends = node.x, node.whole_numbers("starts"), node.whole_numbers("ends")
    axes = node.axes() or range(len(starts))
    steps = node.whole_numbers("steps") or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        if isinstance(end, Free) and not (isinstance(x, Flow) and x.spans_rows(axis)):
            raise ValueError(MIXES_ROWS)
        reaches_end = end == length if isinstance(end, Free) else end >= _TO_THE_END
        if (start, step, reaches_end) != (0, 1, True):
            _check_not_free(x, axis)
        if isinstance(start, Free) or isinstance(step, Free):
            raise ValueError(MIXES_ROWS)
        # Going backwards, Python takes nothing from a start before the first element.
        index[axis] = slice(max(start, -length), end, step)
    return move(x, lambda array: array[tuple(index)])


def _split(node: Node) -> list[Value]:
    x, (axis,) = node.x, node.axes("axis") or [0]
    share = -(-x.shape[axis] // node.n_outputs)
    lengths = node.whole_numbers("split") or [share] * node.n_outputs
    parts = np.split(np.arange(x.shape[axis]), np.cumsum(lengths[: node.n_outputs - 1], dtype=int))
    return [_take(x, part, axis) for part in parts]


def _concat(node: Node) -> Value:
    parts, (axis,) = node.inputs, node.axes("axis") or [1]
    affordable([sum(part.size for part in parts)])
    flows = [part for part in parts if isinstance(part, Flow)]
    if not flows:
        return np.concatenate(parts, axis)
    if len(parts) == 1:
        return node.x
    if len(flows) < len(parts):
        raise ValueError("it joins constants to the features, which a chain cannot")
    starts = np.cumsum([0] + [flow.formula.width for flow in flows])
    rows = np.concatenate([flow.rows for flow in flows], axis)
    labels = np.concatenate([f.labels() + at for f, at in zip(flows, starts, strict=False)], axis)
    joined = algebra.side_by_side([flow.formula for flow in flows])
    columns = flows[0].per_feature(rows, labels)
    return replace(flows[0], rows=rows, formula=algebra.take(joined, columns))


def _range(node: Node) -> Array:
    start, limit, delta = (constant(each, "bound") for each in node.inputs)
    affordable([math.ceil((limit.item() - start.item()) / delta.item())])
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "ai.onnx.ml.ArrayFeatureExtractor": lambda node: _take(
        move(node.x, np.atleast_2d), node.get("Y").ravel(), -1
    ),
    "ai.onnx.ml.ZipMap": lambda node: node.x,
    "Cast": _cast_to,
    "CastLike": _cast_like,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda node: _take(node.x, node.get("indices"), node.get("axis")),
    "Identity": lambda node: node.x,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda node: _lengths(node.x)[node.get("start") : node.get("end")],
    "Size": lambda node: np.array(math.prod(_lengths(node.x)), object),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda node: move(node.x, lambda array: array.squeeze(tuple(node.axes()) or None)),
    "Tile": _tile,
    "Transpose": lambda node: move(node.x, lambda array: array.transpose(node.get("perm"))),
    "Unsqueeze": _unsqueeze,
}
