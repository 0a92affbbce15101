"""The functions of `ferrule.ops` on PyTorch's tensors, under each of its tools.

The oracle is the same function on NumPy's arrays, which tests/ops checks against other libraries.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ferrule
from ferrule import ops
from ferrule.ops.calls import unexpanded

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")
RANDOM = np.random.default_rng(0)
WEIGHT = ferrule.quantize(RANDOM.standard_normal((3, 32)))

EXPERTS = [ferrule.quantize(RANDOM.standard_normal((rows, 16))) for rows in (64, 32)]


def floats(*shape, dtype=np.float32):
    return RANDOM.random(shape).astype(dtype)


BOXES = np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]), np.float32([0.5, 0.9, 0.1])
SPARSE = np.float32([[0, 2, 2], [5, 0, 1]])
CALLS = {
    "attention": (
        lambda *qkv: ops.attention(*qkv, is_causal=True, scale=0.25),
        *(floats(1, 2, 3, 64, dtype=np.float16) for _ in "qkv"),
    ),
    "deform_conv2d": (
        lambda x, offset, weight: ops.deform_conv2d(x, offset, weight, padding=[1, 0]),
        *(floats(1, 2, 3, 3), floats(1, 8, 4, 2), floats(3, 2, 2, 2)),
    ),
    "deformable_attention": (
        ops.deformable_attention,
        *(floats(1, 6, 2, 4), np.int64([[2, 3]]), np.int64([0])),
        *(floats(1, 3, 2, 1, 2, 2), floats(1, 3, 2, 1, 2)),
    ),
    "grid_sample": (ops.grid_sample, floats(1, 2, 3, 3), floats(1, 2, 2, 2)),
    "nms": (lambda boxes, scores: ops.nms(boxes, scores, 0.5), *BOXES),
    "nms_padded": (lambda boxes, scores: ops.nms_padded(boxes, scores, 0.5, 4), *BOXES),
    "nonzero": (lambda x: ops.nonzero(x, index_dtype=torch.int64), SPARSE),
    "nonzero_padded": (lambda x: ops.nonzero_padded(x, 5, fill=-7), SPARSE),
    "quantized_experts": (
        lambda x, ids, shares: ops.quantized_experts(x, ids, shares, *EXPERTS, limit=7.0),
        *(floats(2, 16), np.int64([[0, 1], [1, 0]]), floats(2, 2)),
    ),
    "quantized_matmul": (
        lambda x, c: ops.quantized_matmul(x, WEIGHT, c, 2),
        floats(2, 32),
        floats(3),
    ),
    "roi_align": (
        lambda fine, coarse, boxes: ops.roi_align([fine, coarse], boxes, 2, [1 / 8, 1 / 16]),
        *(floats(2, 2, 8, 8), floats(2, 2, 4, 4)),
        np.float32([[1, 0, 0, 9, 9], [0, 0, 0, 250, 250]]),
    ),
    "scatter_reduce": (
        lambda x, index, src: ops.scatter_reduce(x, 0, index, src, "amax"),
        *(floats(2, 3), np.int64([[0, 1, 0], [1, 1, 0]]), floats(2, 3)),
    ),
    "unique": (lambda x: ops.unique(x, return_counts=True), SPARSE),
    "unique_padded": (lambda x: ops.unique_padded(x, 5, return_inverse=True), SPARSE),
}
ARRAYS = [array for _, *arrays in CALLS.values() for array in arrays]


class Everything(torch.nn.Module):
    def forward(self, *inputs):
        results = []
        for function, *arrays in CALLS.values():
            result, inputs = function(*inputs[: len(arrays)]), inputs[len(arrays) :]
            results += result if isinstance(result, tuple) else [result]
        return results


def tensors(device="cpu"):
    return tuple(torch.tensor(array, device=device) for array in ARRAYS)


def strided(tensor):
    if tensor.ndim == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return torch.stack([tensor, tensor], -1)[..., 0]


def check(results):
    for result, wanted in zip(results, Everything()(*ARRAYS), strict=True):
        torch.testing.assert_close(torch.as_tensor(result).cpu(), torch.as_tensor(wanted))


def test_every_function_is_called():
    assert CALLS.keys() == {name for name in ops.__all__ if name.islower()}


def test_they_take_strided_and_channels_last_tensors(device):
    check(Everything()(*map(strided, tensors(device))))


def test_they_compile_as_one_graph(device):
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(Everything(), fullgraph=True, backend=backend)
    for _ in range(2):
        check(compiled(*map(strided, tensors(device))))
    assert backend.frame_count == 1


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_they_export(strict, device):
    zeros = tuple(map(torch.zeros_like, tensors(device)))
    program = torch.export.export(Everything(), zeros, strict=strict)
    check(program.module()(*map(strided, tensors(device))))
    # A copy of a weight would be packed again in each call.
    copied = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.lift_fresh_copy.default
    )
    assert not copied


def test_they_export_to_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    names = [f"input{index}" for index in range(len(ARRAYS))]
    program = torch.onnx.export(Everything().eval(), tensors(), input_names=names, verbose=False)
    program.save(path := tmp_path / "model.onnx")
    engine = ferrule.build(ferrule.Network.from_onnx(path), device="cpu", time_tactics=False)
    results = engine.context().run(dict(zip(names, ARRAYS, strict=True)))
    check([results[output.name] for output in program.model.graph.outputs])


def test_options_may_change_between_compiled_calls():
    boxes, scores = map(torch.tensor, BOXES)
    nms = torch.compile(ops.nms_padded, fullgraph=True, backend="aot_eager", dynamic=True)
    assert nms(boxes, scores, 0.5, 3)[0].tolist() == [1, 2, -1]
    assert nms(boxes, scores, 0.9, 4)[0].tolist() == [1, 0, 2, -1]
    matmul, x = torch.compile(ops.quantized_matmul, fullgraph=True, backend="eager"), floats(32)
    for order in (None, RANDOM.permutation(32), RANDOM.permutation(32)):  # Maybe at one address.
        w = ferrule.QuantizedWeight(WEIGHT.codes, RANDOM.random(3), input_order=order)
        np.testing.assert_allclose(matmul(torch.tensor(x), w), w.dequantize() @ x, rtol=1e-4)
        del w


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_what_a_graph_cannot_hold_runs_outside_it():
    x, fill = torch.zeros(3), torch.tensor(0)
    padded = torch.compile(lambda x, fill: ops.nonzero_padded(x, 1, fill=fill), backend="eager")
    assert [padded(x, fill.fill_(value))[0].item() for value in (5, 6)] == [5, 6]
    assert padded(np.float32([0, 1]), 0)[0].item() == 1
    assert torch.compile(lambda x: ops.nonzero(x + 1) + 1, backend="eager")(x[:1]).item() == 1

    def mistake(x):
        return ops.grid_sample(x, x, mode="lanczos")

    with pytest.raises(torch._dynamo.exc.Unsupported, match="lanczos"):
        torch.compile(mistake, fullgraph=True, backend="eager")(x)
    with pytest.raises(ferrule.PluginError, match="lanczos"):
        torch.compile(mistake, backend="eager")(x)


def test_an_expanded_tensor_is_cut_only_where_it_will_always_be_expanded():
    class Cut(torch.nn.Module):
        def forward(self, given, column):
            return unexpanded(given) + 0, unexpanded(column.expand(2, 3)) + 0

    column, dense = torch.tensor([[1], [2]]), torch.arange(6).view(2, 3)
    expanded = column.expand(2, 3)
    compiled = torch.compile(Cut(), fullgraph=True, backend="eager")
    exported = torch.export.export(Cut(), (expanded, column.clone())).module()
    for run in (Cut(), compiled):
        assert all(torch.equal(y, column) for y in run(expanded, column))
    for run in (Cut(), compiled, exported):
        assert all(map(torch.equal, run(dense, column), (dense, column)))
    strict = torch.export.export(Cut(), (expanded, column.clone()), strict=True).module()
    assert torch.equal(strict(dense, column)[0], dense)
    assert unexpanded(np.broadcast_to(np.int64([1, 2]), (3, 2))).tolist() == [[1, 2]]


FRESH = """
import sys
from ferrule import ops
assert "torch" not in sys.modules
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return ops.nonzero(x)

x = torch.tensor([0.0, 3])
assert ops.nonzero(x).item() == 1 and "ferrule.torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "assert torch.compile(Model(), fullgraph=True, backend='eager')(x).item() == 1",
        "assert torch.onnx.export(Model(), (x,)).model.graph[0].op_type == 'NonZeroPlugin'",
    ],
    ids=["compile", "onnx"],
)
def test_they_need_no_import_or_registration(use):
    subprocess.run([sys.executable, "-c", FRESH + use], check=True)
