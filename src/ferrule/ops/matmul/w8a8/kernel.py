"""The product of the codes, and the choice of its tiles."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import cast

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats
from ferrule.ops.matmul.w8a8.rounding import GROUP


@dataclass(frozen=True)
class Tiling:
    tokens: int
    channels: int
    warps: int


HOPPER_TILINGS = Tiling(64, 64, 4), Tiling(128, 64, 8), Tiling(128, 224, 8), Tiling(256, 128, 8)
MMA_TILINGS = Tiling(32, 32, 4), Tiling(128, 128, 8)
CPU_TILING = Tiling(16, 64, 1)


@dataclass(frozen=True)
class Problem:
    """y = x @ w.T + bias, with the scales that `scales.py` describes."""

    x: T.Buffer  # [M, K], padded to whole groups.
    group_scales: T.Buffer  # [groups or 1, M or more].
    has_token_scales: Condition  # Without groups, it has.
    token_scales: T.Buffer  # [1, M or more].
    w: T.Buffer  # [groups, N, GROUP], so that a tile's bytes are contiguous.
    block_scales: T.Buffer  # [N / GROUP, groups, 4], of which the first counts. TMA moves 16 bytes.
    channel_scales: T.Buffer  # [2, N or more]: the factors and the rests.
    has_rest: T.Buffer  # [N / GROUP]. Zero where all the rests are 1.
    has_bias: Condition
    bias: T.Buffer  # [1, N or more].
    y: AnyFloats


def _of_block(blocks: list[tile.Tile], n: T.Value, start: int) -> tile.Tile:
    """The scale of the channel at `start` in a tile, from those of the blocks that it touches."""
    first, within = divmod(start, GROUP)
    if within == 0:
        return blocks[first]
    return tile.where(n % GROUP + within < GROUP, blocks[first], blocks[first + 1])


def _with_group(
    sums: tile.Tile, p: Problem, m: T.Value, n: T.Value, group: Index, has_scales: bool
) -> tile.Tile:
    """Sums of int8 are exact. The library promotes each product of FP8 to float32."""
    tokens, channels = sums.shape
    if has_scales:  # Loaded just before the codes, these arrive in the same stage.
        own = tile.load(p.group_scales, (T.min(group, p.group_scales.shape[0] - 1), m), tokens)
        run = math.gcd(channels, GROUP)  # So many channels always lie within one block.
        count = math.ceil((channels + GROUP - run) / GROUP)
        blocks = [tile.load(p.block_scales, (n // GROUP + i, group, 0), 1) for i in range(count)]
    x = tile.load(p.x, (m, group * GROUP), (tokens, GROUP))
    product = x @ tile.load(p.w, (group, n, 0), (channels, GROUP)).T
    if not has_scales:
        return sums + product
    theirs = _of_block(blocks, n, 0)
    for start in range(run, channels, run):
        theirs = tile.where(tile.arange(channels) < start, theirs, _of_block(blocks, n, start))
    return cast(tile.Tile, T.fma(product.astype("float32"), own[:, None] * theirs, sums))


def _has_rest(p: Problem, n: T.Value, channels: int) -> T.Value:
    places = (T.min(n + i, p.w.shape[1] - 1) for i in (*range(0, channels, GROUP), channels - 1))
    return reduce(operator.or_, (p.has_rest[at // GROUP] for at in places))


@T.inline
def multiply_in_tiles(p: Problem, tiling: Tiling, has_groups: bool) -> None:
    extents, steps = (p.x.shape[0], p.w.shape[1]), T.meta_var((tiling.tokens, tiling.channels))
    outputs = [p.y.matrix(dtype, *extents) for dtype in DTYPES]
    is_exact = T.meta_var(p.x.dtype == "int8" and not has_groups)
    for m, n in tile.blocks(extents, steps, warps=tiling.warps, stages=16):
        has_rest = _has_rest(p, n, tiling.channels)
        sums = tile.zeros(steps, "int32" if is_exact else "float32")
        for group in range(T.int32(p.w.shape[0])):
            sums = _with_group(sums, p, m, n, group, has_groups)
        token_scales = tile.load(p.token_scales, (0, m), tiling.tokens)
        result = sums * tile.load(p.channel_scales, (0, n), tiling.channels)
        if not has_groups or p.has_token_scales:
            result *= token_scales[:, None]
        if has_rest != 0:
            rests = tile.load(p.channel_scales, (1, n), tiling.channels)
            result = result * rests * rests
        if p.has_bias:
            result += tile.load(p.bias, (0, n), tiling.channels)
        if p.y.dtype_index == 0:
            tile.store(outputs[0], (m, n), result)
        elif p.y.dtype_index == 1:
            tile.store(outputs[1], (m, n), result)
        else:
            tile.store(outputs[2], (m, n), result)


def _duration(p: Problem, tiling: Tiling) -> T.Value:
    """Tiles run in waves of 132, and each takes as long as its products and its loads."""
    tiles = T.ceildiv(p.x.shape[0], tiling.tokens) * T.ceildiv(p.w.shape[1], tiling.channels)
    each = tiling.tokens * tiling.channels + 64 * (tiling.tokens + tiling.channels)
    return T.ceildiv(tiles, 132) * each


@T.inline
def _multiply_on_gpu(p: Problem, has_groups: bool) -> None:
    tilings = T.meta_var(HOPPER_TILINGS if ferrule.target().arch == "sm_90a" else MMA_TILINGS)
    ranks = [_duration(p, tiling) * len(tilings) + i for i, tiling in enumerate(tilings)]
    for i, tiling in enumerate(tilings):
        if ranks[i] == min(*ranks):
            ferrule.on_demand(multiply_in_tiles, p, tiling, has_groups)


@T.inline
def multiply(p: Problem, has_groups: Condition) -> None:
    if ferrule.target().device == "cpu":
        multiply_in_tiles(p, CPU_TILING, True)
    elif has_groups:
        _multiply_on_gpu(p, True)
    else:
        _multiply_on_gpu(p, False)
