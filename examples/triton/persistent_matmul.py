"""x @ w.T by TMA, with one program for each multiprocessor.

The host makes the inputs' descriptors. The kernel makes the output's, in scratch memory.
"""

import numpy as np
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule import lang as T


@triton.jit
def persistent_kernel(xs, ws, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    ys = tl.make_tensor_descriptor(y, [m, n], [n, 1], [BM, BN])
    tiles_down = tl.cdiv(m, BM)
    for tile in range(tl.program_id(0), tiles_down * tl.cdiv(n, BN), tl.num_programs(0)):
        row, column = tile % tiles_down * BM, tile // tiles_down * BN
        sums = tl.zeros((BM, BN), tl.float32)
        for depth in range(0, k, BK):
            sums = tl.dot(xs.load([row, depth]), ws.load([column, depth]).T, sums)
        ys.store([row, column], sums.to(y.dtype.element_ty))


@ferrule.plugin(namespace="acme_triton")
class PersistentMatmul:
    x = ferrule.Input("float16", ndim=2)
    w = ferrule.Input("float16", ndim=2)

    def outputs(self, x, w):
        (m, k), (n, depth) = x.shape, w.shape
        ferrule.require(k == depth, f"cannot multiply {x.shape} by the transpose of {w.shape}")
        ferrule.require((k % 8 == 0) & (n % 8 == 0), "TMA needs rows of whole 16-byte units")
        return ferrule.TensorSpec((m, n), x.dtype)

    def enqueue(self, x, w, y):
        (m, k), n = x.shape, w.shape[0]
        xs, ws = (TensorDescriptor.from_tensor(each, [128, 64]) for each in (x, w))
        programs = min(T.multiprocessors(), triton.cdiv(m, 128) * triton.cdiv(n, 128))
        persistent_kernel[(programs,)](xs, ws, y, m, n, k, BM=128, BN=128, BK=64, num_warps=8)

    def reference(self, x, w):
        return (x.astype(np.float64) @ w.T.astype(np.float64)).astype(x.dtype)

    @staticmethod
    def examples(rng):
        yield {}, [rng.normal(size=(rows, 72)).astype(np.float16) for rows in (130, 136)]
