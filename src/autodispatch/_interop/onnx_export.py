"""A chain as an ONNX model."""

import math
from typing import Any

import numpy as np

from autodispatch._graph.pointwise import SOFTPLUS_LINEAR_FROM
from autodispatch._interop.limits import FilePath
from autodispatch._interop.onnx_erf import ERF
from autodispatch._interop.onnx_package import onnx
from autodispatch._models.nn.chain import Chain
from autodispatch._models.parts.centring import centred
from autodispatch._models.parts.layers import Dense, Scale, activation_of
from autodispatch._models.parts.net import net_of
from autodispatch._storage import write_atomically

#: Old enough for most runtimes and verification tools, and new enough for all that is needed.
_OPSET, _IR_VERSION = 13, 8
_OPERATORS = {
    "elu": "Elu",
    "leaky_relu": "LeakyRelu",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "softmax": "Softmax",
    "softplus": "Softplus",
    "tanh": "Tanh",
}


class _Graph:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []

    def constant(self, values: Any, name: str = "") -> str:
        name = name or f"constant{len(self.tensors)}"
        self.tensors.append(onnx.numpy_helper.from_array(np.asarray(values, self.dtype), name))
        return name

    def __call__(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        """Add a node, and give the name of its result."""
        name = f"{operator}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(onnx.helper.make_node(operator, names, [name], name, **attributes))
        return name


def to_onnx(chain: Chain, path: FilePath) -> None:
    """Write a model from "input" of shape (batch, n_in) to "output" of shape (batch, n_out)."""
    graph, x = _Graph(chain.dtype), "input"
    for index, layer in enumerate(chain.layers):
        if isinstance(layer, Scale) and index == 0:
            x = _leading_scale(graph, layer, x)
        elif isinstance(layer, Scale):
            x = graph("Mul", x, graph.constant(layer.mul, f"layers.{index}.mul"))
            x = graph("Add", x, graph.constant(layer.add, f"layers.{index}.add"))
        elif not isinstance(layer, Dense) or not isinstance(activation_of(layer)[0], str):
            raise ValueError(f"to_onnx cannot write layer {index}, {layer!r}; use save or pickle")
        else:
            arrays = zip(("weight", "bias"), layer.weights or (), strict=True)
            names = [graph.constant(a, f"layers.{index}.{k}") for k, a in arrays if a is not None]
            x = _activation(graph, layer, graph("Gemm", x, *names))
    graph.nodes[-1].output[0] = "output"

    helper, structure = onnx.helper, net_of(chain).structure
    element = helper.np_dtype_to_tensor_dtype(chain.dtype)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element, ["batch", width])]
        for name, width in (("input", structure.n_in), ("output", structure.n_out))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "chain", inputs, outputs, graph.tensors),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="autodispatch",
    )
    if any(node.domain == ERF.domain for node in graph.nodes):
        model.functions.append(ERF)
        model.opset_import.append(helper.make_opsetid(ERF.domain, 1))
    write_atomically(path, model.SerializeToString())


def _leading_scale(graph: _Graph, scale: Scale, x: str) -> str:
    """(x - centre) mul + rest, with the constants that the chain itself uses."""
    if scale._rounds_to and graph.dtype == np.float64:
        x = graph("Cast", graph("Cast", x, to=onnx.TensorProto.FLOAT), to=onnx.TensorProto.DOUBLE)
    mul, add = np.broadcast_arrays(scale.mul, scale.add)
    _, rest, *pieces = centred(mul, add, graph.dtype.name)
    for piece in filter(np.any, pieces):
        x = graph("Sub", x, graph.constant(piece))
    x = graph("Mul", x, graph.constant(scale.mul, "layers.0.mul"))
    return graph("Add", x, graph.constant(rest, "layers.0.add")) if rest.any() else x


def _activation(graph: _Graph, layer: Dense, z: str) -> str:
    """In float64 more is spelt out: attributes are float32, and so are many runtimes' kernels."""
    name, a = activation_of(layer)
    is_double = graph.dtype == np.float64
    match name:
        case "identity":
            return z
        case "silu":
            return graph("Mul", z, graph("Sigmoid", z))
        case "gelu":
            erf = graph(
                "Erf", graph("Div", z, math.sqrt(2)), domain=ERF.domain if is_double else ""
            )
            twice_cdf = graph("Add", erf, 1.0)
            return graph("Mul", graph("Mul", z, twice_cdf), 0.5)
        case "leaky_relu" if is_double and a is not None:
            return graph("Where", graph("Greater", z, 0.0), z, graph("Mul", z, a))
        case "elu" if is_double and a is not None:
            below = graph("Mul", graph("Sub", graph("Exp", z), 1.0), a)
            return graph("Where", graph("Greater", z, 0.0), z, below)
        case "softplus" if is_double:
            curve = graph("Log", graph("Add", graph("Exp", z), 1.0))
            return graph("Where", graph("Greater", z, SOFTPLUS_LINEAR_FROM), z, curve)
    return graph(_OPERATORS[str(name)], z, **({} if a is None else {"alpha": a}))
