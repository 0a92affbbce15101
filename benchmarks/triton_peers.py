"""The Triton kernels that `tiles.py` compares with. Each function gives its configurations."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _corner(number, rows, columns, BM: tl.constexpr, BN: tl.constexpr):
    band = 8 * tl.cdiv(columns, BN)
    first = number // band * 8
    height = tl.minimum(tl.cdiv(rows, BM) - first, 8)
    return (first + number % band % height) * BM, number % band // height * BN


@triton.jit
def _gemm(x, w, bias, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = _corner(tl.program_id(0), M, N, BM, BN)
    rows, columns, depth = m + tl.arange(0, BM), n + tl.arange(0, BN), tl.arange(0, BK)
    left = x + (rows % M)[:, None] * K + depth[None, :]
    right = w + (columns % N)[None, :] * K + depth[:, None]
    sums = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        a = tl.load(left + k, mask=depth[None, :] < K - k, other=0)
        sums = tl.dot(a, tl.load(right + k, mask=depth[:, None] < K - k, other=0), sums)
    result = tl.maximum(sums + tl.load(bias + columns, mask=columns < N)[None, :], 0)
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(y + rows[:, None] * N + columns[None, :], result.to(y.dtype.element_ty), mask=inside)


@triton.jit
def _persistent_gemm(x, w, bias, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tiles = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    finished = tl.program_id(0) - tl.num_programs(0)
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = _corner(number, M, N, BM, BN)
        sums = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            sums = tl.dot(x.load([m, k]), w.load([n, k]).T, sums)
        # A counter of its own lets the pipeline run on into the next tile.
        finished += tl.num_programs(0)
        top, left = _corner(finished, M, N, BM, BN)
        columns = left + tl.arange(0, BN)
        result = tl.maximum(sums + tl.load(bias + columns, mask=columns < N)[None, :], 0)
        first, second = result.to(y.dtype).reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        y.store([top, left], first)
        y.store([top, left + BN // 2], second)


def _launch_gemm(x, w, bias, *, tma, bm, bn, warps, stages):
    (m, k), n = x.shape, len(w)
    y, tiles = x.new_empty((m, n)), triton.cdiv(m, bm) * triton.cdiv(n, bn)
    options = {"BM": bm, "BN": bn, "BK": 64, "num_warps": warps, "num_stages": stages}
    if not tma:
        _gemm[(tiles,)](x, w, bias, y, m, n, k, **options)
        return y
    boxes = ((x, [bm, 64]), (w, [bn, 64]), (y, [bm, bn // 2]))
    xs, ws, ys = (TensorDescriptor.from_tensor(*pair) for pair in boxes)
    programs = min(tiles, torch.cuda.get_device_properties(0).multi_processor_count)
    _persistent_gemm[(programs,)](xs, ws, bias, ys, m, n, k, **options)
    return y


def gemms(allows_tma):
    shapes = (
        (128, 256, 8, 3),
        (128, 256, 8, 4),
        (128, 128, 4, 3),
        (128, 128, 4, 5),
        (64, 128, 4, 4),
    )
    return {
        f"{'TMA ' * tma}{bm}x{bn}, {stages} stages": partial(
            _launch_gemm, tma=tma, bm=bm, bn=bn, warps=warps, stages=stages
        )
        for tma in {False, allows_tma}
        for bm, bn, warps, stages in shapes
    }


@triton.jit
def _attend(
    state, query, k, v, base, start, stop, rows, scale, BN: tl.constexpr, MASK: tl.constexpr
):
    mixed, top, total = state
    for n in tl.range(start, stop, BN):
        scores = tl.dot(query, k.load([base + n, 0]).T)
        if MASK:
            scores = tl.where(n + tl.arange(0, BN)[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(query.dtype), v.load([base + n, 0]), mixed * fade[:, None])
        top = higher
    return mixed, top, total


@triton.jit
def _causal_attention(
    q, k, v, y, tokens, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr
):
    base, m = tl.program_id(1) * tokens, (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    query, rows = q.load([base + m, 0]), m + tl.arange(0, BM)
    top = tl.full((BM,), -float("inf"), tl.float32)
    state = tl.zeros((BM, D), tl.float32), top, tl.zeros((BM,), tl.float32)
    state = _attend(state, query, k, v, base, 0, m, rows, scale, BN, False)
    mixed, _, total = _attend(state, query, k, v, base, m, m + BM, rows, scale, BN, True)
    y.store([base + m, 0], (mixed / total[:, None]).to(query.dtype))


def _launch_attention(q, k, v, *, bm, bn, warps, stages):
    (tokens, size), y = q.shape[-2:], torch.empty_like(q)
    boxes = ((q, bm), (k, bn), (v, bn), (y, bm))
    tensors = [TensorDescriptor.from_tensor(x.view(-1, size), [rows, size]) for x, rows in boxes]
    grid, scale = (tokens // bm, q.numel() // (tokens * size)), math.log2(math.e) / size**0.5
    _causal_attention[grid](
        *tensors, tokens, scale, bm, bn, size, num_warps=warps, num_stages=stages
    )
    return y


def causal_attentions():
    shapes = ((128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3))
    return {
        f"TMA {bm}x{bn}, {warps} warps, {stages} stages": partial(
            _launch_attention, bm=bm, bn=bn, warps=warps, stages=stages
        )
        for bm, bn, warps, stages in shapes
    }
