"""In-place and variadic inputs in the engine."""

import os
import subprocess
import sys
from pathlib import Path

import fake_driver
import numpy as np
import pytest
from arrays import to_device, to_numpy
from networks import network_of, saved
from numpy.testing import assert_equal
from sample_plugins import Append
from stateful_networks import Advance, Total, stateful_model

import ferrule
from ferrule import ArgumentError

SIZES = {"n": (0, 4, 1 << 19)}


def imported(folder, device, limit=1e30, **options):
    network = ferrule.Network.from_onnx(saved(stateful_model(limit), folder / "model.onnx"))
    return ferrule.build(network, SIZES, device=device, **{"time_tactics": False} | options)


def on(device, **arrays):
    return {name: to_device(np.array(x, np.float32), device) for name, x in arrays.items()}


def fetched(tensors):
    return {name: to_numpy(x).copy() for name, x in tensors.items()}


def random_network(rng, given):
    """A network, its results, and for each of those the input whose new state it is."""
    network, constant = ferrule.Network(), np.float32([3, 1, 4, 1])
    pool = [(network.add_input(name, "float32", [4]), x, name) for name, x in given.items()]
    pool.append((network.add_constant(constant), constant, None))
    results, origins = {}, {}

    def pick():  # Often the latest, so that states form chains.
        return pool[-1 if rng.random() < 0.4 else rng.integers(len(pool))]

    for step in range(rng.integers(1, 7)):
        (a, x, origin), (b, y, _), (c, z, _) = pick(), pick(), pick()
        if (kind := rng.random()) < 0.65:
            pool.append((network.add_plugin(Advance(), a, b), x + y, origin))
        elif kind < 0.85:
            pool.append((network.add_plugin(Total(), a, b, c), x + y + z, None))
        else:  # The run waits here, and then updates a tensor whose size depends on data.
            found, _ = network.add_plugin(Append(), a)
            twice = network.add_plugin(Advance(), found, network.add_plugin(Total(), found))
            network.add_output(f"sum {step}", network.add_plugin(Total(), twice))
            results[f"sum {step}"] = 2 * x
    for number in range(rng.integers(1, 4)):
        value, results[f"y{number}"], origin = pick()
        network.add_output(f"y{number}", value)
        if origin and value.name != origin:
            origins[f"y{number}"] = origin
    return network, results, origins


@pytest.mark.parametrize("on_host", [False, True], ids=["device tensors", "host arrays"])
def test_any_network_gives_its_results_and_changes_only_what_is_asked(device, on_host):
    given = {"a": np.float32([1, 2, 3, 4]), "b": np.float32([50, 60, 70, 80])}
    for seed in range(100):
        rng = np.random.default_rng(seed)
        network, wanted, origins = random_network(rng, given)
        engine = ferrule.build(network, device=device, time_tactics=False)
        described = engine.describe()["outputs"]
        assert {x["name"]: x["updates"] for x in described if "updates" in x} == origins
        context = engine.context()
        for _ in range(5):
            asked = {origin: name for name, origin in origins.items() if rng.random() < 0.6}
            inputs = on("cpu" if on_host else device, **given)
            results = context.run(inputs, outputs={y: inputs[x] for x, y in asked.items()})
            found = fetched(results)
            for name in wanted.keys() - {f"y{number}" for number in range(3)}:
                found[name].sort(), wanted[name].sort()  # Append keeps no order.
            assert_equal(found, wanted, f"seed {seed}")
            after = given | {x: wanted[y] for x, y in asked.items()}
            assert_equal(fetched(inputs), after, f"seed {seed}")


@pytest.mark.parametrize("size", [4, 0, 1 << 19])
def test_a_plan_keeps_a_state_from_run_to_run(tmp_path, device, size):
    imported(tmp_path, device).save(tmp_path / "state.plan")
    context = ferrule.Engine.load(tmp_path / "state.plan", device=device, time_tactics=False)
    context, inputs = context.context(), on(device, state=np.zeros(size), step=np.ones(size))
    for step in range(6):
        results = context.run(inputs, outputs={"new": inputs["state"]})
        assert results["new"] is inputs["state"]
        assert_equal(to_numpy(results["total"]), np.full(size, 2 * step + 3))
    assert_equal(to_numpy(inputs["state"]), np.full(size, 12))


def test_states_share_memory_unless_the_old_one_is_needed(tmp_path):
    facts = imported(tmp_path, "cpu").describe()
    assert facts["memory"]["context_bytes"] == 0
    assert [layer["copies"] for layer in facts["layers"]] == [[], [], []]
    network = ferrule.Network()
    x, step = (network.add_input(name, "float32", [4]) for name in ("x", "step"))
    network.add_output("y", network.add_plugin(Total(), network.add_plugin(Advance(), x, step), x))
    facts = ferrule.build(network, device="cpu", time_tactics=False).describe()
    assert [layer["copies"] for layer in facts["layers"]] == [["x"], []]


def test_timing_starts_from_the_same_state_and_keeps_it(tmp_path, device):
    engine = imported(tmp_path, device, limit=2.5, time_tactics=True)
    inputs = on(device, state=[0] * 4, step=[1] * 4)
    assert min(engine.context().time_layers(inputs, samples=9)) > 0
    assert_equal(fetched(inputs), {"state": [0] * 4, "step": [1] * 4})


def test_bad_use_of_a_state_writes_nothing(tmp_path, device):
    context, memory = imported(tmp_path, device).context(), on(device, x=np.arange(16))["x"]
    state, step, shifted, spare = memory[:4], memory[8:12], memory[2:6], memory[12:]
    for inputs, outputs, words in [
        ((state, shifted), {"new": state}, "`state` is to be updated in place, but it overlaps"),
        ((state, state), {"new": state}, "`state` is to be updated in place, but it overlaps"),
        ((state, step), {"new": shifted}, "the buffer for output `new` overlaps `state`"),
        ((state, step), {"new": step}, "the buffer for output `new` overlaps `step`"),
        ((state, step), {"total": state}, "the buffer for output `total` overlaps `state`"),
        ((state, step), {"new": state, "total": spare[:3]}, r"must be float32 \(4,\)"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            context.run(dict(zip(("state", "step"), inputs, strict=True)), outputs=outputs)
    assert_equal(to_numpy(memory), np.arange(16))
    frozen = np.frombuffer(bytes(16), np.float32)
    with pytest.raises(ArgumentError, match="read-only"):
        context.run({"state": frozen, "step": frozen + 1}, outputs={"new": frozen})


@pytest.mark.parametrize(("count", "words"), [(0, "layer 'only'.*parts"), (33, "inputs of layer")])
def test_a_wrong_number_of_parts_is_refused(count, words):
    inputs = {f"x{index}": ("float32", [2]) for index in range(count)}
    with pytest.raises(ArgumentError, match=words):
        ferrule.build(network_of(Total(), **inputs), device="cpu")


@pytest.mark.gpu
def test_the_caller_can_capture_an_update(tmp_path):
    import torch

    context, graph = imported(tmp_path, "cuda").context(), torch.cuda.CUDAGraph()
    inputs = {"state": torch.zeros(4, device="cuda"), "step": torch.ones(4, device="cuda")}
    with torch.cuda.graph(graph):
        context.run(inputs, outputs={"new": inputs["state"]})
    for _ in range(3):
        graph.replay()
    assert inputs["state"].tolist() == [6] * 4


def test_a_gpu_copies_no_state_and_lays_each_fault_to_its_run():
    script = Path(__file__).with_name("on_a_fake_gpu.py")
    path = {"PYTHONPATH": f"{script.parents[1]}:{os.environ['PYTHONPATH']}"}
    subprocess.run([sys.executable, script, fake_driver.build()], env=os.environ | path, check=True)
