"""Variadic inputs, and arrays that are cast with their model, under each of PyTorch's tools."""

import numpy as np
import onnx
import pytest
import torch
from torch_support import QUICK_INDUCTOR

import ferrule
from ferrule import lang as T
from ferrule.torch import PluginModule, export_onnx, operator

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")


@ferrule.plugin(namespace="arguments")
class Mix:
    """A weighted sum of the parts, and an offset."""

    offset = ferrule.Input("float32", "float16", ndim=1)
    parts = ferrule.Input("float32", "float16", ndim=1)
    weights: ferrule.Array[np.float32]

    def outputs(self, offset=None, *parts):
        ferrule.require(all(p.size == parts[0].size for p in parts), "the parts differ")
        return parts[0]

    def enqueue(self, offset, *parts, y):
        for i in T.parallel(y.size):
            total = T.float32(0 if offset is None else offset[0])
            for number, part in enumerate(parts):
                total += self.weights[number] * part[i]
            y[i] = total


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = operator(Mix)
        # Too many for the ONNX exporter to fold their cast.
        self.weights = torch.nn.Parameter(torch.arange(1.0, 20001) % 8, requires_grad=False)

    def forward(self, a, b):
        return self.mix([a, b, a], self.weights)


def halves(device="cpu"):
    return tuple(torch.tensor(row, device=device).half() for row in ([1, 2], [10, 20]))


def test_variadic_inputs_are_a_list_of_tensors(device):
    mix, (a, b) = operator(Mix), halves(device)
    assert "(Tensor[] parts, Tensor weights, Tensor? offset=None," in str(mix._schema)
    weights, strided = torch.tensor([1.0, 2, 3]), torch.stack([b, b], -1)[:, 0]
    assert mix([a], weights).tolist() == [1, 2]
    torch.library.opcheck(mix, ([a, strided], weights))
    plugin = Mix(weights=weights)
    for call in (plugin, PluginModule(plugin).to(device)):
        assert call(None, a, strided, a).tolist() == [24, 48]
        with pytest.raises(ferrule.ArgumentError, match=r"but got [01]"):
            call(None)
    with pytest.raises(ferrule.ArgumentError, match="at least one tensor"):
        mix([], weights)
    with pytest.raises(ferrule.PluginError, match="Mix has no gradient"):
        mix([a, b.requires_grad_()], weights).sum().backward()


def test_autocast_gives_the_parts_one_type(device):
    a, b = halves(device)
    with torch.autocast(device, torch.float16):
        y = operator(Mix)([a, b.float()], torch.tensor([1.0, 2]).half())
    assert (y.dtype, y.tolist()) == (torch.float32, [21, 42])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_array_follows_a_cast_of_its_model(dtype, device):
    model, inputs = Model().to(device, dtype), halves(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        for run in (model, compiled, torch.export.export(model, inputs).module()):
            assert run(*inputs).tolist() == [24, 48]
        model.weights[0] = 0
        assert model(*inputs).tolist() == compiled(*inputs).tolist() == [23, 46]


@pytest.mark.slow
def test_onnx_gets_each_part_and_the_array_in_its_declared_type(tmp_path):
    pytest.importorskip("onnxscript")
    export_onnx(Model().half().eval(), halves(), path := tmp_path / "model.onnx", verbose=False)
    graph = onnx.load(path).graph
    assert [list(node.input) for node in graph.node] == [["", "a", "b", "a"]]
    assert not graph.initializer
    engine = ferrule.build(ferrule.Network.from_onnx(path), device="cpu", time_tactics=False)
    (y,) = engine.context().run({"a": np.float16([1, 2]), "b": np.float16([10, 20])}).values()
    assert y.tolist() == [24, 48]


@pytest.mark.gpu
def test_a_cuda_graph_holds_an_array_that_was_widened_before():
    model, (a, b), graph = Model().cuda().half(), halves("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        a + b
        with pytest.raises(ferrule.ArgumentError, match="once before capturing"):
            model(a, b)
    model(a, b)
    with torch.cuda.graph(graph):
        y = model(a, b)
    b.zero_()
    graph.replay()
    assert y.tolist() == [4, 8]
    compiled = torch.compile(Model().cuda().half(), fullgraph=True, mode="reduce-overhead")
    assert [compiled(a, b).tolist() for _ in range(3)] == [[4, 8]] * 3
