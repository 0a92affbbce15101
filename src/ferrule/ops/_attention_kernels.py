"""Attention's kernels. Each walks the keys in tiles, and keeps a running softmax for each query.

Tensors are [heads, tokens, head size]. A head is padded with zeros to the D columns of a tile.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import ferrule
from ferrule import Config, tile
from ferrule import lang as T
from ferrule.ops.annotations import Index, Numeric
from ferrule.tile import Tile

if TYPE_CHECKING:
    from ferrule.ir.target import Target

_MOST_PARTS = 32
# Stands for the highest score before there is any. Infinity would give NaN when it is subtracted.
_LOWEST = -3e38


def _exp2(exponents: Tile | T.Value) -> Tile:
    # The functions of `T` take tiles too, but are typed for numbers.
    return T.cuda.fast_exp2(exponents)  # type: ignore[arg-type, return-value]


def _softmax_step(scores: Tile, top: Tile, scale: T.Value) -> tuple[Tile, Tile]:
    """The highest scaled score so far, and by how much all that came before fades beside it."""
    higher = T.max(top, scores.max(axis=1, keepdims=True) * scale)
    return higher, _exp2(top - higher)


def _shares(scores: Tile, top: Tile, scale: T.Value) -> Tile:
    return _exp2(T.fma(scores, scale, -top))


def _split(scale: T.Value) -> tuple[T.Value, T.Value]:
    """A factor to apply while masking, and one that can wait until after the maximum."""
    return T.Select(scale > 0, 1.0, scale), T.Select(scale > 0, scale, 1.0)


def _normalised(mixed: Tile, total: Tile) -> Tile:
    return mixed * tile.where(total == 0, 0.0, 1 / total)  # With no keys the result is 0.


def _tile_at(
    number: T.Value, heads: T.Value, tiles: T.Value, together: Index
) -> tuple[T.Value, T.Value]:
    """The head of a tile of queries, and its position there.

    Causal tiles differ in length. So that CTAs get equal work, lengths rise and fall smoothly over
    waves of a few heads, and end with the shortest. A wave's keys stay in L2.
    """
    left = heads * tiles - 1 - number
    wave = left // (together * tiles)
    first = wave * together
    position, head = divmod(left - first * tiles, T.min(together, heads - first))
    return first + head, T.Select(wave % 2 == 0, position, tiles - 1 - position)


def _on_hopper(target: Target) -> bool:
    return target.arch == "sm_90a"


def _small_on_hopper(target: Target, k: T.Buffer, v: T.Buffer) -> T.Value | bool:
    return _on_hopper(target) and max(k.shape[2], v.shape[2]) <= 64


def _small_elsewhere(target: Target, k: T.Buffer, v: T.Buffer) -> T.Value | bool:
    return not _on_hopper(target) and max(k.shape[2], v.shape[2]) <= 64


@ferrule.tune(
    Config(
        BM=192, BN=128, D=64, WARPS=12, when=_small_on_hopper, prefer=lambda q: q.shape[1] >= 3072
    ),
    Config(BM=128, BN=128, D=64, WARPS=8, when=_small_on_hopper),
    Config(BM=128, BN=128, D=128, WARPS=8, when=_on_hopper),
    Config(BM=128, BN=128, D=64, WARPS=4, when=_small_elsewhere),
    Config(BM=128, BN=48, D=128, WARPS=4, when=lambda target: not _on_hopper(target)),
)
@T.jit
def attend(
    q: T.Buffer,
    k: T.Buffer,
    v: T.Buffer,
    y: T.Buffer,
    scale: T.float32,
    is_causal: T.bool,
    BM: T.constexpr,
    BN: T.constexpr,
    D: T.constexpr,
    WARPS: T.constexpr,
) -> None:
    heads, keys, group = T.int32(q.shape[0]), T.int32(k.shape[1]), T.int32(q.shape[0] // k.shape[0])
    tiles, (early, late) = T.int32(T.ceildiv(q.shape[1], BM)), _split(scale)
    waves = T.max(T.int64(heads) * tiles // (3 * T.multiprocessors()), 1)
    together = T.int32(T.ceildiv(heads, waves)) if is_causal else 1
    # The tensor cores can work on one tile's values during the softmax of the next.
    lag = T.meta_var(BN if ferrule.target().arch == "sm_90a" else 0)
    for number in tile.blocks(T.int64(heads) * tiles, warps=WARPS):
        head, position = _tile_at(number, heads, tiles, together)
        source, m = head // group, position * BM
        query = tile.load(q, (head, m, 0), (BM, D))
        # From the last tile of keys to the first. Only the last ones need a mask.
        last = T.max((T.min(m + BM, keys) if is_causal else keys) - 1, 0) // BN * BN
        unmasked = T.min(m + 1, keys) if is_causal else keys
        visible = T.min(tile.arange(BM)[:, None] + (m + 1 if is_causal else keys), keys)
        top, total, mixed = tile.full((BM, 1), _LOWEST), tile.zeros((BM, 1)), tile.zeros((BM, D))
        if lag:
            scores = query @ tile.load(k, (source, last, 0), (BN, D)).T
            scores = tile.where(tile.arange(BN) < visible - last, scores * early, -math.inf)
            top, _ = _softmax_step(scores, top, late)
            shares = _shares(scores, top, late)
            total, weights = shares.sum(axis=1, keepdims=True), shares.astype(v.dtype)
        for n in range(last - lag, -1, -BN):
            scores = query @ tile.load(k, (source, n, 0), (BN, D)).T
            if lag:
                mixed += weights @ tile.load(v, (source, n + lag, 0), (BN, D))
            if n + BN > unmasked or scale <= 0:
                scores = tile.where(tile.arange(BN) < visible - n, scores * early, -math.inf)
            top, fade = _softmax_step(scores, top, late)
            shares = _shares(scores, top, late)
            total = total * fade + shares.sum(axis=1, keepdims=True)
            weights = shares.astype(v.dtype)
            mixed *= fade
            if not lag:
                mixed += weights @ tile.load(v, (source, n, 0), (BN, D))
        if lag:
            mixed += weights @ tile.load(v, (source, 0, 0), (BN, D))
        tile.store(y, (head, m, 0), _normalised(mixed, total))


@T.inline
def attend_in_parts(q: T.Buffer, k: T.Buffer, v: T.Buffer, y: T.Buffer, scale: Numeric) -> None:
    """For few queries: the keys are split, so that every multiprocessor reads some."""
    heads, rows, size = y.shape
    tiles = heads * T.ceildiv(rows, 64)
    parts = T.max(T.min(T.min(T.multiprocessors() // tiles, k.shape[1] // 256), _MOST_PARTS), 1)
    partial = ferrule.workspace((parts, heads, rows, size), "float32")
    logs = ferrule.workspace((parts, heads, rows, 1), "float32")
    _attend_to_parts(q, k, v, partial, logs, scale)
    flat = heads * rows
    _join_parts(partial.view(parts, flat, size), logs.view(parts, flat, 1), y.view(flat, size))


@ferrule.tune(
    Config(BM=4, when=lambda target: target.device == "cpu", prefer=lambda q: q.shape[1] <= 8),
    Config(BM=16, when=_on_hopper, prefer=lambda q: q.shape[1] <= 16),
    Config(BM=64),
)
@T.jit
def _attend_to_parts(
    q: T.Buffer,
    k: T.Buffer,
    v: T.Buffer,
    partial: T.Buffer,
    logs: T.Buffer,
    scale: T.float32,
    BM: T.constexpr,
) -> None:
    """Each part's own attention, and the logarithm of its softmax's denominator."""
    BN, D = 64, 128
    keys, (early, late) = T.int32(k.shape[1]), _split(scale)
    length = T.int32(T.ceildiv(T.ceildiv(keys, partial.shape[0]), BN))
    # With under half of the shared memory, the next launch can settle in while this one ends.
    stages = T.meta_var(3 if _on_hopper(ferrule.target()) else 5)
    for head, m, part in tile.blocks((*q.shape[:2], partial.shape[0]), (1, BM, 1), stages=stages):
        query = tile.load(q, (head, m, 0), (BM, D))
        top, total, mixed = tile.full((BM, 1), _LOWEST), tile.zeros((BM, 1)), tile.zeros((BM, D))
        for n in range(part * length * BN, T.min((part + 1) * length * BN, keys), BN):
            scores = query @ tile.load(k, (head, n, 0), (BN, D)).T
            if n + BN > keys or scale <= 0:
                scores = tile.where(tile.arange(BN) < keys - n, scores * early, -math.inf)
            top, fade = _softmax_step(scores, top, late)
            shares = _shares(scores, top, late)
            total = total * fade + shares.sum(axis=1, keepdims=True)
            mixed = mixed * fade + shares.astype(v.dtype) @ tile.load(v, (head, n, 0), (BN, D))
        tile.store(partial, (part, head, m, 0), _normalised(mixed, total))
        tile.store(logs, (part, head, m, 0), top + T.log2(total))


@T.jit
def _join_parts(partial: T.Buffer, logs: T.Buffer, y: T.Buffer) -> None:
    by_row, logs_by_row = partial.permute(1, 0, 2), logs.permute(1, 0, 2)
    # One warp each, and both loads first: this kernel's time is all latency.
    for row, column in tile.blocks(y.shape, (1, 32), warps=1):
        results = tile.load(by_row, (row, 0, column), (_MOST_PARTS, 32))
        sizes = tile.load(logs_by_row, (row, 0, 0), (_MOST_PARTS, 1), fill=-math.inf)
        shares = _exp2(sizes - T.max(sizes.max(axis=0, keepdims=True), _LOWEST))
        mixed, total = ((shares * x).sum(axis=0, keepdims=True) for x in (results, 1))
        tile.store(y, (row, column), _normalised(mixed, total))
