"""Causal attention, which keeps a running softmax in place of the whole matrix of scores."""

import math

import numpy as np

import ferrule
from ferrule import Config, tile
from ferrule import lang as T


def on_hopper(target):
    return target.arch == "sm_90a"


@ferrule.tune(
    Config(BM=128, BN=128, D=64, when=lambda q: q.shape[2] <= 64),
    Config(BM=128, BN=128, D=128, when=on_hopper),
    Config(BM=128, BN=64, D=128, when=lambda target: not on_hopper(target)),
)
@T.jit
def causal_attention(
    q: T.Buffer,
    k: T.Buffer,
    v: T.Buffer,
    y: T.Buffer,
    BM: T.constexpr,
    BN: T.constexpr,
    D: T.constexpr,
):
    scale = math.log2(math.e) / T.sqrt(T.float32(q.shape[2]))  # The softmax is in powers of 2.
    for head, m in tile.blocks(q.shape[:2], (1, BM), warps=BM // 16):
        query, rows = tile.load(q, (head, m, 0), (BM, D)), m + tile.arange(BM)[:, None]
        top, total, mixed = tile.full((BM, 1), -math.inf), tile.zeros((BM, 1)), tile.zeros((BM, D))
        for n in range(0, m + BM, BN):
            scores = query @ tile.load(k, (head, n, 0), (BN, D)).T
            if n >= m:
                scores = tile.where(n + tile.arange(BN) <= rows, scores, -math.inf)
            higher = T.max(top, scores.max(axis=1, keepdims=True) * scale)
            shares = T.cuda.fast_exp2(T.fma(scores, scale, -higher))
            fade, top = T.cuda.fast_exp2(top - higher), higher
            total = total * fade + shares.sum(axis=1, keepdims=True)
            mixed = mixed * fade + shares.astype(v.dtype) @ tile.load(v, (head, n, 0), (BN, D))
        tile.store(y, (head, m, 0), mixed * (1 / total))


@ferrule.plugin(namespace="example")
class CausalAttention:
    """Attention over [heads, tokens, head size], in which no token sees a later one."""

    q = ferrule.Input("float16", "bfloat16", ndim=3)
    k = ferrule.Input(like="q", ndim=3)
    v = ferrule.Input(like="q", ndim=3)

    def outputs(self, q, k, v):
        ferrule.require((k.shape == q.shape) & (v.shape == q.shape), "q, k and v differ in shape")
        ferrule.require(q.shape[2] <= 128, f"the head size is at most 128, not {q.shape[2]}")
        return q

    def enqueue(self, q, k, v, y):
        causal_attention(q, k, v, y)

    def reference(self, q, k, v):
        q64, k64, v64 = (x.astype(np.float64) for x in (q, k, v))
        scores = q64 @ k64.swapaxes(1, 2) / math.sqrt(max(q.shape[2], 1))
        scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=2, keepdims=True, initial=-np.inf))
        return (shares / shares.sum(axis=2, keepdims=True) @ v64).astype(q.dtype)

    @staticmethod
    def examples(rng):
        for shape in ((1, 140, 64), (2, 40, 96)):
            yield {}, tuple(rng.standard_normal((3, *shape)).astype(np.float16))
