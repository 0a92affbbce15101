"""Both `mma.sync` kernels: the narrow one on Hopper, and the streaming one for other GPUs."""

import numpy as np
import pytest
from backends import Backend, on_hopper
from ml_dtypes import bfloat16
from quantized import check_extremes, check_product

import ferrule
from ferrule import lang as T
from ferrule.ops import QuantizedMatmulPlugin
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.streaming import multiply_streaming

NARROW = 102
# M, N, K, the group size, whether there are zero points, and the shape of c.
STREAMING_PROBLEMS = [
    (1, 33, 4400, None, False, None),
    (4, 20, 600, 128, True, (20,)),
    (2, 70, 333, 16, True, (2, 70)),
    (13, 49, 1100, 64, False, None),
    (41, 65, 400, 48, True, (41, 1)),
]


@ferrule.plugin(namespace="streaming")
class Streaming(QuantizedMatmulPlugin._definition.interface.cls):
    """Lets Hopper run what other GPUs do."""

    def enqueue(self, x, c, y):
        rows = x.view(T.prod(x.shape[:-1]), x.shape[-1])
        multiply_streaming(GpuProblem(self, rows, Epilogue(self, c, y)))


@on_hopper
def test_narrow_ctas_of_every_width_and_depth(backend):
    def run(*inputs, **fields):
        plugin = backend.creator(QuantizedMatmulPlugin)(**fields)
        return backend.run(plugin, *inputs, tactic=NARROW)

    for tiles in (1, 3, 6, 9, 17):  # For each SM; some get one fewer.
        n = 16 * (tiles * backend.multiprocessors - 1) - 3
        check_product(run, bfloat16, 4, 3, n, 300, 128, False, (n,))
    check_product(run, bfloat16, 4, 37, 33 * backend.multiprocessors, 300, 32, True, None)
    for m, group_size, has_zero_points in [(1, None, False), (8, 16, True), (16, 2048, True)]:
        # The ring goes round more than twice.
        check_product(run, bfloat16, 4, m, 40, 15000, group_size, has_zero_points, None)


@pytest.mark.parametrize(("dtype", "bits"), [(bfloat16, 4), (np.float32, 8)])
def test_streaming_as_ampere_runs_it(dtype, bits):
    def run(*inputs, **fields):
        return ferrule.emulated(QuantizedMatmulPlugin, "sm_80", check=True)(**fields)(*inputs)

    for problem in STREAMING_PROBLEMS:
        check_product(run, dtype, bits, *problem)
    check_extremes(lambda x, **fields: [run(x, np.zeros(1, "f"), **fields)], dtype, bits, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_streaming_on_a_gpu(dtype, bits):
    def run(*inputs, **fields):
        return Backend("cuda").run(Streaming(**fields), *inputs)

    for problem in (*STREAMING_PROBLEMS, *((m, 4099, 2100, 128, False, None) for m in (1, 16, 70))):
        check_product(run, dtype, bits, *problem)
    if dtype != np.float16:
        check_extremes(lambda x, **fields: [run(x, np.zeros(1, "f"), **fields)], dtype, bits, 1)
