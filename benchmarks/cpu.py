"""Kernels on the CPU: the quantized matmul, and a barrier-free elementwise kernel."""

from functools import partial

import numpy as np
import torch
from timing import CPU_WORKING_SET, describe_machine, print_table, relative_error, wall_times

import ferrule
from ferrule import lang as T
from ferrule.runtime import devices

SIDE = 4096


@T.prim_func
def add(a: T.Buffer(("n",)), b: T.Buffer(("n",)), out: T.Buffer(("n",))):
    n = a.shape[0]
    T.device_entry()
    i = T.cta_id([T.ceildiv(n, 256)]) * 256 + T.thread_id([256])
    if i < n:
        out[i] = a[i] + b[i]


def matmul():
    weight = ferrule.quantize(torch.randn(SIDE, SIDE))
    dense = torch.from_numpy(weight.dequantize())
    plugins = [
        ferrule.ops.QuantizedMatmulPlugin.create(weight.fields(), borrow=True)
        for _ in range(CPU_WORKING_SET // SIDE**2)
    ]
    matrices = [dense.clone() for _ in range(CPU_WORKING_SET // dense.nbytes)]
    for m in (1, 16, 256):
        x = torch.randn(m, SIDE)
        assert relative_error(plugins[0](x), x.double() @ dense.double().T) < 1e-5
        ours, theirs = wall_times(
            {
                "Ferrule": [partial(plugin, x) for plugin in plugins],
                "PyTorch": [partial(torch.nn.functional.linear, x, w) for w in matrices],
            }
        ).values()
        yield m, ours / 1000, theirs / 1000, theirs / ours


def elementwise():
    a, b, out = np.random.default_rng(0).random((3, 1 << 24), np.float32)
    kernel = ferrule.compile(add, "cpu")
    kernel(a, b, out)
    assert np.array_equal(out, a + b)
    ours, theirs = wall_times(
        {"Ferrule": [partial(kernel, a, b, out)], "NumPy": [partial(np.add, a, b, out)]}
    ).values()
    yield "2^24 floats", ours / 1000, theirs / 1000, theirs / ours


if __name__ == "__main__":
    torch.set_num_threads(devices.describe(devices.CPU).multiprocessors)
    print(describe_machine("cpu"))
    print_table(("M", "Ferrule int8, ms", "PyTorch float32, ms", "Speed-up"), matmul())
    print_table(("a + b", "Ferrule, ms", "NumPy, ms", "Speed-up"), elementwise())
