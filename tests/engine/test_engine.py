import json

import numpy as np
import pytest
from networks import B, Race, Ramp, Sum, branching_network, network_of, rows
from sample_plugins import Affine, Lookup

import ferrule
from ferrule import ArgumentError, DeviceError, FileError
from ferrule.engine.building import tuning
from ferrule.runtime import devices, limits

X = {"x": np.zeros(1, np.float32)}


def race():
    return network_of(Race(), x=("float32", [1]))


def test_the_fastest_tactic_is_chosen_and_remembered(device, tmp_path, monkeypatch):
    cache, seen = tmp_path / "timings.json", []
    engine = ferrule.build(
        race(), device=device, timing_cache=cache, progress=lambda *told: seen.append(told)
    )
    assert engine.context().run(X)["y"][0] == engine.describe()["layers"][0]["tactic"] == 5
    assert seen == [(0, 1, "only"), (1, 1, "")]
    assert list(json.loads(cache.read_text())["tactics"].values()) == [5]

    timed = []
    monkeypatch.setattr(tuning, "_fastest", lambda *_: timed.append(1) or 0)
    assert ferrule.build(race(), device=device, timing_cache=cache).context().run(X)["y"][0] == 5
    assert not timed
    ferrule.build(network_of(Race(), x=("float32", [2])), device=device, timing_cache=cache)
    assert timed
    assert ferrule.build(race(), device=device, time_tactics=False).context().run(X)["y"][0] == 0


def test_a_file_that_is_no_timing_cache_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("precious")
    with pytest.raises(FileError, match="not a timing cache"):
        ferrule.build(race(), device="cpu", timing_cache=notes)
    assert notes.read_text() == "precious"


def test_each_profile_has_its_own_range_and_memory(device):
    by_input = {"x": [(8, 3), (8, 3), (4096, 3)]}
    engine = ferrule.build(branching_network(), {"rows": (1, 1, 2)}, by_input, device=device)
    small, large = (engine.describe(number)["memory"]["context_bytes"] for number in (0, 1))
    assert small < large
    assert engine.context(1).run({"x": rows(9)})["sums"].shape == (9,)
    with pytest.raises(ArgumentError, match=r"allows \[1..2, 3\]"):
        engine.context().run({"x": rows(9)})
    with pytest.raises(ArgumentError, match="a profile from 0 to 1"):
        engine.context(2)


def test_the_description_has_bounds_optima_and_waits():
    facts = ferrule.build(
        branching_network(), {"rows": (1, 4, 8)}, device="cpu", time_tactics=False
    ).describe()
    doubled = {"name": "doubled", "dtype": "float32", "min": [0], "opt": [3], "max": [24]}
    assert facts["outputs"][1] == doubled | {"depends_on_data": True}
    assert [layer["name"] for layer in facts["layers"] if layer["waits_for_sizes"]] == ["double"]
    assert facts["memory"]["weight_bytes"] == 24


def test_a_long_chain_reuses_its_buffers():
    network, plugin = ferrule.Network(), Affine(b=np.ones(1024, np.float32))
    value = network.add_input("x", "float32", [1, 1024])
    for _ in range(100):
        value = network.add_plugin(plugin, value)
    network.add_output("y", value)
    engine = ferrule.build(network, device="cpu")
    assert engine.describe()["memory"] == {"weight_bytes": 4096, "context_bytes": 2 * 4096}
    assert (engine.context().run({"x": np.zeros((1, 1024), np.float32)})["y"] == 100).all()


@pytest.mark.parametrize(
    ("plugin", "inputs", "message"),
    [
        (lambda: Affine(b=B), {"x": ("int32", [3])}, r"'x' int32 \[3\].*float32"),
        (lambda: Affine(b=B), {"x": ("float32", [4])}, "but b has 3"),
        (Sum, {"x": ("float32", [2]), "y": ("float32", [3])}, r"x is \(2,\), but y is \(3,\)"),
        (Sum, {"x": ("float32", [2])}, "`y`"),
        (Race, {"x": ("float32", [2]), "y": ("float32", [2])}, "2"),
        (
            lambda: Lookup(constant_inputs="table"),
            {"x": ("int32", [1]), "t": ("float32", [3])},
            "must be a constant",
        ),
    ],
)
def test_mismatches_are_reported_by_layer(plugin, inputs, message):
    with pytest.raises(ArgumentError, match=f"layer 'only'.*{message}"):
        ferrule.build(network_of(plugin(), **inputs), device="cpu")


def test_a_shape_input_must_be_known_to_the_host():
    network = ferrule.Network()
    x = network.add_input("x", "float32", [1])
    network.add_output("y", network.add_plugin(Ramp(), x, network.add_plugin(Sum(), x, x)))
    with pytest.raises(ArgumentError, match="integers that the host knows"):
        ferrule.build(network, device="cpu")


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({}, "axis 0 of input 'x' .* needs a range.*--shape x=1x3:8x3:64x3"),
        ({"row": (1, 2, 3)}, "did you mean `rows`"),
        ({"rows": (3, 2, 4)}, "min <= opt <= max"),
        ({"rows": (-1, 2, 4)}, "0 or more"),
        ({"rows": (1, 2)}, r"must be \(min, opt, max\)"),
        ({"rows": 4}, "takes three numbers"),
        ({"rows": (1, 1, 1 << 48)}, "the limit is"),
        ({"x": [(1, 3), (2, 3), (4, 4)]}, r"has the shape \[rows, 3\], which does not allow"),
        ({"rows": (1, 2, 3), "x": [(1, 3)] * 3}, "dimension 'rows' must have one range"),
        ([], "a profile is a dict"),
    ],
)
def test_a_bad_profile_is_refused(profile, message):
    with pytest.raises(ArgumentError, match=message):
        ferrule.build(branching_network(), profile, device="cpu")


def test_a_profile_too_large_for_the_device_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda _: (1 << 30, 1 << 30))
    with pytest.raises(DeviceError, match="a context needs"):
        ferrule.build(branching_network(), {"rows": (1, 1, 1 << 29)}, device="cpu")


def test_mistakes_in_describing_a_network(monkeypatch):
    network = ferrule.Network()
    x = network.add_input("x", np.float32, [np.int64(3)])
    foreign = ferrule.Network().add_input("x", "float32", [3])
    monkeypatch.setattr(limits, "LAYERS", 0)
    for mistake, message in [
        (lambda: network.add_input("x", "float32", [1]), "already a tensor named 'x'"),
        (lambda: network.add_input("y", "float", [1]), "float32"),
        (lambda: network.add_input("y", "float32", 3), "a shape is a sequence"),
        (lambda: network.add_input("y", "float32", [-1]), "0 or more"),
        (lambda: network.add_input("y", "float32", [1] * 9), "rank .* is 9, but the limit is 8"),
        (lambda: network.add_input("y" * 5000, "float32", [1]), "the limit is 4,096"),
        (lambda: network.add_plugin(Sum, x, x), "call its class"),
        (lambda: network.add_plugin(Sum(), x, B), "pass data to add_constant"),
        (lambda: network.add_plugin(Sum(), x, foreign), "another network"),
        (lambda: network.add_plugin(Sum(), x, x), "number of layers is 1, but the limit is 0"),
        (lambda: ferrule.build(network, device="cpu"), "no outputs"),
        (lambda: ferrule.build("model.onnx"), "Network.from_onnx"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            mistake()
