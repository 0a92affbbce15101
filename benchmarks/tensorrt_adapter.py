"""GPU time of the built-ins through an exported library's V3 vtables, against the direct call.

Calls are captured in one CUDA graph, over enough copies to overflow L2 four times. Each figure is
the median of 15 replays, which alternate between the two sides.
"""

import ctypes
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import ferrule
from ferrule.hosts import tensorrt
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.export import Use
from ferrule.runtime import abi, devices

GPU = devices.resolve("cuda")
ROTATED_BYTES = 4 * torch.cuda.get_device_properties(0).L2_cache_size


def described(*tensors):
    names = (str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return (abi.Tensor * len(tensors))(
        *(
            abi.tensor(TYPE_CODES[name], tuple(t.shape), t.data_ptr())
            for name, t in zip(names, tensors, strict=True)
        )
    )


def captured(plugins, inputs):
    """A graph of one `enqueue` for each pair, into outputs of the upper bound as in TensorRT."""
    specs = plugins[0].infer(inputs[0])
    outputs = [
        torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device="cuda") for spec in specs
    ]
    size = max(plugin.workspace_size(inputs[0], device=GPU) for plugin in plugins)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    library, stream, graph = plugins[0].creator.library, torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def call_all(entry):
        for plugin, x in zip(plugins, inputs, strict=True):
            call = abi.Call(GPU.native, stream.cuda_stream, 0, abi.Phase.ALL, 1, len(outputs))
            call.inputs, call.outputs = described(x), described(*outputs)
            call.workspace, call.workspace_bytes = workspace.data_ptr(), size
            library.check(entry(plugin.handle, ctypes.byref(call)))

    call_all(library.entries.prepare)
    with torch.cuda.graph(graph, stream=stream):
        call_all(library.entries.enqueue)
    graph.replay()
    graph.memory = workspace, plugins
    return graph, outputs


def compare(title, creators, fields, inputs, check):
    graphs, times = [], ([], [])
    for creator in creators:
        graph, outputs = captured([creator.create(fields) for _ in inputs], inputs)
        check(inputs[-1], *outputs)
        graphs.append((graph, outputs))
    for _ in range(15):
        for (graph, _), samples in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000 / len(inputs))
    direct, hosted = map(statistics.median, times)
    print(f"{title:<44}{direct:>9.2f}{hosted:>9.2f}{hosted / direct:>8.3f}", flush=True)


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

    print(
        f"{torch.cuda.get_device_name() + ', float16, in us':<44}{'direct':>9}{'V3':>9}{'ratio':>8}"
    )
    images = [
        (torch.rand(4096, 4096, device="cuda") < 0.01).half()
        for _ in range(-(-ROTATED_BYTES // 2**25))
    ]
    for order in (1, 0):

        def check_nonzero(x, indices, count, order=order):
            expected = x.nonzero().int() if order else x.nonzero().int().T
            assert torch.equal(indices.ravel()[: 2 * count.item()], expected.ravel())

        title = f"NonZero 4096 x 4096, 1% set, rowOrder {order}"
        compare(title, (nonzero, hosted_nonzero), {"rowOrder": order}, images, check_nonzero)

    dense = torch.tensor(weight.dequantize(), device="cuda")

    def check_matmul(x, y):
        torch.testing.assert_close(y.float(), x.float() @ dense.T, rtol=1e-2, atol=0.2)

    for rows in (1, 16, 256):
        inputs = [torch.randn(rows, 4096, device="cuda").half()] * -(-ROTATED_BYTES // 2**24)
        compare(
            f"int8 matmul 4096 x 4096, M = {rows}",
            (matmul, hosted_matmul),
            weights,
            inputs,
            check_matmul,
        )


if __name__ == "__main__":
    main()
