"""The weights as a GPU keeps them, and their way into the tensor cores' registers.

The product is taken as y^T = W x^T, so the weights are operand A. They lie in blocks of 16 channels
by 64 of K, in the order in which a warp's lanes need them: a lane's 16-byte load holds its own part
of several 16 x 16 fragments. Within a word, the two halves of each register are 16 bits apart, so
one mask picks out both.
"""

from __future__ import annotations

from typing import Any

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.stored import StoredWeights

TILE, STEP = 16, 64  # The channels and the K of a block.
# Floats whose lowest mantissa bit is worth 1: the value, and two copies of its bits.
_MAGIC = {"float16": (1024, 0x64006400), "bfloat16": (128, 0x43004300)}
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}
_NEGATIVE_ZEROS = 0x80008000
_A_AND_B_OR_C, _NOT_A_AND_B_OR_C = 0xEA, 0xAE
_MOST_HALVINGS = 34  # After so many, 2**26 codes of 8 bits add up to less than 1.
_THREADS = 256


def position_in_block(lane: Any, register: Any) -> tuple[Any, Any]:
    """The channel and the first K of the two weights in one of a lane's 16 registers."""
    return lane // 4 + register % 2 * 8, register // 2 * 8 + lane % 4 * 2


@T.inline
def pack_blocks(stored: StoredWeights) -> Any:
    tiles, steps = T.ceildiv(stored.channels, TILE), T.ceildiv(stored.depth, STEP)
    blocks = ferrule.workspace((tiles, steps, stored.bits // 4, 32, 4), "uint32")
    _pack_blocks(stored, blocks)
    return blocks


@T.inline
def _pack_blocks(stored: StoredWeights, blocks: Any) -> None:
    tiles, steps, loads = blocks.shape[:3]
    per_word = 16 // stored.bits
    T.device_entry("pack_blocks")
    tile, step = divmod(T.cta_id([tiles * steps]), steps)
    part, lane, load = T.thread_id([4, 32, loads])
    word = T.uint32(0)
    for i, half in T.grid(per_word, 2):
        row, column = position_in_block(lane, (load * 4 + part) * per_word + i)
        channel, k = tile * TILE + row, step * STEP + column + half
        if channel < stored.channels and k < stored.depth:
            word |= stored.code(channel, k) << (i * stored.bits + half * 16)
    blocks[tile, step, load, lane, part] = word


@T.inline
def span_shift(stored: StoredWeights) -> Any:
    """The tables have an entry for each span of 2**this along K, which lies within one group."""
    return T.min(T.ctz(stored.group_size), 30) if stored.groups > 1 else 30


@T.inline
def split_scales(stored: StoredWeights, dtype: str) -> tuple[Any, Any]:
    """For 16-bit activations: a factor for each channel's float32 sums, and the `group_tables`.

    The factor is the channel's largest scale, which leaves weights that no 16-bit float overflows
    on. A bfloat16 x times those could overflow a sum, so there the weights keep a small scale's
    power of two, and a sum is no larger than its result.
    """
    factors = ferrule.workspace((stored.channels,))
    _find_factors(stored, factors, dtype)
    return factors, group_tables(stored, factors, dtype)


@T.inline
def _find_factors(stored: StoredWeights, factors: Any, dtype: str) -> None:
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
def group_tables(stored: StoredWeights, factors: Any, dtype: str) -> Any:
    """[tile, span, kind, 8] words, each for channels i and i + 8 of a tile.

    Kind 0 is a group's scale over its channel's factor, which is at most 1.
    For float32 it takes two kinds, one for each channel, and is the scale itself.
    The last kind, when there are zero points, is what `to_fragment` adds to take them away.
    """
    shift, kinds = span_shift(stored), scale_kinds(dtype) + stored.has_zero_points
    spans = 0 if shift < 4 else T.ceildiv(stored.depth, T.int64(1) << shift)
    tables = ferrule.workspace((T.ceildiv(stored.channels, TILE), spans, kinds, 8), "uint32")
    _fill_group_tables(stored, factors, tables, shift, dtype)
    return tables


def scale_kinds(dtype: str) -> int:
    return 2 if dtype == "float32" else 1


@T.inline
def _fill_group_tables(
    stored: StoredWeights, factors: Any, tables: Any, shift: Any, dtype: str
) -> None:
    tiles, spans = tables.shape[:2]
    narrow = "bfloat16" if dtype == "float32" else dtype
    pairs = tables.view(narrow).view(*tables.shape, 2)
    T.device_entry("fill_group_tables")
    tile, span = divmod(T.cta_id([tiles * spans]), spans)
    half, row = T.thread_id([2, 8])
    channel = T.min(tile * TILE + half * 8 + row, stored.channels - 1)
    group = (span << shift) // stored.group_size
    scale = stored.scale(channel, group)
    if dtype == "float32":
        tables.view(dtype)[tile, span, half, row] = scale
    else:
        pairs[tile, span, 0, row, half] = scale / factors[channel] if factors[channel] != 0 else 0.0
    if stored.has_zero_points:
        point = stored.zero_point(channel, group)
        assert stored.bits == 8 or point <= 16, "a zero point of 4-bit weights is above 16"
        pairs[tile, span, scale_kinds(dtype), row, half] = -(point + _bias(stored.bits, narrow))


def _bias(bits: int, dtype: str) -> int:
    """How much more than its code a weight is, as `_biased_pair` gives it."""
    return -128 if (bits, dtype) == (8, "bfloat16") else _MAGIC[dtype][0]


def pair(low: float, high: float, dtype: str) -> Any:
    return T.reinterpret("uint32", T.vector(T.cast(low, dtype), T.cast(high, dtype)))


def symmetric_offsets(bits: int, dtype: str) -> Any:
    """A word of kind 1 for weights that have no zero points."""
    offset = -((1 << bits - 1) + _bias(bits, dtype))
    return pair(offset, offset, dtype)


@T.inline
def _ptx(name: str, *operands: Any) -> Any:
    result: T.uint32
    T.ptx[name](result, *operands)  # noqa: F821
    return result  # noqa: F821


def _fma(a: Any, b: Any, c: Any, dtype: str) -> Any:
    return _ptx("fma.rn.f16x2" if dtype == "float16" else "fma.rn.bf16x2", a, b, c)


def _biased_pair(codes: Any, bits: int, dtype: str) -> Any:
    """The codes at bits 0 and 16 as floats, made by writing them into a mantissa."""
    magic = _MAGIC[dtype][1]
    if (bits, dtype) != (8, "bfloat16"):
        return _ptx("lop3.b32", codes, ((1 << bits) - 1) * 0x10001, magic, _A_AND_B_OR_C)
    # A bfloat16 has room for 7 bits. The eighth chooses between taking away 128 and 256.
    low = _ptx("lop3.b32", codes, 0x007F007F, magic, _A_AND_B_OR_C)
    high = _ptx("lop3.b32", codes, 0x00800080, magic | _NEGATIVE_ZEROS, _NOT_A_AND_B_OR_C)
    return _fma(low, _ONES[dtype], high, dtype)


@T.inline
def load_block(start: Any, bits: int) -> list[Any]:
    """A lane's words of a block, from a flat buffer that starts with the first of them."""
    quads = [start.vload([load * 128], "uint32x4") for load in range(bits // 4)]
    return [quad[i] for quad in quads for i in range(4)]


def both_halves(word: Any) -> list[Any]:
    """From a table's word, the value for each of a lane's two channels, twice over."""
    return [_ptx("prmt.b32", word, word, selector) for selector in (0x1010, 0x3232)]


def to_fragment(
    words: Any, part: int, bits: int, dtype: str, scales: Any, offsets: Any
) -> list[Any]:
    """The four registers of operand A for K from `16 * part`, out of a lane's words of a block.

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
    """How much too small the weights from `symmetric_fragment` are."""
    return 128.0 if dtype == "bfloat16" else 1.0


def symmetric_factors(scales: Any, bits: int, dtype: str) -> list[Any]:
    """What `symmetric_fragment` needs for a group, from a table's word of scales."""
    if dtype == "float16":
        return [both_halves(scales), [symmetric_offsets(bits, dtype)] * 2]
    # The second channel's 4-bit codes stay in the upper half of their bytes.
    slopes = pair(2.0**126, 2.0 ** (118 + bits), dtype)
    offsets = pair(-(2.0 ** (bits - 8)), -(2.0 ** (bits - 8)), dtype)
    return [both_halves(_fma(scales, word, _NEGATIVE_ZEROS, dtype)) for word in (slopes, offsets)]


def symmetric_fragment(
    words: Any, part: int, bits: int, dtype: str, scales: Any, offsets: Any
) -> list[Any]:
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
