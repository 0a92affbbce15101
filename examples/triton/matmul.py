"""A matrix product whose `@triton.autotune` configurations become the plugin's tactics."""

import numpy as np
import triton
import triton.language as tl

import ferrule


@triton.autotune(
    [
        triton.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8, num_stages=3),
        triton.Config({"BM": 128, "BN": 256, "BK": 64}, num_warps=8, num_stages=4),
        triton.Config({"BM": 32, "BN": 64, "BK": 64}, num_warps=4, num_stages=4),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul_kernel(a, b, c, m, n, k, a_row, a_column, b_row, b_column, c_row,
                  BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    row = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        across, down = depth[None, :], depth[:, None]
        left = tl.load(a + row * a_row + across * a_column, (row < m) & (across < k), other=0)
        right = tl.load(b + down * b_row + column * b_column, (down < k) & (column < n), other=0)
        sums = tl.dot(left, right, sums)
    tl.store(c + row * c_row + column, sums, (row < m) & (column < n))


@ferrule.plugin(namespace="acme_triton")
class Matmul:
    a = ferrule.Input("float16", ndim=2)
    b = ferrule.Input("float16", ndim=2)

    def outputs(self, a, b):
        ferrule.require(a.shape[1] == b.shape[0], f"cannot multiply {a.shape} by {b.shape}")
        return ferrule.TensorSpec((a.shape[0], b.shape[1]), a.dtype)

    def enqueue(self, a, b, c):
        (m, k), n = a.shape, b.shape[1]
        launch = matmul_kernel[
            lambda meta: (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]))
        ]
        launch(a, b, c, m, n, k, *a.stride(), *b.stride(), c.stride(0))

    def reference(self, a, b):
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)
