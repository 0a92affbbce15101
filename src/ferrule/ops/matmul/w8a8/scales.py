"""The scales, arranged so that no partial product leaves float32's range unless the result does.

A scale of x, one of the weights and alpha may each be anywhere in that range, so no fixed order of
multiplying them is safe. Powers of two are moved between them, which rounds nothing.

A result is `sum * factor * token_scale * rest * rest`, in that order. A channel's *factor* is its
scale times alpha, but within bounds that let it meet any sum. Its *rest* makes up for that, and is
1 for all usual weights.
"""

from __future__ import annotations

from typing import cast

import ferrule
from ferrule import lang as T
from ferrule import tile
from ferrule.ops.annotations import Index, Numeric
from ferrule.ops.matmul.w8a8.rounding import GROUP, magnitudes

# These are exponents. A sum of products of codes is 0, or from 2 ** -18 to 2 ** 44.
_LEAST_FACTOR, _MOST_FACTOR = -80, 20
_LEAST_BLOCK, _MOST_BLOCK = -46, 126  # Of the largest scale in a row of blocks.
_LARGEST_GROUP = 60  # Of a token's largest scale, once the token's own is taken out.


def padded(count: Index) -> Index:
    """A row of float32 is then plainly whole chunks of 16 bytes, as TMA needs."""
    return T.ceildiv(count, 4) * 4


def _exponent(value: T.Value) -> T.Value:
    return T.int32(T.reinterpret("int64", T.float64(value)) >> 52 & 2047) - 1023


def _power(exponent: Index) -> T.Value:
    return T.reinterpret("float64", T.int64(exponent + 1023) << 52)


def _clamp(value: T.Value, least: Index, most: Index) -> T.Value:
    return T.min(T.max(value, least), most)


@T.inline
def weight_tables(
    scales: T.Buffer, shape: tuple[Index, Index], block: tuple[Index, Index], alpha: Numeric
) -> tuple[T.Buffer, T.Buffer, T.Buffer]:
    """The `block_scales`, `channel_scales` and `has_rest` of the kernel's problem.

    A `block` of no columns is whole rows, whose scales all go to the channels.
    """
    (n, k), (rows, columns) = shape, block
    groups, across = T.ceildiv(k, GROUP), T.ceildiv(k, T.max(columns, 1))
    of_blocks = ferrule.workspace((T.ceildiv(n, GROUP), groups, 4), "float32")
    of_channels = ferrule.workspace((2, padded(n)), "float32")
    has_rest = ferrule.workspace((T.ceildiv(n, GROUP),), "int32")
    for down in T.parallel(has_rest.size):
        first, shift = down * GROUP // rows * across, 0
        if columns:  # The kernel's sums then are about as large as its results.
            top = -149
            for i in range(across):
                top = T.max(top, _exponent(scales[(first + i) % scales.size]))
            shift = _clamp(_exponent(T.float32(alpha)), _LEAST_BLOCK - top, _MOST_BLOCK - top)
        for group, i in T.grid(groups, 4):
            at = (first + group * GROUP // T.max(columns, 1)) % scales.size
            of_blocks[down, group, i] = T.float32(scales[at] * _power(shift)) if columns else 1.0
        has_rest[down] = 0
        for channel in range(down * GROUP, T.min((down + 1) * GROUP, of_channels.shape[1])):
            own = _power(-shift) if columns else T.float64(scales[channel // rows % scales.size])
            whole = own * T.float64(T.float32(alpha))
            excess = _exponent(whole) - _clamp(_exponent(whole), _LEAST_FACTOR, _MOST_FACTOR)
            half = _clamp(excess // 2, -126, 126) if whole != 0 else 0
            of_channels[0, channel] = T.float32(whole * _power(-2 * half))
            of_channels[1, channel] = T.float32(_power(half))
            has_rest[down] |= half
    return of_blocks, of_channels, has_rest


@T.inline
def take_out_token_scales(scales: T.Buffer) -> None:
    """The last row gets a power of two for each token, and the others are divided by it.

    Only that lets the groups be summed before a channel's scale is known.
    """
    groups = scales[: scales.shape[0] - 1, :]
    rows = T.meta_var(1 if ferrule.target().device == "cpu" else 32)
    for first in tile.blocks(scales.shape[1], 32):
        largest = tile.zeros(32, "int32")
        for group in range(0, groups.shape[0], rows):
            part = magnitudes(tile.load(groups, (group, first), (rows, 32)))
            largest = T.max(largest, part.max(axis=0))
        bits = T.max((largest >> 23) - _LARGEST_GROUP, 1) << 23
        own = cast(tile.Tile, T.reinterpret("float32", bits))
        for group in range(0, groups.shape[0], rows):
            tile.store(groups, (group, first), tile.load(groups, (group, first), (rows, 32)) / own)
        tile.store(scales, (groups.shape[0], first), own)
