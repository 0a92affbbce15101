"""The commands, on plugins with in-place and variadic inputs."""

import json

import numpy as np
import pytest
import stateful_networks
from command_line import ferrule_command
from networks import saved

INPUTS = ("-i", "state=state.npy", "-i", "step=step.npy")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(stateful_networks.stateful_model(limit=2.5), "model.onnx")  # One run reaches 2.
    np.save("state.npy", np.zeros(4, np.float32))
    np.save("step.npy", np.ones(4, np.float32))


def succeed(*arguments):
    status, out, err = ferrule_command(*arguments)
    assert status == 0, err + out
    return json.loads(out) if "--json" in arguments else out


def test_a_model_is_built_inspected_and_run(device):
    succeed("build", "model.onnx", "--shape", "n=1:4:9", "-o", "model.plan", "--device", device)
    assert "the new state of state" in succeed("inspect", "model.plan", "--device", device)
    for model in ("model.onnx", "model.plan"):
        succeed("run", model, *INPUTS, "--device", device, "--output", model[6:])
        results = [np.load(f"{model[6:]}/{name}.npy").tolist() for name in ("new", "total")]
        assert results == [[2] * 4, [3] * 4]


def test_every_timed_run_of_a_model_starts_from_the_given_state(device):
    options = ("model.onnx", *INPUTS, "--device", device, "--json")
    assert succeed("bench", *options, "--seconds", 0)["runs"] == 10
    first, _, second = succeed("tune", *options, "-o", "tuned.onnx")["nodes"]
    assert all([*first["seconds"].values(), *second["seconds"].values()])


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "both.py").write_text("from stateful_networks import Advance, Total\n")
    return "both.py"


def test_plugins_are_described_and_timed(plugins, device):
    shown = succeed("inspect", plugins)
    assert "rank 1, updated in place" in shown
    assert "rank 1, one or more" in shown
    options = ("bench", plugins, "--device", device, "--seconds", 0, "--json", "--plugin")
    (case,) = succeed(*options, "Advance", *INPUTS, "--field", "limit=1.5")["cases"]
    assert [(x["problem"], x["bytes"]) for x in case["tactics"]] == [(None, None)] * 2
    (case,) = succeed(*options, "Total", "--shape", "parts=9", "--shape", "parts[2]=9")["cases"]
    assert case["case"] == ", ".join(f"parts[{index}] float32[9]" for index in range(3))
