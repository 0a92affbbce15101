"""The weights as a GPU keeps them, and their way into the tensor cores' registers.

The product is taken as y^T = W x^T, so the weights are operand A. They are packed in *weight tiles*
of TILE_N = 16 channels by TILE_K = 64 of K. In the kernels, `tile` counts these along the channels
and `step` counts them along K. A weight tile is in the order in which a warp's lanes need it: one
16-byte load gives a lane its share of several 16 x 16 fragments. Within a 32-bit word, the two
codes that go to one register are 16 bits apart, so one mask picks out both.

The scales and zero points are repacked too, into the *tables* that `group_tables` describes.
"""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.stored import StoredWeights

TILE_N, TILE_K = 16, 64
# Floats whose lowest mantissa bit is worth 1: the value, and two copies of its bits.
_MAGIC = {"float16": (1024, 0x64006400), "bfloat16": (128, 0x43004300)}
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}
_NEGATIVE_ZEROS = 0x80008000
_A_AND_B_OR_C, _NOT_A_AND_B_OR_C = 0xEA, 0xAE
_MOST_HALVINGS = 34  # After so many, 2**26 codes of 8 bits add up to less than 1.
_THREADS = 256


def position_in_tile(lane: T.Value, register: Index) -> tuple[T.Value, Index]:
    """The channel and the first K of the two weights in one of a lane's 16 registers."""
    return lane // 4 + register % 2 * 8, register // 2 * 8 + lane % 4 * 2


@T.inline
def pack_weights(stored: StoredWeights) -> T.Buffer:
    tiles, steps = T.ceildiv(stored.channels, TILE_N), T.ceildiv(stored.depth, TILE_K)
    packed = ferrule.workspace((tiles, steps, stored.bits // 4, 32, 4), "uint32")
    _pack_weights(stored, packed)
    return packed


@T.inline
def _pack_weights(stored: StoredWeights, packed: T.Buffer) -> None:
    tiles, steps, loads = packed.shape[:3]
    per_word = 16 // stored.bits
    T.device_entry("pack_weights")
    tile, step = divmod(T.cta_id([tiles * steps]), steps)
    part, lane, load = T.thread_id([4, 32, loads])
    word = T.uint32(0)
    for i, half in T.grid(per_word, 2):
        row, column = position_in_tile(lane, (load * 4 + part) * per_word + i)
        channel, k = tile * TILE_N + row, step * TILE_K + column + half
        if channel < stored.channels and k < stored.depth:
            word |= stored.code(channel, k) << (i * stored.bits + half * 16)
    packed[tile, step, load, lane, part] = word


@T.inline
def span_shift(stored: StoredWeights) -> Index:
    """The log2 of a *span*: the largest power of two that divides the group size.

    A span of K thus lies within one group, and the tables have an entry for each span.
    """
    return T.min(T.ctz(stored.group_size), 30) if stored.groups > 1 else 30


@T.inline
def split_scales(stored: StoredWeights, dtype: str) -> tuple[T.Buffer, T.Buffer]:
    """For 16-bit activations: a factor for each channel's float32 sums, and the `group_tables`.

    The factor is the channel's largest scale. What remains of each scale is then at most 1, so a
    dequantized weight cannot overflow a 16-bit float. But a huge bfloat16 x could overflow the sum
    before a tiny factor shrinks it. For bfloat16, the power of two of such a factor therefore stays
    in the weights, which keeps a sum no larger than its result.
    """
    factors = ferrule.workspace((stored.channels,))
    _find_factors(stored, factors, dtype)
    return factors, group_tables(stored, factors, dtype)


@T.inline
def _find_factors(stored: StoredWeights, factors: T.Buffer, dtype: str) -> None:
    T.device_entry("find_factors")
    channel = T.cta_id([T.ceildiv(stored.channels, _THREADS)]) * _THREADS + T.thread_id([_THREADS])
    if channel < stored.channels:
        found = stored.scale(channel, 0)
        for group in range(1, stored.groups):
            scale = stored.scale(channel, group)
            if abs(scale) > abs(found) or T.isnan(scale):
                found = scale
        if dtype == "bfloat16":
            exponent = (T.reinterpret("int32", found) >> 23 & 255) - 127
            halvings = T.min(T.max(-exponent, 0), _MOST_HALVINGS)
            found *= T.reinterpret("float32", 127 + halvings << 23)
        factors[channel] = found


@T.inline
def group_tables(stored: StoredWeights, factors: T.Buffer | None, dtype: str) -> T.Buffer:
    """The scales and zero points, as words in the shape [tile, span, plane, 8].

    A *plane* holds one quantity for a tile's 16 channels; its word i has channels i and i + 8.
    Plane 0 holds the group's scale divided by the channel's factor. For float32 activations the
    scales are kept whole, which takes two planes: channels 0 to 7, then 8 to 15. With zero points,
    a last plane holds the offsets that `to_fragment` adds in order to subtract them.
    """
    shift, planes = span_shift(stored), scale_planes(dtype) + stored.has_zero_points
    spans = 0 if shift < 4 else T.ceildiv(stored.depth, T.int64(1) << shift)
    tables = ferrule.workspace((T.ceildiv(stored.channels, TILE_N), spans, planes, 8), "uint32")
    _fill_group_tables(stored, factors, tables, shift, dtype)
    return tables


def scale_planes(dtype: str) -> int:
    return 2 if dtype == "float32" else 1


@T.inline
def _fill_group_tables(
    stored: StoredWeights, factors: T.Buffer | None, tables: T.Buffer, shift: Index, dtype: str
) -> None:
    tiles, spans = tables.shape[:2]
    narrow = "bfloat16" if dtype == "float32" else dtype
    pairs = tables.view(narrow).view(*tables.shape, 2)
    T.device_entry("fill_group_tables")
    tile, span = divmod(T.cta_id([tiles * spans]), spans)
    half, row = T.thread_id([2, 8])
    channel = T.min(tile * TILE_N + half * 8 + row, stored.channels - 1)
    group = (span << shift) // stored.group_size
    scale = stored.scale(channel, group)
    if factors is None:  # For float32.
        tables.view(dtype)[tile, span, half, row] = scale
    else:
        pairs[tile, span, 0, row, half] = scale / factors[channel] if factors[channel] != 0 else 0.0
    if stored.has_zero_points:
        point = stored.zero_point(channel, group)
        assert stored.bits == 8 or point <= 16, "a zero point of 4-bit weights is above 16"
        pairs[tile, span, scale_planes(dtype), row, half] = -(point + _bias(stored.bits, narrow))


def _bias(bits: int, dtype: str) -> int:
    """How much more than its code a weight is, as `_biased_pair` gives it."""
    return -128 if (bits, dtype) == (8, "bfloat16") else _MAGIC[dtype][0]


def pair(low: float, high: float, dtype: str) -> T.Value:
    return T.reinterpret("uint32", T.vector(T.cast(low, dtype), T.cast(high, dtype)))


def symmetric_offsets(bits: int, dtype: str) -> T.Value:
    """What stands in for the plane of offsets, for weights that have no zero points."""
    offset = -((1 << bits - 1) + _bias(bits, dtype))
    return pair(offset, offset, dtype)


@T.inline
def _ptx(name: str, *operands: Index) -> T.Value:
    result: T.uint32
    T.ptx[name](result, *operands)  # noqa: F821
    return result  # noqa: F821


def _fma(a: Index, b: Index, c: Index, dtype: str) -> T.Value:
    return _ptx("fma.rn.f16x2" if dtype == "float16" else "fma.rn.bf16x2", a, b, c)


def _biased_pair(codes: T.Value, bits: int, dtype: str) -> T.Value:
    """The codes at bits 0 and 16 as floats, made by writing them into a mantissa."""
    magic = _MAGIC[dtype][1]
    if (bits, dtype) != (8, "bfloat16"):
        return _ptx("lop3.b32", codes, ((1 << bits) - 1) * 0x10001, magic, _A_AND_B_OR_C)
    # A bfloat16 has room for 7 bits. The eighth chooses between taking away 128 and 256.
    low = _ptx("lop3.b32", codes, 0x007F007F, magic, _A_AND_B_OR_C)
    high = _ptx("lop3.b32", codes, 0x00800080, magic | _NEGATIVE_ZEROS, _NOT_A_AND_B_OR_C)
    return _fma(low, _ONES[dtype], high, dtype)


@T.inline
def load_weight_tile(start: T.Buffer, bits: int) -> list[T.Value]:
    """A lane's words of a weight tile, from a flat buffer that starts with the first of them."""
    quads = [start.vload([load * 128], "uint32x4") for load in range(bits // 4)]
    return [quad[i] for quad in quads for i in range(4)]


def both_halves(word: T.Value) -> list[T.Value]:
    """From a table's word, the value for each of a lane's two channels, twice over."""
    return [_ptx("prmt.b32", word, word, selector) for selector in (0x1010, 0x3232)]


def to_fragment(
    words: list[T.Value],
    part: int,
    bits: int,
    dtype: str,
    scales: list[T.Value],
    offsets: list[T.Value],
) -> list[T.Value]:
    """Operand A's four registers for K from `16 * part`, from a lane's words of a weight tile.

    `scales` and `offsets` hold a register for each of the lane's two channels.
    """
    registers = []
    for register in range(4 * part, 4 * part + 4):
        word, place = divmod(register, 16 // bits)
        biased = _biased_pair(words[word] >> place * bits, bits, dtype)
        exact = _fma(biased, _ONES[dtype], offsets[register % 2], dtype)
        registers.append(_fma(exact, scales[register % 2], _NEGATIVE_ZEROS, dtype))
    return registers


def shrinkage(dtype: str) -> float:
    """The factor by which the weights from `symmetric_fragment` are too small."""
    return 128.0 if dtype == "bfloat16" else 1.0


def symmetric_factors(scales: T.Value, bits: int, dtype: str) -> list[list[T.Value]]:
    """What `symmetric_fragment` needs for a group, from a table's word of scales."""
    if dtype == "float16":
        return [both_halves(scales), [symmetric_offsets(bits, dtype)] * 2]
    # The second channel's 4-bit codes stay in the upper half of their bytes.
    slopes = pair(2.0**126, 2.0 ** (118 + bits), dtype)
    offsets = pair(-(2.0 ** (bits - 8)), -(2.0 ** (bits - 8)), dtype)
    return [both_halves(_fma(scales, word, _NEGATIVE_ZEROS, dtype)) for word in (slopes, offsets)]


def symmetric_fragment(
    words: list[T.Value],
    part: int,
    bits: int,
    dtype: str,
    scales: list[T.Value],
    offsets: list[T.Value],
) -> list[T.Value]:
    """`to_fragment` for weights without zero points.

    As the low byte of a bfloat16, a code is worth code * 2**-133. The offset is a power of two, so
    its product with a scale is exact, and one multiply-add does the rest with a single rounding.
    """
    if dtype == "float16":
        return to_fragment(words, part, bits, dtype, scales, offsets)
    if bits == 4:
        wholes = (words[part], words[part] >> 8)
        codes = [word & mask for word in wholes for mask in (0x000F000F, 0x00F000F0)]
    else:
        wholes = words[2 * part : 2 * part + 2]
        codes = [_ptx("prmt.b32", word, 0, which) for word in wholes for which in (0x4240, 0x4341)]
    return [_fma(x, scales[i % 2], offsets[i % 2], dtype) for i, x in enumerate(codes)]
