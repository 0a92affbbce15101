import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from networks import B, Race, branching_network, branching_results, network_of, rows
from numpy.testing import assert_equal
from plan_editing import edited, signed
from sample_plugins import Affine, Fill

import ferrule
from ferrule import Engine, FileError
from ferrule.engine.plans import tensor_file
from ferrule.plugins.exporting.export import Adapter, Use, export_library
from ferrule.plugins.exporting.platforms import choose_platform

TESTS = Path(__file__).parents[1]
FORMAT_1 = TESTS / "releases" / "abe5e78" / "samples.plan"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.plan"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=TESTS)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_plan_moves_between_devices(device, path, mapped, monkeypatch):
    if mapped:
        monkeypatch.setattr(tensor_file, "_MAP_FROM_BYTES", 1)
    for source, target in [(device, "cpu"), ("cpu", device)]:
        ferrule.build(branching_network(), {"rows": (1, 2, 8)}, device=source).save(path)
        engine = Engine.load(path, device=target)
        engine.save(path)  # Over the file that it came from.
        assert engine.device.kind == target
        assert_equal(engine.context().run({"x": rows(5)}), branching_results(rows(5)))


def test_a_new_process_gets_the_same_fields_or_says_what_is_missing(path):
    ferrule.build(network_of(Affine(a=0.5, b=B), x=("float32", [3])), device="cpu").save(path)
    done = python(f"""
import ferrule, numpy as np
@ferrule.plugin(namespace="other", version="2")
class Affine:
    def outputs(self, x): ...
    def enqueue(self, x, y): ...
try:
    ferrule.Engine.load({str(path)!r}, device="cpu")
except ferrule.PluginError as error:
    print(error)
ferrule.load("sample_plugins.py")
context = ferrule.Engine.load({str(path)!r}, device="cpu").context()
print(context.run({{"x": np.float32([2, 2, 2])}})["y"].tolist())
""")
    assert "plugin 'Affine', version '1', in namespace 'samples'" in done.stdout, done.stderr
    assert "Affine, version '2', in namespace 'other'" in done.stdout
    assert done.stdout.endswith("[2.0, 3.0, 4.0]\n")


@pytest.mark.parametrize("a", [0.1, -0.0, 1e-45, -np.inf, np.nan])
def test_every_kind_of_field_survives(path, a):
    network = ferrule.Network()
    x = network.add_input("x", "float32", [3])
    plugins = [Affine(a=a, b=B), Fill(padding=[1, 2], mode="count", negate=True)]
    network.add_output("y", network.add_plugin(plugins[0], x))
    network.add_output(
        "z", network.add_plugin(plugins[1], x, network.add_constant(np.array([1, 1])))
    )
    ferrule.build(network, device="cpu").save(path)
    assert_equal(
        [each.fields for each in Engine.load(path, device="cpu")._plugins],
        [each.fields for each in plugins],
    )


def test_tactics_are_kept_on_the_same_device_and_otherwise_chosen_again(path, tmp_path):
    def tactic_after(tuned_on, tactic):
        def edit(document):
            document["tuned_on"] = tuned_on or document["tuned_on"]
            document["profiles"][0]["tactics"] = [tactic]

        (other := tmp_path / "other.plan").write_bytes(edited(path.read_bytes(), edit))
        return Engine.load(other, device="cpu").describe()["layers"][0]["tactic"]

    ferrule.build(network_of(Race(), x=("float32", [1])), device="cpu").save(path)
    assert (tactic_after(None, 0), tactic_after(None, 77), tactic_after("another", 0)) == (0, 5, 5)


def test_a_plan_is_the_documented_safetensors_file(path):
    ferrule.build(branching_network(), {"rows": (1, 2, 8)}, device="cpu").save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        network = json.loads(metadata["network"])
        assert_equal(file.get_tensor(network["plugins"][0]["fields"]["b"]["array"]), B)
    assert (metadata["format"], metadata["version"]) == ("ferrule-plan", "1")
    digits = metadata["checksum"].removeprefix("sha256:")
    assert (
        hashlib.sha256(path.read_bytes().replace(digits.encode(), b"0" * 64)).hexdigest() == digits
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "extra bytes"),
        (lambda data: data[:-1] + b"\1", "altered"),
        (lambda data: data.replace(b":0.5", b":0.6"), "altered"),
        (lambda data: b"", "another kind of file"),
        (lambda data: b"ftrt" + bytes(100), "another kind of file"),
        (lambda data: safetensors.numpy.save({"w": B}), "holds no network"),
        (
            lambda data: signed(data.replace(b'"version":"1"', b'"version":"2"')),
            "format '2'.*upgrade",
        ),
        (lambda data: (1 << 39).to_bytes(8, "little") + data[8:], "the limit is 100,000,000"),
        (lambda data: b'\0\0\2\0\0\0\0\0{"a":' + b"[" * (1 << 17), "nested too deeply"),
        (lambda data: edited(data, lambda plan: plan["layers"].reverse()), "reads 'sides.values'"),
    ],
)
def test_a_bad_file_is_refused(path, damage, message):
    path.write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(FileError, match=f"test.plan cannot be loaded as a plan: .*{message}"):
        Engine.load(path, device="cpu")


def test_a_plan_runs_against_an_exported_library(path, tmp_path, device):
    plugin = Affine(a=0.5, b=B)
    ferrule.build(network_of(plugin, x=("float32", [3])), device="cpu").save(path)
    platform = choose_platform([device], ["compute_75"] if device == "cuda" else [])
    library = export_library(
        [Use(plugin, ("float32",))], tmp_path / "affine.so", Adapter("Plain"), platform
    )
    done = python(f"""
import ferrule, numpy as np
(creator,) = ferrule.load({str(library.path)!r})
context = ferrule.Engine.load({str(path)!r}, device={device!r}).context()
print(creator._definition, context.run({{"x": np.float32([2, 2, 2])}})["y"].tolist())
""")
    assert done.stdout == "None [2.0, 3.0, 4.0]\n", done.stderr
