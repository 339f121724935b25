"""An ONNX file: its model, and the values of its tensors."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autodispatch._interop import limits
from autodispatch._interop.limits import FilePath, quoted
from autodispatch._interop.onnx_package import DecodeError, onnx
from autodispatch._routes.places import Array


class Source:
    def __init__(self, path: FilePath) -> None:
        self._path = Path(path)
        self.model = onnx.ModelProto()
        try:
            self.model.ParseFromString(limits.read_bounded(path))
        except DecodeError:
            raise ValueError("it is truncated, damaged or not an ONNX file") from None
        if not self.model.graph.output or not self.model.ir_version:
            raise ValueError("it holds no graph; it is truncated or not an ONNX file")
        if not self.model.opset_import and self.model.ir_version >= 3:
            raise ValueError("it names no opset; it is truncated or damaged")
        limits.at_most(len(self.model.graph.node), limits.MAX_NODES, "nodes")

    @cached_property
    def has_halves(self) -> bool:
        """Whether it stores, takes or gives any float16."""
        graph = self.model.graph
        stored = *graph.initializer, *(each.t for node in graph.node for each in node.attribute)
        declared = (each.type.tensor_type.elem_type for each in (*graph.input, *graph.output))
        return onnx.TensorProto.FLOAT16 in (*(each.data_type for each in stored), *declared)

    def decode(self, tensor: Any) -> Array:
        """Its values, with float16 as float32."""
        values = self._stored(tensor)
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def _stored(self, tensor: Any) -> Array:
        """They are counted against its shape before anything of that shape is made."""
        try:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype.kind not in "fiub" or dtype.isbuiltin != 1:
                raise ValueError(f"it has the type {dtype}")
            if min(tensor.dims, default=0) < 0:
                raise ValueError("it has a negative length")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get("location") != self._data_path.name:
                raise ValueError(
                    f"its values are in {quoted(entries.get('location'))}, and only "
                    f"{self._data_path.name!r} beside the model is ever read; make one file of "
                    f"them with onnx.save(onnx.load(path), path)"
                )
            count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
            if int(entries.get("length", count * dtype.itemsize)) != count * dtype.itemsize:
                raise ValueError("its length does not match its shape")
            return np.frombuffer(self._data, dtype, count, offset).reshape(tensor.dims)
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"the tensor {quoted(tensor.name)} cannot be read: {error}") from None

    @property
    def _data_path(self) -> Path:
        """Where PyTorch puts large tensors. It comes from the caller's path, not from the file."""
        return self._path.with_name(f"{self._path.name}.data")

    @cached_property
    def _data(self) -> bytes:
        try:
            return limits.read_bounded(self._data_path)
        except FileNotFoundError:
            raise ValueError(f"{os.fspath(self._data_path)} is missing") from None
