"""`ferrule quantize` with FP8 and FP4, against ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from rewriting.test_quantization import (
    K,
    N,
    W,
    X,
    declare,
    node,
    operators,
    quantize,
    refusal,
    save,
)

import ferrule

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
RANDOM = np.random.default_rng(0)
FP8 = (RANDOM.standard_normal((N, K)) * 50).astype(E4M3)
FP4 = RANDOM.integers(0, 16, (N, K), np.uint8).view(E2M1)
NVFP4 = {"q": FP4, "b": np.abs(FP8[:, :5]), "g": np.float32([0.013])}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scales(*shape):
    return np.asarray(RANDOM.random(shape), np.float32)


def dequantize(*inputs, output="w", **attributes):
    return node("DequantizeLinear", inputs, [output], **attributes)


def written_plugin(name):
    layer = onnx.load("out.onnx").graph.node[-1]
    assert layer.op_type == name
    creator, fields = getattr(ferrule.ops, name), {}
    for each in layer.attribute:
        value = onnx.helper.get_attribute_value(each)
        value = numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        fields[each.name] = value.decode() if isinstance(value, bytes) else value
    return creator.create({each.name: fields[each.name] for each in creator.fields})


def written_weights():
    """[N, K], by the plugin's own reference, which needs nothing compiled."""
    assert operators() == ["FloatQuantizedMatmulPlugin"]
    return written_plugin(operators()[0]).reference(np.eye(K, dtype=np.float32), None).T


TWO_NODES = [dequantize("b", "g", output="s"), dequantize("q", "s", axis=-1, block_size=16)]
PATTERNS = {
    "one scale": ("fp8", [dequantize("q", "s")], {"q": FP8, "s": scales(1)}),
    "rows": (
        "fp8",
        [dequantize("q", "s", "z", axis=0)],
        {"q": FP8, "s": scales(N), "z": np.zeros(N, E4M3)},
    ),
    "blocks, transposed": (
        "fp8",
        [dequantize("q", "s", output="t", axis=0, block_size=64), node("Transpose", ["t"], ["w"])],
        {"q": FP8.T, "s": scales(2, N)},
    ),
    "quantized in the graph": (
        "fp8",
        [node("QuantizeLinear", ["f", "s", "z"], ["q"], axis=0), dequantize("q", "s", "z", axis=0)],
        {"f": W.T, "s": scales(N) / 100, "z": np.zeros(N, E4M3)},
    ),
    "float scales": ("fp4", [dequantize("q", "s", block_size=16)], {"q": FP4, "s": scales(N, 5)}),
    "exponents": (
        "mxfp4",
        [dequantize("q", "s", block_size=32, output_dtype=TensorProto.FLOAT)],
        {"q": FP4, "s": scales(N, 3).astype(E8M0)},
    ),
    "two nodes": ("nvfp4", TWO_NODES, NVFP4),
}
GEMM = node("Gemm", ["x", "w"], ["y"], transB=1)


def expected_weights():
    return ReferenceEvaluator("in.onnx").run(["w"], {"x": X})[0]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_converts_without_loss(name):
    format, nodes, constants = PATTERNS[name]
    save([*nodes, GEMM], constants, opset=24)
    (layer,) = quantize("--bits", 4)["converted"]
    assert (layer["format"], layer["error"]) == (format, 0)
    np.testing.assert_allclose(written_weights(), expected_weights(), rtol=2**-22)
    assert not onnx.load("out.onnx").graph.initializer


def test_the_habits_of_modelopt():
    """It lists the weights as inputs, appends nodes out of order, and uses TensorRT's domain."""
    turn, product = node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])
    save([*TWO_NODES, turn, product], NVFP4, opset=23)
    expected, model = expected_weights(), onnx.load("in.onnx")
    del model.graph.node[:]
    model.graph.node.extend([turn, product, *TWO_NODES])
    model.graph.node[-1].domain = "trt"
    model.opset_import.add(domain="trt", version=1)
    model.graph.input.extend(declare(name, x.dtype.name, x.shape) for name, x in NVFP4.items())
    onnx.save(model, "in.onnx")
    quantize()
    np.testing.assert_allclose(written_weights(), expected, rtol=2**-22)
    assert [each.name for each in onnx.load("out.onnx").graph.input] == ["x"]


@pytest.mark.parametrize(
    ("constants", "attributes", "reason"),
    [
        ({"q": FP8.astype(ml_dtypes.float8_e5m2), "s": scales()}, {}, "codes are float8e5m2"),
        ({"q": FP8, "s": scales(N, 3)}, {"block_size": 32}, "fp8 needs a multiple of 64"),
        ({"q": FP8, "s": scales(), "z": np.ones((), E4M3)}, {}, "zero points are not zero"),
        ({"q": np.full((N, K), np.nan, E4M3), "s": scales()}, {}, "NaN"),
    ],
)
def test_what_the_plugin_cannot_hold_is_named(constants, attributes, reason):
    save([dequantize(*constants, **attributes), GEMM], constants, opset=24)
    assert reason in refusal()


@pytest.mark.parametrize(
    ("options", "block", "error"),
    [
        (["--format", "fp8"], None, 0.026),
        (["--format", "fp8", "--block", "8x64"], [8, 64], 0.026),
        (["--format", "fp8", "--block", "tensor"], "tensor", 0.026),
        (["--format", "mxfp4"], [1, 32], 0.112),
        (["--format", "nvfp4"], [1, 16], 0.095),
        (["--format", "nvfp4", "--clip"], [1, 16], 0.081),
    ],
)
def test_floats_are_rounded_to_a_format(options, block, error):
    save([GEMM], {"w": W.T})
    (layer,) = quantize(*options)["converted"]
    assert (layer["format"], layer["block"]) == (options[1], block)
    measured = np.linalg.norm(written_weights() - W.T) / np.linalg.norm(W)
    assert measured == pytest.approx(layer["error"], rel=1e-4)
    assert measured == pytest.approx(error, rel=0.07)


@pytest.mark.parametrize(
    ("format", "dtype", "scale"), [("fp8", E4M3, 2**-8), ("int8", np.int8, 2**-6)]
)
def test_the_rounding_of_an_input_becomes_a_stored_scale(format, dtype, scale):
    nodes = [node("QuantizeLinear", ["x", "a", "z"], ["c"]), dequantize("c", "a", "z", output="r")]
    nodes += [dequantize("q", "s", axis=0), node("Gemm", ["r", "w"], ["y"], transB=1)]
    constants = {
        "q": FP4.astype(np.float32).astype(dtype),
        "s": scales(N),
        "z": np.zeros((), dtype),
    }
    save(nodes, constants | {"a": np.array(scale, np.float32)})
    (expected,) = ReferenceEvaluator("in.onnx").run(None, {"x": X})
    assert quantize("--activations", format)["converted"][0]["activations"] == format
    assert operators() == ["W8A8MatmulPlugin"]
    np.testing.assert_allclose(written_plugin(operators()[0]).reference(X), expected, atol=1e-3)
    assert quantize()["converted"][0]["activations"] is None
    assert operators()[:2] == ["QuantizeLinear", "DequantizeLinear"]
    save(nodes, constants | {"a": np.array(scale, np.float32), "z": np.ones((), dtype)})
    quantize("--activations", format)
    assert operators() == ["QuantizeLinear", "DequantizeLinear", "W8A8MatmulPlugin"]


def test_modelopt_has_its_own_nodes_for_that():
    pair = [
        node(f"TRT_FP8{name}Linear", [x, "a"], [y], domain="trt")
        for name, x, y in (("Quantize", "x", "c"), ("Dequantize", "c", "r"))
    ]
    nodes = [*pair, dequantize("q", "s"), node("Gemm", ["r", "w"], ["y"], transB=1)]
    save(nodes, {"q": FP8, "s": scales(), "a": np.float32([0.25])})
    model = onnx.load("in.onnx")
    model.opset_import.add(domain="trt", version=1)
    onnx.save(model, "in.onnx")
    quantize("--activations", "fp8")
    (layer,) = onnx.load("out.onnx").graph.node
    assert (layer.input, onnx.helper.get_node_attr_value(layer, "activation_scale")) == (
        ["x"],
        0.25,
    )


def test_activations_go_with_the_weights_that_can_take_them():
    save([GEMM], {"w": W.T})
    quantize("--activations", "fp8", "--activation-scale", "group")
    plugin = written_plugin("W8A8MatmulPlugin")
    assert np.linalg.norm(plugin.reference(X) - X @ W) < 0.045 * np.linalg.norm(X @ W)
    square = {"q": np.tile(FP8[:1], (130, 1)), "s": np.float32([[2]] * 128 + [[3]] * 2)}
    save([dequantize("q", "s", block_size=128), GEMM], square)
    (layer,) = quantize("--activations", "fp8")["converted"]
    assert (layer["block"], layer["activations"]) == ([128, 128], "fp8")
    save([*TWO_NODES, GEMM], NVFP4, opset=23)
    done = ferrule_command("quantize", "in.onnx", "-o", "out.onnx", "--activations", "fp8")
    assert "cannot meet fp8 activations" in done.err
    assert operators() == ["FloatQuantizedMatmulPlugin"]


def test_options_that_do_not_go_together():
    save([GEMM], {"w": W.T})
    assert "but these are int4" in refusal("--bits", 4, "--activations", "fp8")
    assert "not 'row'" in refusal("--activations", "int8", "--activation-scale", "row")
    assert "use --block" in refusal("--format", "fp8", "--group-size", 128)
    assert "rows x columns" in refusal("--format", "fp8", "--block", "128")
    assert "always symmetric" in refusal("--format", "nvfp4", "--asymmetric")
    assert "int8 takes a group_size" in refusal("--block", "128x128")
