"""Scaled dot-product attention, which never holds the whole matrix of scores."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops._attention_kernels import attend, attend_in_parts
from ferrule.ops.annotations import DLPackTensor, Examples, InputSpec, TensorT
from ferrule.ops.calls import reused
from ferrule.plugins.calling.access import direct

_MOST_HEAD_SIZE = 128
_FEW_QUERIES = 64


@ferrule.plugin(namespace="ferrule")
class AttentionPlugin:
    """softmax(q @ k.T * scale) @ v for each head. Heads of q may share one of k and v."""

    q = ferrule.Input("float16", "bfloat16", ndim=4)  # [batch, heads, queries, head size]
    k = ferrule.Input(like="q", ndim=4)  # [batch, key heads, keys, head size]
    v = ferrule.Input(like="q", ndim=4)
    is_causal: bool = False
    scale: float = 1.0
    normalize: bool = True  # Whether the scale is also divided by the root of the head size.

    def outputs(self, q: InputSpec, k: InputSpec, v: InputSpec) -> ferrule.TensorSpec:
        batch, heads, queries, size = q.shape
        ferrule.require(
            (k.shape[0] == batch) & (k.shape[3] == size),
            f"k {k.shape} must have the batch and the head size of q {q.shape}",
        )
        ferrule.require(
            v.shape == (*k.shape[:3], v.shape[3]),
            f"v {v.shape} can differ from k {k.shape} only in head size",
        )
        ferrule.require(
            heads // k.shape[1] * k.shape[1] == heads,
            f"q's {heads} heads must be a multiple of k's {k.shape[1]}",
        )
        for each in (size, v.shape[3]):
            ferrule.require(
                (each % 16 == 0) & (each > 0) & (each <= _MOST_HEAD_SIZE),
                f"a head size is a multiple of 16 up to {_MOST_HEAD_SIZE}, not {each}",
            )
        return ferrule.TensorSpec((batch, heads, queries, v.shape[3]), q.dtype)

    def enqueue(self, q: T.Buffer, k: T.Buffer, v: T.Buffer, y: T.Buffer) -> None:
        (batch, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
        assert keys < 2**30, f"there can be up to 2^30 keys, not {keys}"
        if y.size == 0:
            return
        if 0 < ferrule.target().compute_capability < 80:  # An export for Turing still builds.
            assert y.size == 0, "attention needs a GPU of sm_80 or later"
            return
        root = T.sqrt(T.float32(size)) if self.normalize else 1.0
        scale = self.scale * math.log2(math.e) / root  # The kernels use powers of 2.
        # The heads that share their keys are neighbours, so few queries make one tile of rows.
        shares_rows = queries <= _FEW_QUERIES and not self.is_causal
        groups, rows = batch * key_heads, heads // key_heads * queries
        if shares_rows:
            attend_in_parts(
                q.view(groups, rows, size),
                k.view(groups, keys, size),
                v.view(groups, keys, value_size),
                y.view(groups, rows, value_size),
                scale,
            )
        else:
            attend(
                q.view(batch * heads, queries, size),
                k.view(groups, keys, size),
                v.view(groups, keys, value_size),
                y.view(batch * heads, queries, value_size),
                scale,
                self.is_causal,
            )

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        for is_causal, queries, keys, size in (
            (True, 130, 130, 32),
            (False, 65, 40, 80),
            (False, 1, 520, 16),
            (False, 9, 70, 128),
        ):
            q = rng.standard_normal((1, 2, queries, size)).astype(np.float16)
            k, v = rng.standard_normal((2, 1, 1, keys, size)).astype(np.float16)
            yield {"is_causal": is_causal}, (q, k, v)

    def reference(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        group = q.shape[1] // max(k.shape[1], 1)
        keys, values = (np.repeat(x.astype(np.float64), group, axis=1) for x in (k, v))
        scale = self.scale / math.sqrt(q.shape[3]) if self.normalize else self.scale
        scores = q.astype(np.float64) @ keys.swapaxes(2, 3) * scale
        if self.is_causal:
            scores = np.where(np.tri(q.shape[2], k.shape[2]) > 0, scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-np.inf))
        result: np.ndarray = shares / shares.sum(axis=3, keepdims=True) @ values
        return result.astype(q.dtype)


def attention(
    q: TensorT,
    k: DLPackTensor,
    v: DLPackTensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> TensorT:
    """As PyTorch's `scaled_dot_product_attention` with `enable_gqa=True`.

    `q` is [batch, heads, queries, head size], and `k` and `v` are [batch, key heads, keys, head
    size]. With `is_causal`, query i sees the keys up to i. The usual `scale` is 1 / sqrt(size).
    """
    result: TensorT = _call(is_causal, scale)(q, k, v)
    return result


@reused("AttentionPlugin")
def _call(creator: ferrule.Creator, is_causal: bool, scale: float | None) -> Callable[..., object]:
    if scale is None:
        return direct(creator(is_causal=is_causal))
    return direct(creator(is_causal=is_causal, scale=scale, normalize=False))
