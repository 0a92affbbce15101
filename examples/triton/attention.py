"""Causal attention with an online softmax, on tensors of [heads, tokens, head size]."""

import numpy as np
import triton
import triton.language as tl

import ferrule
from ferrule import lang as T


@triton.jit
def attention_kernel(q, k, v, out, head_stride, tokens, size, scale,
                     BM: tl.constexpr, BN: tl.constexpr, SIZE: tl.constexpr):  # fmt: skip
    first = tl.program_id(0) * BM
    row, lane = first + tl.arange(0, BM)[:, None], tl.arange(0, SIZE)[None, :]
    start = tl.program_id(1) * head_stride + lane
    query = tl.load(q + start + row * size, (row < tokens) & (lane < size), other=0)
    top, total = tl.full((BM, 1), -float("inf"), tl.float32), tl.zeros((BM, 1), tl.float32)
    mixed = tl.zeros((BM, SIZE), tl.float32)
    for step in range(0, tl.minimum(first + BM, tokens), BN):
        token = step + tl.arange(0, BN)
        place, inside = start + token[:, None] * size, (token[:, None] < tokens) & (lane < size)
        scores = tl.dot(query, tl.trans(tl.load(k + place, inside, other=0))) * scale
        scores = tl.where(token[None, :] <= row, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shares, fade = tl.exp(scores - higher), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(shares, 1, keep_dims=True)
        value = tl.load(v + place, inside, other=0)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * fade)
    tl.store(out + start + row * size, mixed / total, (row < tokens) & (lane < size))


@ferrule.plugin(namespace="acme_triton")
class CausalAttention:
    q = ferrule.Input("float16", ndim=3)
    k = ferrule.Input("float16", ndim=3)
    v = ferrule.Input("float16", ndim=3)

    def outputs(self, q, k, v):
        for size, of_k, of_v in zip(q.shape, k.shape, v.shape, strict=True):
            ferrule.require((of_k == size) & (of_v == size), "q, k and v must have one shape")
        return q

    def enqueue(self, q, k, v, out):
        heads, tokens, size = q.shape
        attention_kernel[(triton.cdiv(tokens, 64), heads)](
            q, k, v, out, q.stride(0), tokens, size, 1 / T.sqrt(T.float32(size)),
            BM=64, BN=64, SIZE=ferrule.bucket(size, 64, 128), num_warps=4, num_stages=2,
        )  # fmt: skip

    def reference(self, q, k, v):
        scores = q.astype(np.float64) @ k.swapaxes(1, 2) / np.sqrt(max(q.shape[2], 1))
        scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return (shares / shares.sum(-1, keepdims=True) @ v).astype(q.dtype)
