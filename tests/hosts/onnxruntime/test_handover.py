import json
import sys

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, model_of
from onnx import helper

from ferrule.plugins.calling import registry

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_compiled", {})
    np.save("x.npy", np.float32([[-1, 5]]))


def run(nodes, *options, device="cpu"):
    onnx.save(model_of(nodes, [declare("x", "float32", ["batch", 2])], ["y"]), "model.onnx")
    return ferrule_command("run", "model.onnx", "--input", "x.npy", "--device", device, *options)


def mixed(domain="samples", b=(1.0, 2.0)):
    return [
        helper.make_node("Relu", ["x"], ["positive"]),
        helper.make_node(
            "Affine", ["positive"], ["y"], "shift", domain=domain, b=b, plugin_namespace="samples"
        ),
    ]


@pytest.mark.parametrize("domain", ["samples", ""])
def test_run_hands_standard_operators_to_onnx_runtime_and_says_so(domain):
    done = run(mixed(domain), "--json", "--output", "out")
    assert done.status == 0, done.err
    record = json.loads(done.out)
    assert record["host"] == f"ONNX Runtime {onnxruntime.__version__}"
    assert f"has standard operators, so {record['host']} runs it" in done.err
    assert [layer["name"] for layer in record["layers"]] == ["shift"]
    assert np.load("out/y.npy").tolist() == [[1, 7]]


def test_an_exported_library_serves_without_a_compiler(device, device_library, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    assert "[[1. 7.]]" in run(mixed(), "--plugins", device_library, device=device).out


def test_a_model_without_plugins_runs_too():
    assert "[[ 1. -5.]]" in run([helper.make_node("Neg", ["x"], ["y"])]).out


def test_failures_are_errors_without_a_traceback(library, monkeypatch):
    done = run(mixed(b=[1.0]), "--plugins", library)
    assert done.status == 1
    assert "but b has 1" in done.err
    assert "cannot load model.onnx" in run([helper.make_node("Neg", ["z"], ["y"])]).err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in run(mixed()).err
