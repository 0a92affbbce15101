"""A hub's cache shows a model's files as links into one folder, `blobs`."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from networks import branching_model, branching_results, rows
from onnx import helper, numpy_helper

import ferrule
from ferrule.onnx_files import tensors

FOLDER = Path("snapshots/main/onnx")
MODEL, DATA = FOLDER / "model.onnx", FOLDER / "model.onnx_data"
X = np.ones((1, 32), np.float32)
W = np.arange(32 * 16, dtype=np.float32).reshape(32, 16)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir(parents=True)
    np.save("x.npy", X)


def link(path, target):
    """Moves a file, and leaves a relative link in its place."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    path.resolve().rename(target)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def download(model):
    options = {"location": DATA.name, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, MODEL, save_as_external_data=True, **options)
    link(MODEL, "blobs/1a")
    link(DATA, "blobs/2b")


def standard_model():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("NonZero", ["y"], ["z"]),
    ]
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, X.shape)],
        [onnx.ValueInfoProto(name=name) for name in "yz"],
        [numpy_helper.from_array(W, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize("command", ["quantize", "rewrite"])
def test_it_converts_as_a_plain_copy_does(command):
    onnx.save(standard_model(), "plain.onnx")
    download(standard_model())
    for source, target in (("plain.onnx", "a.onnx"), (MODEL, "b.onnx")):
        assert ferrule_command(command, source, "-o", target).status == 0
    plain, cached = onnx.load("a.onnx").graph, onnx.load("b.onnx").graph
    assert plain.node == cached.node
    assert [t.raw_data for t in plain.initializer] == [t.raw_data for t in cached.initializer]
    assert "is read by this command" in ferrule_command(command, MODEL, "-o", "blobs/2b").err


def test_the_engine_reads_it():
    download(branching_model())
    engine = ferrule.build(ferrule.Network.from_onnx(MODEL), {"rows": (2, 2, 2)}, device="cpu")
    np.testing.assert_equal(engine.context().run({"x": rows(2)}), branching_results(rows(2)))


@pytest.mark.parametrize(
    "command",
    [
        "build MODEL --shape rows=2 -o",
        "build MODEL --shape rows=2 -o m.plan --timing-cache",
        "export --host onnxruntime --model MODEL -o",
        "run MODEL --input x.npy --device cpu --report",
    ],
)
def test_no_command_overwrites_its_external_data(command):
    download(branching_model())
    np.save("x.npy", rows(2))
    before = DATA.read_bytes()
    done = ferrule_command(*command.replace("MODEL", str(MODEL)).split(), "blobs/2b")
    assert "is read by this command" in done.err
    assert DATA.read_bytes() == before


def test_onnx_runtime_is_handed_it():
    pytest.importorskip("onnxruntime")
    download(standard_model())
    done = ferrule_command(
        "run", MODEL, "--input", "x.npy", "--device", "cpu", "--output", "results"
    )
    assert done.status == 0, done.err
    np.testing.assert_array_equal(np.load("results/y.npy"), X @ W)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("blobs/1a", "elsewhere/2b"),
        ("blobs/1a", "other/blobs/2b"),
        ("blobs/1a", "blobs/deeper/2b"),
        ("elsewhere/1a", "blobs/2b"),
        ("elsewhere/1a", "elsewhere/2b"),
        (FOLDER / "copy.onnx", "blobs/2b"),
    ],
)
def test_a_link_to_anywhere_else_is_refused(model, data):
    pytest.importorskip("onnxruntime")
    download(standard_model())
    link(MODEL, model)
    link(DATA, data)
    for command in (("quantize", "-o", "a"), ("rewrite", "-o", "a"), ("run", "--input", "x.npy")):
        assert "outside the model's folder" in ferrule_command(command[0], MODEL, *command[1:]).err


@pytest.mark.parametrize("location", ["../../../blobs/2b", "{cache}/blobs/2b", "all/2b", "chained"])
def test_a_blob_is_reached_only_by_its_own_link(location):
    download(standard_model())
    (FOLDER / "all").symlink_to(Path("blobs").absolute())
    Path("blobs/3c").symlink_to("../x.npy")
    (FOLDER / "chained").symlink_to("../../../blobs/3c")
    (tensor,) = onnx.load(MODEL, load_external_data=False).graph.initializer
    np.testing.assert_array_equal(tensors.read_tensor(tensor, MODEL, "w"), W)
    tensor.external_data[0].value = location.format(cache=Path.cwd())
    with pytest.raises(ferrule.FileError, match="outside the model's folder"):
        tensors.read_tensor(tensor, MODEL, "w")
