"""On a GPU, each host gives the very bits that Triton's own launch does."""

import numpy as np
import pytest
from arrays import to_device, to_numpy
from hosts.onnxruntime.support import declare, model_of
from onnx import helper

from ferrule import hosts
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices

pytest.importorskip("triton")
from foreign import pairs

pytestmark = pytest.mark.gpu
EXAMPLES = [pair for pair in pairs.PAIRS if pair.large]
MATMUL = next(pair for pair in EXAMPLES if pair.name == "matmul")


def own_results(pair, inputs, **options):
    import torch

    def new(shape, dtype):
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device="cuda")

    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    results = pair.launch(new, multiprocessors, *on_gpu(inputs), **options)
    first, *sizes = map(to_numpy, results)
    return [first[: sizes[0]], *sizes] if sizes else [first]


def on_gpu(inputs):
    return [to_device(each, "cuda") for each in inputs]


def calling(plugin, **options):
    def run(inputs):
        results = plugin(*on_gpu(inputs), **options)
        return [to_numpy(each) for each in (results if type(results) is tuple else [results])]

    return run


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes(), f"{np.sum(ours != theirs)} elements differ"


def compare(pair, run):
    """For ragged shapes Triton has other hints than we do, so it may add in another order."""
    inputs = pair.inputs(pair.aligned)
    assert_same_bits(run(inputs), own_results(pair, inputs))
    inputs = pair.inputs(pair.ragged)
    for ours, theirs in zip(run(inputs), own_results(pair, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


def export(host, pair, folder):
    use = Use(pair.creator(), (pair.dtype,) * len(pair.aligned))
    arch = devices.target_of(devices.resolve("cuda")).arch
    return host.export([use], folder / "lib.so", devices=["cuda"], archs=[arch]).path


@pytest.mark.parametrize("pair", pairs.PAIRS, ids=lambda pair: pair.name)
def test_a_direct_call(pair):
    if pair.name == "early" and devices.target_of(devices.resolve("cuda")).compute_capability < 90:
        pytest.skip("clusters need Hopper")
    compare(pair, calling(pair.creator()))


@pytest.mark.parametrize("configuration", range(3))
def test_each_configuration_is_a_tactic(configuration):
    plugin, inputs = MATMUL.creator(), MATMUL.inputs(MATMUL.aligned)
    tactic = plugin.tactics(*inputs, device="cuda")[1 + configuration]
    expected = own_results(MATMUL, inputs, configuration=configuration)
    assert_same_bits(calling(plugin, tactic=tactic)(inputs), expected)


def test_a_misaligned_tensor_takes_the_general_variant():
    plugin, x = pairs.example("softmax").Softmax(), np.linspace(0, 4, 1 + 4 * 256, dtype=np.float32)
    found = to_numpy(plugin(to_device(x, "cuda")[1:].view(4, 256)))
    np.testing.assert_allclose(found, plugin.reference(x[1:].reshape(4, 256)), rtol=1e-5)


@pytest.mark.parametrize("pair", EXAMPLES, ids=lambda pair: pair.name)
def test_an_export_in_the_tensorrt_harness(pair, tmp_path):
    (creator,) = hosts.tensorrt.open_library(export(hosts.tensorrt, pair, tmp_path)).creators
    compare(pair, calling(creator()))


@pytest.mark.parametrize("pair", EXAMPLES, ids=lambda pair: pair.name)
def test_an_export_in_onnxruntimes_cuda_provider(pair, tmp_path):
    pytest.importorskip("torch")  # It loads CUDA's libraries.
    onnxruntime = pytest.importorskip("onnxruntime")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    creator, options = pair.creator, onnxruntime.SessionOptions()
    names, outputs = ([each.name for each in side] for side in (creator.inputs, creator.outputs))
    node = helper.make_node(creator.name, names, outputs, domain=creator.namespace)
    declared = [
        declare(name, pair.dtype, [None] * len(shape))
        for name, shape in zip(names, pair.aligned, strict=True)
    ]
    options.register_custom_ops_library(str(export(hosts.onnxruntime, pair, tmp_path)))
    model = model_of([node], declared, outputs).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    compare(pair, lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))))
