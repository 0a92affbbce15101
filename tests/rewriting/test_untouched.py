"""Whatever surrounds a replaced node is written back exactly as it was read."""

import numpy as np
import onnx
import pytest
from hosts.onnxruntime.support import declare
from onnx import TensorProto, helper, numpy_helper

from ferrule.rewriting.quantization import Settings, quantize_model

W = np.ones((16, 4), np.float32)
LAYER = helper.make_node("MatMul", ["x", "w"], ["y"])
SPARSE = helper.make_sparse_tensor(
    helper.make_tensor("sparse", TensorProto.FLOAT, [1], [2.0]),
    helper.make_tensor("", TensorProto.INT64, [1], [3]),
    [4],
)


@pytest.fixture
def model():
    graph = helper.make_graph(
        [LAYER],
        "g",
        [declare("x", "f4", [1, 16])],
        [declare("y", "f4", [1, 4])],
        [numpy_helper.from_array(W, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def quantized(model, folder):
    onnx.save(model, folder / "in.onnx")
    quantize_model(folder / "in.onnx", folder / "out.onnx", Settings(), lambda *_: None)
    return onnx.load(folder / "out.onnx")


def test_rare_parts_of_a_model_survive(model, tmp_path):
    graph = model.graph
    graph.sparse_initializer.append(SPARSE)
    graph.node.extend(
        [
            helper.make_node("Constant", [], ["few"], sparse_value=SPARSE),
            helper.make_node("Sum", ["y", "few", "sparse"], ["z"]),
            helper.make_node("Split", ["z"], ["half", ""], axis=1),
            helper.make_node("Tokenize", ["z"], ["words"], domain="acme", bytes=[b"\xff"]),
            helper.make_node("ZipMap", ["z"], ["map"], domain="ai.onnx.ml"),
        ]
    )
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, floats))
    graph.output.append(helper.make_value_info("map", maps))
    graph.initializer.add(name="of a future type", data_type=99, int32_data=[1], dims=[1])
    model.training_info.add().algorithm.name = "step"
    result = quantized(model, tmp_path)
    assert result.graph.node[0].op_type == "QuantizedMatmulPlugin"
    result.graph.node[0].CopyFrom(LAYER)
    result.graph.initializer.insert(0, graph.initializer[0])
    assert result.opset_import.pop().domain == "ferrule"
    assert result == model


def test_weights_that_a_branch_returns_stay(model, tmp_path):
    branch = helper.make_graph([], "branch", [], [declare("w", "f4", W.shape)])
    model.graph.input.append(declare("flag", "bool", []))
    model.graph.node.append(
        helper.make_node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch)
    )
    assert quantized(model, tmp_path).graph.initializer == model.graph.initializer
