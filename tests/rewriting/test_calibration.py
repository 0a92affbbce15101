"""`ferrule quantize --calibration`."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from command_line import ferrule_command
from onnx import TensorProto, helper, numpy_helper
from rewriting.test_quantization import K, W, declare, node, quantize, refusal, save

from ferrule.cli.inputs.samples import read_batches
from ferrule.engine.networks.graph import Input
from ferrule.onnx_files.editing import EditedModel
from ferrule.quantization.formats import scheme_of
from ferrule.quantization.gptq import calibrated
from ferrule.rewriting.stepping import Stepper

RANDOM = np.random.default_rng(0)
SQUARE = np.float32(RANDOM.standard_normal((K, K)) / 9)
SAMPLES = np.float32(RANDOM.standard_normal((100, 12)) @ RANDOM.standard_normal((12, K)))
OPTIONS = "--bits", 4, "--group-size", 16, "--calibration"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(position):
    layers = [each for each in onnx.load("out.onnx").graph.node if each.domain == "ferrule"]
    (codes,) = (each.t for each in layers[position].attribute if each.name == "weight")
    return numpy_helper.to_array(codes)


def branch(only):
    return helper.make_graph([only], "branch", [], [declare(only.output[0], "float32", None)])


@pytest.mark.parametrize("is_external", [False, True])
def test_each_layer_is_rounded_for_what_the_rounded_ones_before_it_give(is_external):
    choice = node(
        "If",
        ["flag"],
        ["h"],
        then_branch=branch(node("Add", ["a", "x"], ["sum"])),
        else_branch=branch(node("MatMul", ["a", "v"], ["unseen"], "inner")),
    )
    save(
        [node("MatMul", ["x", "v"], ["a"]), choice, node("Gemm", ["h", "w"], ["y"], transB=1)],
        {"v": SQUARE, "w": W.T, "flag": np.array(True)},
        inputs=[declare("attention_mask", "int64", ["m"])],
        save_as_external_data=is_external,
    )
    padded = np.concatenate([SAMPLES, RANDOM.standard_normal((20, K)) * 50])
    np.savez("samples.npz", x=padded, attention_mask=np.arange(120) < 100)
    layers = quantize(*OPTIONS, "samples.npz")["converted"]
    scheme = scheme_of(4, 16)
    first = calibrated(SQUARE.T, scheme, SAMPLES.T @ SAMPLES)
    hidden = SAMPLES @ first.dequantize().T + SAMPLES
    second = calibrated(W.T, scheme, hidden.T @ hidden)
    for position, weight in enumerate((first, second)):
        assert (written(position) == weight.fields()["weight"]).mean() > 0.99
    change = np.linalg.norm(hidden @ (second.dequantize().T - W)) / np.linalg.norm(hidden @ W)
    assert [layer["output_error"] for layer in layers[1:]] == [None, pytest.approx(change, 0.02)]
    done = ferrule_command("quantize", "in.onnx", "-o", "out.onnx", *OPTIONS, "samples.npz")
    assert "such as 'inner', are not calibrated" in done.err
    assert f"{layers[2]['output_error']:.2%}" in done.out


def test_what_is_held_does_not_grow_with_depth():
    nodes = []
    for i in range(5):
        x = f"h{i}" if i else "x"
        nodes += [node("MatMul", [x, "v"], [f"p{i}"]), node("Add", [x, f"p{i}"], [f"h{i + 1}"])]
    save([*nodes, node("Identity", ["h5"], ["y"])], {"v": SQUARE})
    model = EditedModel(onnx.load("in.onnx"), Path("in.onnx"), Path("out.onnx"))
    stepper, expected = Stepper(model, [{"x": SAMPLES}], nodes[::2]), SAMPLES
    for layer in nodes[::2]:
        np.testing.assert_allclose(stepper.inputs_of(layer)[0], expected, atol=1e-3)
        expected = expected + expected @ SQUARE
        assert len(stepper._held[0]) <= 1


def test_samples_are_divided_as_the_model_takes_them(tmp_path):
    path = tmp_path / "samples.safetensors"
    safetensors.numpy.save_file({"x": SAMPLES, "gain": np.float32([2])}, path)
    for first, size in (("m", 4), (10, 10)):
        inputs = [Input("x", "float32", (first, K)), Input("gain", "float32", (1,))]
        batches = read_batches(path, inputs, print)
        assert np.array_equal([each["x"] for each in batches], SAMPLES.reshape(-1, size, K))
        assert all(each["gain"].tolist() == [2] for each in batches)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": SAMPLES}, "expected an array named 'offset', but it holds 'x'"),
        ({"x": SAMPLES, "offset": SAMPLES[:7]}, "'x' has 100, 'offset' has 7"),
        ({"x": SAMPLES[:0], "offset": SAMPLES[:0]}, "has no samples"),
        ({"x": SAMPLES[:5], "offset": SAMPLES[:5]}, "takes exactly 2 at a time"),
        ({"x": SAMPLES[:, 1:], "offset": SAMPLES}, "expected the shape"),
        ({"x": SAMPLES * np.nan, "offset": SAMPLES}, "'dense': the calibration data gives it"),
    ],
)
def test_bad_samples_are_refused(arrays, message):
    nodes = [node("Add", ["x", "offset"], ["h"]), node("MatMul", ["h", "w"], ["y"], "dense")]
    save(nodes, {"w": W}, inputs=[declare("offset", "float32", [2, K])])
    np.savez("samples.npz", **arrays)
    assert message in refusal(*OPTIONS, "samples.npz")


def test_one_array_cannot_stand_for_several_inputs():
    nodes = [node("Cast", ["i"], ["f"], to=TensorProto.FLOAT), node("MatMul", ["f", "w"], ["y"])]
    save(nodes, {"w": W}, inputs=[declare("i", "int64", ["m", K])])
    np.save("samples.npy", np.ones((4, K)))
    assert "an array for each input" in refusal(*OPTIONS, "samples.npy")


def assert_rounded_for(position, matrix, x):
    expected = calibrated(matrix.T, scheme_of(4, 16), x.T @ x).fields()["weight"]
    assert (written(position) == expected).mean() > 0.99


def test_a_model_of_bfloat16_is_calibrated():
    square, w, half = (each.astype(ml_dtypes.bfloat16) for each in (SQUARE, W, np.array(0.5)))
    halving = helper.make_graph(
        [node("Mul", ["a", "half"], ["b"])], "branch", [], [declare("b", "bfloat16", None)]
    )
    nodes = [
        node("Cast", ["x"], ["narrow"], to=TensorProto.BFLOAT16),
        node("Constant", [], ["half"], value=numpy_helper.from_array(half)),
        node("MatMul", ["narrow", "v"], ["a"], "first"),
        node("If", ["flag"], ["h"], then_branch=halving, else_branch=halving),
        node("MatMul", ["h", "w"], ["product"]),
        node("Cast", ["product"], ["y"], to=TensorProto.FLOAT),
    ]
    save(nodes, {"v": square, "w": w, "flag": np.array(True)})
    np.savez("samples.npz", x=SAMPLES)
    quantize(*OPTIONS, "samples.npz", "--exclude", "first")
    assert_rounded_for(0, w, SAMPLES @ np.float32(square) / 2)
    assert len(quantize(*OPTIONS, "samples.npz")["converted"]) == 2


def test_a_layer_is_calibrated_behind_one_of_fp4():
    codes = (SQUARE * 20).astype(ml_dtypes.float4_e2m1fn)
    nodes = [
        node("DequantizeLinear", ["codes", "scale"], ["v"]),
        node("MatMul", ["x", "v"], ["h"]),
        node("MatMul", ["h", "w"], ["y"]),
    ]
    save(nodes, {"codes": codes, "scale": np.float32(0.5), "w": W}, opset=23, ir_version=11)
    np.savez("samples.npz", x=SAMPLES)
    quantize(*OPTIONS, "samples.npz")
    assert_rounded_for(1, W, SAMPLES @ np.float32(codes) / 2)


def test_padding_is_left_out_of_a_flattened_batch():
    nodes = [node("Reshape", ["tokens", "rows"], ["h"]), node("Gemm", ["h", "w"], ["y"])]
    inputs = [
        declare("tokens", "float32", ["m", 6, K]),
        declare("attention_mask", "int64", ["m", 6]),
    ]
    save(nodes, {"w": W, "rows": np.int64([-1, K])}, inputs=inputs)
    tokens = np.hstack([SAMPLES.reshape(20, 5, K), RANDOM.standard_normal((20, 1, K)) * 50])
    mask = np.tile(np.arange(6) < 5, (20, 1))
    np.savez("samples.npz", x=SAMPLES[:20], tokens=tokens, attention_mask=mask)
    quantize(*OPTIONS, "samples.npz")
    assert_rounded_for(0, W, SAMPLES)


def test_a_plugin_in_front_of_a_layer_is_named():
    nodes = [node("MatMul", ["x", "v"], ["h"], "first"), node("MatMul", ["h", "w"], ["y"])]
    save(nodes, {"v": SQUARE, "w": W})
    quantize("--exclude", "w")
    Path("out.onnx").replace("in.onnx")
    np.savez("samples.npz", x=SAMPLES)
    assert "cannot run 'first', which is a Quantized" in refusal(*OPTIONS, "samples.npz")


def test_the_samples_are_not_overwritten():
    save([node("MatMul", ["x", "w"], ["y"])], {"w": W})
    np.savez("samples.npz", x=SAMPLES)
    assert "is read by this command" in refusal(*OPTIONS, "samples.npz", output="samples.npz")
