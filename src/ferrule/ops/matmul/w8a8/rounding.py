"""Rounds x to FP8 or int8, with a scale for each token or each group.

`codes` is [M, K], and `scales` [groups or 1, M]. Both may be wider, and are filled whole.
"""

from __future__ import annotations

import math
from typing import cast

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Index, Numeric
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats

GROUP = 128
CODES = {"fp8": "float8_e4m3fn", "int8": "int8"}
LARGEST = {"float8_e4m3fn": 448.0, "int8": 127.0}
LEAST_NORMAL, LEAST_SUBNORMAL = 2.0**-126, 2.0**-149
_RUN = 1024
BOOST = 2.0**24  # Makes a subnormal scale normal, and so its inverse finite.
ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float32's low bits.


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
def scale_for(magnitude: T.Value, stored: Numeric, dtype: str) -> T.Value:
    largest = T.reinterpret("float32", magnitude)
    own = largest / LARGEST[dtype]
    if largest > 0 and own < LEAST_NORMAL:  # With so few bits, it must not be rounded down.
        own += LEAST_SUBNORMAL
    chosen = stored if stored > 0 else own
    return T.float32(chosen if largest < math.inf else math.nan)


def boost(scale: T.Value) -> T.Value:
    return T.Select(scale < LEAST_NORMAL, T.float32(BOOST), 1.0)


def inverse(scale: T.Value) -> T.Value:
    return 1 / T.max(scale * boost(scale), LEAST_NORMAL)


def _codes(scaled: tile.Tile, dtype: str) -> tile.Tile:
    if dtype != "int8":
        return scaled.astype(dtype)
    return _bits(T.min(T.max(scaled, -128.0), 127.0) + ROUNDER).astype("int8")


@T.inline
def round_tokens(
    x: AnyFloats, depth: Index, stored: Numeric, codes: T.Buffer, scales: T.Buffer
) -> None:
    """For the CPU. A `stored` scale is for all tokens."""
    for token in tile.blocks(scales.shape[1], warps=1):
        largest = T.int32(0)
        for first in range(0, depth, _RUN):
            values = _load(x, (codes.shape[0], depth), (token, first), (_RUN,))
            largest = T.max(largest, magnitudes(values).max())
        scale = scale_for(largest, stored, codes.dtype)
        scales[0, token] = scale
        for first in range(0, depth, _RUN):
            values = _load(x, (codes.shape[0], depth), (token, first), (_RUN,))
            tile.store(
                codes, (token, first), _codes(values * boost(scale) * inverse(scale), codes.dtype)
            )


@T.inline
def round_groups(x: AnyFloats, depth: Index, codes: T.Buffer, scales: T.Buffer) -> None:
    tokens = T.meta_var(4 if ferrule.target().device == "cpu" else 32)
    for first, group in tile.blocks((codes.shape[0], scales.shape[0]), (tokens, 1)):
        corner = first, group * GROUP
        values = _load(x, (codes.shape[0], depth), corner, (tokens, GROUP))
        own = tile.map(lambda top: scale_for(top, 0.0, codes.dtype), magnitudes(values).max(axis=1))
        tile.store(scales, (group, first), own)
        boosts, inverses = (tile.map(function, own)[:, None] for function in (boost, inverse))
        tile.store(codes, corner, _codes(values * boosts * inverses, codes.dtype))
