"""The positive values of a tensor, in order: two launches, and a size that depends on the data."""

import triton
import triton.language as tl

import ferrule


@triton.jit
def count_kernel(x, counts, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + tl.program_id(0), tl.sum((tl.load(x + i, i < n, other=0) > 0).to(tl.int32)))


@triton.jit
def place_kernel(x, counts, kept, total, n, BLOCK: tl.constexpr):
    block, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before = 0
    for start in range(0, block, BLOCK):
        before += tl.sum(tl.load(counts + start + lane, start + lane < block, other=0))
    values = tl.load(x + block * BLOCK + lane, block * BLOCK + lane < n, other=0)
    flags = (values > 0).to(tl.int32)
    tl.store(kept + before + tl.cumsum(flags) - flags, values, values > 0)
    if block == tl.num_programs(0) - 1:
        tl.store(total, before + tl.sum(flags))


@ferrule.plugin(namespace="acme_triton")
class KeepPositive:
    def outputs(self, x):
        total = ferrule.size_tensor(upper=x.size)
        return ferrule.TensorSpec((total,), x.dtype), total

    def enqueue(self, x, kept, total):
        blocks = max(triton.cdiv(x.size, 2048), 1)
        counts = ferrule.workspace((blocks,), "int32")
        count_kernel[(blocks,)](x, counts, x.size, BLOCK=2048)
        place_kernel[(blocks,)](x, counts, kept, total, x.size, BLOCK=2048)

    def reference(self, x):
        return x[x > 0]
