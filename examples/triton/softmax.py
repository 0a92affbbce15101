"""Softmax along the last axis, with one program for each row."""

import numpy as np
import triton
import triton.language as tl

import ferrule


@triton.jit
def softmax_kernel(x, y, row_stride, columns, BLOCK: tl.constexpr):
    start = tl.program_id(0) * row_stride
    column = tl.arange(0, BLOCK)
    scores = tl.load(x + start + column, column < columns, other=-float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    tl.store(y + start + column, shares / tl.sum(shares), column < columns)


@ferrule.plugin(namespace="acme_triton")
class Softmax:
    x = ferrule.Input("float32", "float16", ndim=2)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        rows, columns = x.shape
        block = ferrule.bucket(columns, 256, 1024, 4096)  # In place of triton.next_power_of_2.
        warps = 8 if block > 1024 else 4
        softmax_kernel[(rows,)](x, y, x.stride(0), columns, BLOCK=block, num_warps=warps)

    def reference(self, x):
        shares = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True, initial=-np.inf))
        return (shares / shares.sum(-1, keepdims=True)).astype(x.dtype)
