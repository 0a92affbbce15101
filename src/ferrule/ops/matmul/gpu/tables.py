"""The scales and zero points as a GPU keeps them: a factor for each channel, and the *tables*."""

from __future__ import annotations

from typing import TypeAlias

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index, Numeric
from ferrule.ops.matmul.gpu.decoding import Decoder, general_decoder
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.stored import StoredWeights

_DEPTH_BITS = 26  # K is at most two to this power.
_THREADS = 256
_HEADROOM = 64.0  # With this, float16 weights use the top of their range, and fewer are subnormal.
SplitScales: TypeAlias = tuple[T.Buffer, T.Buffer, T.Buffer, T.Value]
_Split: TypeAlias = tuple[T.Buffer, T.Buffer]  # The factors; whether any tile is marked, then each.


@T.inline
def span_shift(stored: StoredWeights) -> Index:
    """The log2 of a *span*: the largest power of two that divides the group size.

    A span of K thus lies within one group, and the tables have an entry for each span.
    """
    return T.min(T.ctz(stored.group_size), 30) if stored.groups > 1 else 30


def split_scales(stored: StoredWeights, dtype: str) -> SplitScales:
    """For 16-bit activations: a factor for each channel's float32 sums, and the `group_tables`.

    The factor is about the channel's largest scale. What remains of a scale is then so small that a
    dequantized weight cannot overflow a 16-bit float. But a huge bfloat16 x could overflow the sum
    before a tiny factor shrinks it. For bfloat16, the power of two of such a factor therefore stays
    in the weights, which keeps a sum no larger than its result.

    A weight can be so much smaller than its factor that 16 bits would distort it. Its tile is then
    *marked*, for CUDA cores to compute. The last two results are the marks, and whether any is set.
    """
    factors = ferrule.workspace((stored.channels,))
    marks = ferrule.workspace((1 + T.ceildiv(stored.channels, TILE_N),), "int32")
    _find_factors(stored, factors, marks, dtype)
    return factors, group_tables(stored, dtype, (factors, marks)), marks[1:], marks[0]


@T.inline
def _find_factors(stored: StoredWeights, factors: T.Buffer, marks: T.Buffer, dtype: str) -> None:
    T.device_entry("find_factors")
    channel = T.cta_id([stored.channels // _THREADS + 1]) * _THREADS + T.thread_id([_THREADS])
    if channel < marks.size:
        marks[channel] = 0
    if channel < stored.channels:
        found = stored.scale(channel, 0)
        for group in range(1, stored.groups):
            scale = stored.scale(channel, group)
            if abs(scale) > abs(found) or T.isnan(scale):
                found = scale
        found = stored.as_factor(channel, found)
        if dtype == "bfloat16":
            exponent = (T.reinterpret("int32", found) >> 23 & 255) - 127
            # After the most halvings, a whole row of weights adds up to less than 1.
            halvings = T.min(T.max(-exponent, 0), _DEPTH_BITS + stored.magnitude_bits)
            found *= T.reinterpret("float32", 127 + halvings << 23)
        elif not (stored.is_float and stored.bits == 4):  # FP4's tables have no room left.
            found /= _HEADROOM if abs(found) > 2.0**-100 else 1.0
        factors[channel] = found


@T.inline
def group_tables(stored: StoredWeights, dtype: str, split: _Split | None = None) -> T.Buffer:
    """The scales and zero points, as words in the shape [tile, span, plane, 8].

    A *plane* holds one quantity for a tile's 16 channels; its word i has channels i and i + 8.
    Plane 0 holds the group's scale divided by the channel's factor. For float32 activations the
    scales are kept whole, which takes two planes: channels 0 to 7, then 8 to 15. With zero points,
    a last plane holds the offsets that the decoder adds in order to subtract them.
    """
    shift, planes = span_shift(stored), scale_planes(dtype) + stored.has_zero_points
    spans = 0 if shift < 4 else T.ceildiv(stored.depth, T.int64(1) << shift)
    tables = ferrule.workspace((T.ceildiv(stored.channels, TILE_N), spans, planes, 8), "uint32")
    _fill_group_tables(stored, split, tables, shift, dtype)
    return tables


def scale_planes(dtype: str) -> int:
    return 2 if dtype == "float32" else 1


@T.inline
def _fill_group_tables(
    stored: StoredWeights, split: _Split | None, tables: T.Buffer, shift: Index, dtype: str
) -> None:
    tiles, spans = tables.shape[:2]
    decoder = general_decoder(stored, dtype)
    pairs = tables.view(decoder.dtype).view(*tables.shape, 2)
    T.device_entry("fill_group_tables")
    tile, span = divmod(T.cta_id([tiles * spans]), spans)
    half, row = T.thread_id([2, 8])
    channel = T.min(tile * TILE_N + half * 8 + row, stored.channels - 1)
    group = (span << shift) // stored.group_size
    scale = stored.scale(channel, group)
    if split is None:  # For float32.
        tables.view(dtype)[tile, span, half, row] = scale
    else:
        factors, marks = split
        relative = scale / factors[channel] if factors[channel] != 0 else T.float32(0)
        pairs[tile, span, 0, row, half] = relative * decoder.table_factor
        if scale != 0 and abs(relative) < _least_safe(factors[channel], dtype):
            point = stored.zero_point(channel, group)
            for k in T.serial(span << shift, T.min(span + 1 << shift, stored.depth), unroll=False):
                number = decoder.number(decoder.packed(stored.code(channel, k), 0, 0), 0, 0, point)
                if number != 0 and _is_distorted(number, relative, decoder):
                    for at in (0, 1 + tile):
                        T.cuda.atomic_max(marks.ptr_to([at]), 1)
                    break
    if stored.has_zero_points:
        point = stored.zero_point(channel, group)
        assert stored.bits == 8 or point <= 16, "a zero point of 4-bit weights is above 16"
        pairs[tile, span, scale_planes(dtype), row, half] = -(point + decoder.bias)


def _least_safe(factor: T.Value, dtype: str) -> Numeric:
    """With so much left of a scale, no weight is subnormal on its way.

    Nor is a sum that a huge factor has yet to enlarge, unless x or the result is under 2 ** -96.
    """
    if dtype == "float16":
        return 2.0**-5
    return T.Select(abs(factor) > 2.0**23, T.float32(2.0**-23), 2.0**-100)


def _is_distorted(number: T.Value, relative: T.Value, decoder: Decoder) -> Condition:
    """Whether a weight with a scale under `_least_safe` errs by more than its two roundings."""
    if decoder.dtype == "bfloat16":
        return True
    kept = T.float32(T.float16(relative * decoder.table_factor)) / decoder.table_factor
    exact = number * relative
    return abs(T.float32(T.float16(number * kept)) - exact) >= abs(exact) * (3 * 2.0**-11)
