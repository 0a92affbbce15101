"""`ferrule quantize`, against ONNX Runtime's results for the model that it started from."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, open_session
from onnx import TensorProto, helper, numpy_helper

import ferrule
from ferrule.hosts import onnxruntime as host
from ferrule.onnx_files.plugin_nodes import parser_problems
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices, limits

pytest.importorskip("onnxruntime")
K, N = 80, 23
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, K), np.float32)
W = RANDOM.standard_normal((K, N), np.float32)
BIAS = RANDOM.standard_normal(N, np.float32)
node = helper.make_node


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    plugins = (
        ferrule.ops.QuantizedMatmulPlugin(weight=[0], scales=[1], bits=bits) for bits in (8, 4)
    )
    uses = [Use(plugin, ("float32", c)) for plugin in plugins for c in ("absent", "float32")]
    path = tmp_path_factory.mktemp("quantize") / "lib.so"
    return host.export(
        uses, path, devices=["cpu"], archs=[devices.target_of(devices.CPU).arch]
    ).path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(nodes, constants, *, inputs=(), ir_version=10, opset=21, **options):
    tensors = [
        v if isinstance(v, TensorProto) else numpy_helper.from_array(v, k)
        for k, v in constants.items()
    ]
    inputs = [declare("x", "float32", ["m", K]), *inputs]
    graph = helper.make_graph(nodes, "g", inputs, [declare("y", "float32", [None, None])], tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), "in.onnx", **options
    )


def quantize(*options):
    done = ferrule_command("quantize", "in.onnx", "-o", "out.onnx", "--json", *options)
    assert done.status == 0, done.err
    onnx.checker.check_model("out.onnx")
    return json.loads(done.out)


def refusal(*options, output="out.onnx"):
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    done = ferrule_command("quantize", "in.onnx", "-o", output, *options)
    assert done.status == 1
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before
    return done.err


def operators():
    return [each.op_type for each in onnx.load("out.onnx").graph.node]


def change_of_result(library):
    # Otherwise ONNX Runtime rounds the activations of the original.
    exact = open_session("in.onnx", **{"session.disable_quant_qdq": "1"}).run(None, {"x": X})[0]
    y = open_session("out.onnx", library).run(None, {"x": X})[0]
    assert y.shape == exact.shape
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("options", [[], ["--external-data"]])
def test_a_node_for_tensorrts_provider_has_its_domain_and_every_field(library, options):
    save([node("MatMul", ["x", "w"], ["y"])], {"w": W})
    assert "the domain can be 'trt.plugins'" in refusal("--domain", "trt")
    quantize("--domain", "trt.plugins", *options)
    (written,) = onnx.load("out.onnx").graph.node
    assert written.domain == "trt.plugins"
    fields = [field.name for field in ferrule.ops.QuantizedMatmulPlugin.fields]
    wanted = {*fields, "constant_inputs", "tensorrt_input_types"}
    assert wanted <= {each.name for each in written.attribute}
    session = open_session("out.onnx", library, **{"ferrule.extra_domains": "trt.plugins"})
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ W, atol=0.3)


@pytest.mark.parametrize(
    ("options", "form", "error"),
    [
        ([], (8, None), 0.006),
        (["--int8-activations"], (8, None), 0.006),
        (["--bits", 4], (4, 128), 0.11),
        (["--bits", 4, "--group-size", 16, "--asymmetric"], (4, 16), 0.068),
    ],
)
def test_a_matmul_takes_its_bias_along(library, options, form, error):
    save(
        [node("MatMul", ["x", "w"], ["t"], "dense"), node("Add", ["b", "t"], ["y"])],
        {"w": W, "b": BIAS},
    )
    report = quantize(*options)
    (layer,) = report["converted"]
    assert (layer["name"], layer["shape"], layer["bits"], layer["group_size"]) == (
        "dense",
        [N, K],
        *form,
    )
    assert layer["error"] == pytest.approx(error, rel=0.15)
    error *= 2**0.5 if "--int8-activations" in options else 1
    assert change_of_result(library) == pytest.approx(error, rel=0.2)
    assert (
        layer["bytes_after"] < report["bytes_after"] == os.path.getsize("out.onnx") < W.nbytes / 2
    )
    (only,) = onnx.load("out.onnx").graph.node
    assert not list(parser_problems(only, ferrule.ops.QuantizedMatmulPlugin))
    engine = ferrule.build(
        ferrule.Network.from_onnx("out.onnx"), {"m": (5, 5, 5)}, device="cpu", time_tactics=False
    )
    in_onnx_runtime = open_session("out.onnx", library).run(None, {"x": X})[0]
    np.testing.assert_array_equal(engine.context().run({"x": X})["y"], in_onnx_runtime)


SAME = ["QuantizedMatmulPlugin"]
FLOAT_MODELS = {
    "gemm": (
        [node("Gemm", ["x", "w", "b"], ["y"], alpha=0.5, beta=-3.0, transB=1)],
        {"w": W.T, "b": BIAS[None]},
        SAME,
    ),
    "transposed x": (
        [node("Transpose", ["x"], ["t"]), node("Gemm", ["t", "w"], ["y"], transA=1)],
        {"w": W},
        ["Transpose", "Transpose", *SAME],
    ),
    "chain": (
        [
            node("Constant", [], ["w"], value=numpy_helper.from_array(np.float16(W.T))),
            node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT),
            node("Transpose", ["wide"], ["turned"]),
            node("Identity", ["turned"], ["same"]),
            node("MatMul", ["x", "same"], ["y"]),
        ],
        {},
        SAME,
    ),
    "product that is read twice": (
        [
            node("MatMul", ["x", "w"], ["t"]),
            node("Add", ["t", "b"], ["u"]),
            node("Add", ["t", "u"], ["y"]),
        ],
        {"w": W, "b": BIAS},
        [*SAME, "Add", "Add"],
    ),
    "tied weights": (
        [
            node("MatMul", ["x", "w"], ["t"]),
            node("ReduceMax", ["w"], ["u"]),
            node("Mul", ["t", "u"], ["y"]),
        ],
        {"w": W},
        [*SAME, "ReduceMax", "Mul"],
    ),
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_the_forms_that_exporters_write(library, name):
    nodes, constants, expected = FLOAT_MODELS[name]
    save(nodes, constants)
    quantize()
    assert operators() == expected
    assert 0 < change_of_result(library) < 0.01


@pytest.mark.parametrize("ir_version", [3, 10])
def test_shared_weights_are_stored_once(library, ir_version):
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("Abs", ["x"], ["a"]),
        node("MatMul", ["a", "w"], ["u"]),
        node("Sub", ["t", "u"], ["y"]),
    ]
    save(
        nodes,
        {"w": W},
        ir_version=ir_version,
        opset=8,
        inputs=[declare("w", "float32", W.shape)] * (ir_version < 4),
    )
    assert quantize()["bytes_after"] < 2 * W.size
    assert change_of_result(library) < 0.01


def test_layers_inside_a_branch(library):
    def branch(*nodes):
        return helper.make_graph(
            nodes, "branch", [], [declare(nodes[-1].output[0], "float32", None)]
        )

    choice = node(
        "If",
        ["flag"],
        ["y"],
        then_branch=branch(node("MatMul", ["x", "w"], ["a"]), node("Neg", ["a"], ["b"])),
        else_branch=branch(node("MatMul", ["x", "w"], ["c"])),
    )
    save(
        [
            node("ReduceMax", ["x"], ["top"]),
            node("Cast", ["top"], ["flag"], to=TensorProto.BOOL),
            choice,
        ],
        {"w": W},
    )
    assert len(quantize()["converted"]) == 2
    assert not onnx.load("out.onnx").graph.initializer
    assert 0 < change_of_result(library) < 0.01


def random_codes(name, kind, shape):
    bits, is_signed = int(kind[-1]), kind[0] == "I"
    values = RANDOM.integers(0, 1 << bits, shape) - is_signed * (1 << bits - 1)
    return helper.make_tensor(name, getattr(TensorProto, kind), shape, values.ravel().tolist())


@pytest.mark.parametrize("kind", ["INT8", "UINT8", "INT4", "UINT4"])
@pytest.mark.parametrize("has_points", [False, True])
@pytest.mark.parametrize(
    ("shape", "attributes", "is_turned"),
    [
        ((), {}, False),
        ((N,), {"axis": -1}, False),
        ((N,), {"axis": 0}, True),
        ((3, N), {"axis": 0, "block_size": 32}, False),
        ((N, 5), {"block_size": 16}, True),
    ],
)
def test_dequantize_linear_converts_without_loss(
    library, kind, has_points, shape, attributes, is_turned
):
    constants = {
        "q": random_codes("q", kind, (N, K) if is_turned else (K, N)),
        "s": np.float32(RANDOM.random(shape)),
    }
    constants["s"] = np.asarray(constants["s"])
    constants |= {"z": random_codes("z", kind, shape)} if has_points else {}
    save(
        [
            node("DequantizeLinear", list(constants), ["w"], **attributes),
            node("Gemm", ["x", "w"], ["y"], transB=int(is_turned)),
        ],
        constants,
    )
    (layer,) = quantize("--bits", 4)["converted"]
    assert (layer["bits"], layer["error"], operators()) == (int(kind[-1]), 0, SAME)
    assert change_of_result(library) < 1e-6


def save_n_bits(bits, points=None, **changes):
    constants = {
        "q": RANDOM.integers(0, 256, (N, 3, 4 * bits), np.uint8),
        "s": RANDOM.random(N * 3, np.float32),
        "b": BIAS,
    } | ({} if points is None else {"z": points})
    attributes = {"K": K, "N": N, "bits": bits, "block_size": 32} | changes
    inputs = ["x", "q", "s", "z" * (points is not None), "", "b"]
    save([node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes)], constants)


@pytest.mark.parametrize(
    ("bits", "points"),
    [
        *((bits, None) for bits in (2, 4, 8)),
        *((bits, RANDOM.integers(0, 256, N * -(-3 * bits // 8), np.uint8)) for bits in (2, 4, 8)),
        (4, np.float32(RANDOM.integers(0, 16, N * 3))),
    ],
)
def test_matmul_n_bits_converts_without_loss(library, bits, points):
    save_n_bits(bits, points)
    assert quantize()["converted"][0]["error"] == 0
    assert change_of_result(library) < 1e-6


def test_layers_that_stay_are_listed_with_the_reason():
    nodes = [
        node("MatMul", ["x", "w"], ["y"], "converted"),
        node("MatMul", ["x", "w"], ["a"], "head[0]"),
        node("MatMul", ["x", "head.weight"], ["b"], "by weight"),
        node("MatMul", ["x", "nan"], ["c"], "broken"),
        node("MatMul", ["x", "stack"], ["d"], "batched"),
        node("MatMul", ["head.weight", "y"], ["e"], "left"),
        node("MatMul", ["x", "default"], ["f"], "overridable"),
        node("DequantizeLinear", ["q", "s"], ["rows"], axis=0),
        node("MatMul", ["x", "rows"], ["g"], "scaled along K"),
    ]
    constants = {
        "w": W,
        "head.weight": W,
        "nan": W * np.nan,
        "stack": W[None],
        "default": W,
        "q": np.int8(W),
        "s": X[0],
    }
    save(nodes, constants, inputs=[declare("default", "float32", W.shape)])
    report = quantize("--exclude", "head[0]", "--exclude", "*.weight")
    assert [layer["name"] for layer in report["converted"]] == ["converted"]
    assert {layer["name"]: layer["reason"] for layer in report["kept"]} == {
        "head[0]": "excluded",
        "by weight": "excluded",
        "broken": "some of its weights are NaN or infinite",
        "batched": f"its weights have the shape [1, {K}, {N}]",
        "left": "its constant is the left operand",
        "overridable": "its weights are also an input of the model, so they can change",
        "scaled along K": "it has a scale for each input channel",
    }
    shown = ferrule_command("quantize", "in.onnx", "-o", "out.onnx").out
    assert f"{N} x {K}  int8" in shown
    assert "left operand" in shown
    assert "did you mean `converted`" in refusal("--exclude", "convertd")


def save_with_external_data(location="weights.bin"):
    nodes = [
        node("MatMul", ["x", "w"], ["t"], "first"),
        node("MatMul", ["t", "v"], ["y"], "second"),
    ]
    save(nodes, {"w": W, "v": W.T}, save_as_external_data=True, location=location)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_model_that_is_too_large_for_one_file_gets_a_second(library, monkeypatch, is_large):
    save_with_external_data()
    if is_large:
        monkeypatch.setattr(limits, "PROTOBUF_BYTES", W.nbytes)
    assert quantize("--exclude", "second")["files"] == ["out.onnx", "out.onnx.data"][: 1 + is_large]
    assert (os.path.getsize("out.onnx") < W.size) == is_large
    assert 0 < change_of_result(library) < 0.01
    os.remove("weights.bin")
    assert open_session("out.onnx", library).run(None, {"x": X})[0].shape == X.shape


def test_no_part_of_the_input_is_overwritten():
    save_with_external_data("other.onnx.data")
    os.symlink("in.onnx", "link.onnx")
    for output in ("in.onnx", "link.onnx", "other.onnx.data", "other.onnx"):
        assert "is read by this command" in refusal(output=output)


def test_bad_input_leaves_no_file():
    save_with_external_data()
    assert "bits is 8 or 4" in refusal("--bits", 3)
    assert "from 16 up" in refusal("--group-size", 8)
    os.truncate("weights.bin", W.nbytes + 1)
    assert "'v' needs" in refusal()
    assert "'v' needs" in refusal("--exclude", "second")
    save_n_bits(4, K=K + 32)
    assert "its B must be" in refusal()
    save_n_bits(4, np.full(N * 3, 0.5, np.float32))
    assert "zero points are not whole codes" in refusal()
    save([node("Relu", ["x"], ["y"])], {})
    assert "has no MatMul" in refusal()
    save(
        [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "bias"], ["y"])],
        {"w": W, "bias": BIAS},
    )
    Path("in.onnx").write_bytes(Path("in.onnx").read_bytes().replace(b"bias", b"bi\xffs"))
    assert "is not UTF-8" in refusal()
    Path("in.onnx").write_text("a text")
    assert "cannot be read as an ONNX model" in refusal()


def test_bits_must_agree_with_the_format():
    save([node("MatMul", ["x", "w"], ["y"])], {"w": W})
    assert "nvfp4 has 4 bits, not 8" in refusal("--format", "nvfp4", "--bits", 8)
