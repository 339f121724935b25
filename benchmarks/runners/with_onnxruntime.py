"""ONNX Runtime, on a graph of Gemm nodes with a fixed batch. One row runs on one thread."""

import onnxruntime
from jobs import Runner, flatten
from onnx import helper, numpy_helper

OPERATORS = {"relu": "Relu", "tanh": "Tanh", "identity": "Identity"}


def forward(job):
    nodes, constants = [], []
    for i, (w, b) in enumerate(job.weights):
        constants += [numpy_helper.from_array(w, f"w{i}"), numpy_helper.from_array(b, f"b{i}")]
        if i:
            nodes.append(helper.make_node(OPERATORS[job.activation], [f"z{i - 1}"], [f"h{i}"]))
        nodes.append(helper.make_node("Gemm", [f"h{i}", f"w{i}", f"b{i}"], [f"z{i}"]))
    kind = helper.np_dtype_to_tensor_dtype(job.x.dtype)
    x = helper.make_tensor_value_info("h0", kind, job.x.shape)
    y = helper.make_tensor_value_info(nodes[-1].output[0], kind, job.y.shape)
    graph = helper.make_graph(nodes, "chain", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(job.rows == 1)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, feed = onnxruntime.InferenceSession(model.SerializeToString(), options), {"h0": job.x}
    return Runner(lambda: session.run(None, feed), lambda: flatten(*session.run(None, feed)))
