"""The product of the codes, and the choice of its tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Condition, Index, Numeric
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats
from ferrule.ops.matmul.w8a8.rounding import GROUP


@dataclass(frozen=True)
class Tiling:
    tokens: int
    channels: int
    warps: int
    groups: int = 1  # In a turn of the loop. Small products run together, to hide their latency.


HOPPER_TILINGS = Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 2), Tiling(128, 256, 8)
MMA_TILINGS = Tiling(32, 32, 4), Tiling(128, 128, 8)
CPU_TILING = Tiling(16, 64, 1)


@dataclass(frozen=True)
class Problem:
    """y = alpha * x @ w.T * channel_scales + bias, where x and w have scales along K too."""

    x: T.Buffer  # [M, K], padded to whole groups.
    x_scales: T.Buffer  # [groups or 1, M or more].
    w: T.Buffer  # [groups, N, GROUP], so that a tile's bytes are contiguous.
    block_scales: T.Buffer  # [N / GROUP, groups, 4], of which the first counts. TMA moves 16 bytes.
    channel_scales: T.Buffer  # [1, N or more], as the bias is.
    alpha: Numeric
    has_bias: Condition
    bias: T.Buffer
    y: AnyFloats


def _product(p: Problem, m: T.Value, n: T.Value, group: Index, tiling: Tiling) -> tile.Tile:
    x = tile.load(p.x, (m, group * GROUP), (tiling.tokens, GROUP))
    return x @ tile.load(p.w, (group, n, 0), (tiling.channels, GROUP)).T


def _scales(p: Problem, m: T.Value, n: T.Value, group: Index, tiling: Tiling) -> list[tile.Tile]:
    """Those of the tokens, and that of each block of weights."""
    own = tile.load(p.x_scales, (T.min(group, p.x_scales.shape[0] - 1), m), tiling.tokens)
    starts = range(0, tiling.channels, GROUP)
    return [own, *(tile.load(p.block_scales, ((n + i) // GROUP, group, 0), 1) for i in starts)]


def _added(sums: tile.Tile, scales: list[tile.Tile] | None, product: tile.Tile) -> tile.Tile:
    """Sums of int8 are exact. The library promotes each product of FP8 to float32."""
    if scales is None:
        return sums + product
    own, block, *others = scales
    for i, other in enumerate(others, 1):
        block = tile.where(tile.arange(sums.shape[1]) < i * GROUP, block, other)
    return cast(tile.Tile, T.fma(product.astype("float32"), own[:, None] * block, sums))


def _after_turn(
    sums: tile.Tile,
    p: Problem,
    m: T.Value,
    n: T.Value,
    first: Index,
    tiling: Tiling,
    has_groups: bool,
) -> tile.Tile:
    places = [(p, m, n, first + i, tiling) for i in range(tiling.groups)]
    for term in [(_scales(*at) if has_groups else None, _product(*at)) for at in places]:
        sums = _added(sums, *term)
    return sums


@T.inline
def multiply_in_tiles(p: Problem, tiling: Tiling, has_groups: bool) -> None:
    extents, steps = (p.x.shape[0], p.w.shape[1]), T.meta_var((tiling.tokens, tiling.channels))
    outputs = [p.y.matrix(dtype, *extents) for dtype in DTYPES]
    is_exact = T.meta_var(p.x.dtype == "int8" and not has_groups)
    for m, n in tile.blocks(extents, steps, warps=tiling.warps, stages=16):
        sums = tile.zeros(steps, "int32" if is_exact else "float32")
        for first in range(0, p.w.shape[0], tiling.groups):
            sums = _after_turn(sums, p, m, n, first, tiling, has_groups)
        own = 1.0 if has_groups else tile.load(p.x_scales, (0, m), tiling.tokens)[:, None]
        channel_scales = tile.load(p.channel_scales, (0, n), tiling.channels)
        result = sums * (p.alpha * own) * channel_scales
        if p.has_bias:
            result += tile.load(p.bias, (0, n), tiling.channels)
        if p.y.dtype_index == 0:
            tile.store(outputs[0], (m, n), result)
        elif p.y.dtype_index == 1:
            tile.store(outputs[1], (m, n), result)
        else:
            tile.store(outputs[2], (m, n), result)


def _duration(p: Problem, tiling: Tiling) -> T.Value:
    """Tiles run in waves, and each takes as long as its products and its loads."""
    tiles = T.ceildiv(p.x.shape[0], tiling.tokens) * T.ceildiv(p.w.shape[1], tiling.channels)
    each = tiling.tokens * tiling.channels + 64 * (tiling.tokens + tiling.channels)
    return T.ceildiv(tiles, 132) * each


@T.inline
def multiply(p: Problem, has_groups: Condition) -> None:
    if ferrule.target().device == "cpu":
        multiply_in_tiles(p, CPU_TILING, True)
        return
    tilings = T.meta_var(HOPPER_TILINGS if ferrule.target().arch == "sm_90a" else MMA_TILINGS)
    ranks = [_duration(p, tiling) * len(tilings) + i for i, tiling in enumerate(tilings)]
    for i, tiling in enumerate(tilings):
        if ranks[i] == min(*ranks):
            if has_groups:
                ferrule.on_demand(multiply_in_tiles, p, tiling, True)
            else:
                ferrule.on_demand(multiply_in_tiles, p, tiling, False)
