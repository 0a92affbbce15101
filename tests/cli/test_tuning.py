"""`ferrule tune`, and what `bench` and `inspect` do with a plugin file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, model_of
from onnx import helper
from tuned_plugins import slow_and_quick

import ferrule
from ferrule.plugins.calling import registry

OPERATORS = """
import numpy as np
import ferrule
from ferrule import lang as T

@ferrule.tune(ferrule.Config(BY=2), ferrule.Config(BY=3, when=lambda x: x.dtype == "float16"))
@T.jit
def scale(x: T.Buffer, y: T.Buffer, BY: T.constexpr):
    T.device_entry()
    i = T.cta_id([x.size])
    T.thread_id([1])
    staged = T.alloc_shared((BY * 16,), x.dtype)
    staged[i % 32] = x[i]
    T.cuda.cta_sync()
    y[i] = staged[i % 32] * BY

@ferrule.plugin(namespace="commands")
class Twice:
    x = ferrule.Input("float32", "float16")

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        scale(x, y)

    def reference(self, x):
        return 2 * x

    @staticmethod
    def examples(rng):
        yield {}, (np.float32([1, 2, 3]),)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ferrule.registry.creators()  # The built-ins register once, and must outlast the copy.
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    Path("ops.py").write_text(OPERATORS)


def record(command, status=0):
    done = ferrule_command(*command.split(), "--json")
    assert done.status == status, done.err
    return json.loads(done.out)


def test_bench_times_each_tactic_beside_the_reference(device):
    (case,) = record(f"bench ops.py --device {device} --seconds 0")["cases"]
    assert (case["plugin"], case["case"]) == ("Twice", "x float32[3]")
    assert [each["title"] for each in case["tactics"]] == ["enqueue", "scale(BY=2)"]
    assert min(case["reference_seconds"], *(each["seconds"] for each in case["tactics"])) > 0
    done = ferrule_command(*f"bench ops.py --device {device} --seconds 0 --shape x=2x5".split())
    assert all(part in done.out for part in ("x float32[2, 5]", "GB/s", "fastest", "reference"))
    assert [each["bytes"] for each in case["tactics"]] == [24, 24]


@pytest.mark.parametrize("option", ["", "--no-reference"])
def test_bench_does_not_time_a_tactic_that_is_wrong(option):
    found = record(f"bench ops.py --device cpu --seconds 0 --dtype float16 {option}", status=1)
    *right, wrong = found["cases"][0]["tactics"]
    assert [each["problem"] for each in right] == [None, None]
    assert (wrong["title"], wrong["seconds"]) == ("scale(BY=3)", None)
    assert "y[0] is 3" in wrong["problem"]


def test_bench_says_which_configurations_may_not_be_what_ran():
    Path("ops.py").write_text(
        OPERATORS.replace('3, when=lambda x: x.dtype == "float16"', "4, when=lambda x: x.size > 9")
    )
    (case,) = record("bench ops.py --device cpu --seconds 0")["cases"]
    titles = [each["title"] for each in case["tactics"]]
    assert titles == ["enqueue", "scale(BY=2)", "scale(BY=4) if `when` holds, else as 0"]


def test_inspect_shows_each_kernels_resources_and_code():
    variants = record("inspect ops.py --arch sm_80 --dtype float16")["variants"]
    assert [each["title"] for each in variants] == ["enqueue", "scale(BY=2)", "scale(BY=3)"]
    assert [each["kernels"][0]["static_shared_bytes"] for each in variants] == [64, 64, 96]
    tactic = variants[2]["tactic"]
    shown = ferrule_command(*f"inspect ops.py --arch sm_80 --source --tactic {tactic}".split()).out
    assert shown.startswith(f"Twice(x float16) for sm_80, tactic {tactic}: scale(BY=3)")
    assert shown.count("__global__") == 1
    assert "96 B" in shown


def magnitude(source="x", **attributes):
    return helper.make_node(
        "Magnitude", [source], ["y", "turns"], "m", domain="tuned", **attributes
    )


def save(*nodes):
    inputs = [declare("x", "float32", ["batch", 4])]
    onnx.save(model_of(nodes, inputs, ["y", "turns"]), "model.onnx")
    np.save("x.npy", np.ones((2, 4), np.float32))


def turns_in(model, device="cpu"):
    return record(f"run {model} -i x.npy --device {device}")["outputs"]["turns"]["values"]


def test_tune_pins_the_winner_and_the_engine_keeps_it(device):
    save(magnitude(ferrule_tactic=0))
    (node,) = record(f"tune model.onnx --shape batch=2 -o tuned.onnx --device {device}")["nodes"]
    assert node["tactic"] == slow_and_quick()[1]
    assert [x.i for x in onnx.load("tuned.onnx").graph.node[0].attribute] == [node["tactic"]]
    assert (turns_in("model.onnx", device), turns_in("tuned.onnx", device)) == ([20_000], [2])

    network = ferrule.Network.from_onnx("tuned.onnx")
    ferrule.build(network, {"batch": (2, 2, 2)}, device=device, time_tactics=False).save("m.plan")
    assert turns_in("m.plan", device) == [2]


def test_a_build_times_only_the_nodes_whose_pin_does_not_apply():
    slow, quick = slow_and_quick()
    for pinned, built in ((slow, slow), (12345, quick)):
        save(magnitude(ferrule_tactic=pinned))
        layers = record("build model.onnx --shape batch=2 -o m.plan --device cpu")["layers"]
        assert layers[0]["tactic"] == built


@pytest.mark.slow
def test_onnx_runtime_gives_the_shapes_and_honours_the_pin():
    pytest.importorskip("onnxruntime")
    doubled = helper.make_node("Concat", ["x", "x"], ["both"], axis=0)
    save(doubled, magnitude("both", ferrule_tactic=1_999_999_999))
    assert turns_in("model.onnx") == [20_000]
    done = ferrule_command(
        "tune", "model.onnx", "-i", "x.npy", "-o", "tuned.onnx", "--device", "cpu"
    )
    assert str(slow_and_quick()[1]) in done.out, done.err
    assert turns_in("tuned.onnx") == [2]
    save(doubled, magnitude("both", ferrule_tactic="fast"))
    assert "must be an integer" in ferrule_command("run", "model.onnx", "-i", "x.npy").err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune model.onnx -o model.onnx --shape batch=1", "model.onnx"),
        ("tune model.onnx -o x.npy -i x.npy", "x.npy"),
        ("tune model.onnx -o tuned.onnx", "batch"),
        ("bench model.onnx --dtype float16", "for a plugin file"),
        ("bench ops.py --shape z=4", "--shape names 'z'"),
        ("bench ops.py --dtype int8", "but is int8"),
        ("bench ops.py --plugin Twize", "Twice"),
        ("inspect model.onnx --kernels", "no plugin file"),
        ("inspect ops.py --tactic 5", "no variant"),
    ],
)
def test_mistakes_are_named(command, message):
    save(magnitude())
    done = ferrule_command(*command.split())
    assert done.status == 1
    assert message in done.err
