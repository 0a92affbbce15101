"""The operators in PyTorch, behind TensorRT's interfaces, and in a CUDA graph."""

import numpy as np
import pytest
import torch
from arrays import to_device, to_numpy
from hosts.tensorrt.support import export_for_this_machine

import ferrule
from ferrule import ops
from ferrule.hosts import tensorrt
from ferrule.plugins.exporting.export import Use
from ferrule.torch import PluginModule

CREATORS = [
    ops.AttentionPlugin,
    ops.FloatQuantizedMatmulPlugin,
    ops.NmsPlugin,
    ops.GridSamplePlugin,
    ops.DeformableAttentionPlugin,
    ops.DeformConv2dPlugin,
    ops.QuantizedExpertsPlugin,
    ops.RoiAlignPlugin,
    ops.ScatterReducePlugin,
    ops.UniquePlugin,
]
each_operator = pytest.mark.parametrize("creator", CREATORS, ids=lambda creator: creator.name)


def example(creator):
    return next(creator._definition.interface.cls.examples(np.random.default_rng(0)))


def check(results, plugin, inputs):
    both = (x if isinstance(x, tuple) else (x,) for x in (results, plugin.reference(*inputs)))
    for found, expected in zip(*both, strict=True):
        tolerances = (2e-3, 2e-3) if expected.dtype == np.float16 else (1e-4, 1e-5)
        if plugin.creator is ops.QuantizedExpertsPlugin:  # It rounds between its two products.
            tolerances = 2e-3, 2e-3 * np.abs(expected).max()
        np.testing.assert_allclose(to_numpy(found), expected, *tolerances, strict=True)


@pytest.fixture(scope="module")
def in_tensorrt(tmp_path_factory):
    uses = [
        Use(creator(**fields), tuple(x.dtype.name for x in inputs))
        for creator, (fields, inputs) in zip(CREATORS, map(example, CREATORS), strict=True)
    ]
    path = export_for_this_machine(uses, tmp_path_factory.mktemp("operators") / "lib.so")
    return {creator.name: creator for creator in tensorrt.open_library(path).creators}


@pytest.mark.slow
@each_operator
def test_tensorrt(creator, in_tensorrt, device):
    fields, inputs = example(creator)
    results = in_tensorrt[creator.name](**fields)(*(to_device(x, device) for x in inputs))
    check(results, creator(**fields), inputs)


@each_operator
def test_pytorch_exports_it(creator, device):
    fields, inputs = example(creator)
    tensors = tuple(torch.from_numpy(x).to(device) for x in inputs)
    program = torch.export.export(PluginModule(creator(**fields)), tensors)
    check(program.module()(*tensors), creator(**fields), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("creator", [ops.NmsPlugin, ops.UniquePlugin], ids=["nms", "unique"])
def test_a_graph_captures_the_padded_forms(creator):
    plugin, inputs = creator(capacity=40), example(creator)[1]
    tensors = [to_device(np.zeros_like(x), "cuda") for x in inputs]
    plugin(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = plugin(*tensors)
    for tensor, x in zip(tensors, inputs, strict=True):
        tensor.copy_(torch.from_numpy(x))
    graph.replay()
    check(results, plugin, inputs)


@pytest.mark.parametrize(
    "creator", [ops.AttentionPlugin, ops.DeformConv2dPlugin], ids=lambda x: x.name
)
def test_on_turing_the_operators_with_products_compile_and_refuse(creator):
    fields, inputs = example(creator)
    with pytest.raises(ferrule.ExecutionError, match="needs a GPU of sm_80 or later"):
        ferrule.emulated(creator, "sm_75")(**fields)(*inputs)
