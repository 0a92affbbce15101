"""Rounds x to FP8 or int8, with a scale for each token or each group."""

from __future__ import annotations

import math
from typing import cast

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Condition, Index, Numeric
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats

GROUP = 128
CODES = {"fp8": "float8_e4m3fn", "int8": "int8"}
LARGEST = {"float8_e4m3fn": 448.0, "int8": 127.0}
LEAST_NORMAL, LEAST_SUBNORMAL = 2.0**-126, 2.0**-149
RUN_OF_A_WARP = 1024
BOOST = 2.0**24  # Makes a subnormal scale normal, and so its inverse finite.
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float32's low bits.


@T.inline
def _load(
    x: AnyFloats, extents: tuple[Index, Index], corner: tuple[Index, Index], shape: tuple[int, ...]
) -> tile.Tile:
    values = tile.zeros(shape)
    for index, dtype in enumerate(DTYPES):
        if x.dtype_index == index:
            values = tile.load(x.matrix(dtype, *extents), corner, shape).astype("float32")
    return values


def _bits(values: tile.Tile) -> tile.Tile:
    return cast(tile.Tile, T.reinterpret("int32", values))


def magnitudes(values: tile.Tile) -> tile.Tile:
    """As integers, among which NaN is the greatest."""
    return _bits(values) & 0x7FFFFFFF


@T.inline
def _scale(magnitude: T.Value, stored: Numeric, dtype: str) -> T.Value:
    largest = T.reinterpret("float32", magnitude)
    own = largest / LARGEST[dtype]
    if largest > 0 and own < LEAST_NORMAL:  # With so few bits, it must not be rounded down.
        own += LEAST_SUBNORMAL
    chosen = stored if stored > 0 else own
    return T.float32(chosen if largest < math.inf else math.nan)


def _boost(scale: T.Value) -> T.Value:
    return T.Select(scale < LEAST_NORMAL, T.float32(BOOST), 1.0)


def _inverse(scale: T.Value) -> T.Value:
    return 1 / T.max(scale * _boost(scale), LEAST_NORMAL)


def _codes(scaled: tile.Tile, dtype: str) -> tile.Tile:
    if dtype != "int8":
        return scaled.astype(dtype)
    return _bits(scaled + _ROUNDER).astype("int8")


@T.inline
def round_x(
    x: AnyFloats,
    depth: Index,
    in_groups: Condition,
    stored: Numeric,
    codes: T.Buffer,
    scales: T.Buffer,
) -> None:
    """`codes` is [M, K], and `scales` [groups or 1, M]. Both may be wider, and are filled whole."""
    if in_groups:
        ferrule.on_demand(round_groups, x, depth, codes, scales)
    elif ferrule.target().device == "cpu":
        ferrule.on_demand(round_tokens, x, depth, stored, codes, scales, 1)
    elif depth <= 4 * RUN_OF_A_WARP:
        ferrule.on_demand(round_tokens, x, depth, stored, codes, scales, 4)
    else:
        ferrule.on_demand(round_tokens, x, depth, stored, codes, scales, 16)


@T.inline
def round_tokens(
    x: AnyFloats, depth: Index, stored: Numeric, codes: T.Buffer, scales: T.Buffer, warps: int
) -> None:
    """It goes along a token for its scale, and back to round it. A `stored` scale is for all."""
    run = T.meta_var(warps * RUN_OF_A_WARP)
    last = T.max(T.ceildiv(depth, run) - 1, 0)
    for token in tile.blocks(scales.shape[1], warps=warps):
        largest = T.int32(0)
        for turn in range(2 * last + 1):
            corner = token, (last - abs(turn - last)) * run
            values = _load(x, (codes.shape[0], depth), corner, (run,))
            if turn <= last:
                largest = T.max(largest, magnitudes(values).max())
            if turn >= last:
                scale = _scale(largest, stored, codes.dtype)
                # Arithmetic nearly bounds this kernel, so what few tokens need is in branches.
                if scale < LEAST_NORMAL:
                    values *= BOOST
                values *= _inverse(scale)
                if codes.dtype == "int8" and stored > 0:
                    values = T.min(T.max(values, -128.0), 127.0)
                tile.store(codes, corner, _codes(values, codes.dtype))
        scales[0, token] = _scale(largest, stored, codes.dtype)


@T.inline
def round_groups(x: AnyFloats, depth: Index, codes: T.Buffer, scales: T.Buffer) -> None:
    tokens = T.meta_var(4 if ferrule.target().device == "cpu" else 32)
    for first, group in tile.blocks((codes.shape[0], scales.shape[0]), (tokens, 1)):
        corner = first, group * GROUP
        values = _load(x, (codes.shape[0], depth), corner, (tokens, GROUP))
        own = tile.map(lambda top: _scale(top, 0.0, codes.dtype), magnitudes(values).max(axis=1))
        tile.store(scales, (group, first), own)
        boosts, inverses = (tile.map(function, own)[:, None] for function in (_boost, _inverse))
        tile.store(codes, corner, _codes(values * boosts * inverses, codes.dtype))
