"""What the first release stored opens today, and gives the results that it gave then."""

import shutil

import numpy as np
import pytest
from command_line import ferrule_command
from hosts.tensorrt import slots
from networks import branching_results, rows
from releases.support import LINEAR_OPTIONS, STORED, build_with_timings
from safetensors.numpy import load_file

import ferrule
from ferrule.ir.target import runnable_cpu_archs

INPUTS = load_file(STORED / "built-ins.inputs.safetensors")
RESULTS = load_file(STORED / "built-ins.results.safetensors")


def assert_same(found, expected):
    """Integers exactly, and floats up to the order of their sums."""
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        tolerance = {"float32": 2e-5, "float16": 2e-3}.get(array.dtype.name, 0)
        np.testing.assert_allclose(
            found[name], array, tolerance, tolerance, err_msg=name, strict=True
        )


def test_a_plan_of_a_users_plugins(device):
    context = ferrule.Engine.load(STORED / "samples.plan", device=device).context()
    np.testing.assert_equal(context.run({"x": rows(5)}), branching_results(rows(5)))


def test_a_plan_of_every_built_in(device):
    engine = ferrule.Engine.load(STORED / "built-ins.plan", device=device, time_tactics=False)
    assert_same(engine.context().run(INPUTS), RESULTS)


def test_an_onnx_model_of_every_built_in(device):
    network = ferrule.Network.from_onnx(STORED / "built-ins.onnx")
    engine = ferrule.build(network, device=device, time_tactics=False)
    assert_same(engine.context().run(INPUTS), RESULTS)


@pytest.mark.slow
def test_the_same_model_in_onnx_runtime(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, library = STORED / "built-ins.onnx", tmp_path / "lib.so"
    target = "--host", "onnxruntime", "--device", "cpu", "--arch", runnable_cpu_archs()[0]
    exported = ferrule_command("export", "--model", model, *target, "-o", library)
    assert exported.status == 0, exported.err
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    assert_same(dict(zip(RESULTS, session.run(list(RESULTS), INPUTS), strict=True)), RESULTS)


@pytest.mark.parametrize("name", ["NonZeroPlugin", "QuantizedMatmulPlugin"])
def test_the_fields_in_a_tensorrt_engine(name, todays_library):
    with np.load(STORED / f"tensorrt.{name}.npz") as file:
        stored = dict(file)
    fields, expected = (
        {key.removeprefix(kind): value for key, value in stored.items() if key.startswith(kind)}
        for kind in ("field.", "output.")
    )
    given = [slots.field(*item) for item in fields.items()]
    plugin = slots.Library(todays_library).create(name, *given, phase=slots.RUNTIME, on_cpu=False)
    outputs = {key: np.zeros_like(array) for key, array in expected.items()}
    # TensorRT keeps the workspace's size in the engine, and does not ask again.
    workspace = int(stored["workspace"])
    assert plugin.attach().run([stored["x"]], list(outputs.values()), workspace=workspace) == 0
    assert_same(outputs, expected)


@pytest.mark.parametrize("name", LINEAR_OPTIONS)
def test_the_state_dict_of_a_quantized_layer(name, device):
    torch = pytest.importorskip("torch")
    state, results = (
        {key: torch.from_numpy(x) for key, x in load_file(STORED / file).items()}
        for file in (f"linear.{name}.safetensors", "linear.results.safetensors")
    )
    layer = ferrule.torch.QuantizedLinear(96, 8, device=device, **LINEAR_OPTIONS[name])
    layer.load_state_dict(state)
    assert_same({"y": layer(results["x"].to(device)).cpu().numpy()}, {"y": results[name].numpy()})


def test_a_timing_cache_still_spares_the_timing(c_plugin, tmp_path):
    path = shutil.copy(STORED / "timings.json", tmp_path / "timings.json")
    results = build_with_timings(c_plugin, path).context().run({"x": np.float32([1])})
    assert results["tactic"] == 5
    assert path.read_bytes() == (STORED / "timings.json").read_bytes()
