import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from networks import (
    branching_model,
    branching_network,
    branching_results,
    model_of,
    node,
    rows,
    saved,
    tensor,
)
from numpy.testing import assert_equal
from onnx import TensorProto, helper

import ferrule
from ferrule.cli.runs import records

TESTS = Path(__file__).parents[1]
X = rows(4)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(branching_model(), "model.onnx")
    np.save("x.npy", X)


def succeed(command):
    status, out, err = ferrule_command(*command.split())
    assert status == 0, err
    return json.loads(out) if "--json" in command else out


def child(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_run_prints_saves_and_records(device):
    out = succeed(
        f"run model.onnx --input x=x.npy --device {device} --output out --report run.json"
    )
    expected = branching_results(X)
    assert out.startswith(f"Ran on {device}")
    assert f"count: int32 [] = {expected['count']}\n" in out
    assert_equal({path.stem: np.load(path) for path in Path("out").iterdir()}, expected)

    record = json.loads(Path("run.json").read_text())
    assert record["versions"]["ferrule"] == ferrule.__version__
    assert record["versions"]["c++"]
    assert record["device"]["backend"] == device
    assert record["inputs"]["x"]["sha256"] == hashlib.sha256(Path("x.npy").read_bytes()).hexdigest()
    assert [layer["tactic"] for layer in record["layers"]] == [0] * 5
    assert record["outputs"]["sums"]["values"] == expected["sums"].tolist()
    assert min(*record["memory"].values(), *record["seconds"].values()) > 0


def test_build_then_run_inspect_and_bench(device):
    built = succeed(f"build model.onnx --shape rows=1:2:8 -o m.plan --device {device} --json")
    assert built["bytes"] == os.path.getsize("m.plan")
    ran = succeed(f"run m.plan -i x.npy --device {device} --json")
    assert ran["outputs"]["doubled"]["values"] == branching_results(X)["doubled"].tolist()

    (profile,) = succeed(f"inspect m.plan --device {device} --json")["profiles"]
    assert (profile["layers"], profile["memory"]) == (built["layers"], built["memory"])
    shown = succeed("inspect m.plan")
    assert all(
        part in shown for part in ["float32 [1..8, 3]", "samples::RowSums v1", "Memory: 24 B"]
    )

    record = succeed(f"bench m.plan --seconds 0 --device {device} --json")
    assert record["inputs"] == {"x": [2, 3]}
    latencies = list(record["latency_seconds"].values())
    assert 0 < latencies[0] <= latencies[1] <= latencies[-1]
    assert sum(layer["share"] for layer in record["layers"]) == pytest.approx(1)
    assert "p99" in succeed(f"bench model.onnx --shape x=5x3 --seconds 0 --device {device}")


def test_run_takes_the_profile_that_holds_the_input():
    ferrule.build(branching_network(), {"rows": (1, 1, 1)}, {"rows": (2, 4, 4)}).save("m.plan")
    assert succeed("run m.plan -i x.npy --json")["outputs"]["sums"]["shape"] == [4]


def test_a_shape_input_comes_from_a_file():
    inputs = [tensor("x", ["rows", 3]), tensor("n", [1], TensorProto.INT64)]
    saved(model_of([node("Ramp", ["x", "n"], ["y"])], inputs, [tensor("y")]), "ramp.onnx")
    Path("n.txt").write_text("3")
    assert succeed("run ramp.onnx -i x=x.npy -i n=n.txt --json")["outputs"]["y"]["values"] == [
        0,
        1,
        2,
    ]


def test_inspect_says_why_nodes_match_no_plugin():
    nodes = [
        helper.make_node("Relu", ["x"], ["a"]),
        node("Affine", ["a"], ["b"], plugin_version="2"),
        node("Affine", ["b"], ["c"], b=[1.0], a="one"),
        node("Sum", ["c", "c"], ["y"]),
    ]
    saved(model_of(nodes, [tensor("x", [1])], [tensor("y")]), "odd.onnx")
    problems = [each["problem"] for each in succeed("inspect odd.onnx --json")["nodes"]]
    assert "standard operator" in problems[0]
    assert "version '2'" in problems[1]
    assert "`a`" in problems[2]
    assert problems[3] is None
    assert "samples::Sum v1" in succeed("inspect odd.onnx")


def test_inspect_looks_inside_branches():
    branch = onnx.helper.make_graph([node("Sum", ["x", "x"], ["z"], typo=1)], "", [], [tensor("z")])
    choice = onnx.helper.make_node("If", ["c"], ["y"], then_branch=branch)
    saved(model_of([choice], [tensor("x", [1])], [tensor("y")]), "branches.onnx")
    assert "no field 'typo'" in succeed("inspect branches.onnx")


def test_inspect_shows_a_plan_whose_plugins_are_missing():
    done = child("-m", "ferrule", "inspect", TESTS / "releases/abe5e78/samples.plan")
    assert done.returncode == 0
    assert "samples::TwoSides v1" in done.stdout
    assert "--plugins FILE" in done.stdout


@pytest.mark.slow
def test_a_new_project_works_as_it_stands():
    succeed("init project")
    record = succeed(
        "run project/model.onnx --plugins project/plugins.py --input x=project/input.csv --json"
    )
    assert record["outputs"]["y"]["values"] == [[-2, 0, 0, 2], [0, 0.5, 1.5, -1.5]]
    assert "margin  float32, default 0.5" in succeed("inspect project/plugins.py")
    assert (
        "2 passed"
        in child(
            "-m", "pytest", cwd="project", env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        ).stdout
    )

    succeed("export project/plugins.py --host onnxruntime --device cpu -o plugins.so")
    arguments = (
        "run project/model.onnx --plugins plugins.so -i project/input.csv --device cpu --json"
    )
    exported = json.loads(child("-m", "ferrule", *arguments.split()).stdout)
    assert exported["outputs"] == record["outputs"]

    Path("project/plugins.py").write_text("mine")
    assert "already has" in ferrule_command("init", "project").err
    assert Path("project/plugins.py").read_text() == "mine"


def test_doctor_tries_each_device(device):
    record = succeed("doctor --json")
    assert record["ok"]
    assert "ran a kernel" in record["checks"]["cpu" if device == "cpu" else "cuda:0"]["detail"]


def test_doctor_fails_without_a_compiler():
    done = child("-m", "ferrule", "doctor", env=os.environ | {"CXX": "/no/such/compiler"})
    assert done.returncode == 1
    assert "failed" in done.stdout
    assert not done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run modle.onnx", "no such file; did you mean `model.onnx`"),
        ("run x.npy", "cannot be read as an ONNX model"),
        ("run model.onnx", "needs --input x=FILE (float32 [rows, 3])"),
        ("run model.onnx -i y=x.npy", "no input 'y'"),
        ("run model.onnx -i x=x.npy -i x=x.npy", "twice"),
        ("run model.onnx -i x=gone.npy", "gone.npy: no such file"),
        ("run model.onnx -i x.npy --device tpu", "'tpu'"),
        ("run model.onnx -i x.npy --device cuda:99", "cuda"),
        ("run model.onnx -i x.npy --plugins gone.py", "gone.py"),
        ("run model.onnx -i x.npy --report x.npy", "is read by this command"),
        ("run model.onnx -i x.npy --output x.npy", "cannot be written"),
        ("build model.onnx -o m.plan", "--shape x=1x3:8x3:64x3"),
        ("build model.onnx -o m.plan --shape rows=1:8", "NAME=MIN:OPT:MAX"),
        ("build model.onnx -o model.onnx --shape rows=1", "is read by this command"),
        ("inspect .", "a folder"),
    ],
)
def test_a_mistake_is_one_clear_error(command, message):
    status, out, err = ferrule_command(*command.split())
    assert (status, out) == (1, "")
    assert err.startswith("error: ")
    assert message in err
    assert sorted(os.listdir()) == ["model.onnx", "x.npy"]


def test_names_stay_text():
    names = ["../up", "/abs", "a\x1b[2Jb\n", "..", "%2E.", "é" * 300, "é" * 301]
    nodes = [node("Sum", ["x", "x"], [name], name) for name in names]
    saved(model_of(nodes, [tensor("x", [4, 3])], [tensor(name) for name in names]), "odd.onnx")
    commands = [
        "run odd.onnx -i x.npy --output out",
        "build odd.onnx -o m.plan",
        "inspect odd.onnx",
        "inspect m.plan",
        "bench m.plan --seconds 0",
    ]
    for command in commands:
        assert "a\\x1b[2Jb\\n" in succeed(command)
    assert len(os.listdir("out")) == len(names)
    assert sorted(os.listdir()) == ["m.plan", "model.onnx", "odd.onnx", "out", "x.npy"]


def test_outputs_that_npy_and_json_cannot_hold_are_kept():
    values = np.array([1.5, np.inf], ml_dtypes.bfloat16)
    records.save_outputs({"y": values}, Path("out"), [])
    assert np.load("out/y.npy").tolist() == [1.5, np.inf]
    assert records._describe_output(values)["values"] == [1.5, "inf"]


def test_a_full_disk_leaves_the_old_plan():
    succeed("build model.onnx --shape rows=2 -o m.plan")
    before, limits = Path("m.plan").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        status, _, err = ferrule_command("build", "model.onnx", "--shape", "rows=2", "-o", "m.plan")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "m.plan: cannot be written" in err
    assert Path("m.plan").read_bytes() == before
    assert sorted(os.listdir()) == ["m.plan", "model.onnx", "x.npy"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_no_file(number, monkeypatch):
    succeed("build model.onnx --shape rows=2 -o first.plan")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, _ = ferrule_command("build", "model.onnx", "--shape", "rows=2", "-o", "m.plan")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 128 + number
    assert sorted(os.listdir()) == ["first.plan", "model.onnx", "x.npy"]
