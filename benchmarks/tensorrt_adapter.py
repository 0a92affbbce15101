"""GPU time of the built-ins through an exported library's V3 vtables, against the direct call."""

import ctypes
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timing
import torch

import ferrule
from ferrule.hosts import tensorrt
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.calling.access import native_library, native_plugin
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import abi, devices

GPU = devices.resolve("cuda")


def described(*tensors):
    names = (str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return (abi.Tensor * len(tensors))(
        *(
            abi.tensor(TYPE_CODES[name], tuple(t.shape), t.data_ptr())
            for name, t in zip(names, tensors, strict=True)
        )
    )


def time_enqueue(creator, fields, inputs, check):
    """With a plugin for each input, and outputs of the upper bound as in TensorRT."""
    plugins, library = [creator.create(fields) for _ in inputs], native_library(creator)
    specs = plugins[0].infer(inputs[0])
    outputs = [torch.zeros(s.shape, dtype=getattr(torch, s.dtype), device="cuda") for s in specs]
    size = max(plugin.workspace_size(inputs[0], device=GPU) for plugin in plugins)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")

    def enqueue(plugin, x):
        stream = torch.cuda.current_stream().cuda_stream
        call = abi.Call(GPU.native, stream, 0, abi.Phase.ALL, 1, len(outputs))
        call.inputs, call.outputs = described(x), described(*outputs)
        call.workspace, call.workspace_bytes = workspace.data_ptr(), size
        for entry in (library.entries.prepare, library.entries.enqueue):
            library.check(entry(native_plugin(plugin), ctypes.byref(call)))

    time = timing.graph_time(
        [partial(enqueue, *pair) for pair in zip(plugins, inputs, strict=True)]
    )
    check(inputs[-1], *outputs)
    return time


def compare(title, creators, *arguments):
    direct, hosted = (time_enqueue(creator, *arguments) for creator in creators)
    return title, direct, hosted, hosted / direct


def main():
    nonzero, matmul = map(ferrule.registry.find, ("NonZeroPlugin", "QuantizedMatmulPlugin"))
    weight = ferrule.quantize(np.random.default_rng(0).normal(size=(4096, 4096)).astype(np.float32))
    weights = {"weight": weight.codes, "scales": weight.scales}
    uses = [Use(nonzero(rowOrder=order), ("float16",)) for order in (0, 1)]
    uses.append(Use(matmul(**weights), ("float16", "absent")))
    with tempfile.TemporaryDirectory() as folder:
        path = tensorrt.export(
            uses, Path(folder, "lib.so"), archs=[devices.target_of(GPU).arch]
        ).path
        hosted_nonzero, hosted_matmul = tensorrt.open_library(path).creators

    print(timing.describe_machine("cuda"))
    copies, rows = timing.copies_to_overflow_l2(2 * 4096 * 4096), []
    images = [(torch.rand(4096, 4096, device="cuda") < 0.01).half() for _ in range(copies)]
    for order in (1, 0):

        def check_nonzero(x, indices, count, order=order):
            expected = x.nonzero().int() if order else x.nonzero().int().T
            assert torch.equal(indices.ravel()[: 2 * count.item()], expected.ravel())

        title = f"NonZero, 1% set, rowOrder {order}"
        rows.append(
            compare(title, (nonzero, hosted_nonzero), {"rowOrder": order}, images, check_nonzero)
        )

    dense = torch.tensor(weight.dequantize(), device="cuda")

    def check_matmul(x, y):
        assert timing.relative_error(y, x.float() @ dense.T) < 2e-3

    for m in (1, 16, 256):
        inputs = [torch.randn(m, 4096, device="cuda").half()] * timing.copies_to_overflow_l2(
            4096 * 4096
        )
        title = f"int8 matmul, M = {m}"
        rows.append(compare(title, (matmul, hosted_matmul), weights, inputs, check_matmul))
    timing.print_table(("float16, 4096 x 4096", "Direct, µs", "Through V3, µs", "Ratio"), rows)


if __name__ == "__main__":
    main()
