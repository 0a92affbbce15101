"""A node is replaced only when its meaning is known, and otherwise is kept with the reason."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hosts.onnxruntime.support import declare, open_session
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from rewriting.test_untouched import SPARSE

import ferrule
from ferrule.onnx_files import opsets
from ferrule.rewriting.operators import rewrite_model
from ferrule.rewriting.quantization import Settings, quantize_model

SHAPES = {
    "vector": [16],
    "x": [16, 16],
    "stack": [2, 16, 16],
    "image": [1, 1, 1, 4],
    "grid": [1, 1, 4, 2],
    "volume": [1, 1, 1, 1, 4],
    "deep": [1] * 8 + [16],
    "any": None,
}
CONSTANTS = {
    "w": np.eye(16, dtype=np.float32),
    "codes": np.ones((16, 16), np.int8),
    "blocks": np.ones((16, 1, 8), np.uint8),
    "no blocks": np.ones((0, 1, 8), np.uint8),
    "one": np.array(1, np.float32),
    "scales": np.ones(16, np.float32),
    "column": np.ones((16, 1), np.float32),
    "nan": np.array(np.nan, np.float32),
    "most": np.array([3]),
    "index": np.zeros(16, np.int64),
}


def node(op_type, inputs, output="y", **attributes):
    return helper.make_node(op_type, inputs.split(","), [output], output, **attributes)


def model_of(nodes, opset):
    """It has only the inputs and constants that its nodes read."""
    read = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "g",
        [declare(name, "f4", shape) for name, shape in SHAPES.items() if name in read],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(array, name) for name, array in CONSTANTS.items() if name in read],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewrite(model):
    onnx.save(model, "in.onnx")
    return rewrite_model(Path("in.onnx"), Path("out.onnx"))[0]


def quantize(model):
    onnx.save(model, "in.onnx")
    return quantize_model(Path("in.onnx"), Path("out.onnx"), Settings(), lambda *_: None)


def assert_kept(command, model, reason):
    with pytest.raises(ferrule.FileError) as caught:
        command(model)
    assert reason in str(caught.value).partition("\n  'y': ")[2]


def scatter(**attributes):
    return node("ScatterElements", "vector,index,vector", **attributes)


@pytest.mark.parametrize(
    ("opset", "kept", "reason"),
    [
        (18, node("DeformConv", "image,image,image"), "not known in opset 18"),
        (19, node("DeformConv", "volume,volume,volume"), "not known to have 4 axes"),
        (19, node("DeformConv", "any,any,any"), "not known to have 4 axes"),
        (19, node("DeformConv", "image,any,any", pads=[1, 1]), "not 4 numbers"),
        (19, node("DeformConv", "image,any,any", pads=[0, 0, 0, -1]), "from 0 to 2**20, not -1"),
        (15, node("GridSample", "image,grid"), "not known in opset 15"),
        (16, node("GridSample", "volume,any"), "not known to have 4 axes"),
        (20, node("GridSample", "any,grid"), "not known to have 4 or 5 axes"),
        (16, node("GridSample", "image,grid", mode="linear"), "not 'bilinear'"),
        (20, node("GridSample", "image,grid", mode="bilinear"), "not 'linear'"),
        (20, node("GridSample", "volume,any", mode="cubic"), "not known to have 4 axes"),
        (20, node("GridSample", "image,grid", mode="cubic", padding_mode="border"), "disagree"),
        (20, node("GridSample", "image,grid", padding_mode="wrap"), "not 'wrap'"),
        (20, node("GridSample", "image,grid", align_corners=2), "not 0 or 1"),
        (20, node("GridSample", "image,grid", align_corners=1.0), "one INT as 'align_corners'"),
        (20, node("GridSample", "image,grid,one"), "number of inputs"),
        (13, node("NonZero", "any"), "may be a scalar"),
        (13, node("NonZero", "one"), "is a scalar"),
        (13, node("NonZero", "deep"), "more than 8 axes"),
        (11, node("NonMaxSuppression", "x,vector,most"), "3 axes"),
        (11, node("NonMaxSuppression", "any,any,most,nan"), "from 0 to 1"),
        (11, node("NonMaxSuppression", "any,any", center_point_box=2), "not 0 or 1"),
        (9, node("RoiAlign", "image,x,index"), "not known in opset 9"),
        (16, node("RoiAlign", "x,x,index"), "4, 2 and 1 axes"),
        (16, node("RoiAlign", "image,x,index", spatial_scale=0.0), "spatial_scale is 0"),
        (16, node("RoiAlign", "image,x,index", output_width=0), "from 1 to"),
        (16, node("RoiAlign", "image,x,index", coordinate_transformation_mode="a"), "is 'a'"),
        (13, scatter(reduction="add"), "no attribute 'reduction'"),
        (16, scatter(reduction="max"), "which opset 16 lacks"),
        (18, scatter(reduction="mean"), "which opset 18 lacks"),
        (18, scatter(reduction="add", axis=-2), "no axis -2"),
        (11, node("Unique", "vector", axis=1), "no axis 1"),
        (11, node("Unique", "any", axis=0), "compares slices"),
        (11, node("Unique", "vector", sorted=-1), "not 0 or 1"),
    ],
)
def test_rewrite_keeps(opset, kept, reason):
    assert_kept(rewrite, model_of([kept], opset), reason)


def behind(*nodes):
    return [*nodes, node("MatMul", "x,t")]


def dequantized(inputs, **attributes):
    return behind(node("DequantizeLinear", inputs, "t", **attributes))


def n_bits(inputs):
    return node("MatMulNBits", inputs, domain="com.microsoft", K=16, N=16, block_size=16)


@pytest.mark.parametrize(
    ("opset", "nodes", "reason"),
    [
        (21, [node("MatMul", "x,w", transB=1)], "no attribute 'transB'"),
        (21, [node("MatMul", "x,w,scales")], "number of inputs"),
        (21, [node("MatMul", "deep,w")], "more than 8 axes"),
        (21, [node("Gemm", "x,w", alpha=2)], "one FLOAT as 'alpha'"),
        (29, [node("Gemm", "stack,w", transA=1)], "not known to be a matrix"),
        (29, [node("Gemm", "vector,w", transA=1)], "not known to be a matrix"),
        (29, [node("Gemm", "any,w", transA=1)], "not known to be a matrix"),
        (21, behind(node("Transpose", "w", "t", perm=[-2, -1])), "fits no matrix"),
        (21, behind(node("Identity", "w", "t", negate=1)), "no attribute 'negate'"),
        (5, behind(node("Cast", "w", "t", to="FLOAT")), "names its type as text"),
        (21, behind(node("Neg", "w", "t")), "come from Neg"),
        (21, behind(helper.make_node("Constant", [], ["t"], sparse_value=SPARSE)), "from Constant"),
        (21, [node("QuantizeLinear", "w,one", "q"), *dequantized("q,one")], "by QuantizeLinear"),
        (10, dequantized("codes,scales"), "before opset 13"),
        (19, dequantized("codes,column", block_size=16), "no attribute 'block_size'"),
        (21, dequantized("codes,scales", axis=3), "axis 3"),
        (21, dequantized("codes,scales", axis=0, block_size=16), "scales of [16]"),
        (21, dequantized("codes,column"), "scales of [16, 1]"),
        (21, dequantized("codes,nan"), "scales are NaN"),
        (21, [n_bits("x,no blocks,scales")], "weights are empty"),
        (21, [n_bits("x,blocks,scales,,,,one")], "number of inputs"),
    ],
)
def test_quantize_keeps(opset, nodes, reason):
    assert_kept(quantize, model_of(nodes, opset), reason)


CONVERTIBLE = [
    (rewrite, node("GridSample", "image,grid")),
    (rewrite, node("NonMaxSuppression", "any,any,most", center_point_box=1)),
    (rewrite, node("NonZero", "x")),
    (rewrite, node("RoiAlign", "image,x,index")),
    (rewrite, scatter(reduction="add")),
    (rewrite, node("Unique", "vector", axis=-1)),
    (quantize, node("MatMul", "any,w")),
    (quantize, node("Gemm", "x,w", transA=1)),
    (quantize, n_bits("x,blocks,scales")),
]


@pytest.mark.parametrize(("command", "known"), CONVERTIBLE)
def test_every_operator_is_kept_outside_its_known_definition(command, known):
    def fresh():
        return model_of([known], 21)

    model = fresh()
    model.graph.node[0].attribute.append(helper.make_attribute("__note", "of a tool"))
    command(model)
    assert onnx.load("out.onnx").graph.node[-1].domain == "ferrule"

    model = fresh()
    for each in model.opset_import:
        each.version = 1000
    assert_kept(command, model, "not known in opset 1000")

    model = fresh()
    model.opset_import.add(domain=known.domain or "ai.onnx", version=22)
    assert_kept(command, model, "does not import one opset")
    del model.opset_import[:]
    assert_kept(command, model, "does not import one opset")

    model = fresh()
    model.graph.node[0].attribute.append(helper.make_attribute("novel", 1))
    assert_kept(command, model, "no attribute 'novel'")

    model = fresh()
    model.functions.add(domain=known.domain, name=known.op_type)
    assert_kept(command, model, "its own definition")

    model = fresh()
    body = helper.make_graph([known], "body", [], [onnx.ValueInfoProto(name="y")])
    function = model.functions.add(domain="acme", name="Block", input=known.input, output=["z"])
    function.node.append(node("Loop", ",", "z", body=body))
    model.graph.node[0].op_type, model.graph.node[0].domain = "Block", "acme"
    assert_kept(command, model, "inside the function 'Block'")


def test_a_later_opset_is_taken_only_where_the_operator_has_not_changed(monkeypatch):
    monkeypatch.setattr(opsets, "NEWEST_OPSET", 20)
    outcomes = rewrite(model_of([node("NonZero", "x", "z"), node("GridSample", "image,grid")], 22))
    assert [each.plugin for each in outcomes] == ["NonZeroPlugin", None]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_nearest_breaks_ties_as_onnx_does(padding, align_corners):
    sampling = node(
        "GridSample",
        "image,grid",
        mode="nearest",
        padding_mode=padding,
        align_corners=align_corners,
    )
    model = model_of([sampling], 20)
    width = 4 + align_corners  # The positions are then exact.
    model.graph.input[0].CopyFrom(declare("image", "f4", [1, 1, 1, width]))
    model.graph.input[1].CopyFrom(declare("grid", "f4", [1, 1, 57, 2]))
    grid = np.zeros((1, 1, 57, 2), np.float32)
    grid[..., 0] = np.arange(-28, 29) / 8
    inputs = {"image": np.arange(1, width + 1, dtype="f4").reshape(1, 1, 1, -1), "grid": grid}
    if padding == "reflection" and not align_corners:
        assert_kept(rewrite, model, "ties of reflected positions")
        return
    rewrite(model)
    found = ferrule.build(ferrule.Network.from_onnx("out.onnx"), device="cpu").context().run(inputs)
    if align_corners:  # The reference divides by zero on an axis of one pixel.
        inputs["image"] = inputs["image"].repeat(3, axis=2)
    np.testing.assert_array_equal(found["y"], ReferenceEvaluator(model).run(None, inputs)[0])


def test_a_reflected_tie_keeps_its_value():
    sampling = node("GridSample", "image,grid", mode="nearest", padding_mode="reflection")
    outcomes = rewrite(model_of([sampling, node("NonZero", "image", "z")], 20))
    assert [each.plugin for each in outcomes] == [None, "NonZeroPlugin"]
    result = onnx.load("out.onnx")
    result.graph.node.pop()
    grid = np.float32([[[[x, 0] for x in (-2.5, -1.5, 1.5, 2.5)]]])
    (y,) = open_session(result).run(None, {"image": np.float32([[[[1, 2, 3, 4]]]]), "grid": grid})
    assert y.ravel().tolist() == [4, 2, 4, 2]


@pytest.mark.parametrize(("axis", "rest"), [({}, []), ({"axis": 0}, ["Add"])])
def test_an_old_add_along_rows_is_no_bias(axis, rest):
    quantize(
        model_of([node("MatMul", "x,w", "t"), node("Add", "t,scales", broadcast=1, **axis)], 6)
    )
    assert [each.op_type for each in onnx.load("out.onnx").graph.node[1:]] == rest


def test_weights_that_a_run_can_override_or_that_are_sparse_are_listed():
    model = model_of(behind(node("Transpose", "w", "t")), 21)
    model.graph.input.append(declare("w", "f4", [16, 16]))
    assert_kept(quantize, model, "also an input of the model")

    branch = helper.make_graph([node("MatMul", "x,w")], "b", [], [onnx.ValueInfoProto(name="y")])
    model.graph.node[1].CopyFrom(node("If", "x", "z", then_branch=branch, else_branch=branch))
    model.graph.output[0].name = "z"
    assert_kept(quantize, model, "also an input of the model")

    model = model_of([node("MatMul", "x,sparse")], 21)
    model.graph.sparse_initializer.append(SPARSE)
    assert_kept(quantize, model, "weights are sparse")


def test_no_shape_is_declared_from_a_default():
    nodes = [node("Reshape", "any,extents", "r"), node("MatMul", "r,w", "t"), node("Shape", "t")]
    model = model_of(nodes, 21)
    model.graph.initializer.append(numpy_helper.from_array(np.array([2, 16]), "extents"))
    model.graph.input.append(declare("extents", "i8", [2]))
    quantize(model)
    (declared,) = onnx.load("out.onnx").graph.value_info
    assert 2 not in [each.dim_value for each in declared.type.tensor_type.shape.dim]


def test_each_branch_has_its_own_names():
    def branch(*nodes):
        weights = numpy_helper.from_array(CONSTANTS["w"], "own")
        return helper.make_graph(nodes, "b", [], [declare("t", "f4", None)], [weights])

    choice = node(
        "If",
        "flag",
        then_branch=branch(node("MatMul", "x,own", "t")),
        else_branch=branch(node("Add", "x,own", "t")),
    )
    model = model_of(
        [node("Cast", "one", "flag", to=TensorProto.BOOL), node("Neg", "x", "n"), choice], 21
    )
    quantize(model)
    branches = {each.name: each.g for each in onnx.load("out.onnx").graph.node[-1].attribute}
    assert [len(branches[each].initializer) for each in ("then_branch", "else_branch")] == [0, 1]
