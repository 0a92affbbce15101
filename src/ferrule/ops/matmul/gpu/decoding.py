"""How each format's codes become 16-bit floats, in the registers of the tensor cores' operand A.

This is all that the GPU kernels know of a format. A 32-bit word has the codes of `16 // bits`
registers, each at its *place*, and a register has two weights, one in each *half*.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import ml_dtypes

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.stored import FLOAT_CODES, StoredWeights

# What a decoder makes of a span's scales: lists with a register for each of a lane's two channels.
Factors: TypeAlias = list[list[T.Value]]

# Floats whose lowest mantissa bit is worth 1: the value, and two copies of its bits.
_MAGIC = {"float16": (1024, 0x64006400), "bfloat16": (128, 0x43004300)}
_TWO_TO_23 = 0x4B000000  # Such a float32.
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}
_NEGATIVE_ZEROS = 0x80008000
_A_AND_B_OR_C, _NOT_A_AND_B_OR_C = 0xEA, 0xAE
# For each place, the rotations of the word to the left, and the bits of each half that they supply.
# No other arrangement takes fewer instructions.
_MOVES = {
    (8, "bfloat16"): ({0: 0x87F0}, {4: 0x80F0, -4: 0x0700}),
    (8, "float16"): ({0: 0xBF80}, {1: 0x8000, 7: 0x3F80}),
    (4, "bfloat16"): ({0: 0x81C0}, {4: 0x81C0}, {10: 0x81C0}, {6: 0x80C0, -2: 0x0100}),
    (4, "float16"): ({0: 0x8E00}, {3: 0x8E00}, {7: 0x0A00, 10: 0x8400}, {10: 0x0800, 12: 0x8600}),
}


@T.inline
def _ptx(name: str, *operands: Index) -> T.Value:
    result: T.uint32
    T.ptx[name](result, *operands)  # noqa: F821
    return result  # noqa: F821


def _both_halves(word: T.Value) -> list[T.Value]:
    """From a table's word, the value for each of a lane's two channels, twice over."""
    return [_ptx("prmt.b32", word, word, selector) for selector in (0x1010, 0x3232)]


def _rotated(word: T.Value, left: int) -> T.Value:
    return word << left % 32 | word >> -left % 32 if left else word


@dataclass(frozen=True)
class Decoder:
    """Integer codes, with or without zero points. The other decoders vary this one."""

    bits: int
    dtype: str
    span: int = 16  # How much of K it takes to share a scale.
    shrinkage: float = 1.0  # The factor by which the weights that it gives are too small.
    table_factor: float = 1.0  # What it needs the tables' scales to be multiplied by.

    @property
    def bias(self) -> int:
        """How much more than its code a weight is, before its offset is added."""
        return -128 if (self.bits, self.dtype) == (8, "bfloat16") else _MAGIC[self.dtype][0]

    def pair(self, low: float, high: float) -> T.Value:
        return T.reinterpret("uint32", T.vector(T.cast(low, self.dtype), T.cast(high, self.dtype)))

    def symmetric_offsets(self) -> T.Value:
        """What stands in for the tables' offsets, for weights that have no zero points."""
        offset = -((1 << self.bits - 1) + self.bias)
        return self.pair(offset, offset)

    def packed(self, code: T.Value, place: int, half: int) -> T.Value:
        """A code's share of its word."""
        return code << (place * self.bits + half * 16)

    def number(self, word: T.Value, place: int, half: int, zero_point: T.Value) -> T.Value:
        """One weight before it is scaled, as a float32. It takes no 16-bit arithmetic."""
        code = word >> (place * self.bits + half * 16) & ((1 << self.bits) - 1)
        return T.reinterpret("float32", code | _TWO_TO_23) - (2.0**23 + zero_point)

    def factors(self, scales: T.Value, offsets: T.Value | None = None) -> Factors:
        """From the lane's words of the tables."""
        if offsets is None:
            return [_both_halves(scales), [self.symmetric_offsets()] * 2]
        return [_both_halves(scales), _both_halves(offsets)]

    def fragment(self, words: list[T.Value], part: int, factors: Factors) -> list[T.Value]:
        """Operand A's four registers for K from `16 * part`, from a lane's words of a tile."""
        registers = []
        for register in range(4 * part, 4 * part + 4):
            word, place = divmod(register, 16 // self.bits)
            registers.append(self._scaled(words[word], place, *(x[register % 2] for x in factors)))
        return registers

    def _scaled(self, word: T.Value, place: int, *factors: T.Value) -> T.Value:
        scale, offset = factors
        exact = self._fma(self._biased(word >> place * self.bits), _ONES[self.dtype], offset)
        return self._fma(exact, scale, _NEGATIVE_ZEROS)

    def _biased(self, codes: T.Value) -> T.Value:
        """The codes at bits 0 and 16 as floats, made by writing them into a mantissa."""
        magic = _MAGIC[self.dtype][1]
        if (self.bits, self.dtype) != (8, "bfloat16"):
            return _ptx("lop3.b32", codes, ((1 << self.bits) - 1) * 0x10001, magic, _A_AND_B_OR_C)
        # A bfloat16 has room for 7 bits. The eighth chooses between taking away 128 and 256.
        low = _ptx("lop3.b32", codes, 0x007F007F, magic, _A_AND_B_OR_C)
        high = _ptx("lop3.b32", codes, 0x00800080, magic | _NEGATIVE_ZEROS, _NOT_A_AND_B_OR_C)
        return self._fma(low, _ONES[self.dtype], high)

    def _fma(self, a: Index, b: Index, c: Index) -> T.Value:
        return _ptx("fma.rn.f16x2" if self.dtype == "float16" else "fma.rn.bf16x2", a, b, c)


class _SymmetricBfloat16(Decoder):
    """Integer codes without zero points.

    As the low byte of a bfloat16, a code is worth code * 2**-133. The offset is a power of two, so
    its product with a scale is exact, and one multiply-add does the rest with a single rounding.
    """

    def factors(self, scales: T.Value, offsets: T.Value | None = None) -> Factors:
        # The second channel's 4-bit codes stay in the upper half of their bytes.
        slopes = self.pair(2.0**126, 2.0 ** (118 + self.bits))
        middles = self.pair(-(2.0 ** (self.bits - 8)), -(2.0 ** (self.bits - 8)))
        return [_both_halves(self._fma(scales, x, _NEGATIVE_ZEROS)) for x in (slopes, middles)]

    def fragment(self, words: list[T.Value], part: int, factors: Factors) -> list[T.Value]:
        if self.bits == 4:
            wholes = [words[part], words[part] >> 8]
            codes = [word & mask for word in wholes for mask in (0x000F000F, 0x00F000F0)]
        else:
            wholes = words[2 * part : 2 * part + 2]
            codes = [_ptx("prmt.b32", x, 0, which) for x in wholes for which in (0x4240, 0x4341)]
        scales, offsets = factors
        return [self._fma(x, scales[i % 2], offsets[i % 2]) for i, x in enumerate(codes)]


class _Floats(Decoder):
    """FP8 and FP4 codes.

    With its sign and its binary point moved to those of a 16-bit float, a code is that float over a
    power of two, even if it is subnormal. The tables' scales make up for that power.
    """

    def packed(self, code: T.Value, place: int, half: int) -> T.Value:
        sign, magnitude = code >> self.bits - 1, code & (1 << self.bits - 1) - 1
        shift = _facts(self.dtype).nmant - _facts(FLOAT_CODES[self.bits]).nmant
        register = (sign << 15 | magnitude << shift) << half * 16
        moves = _MOVES[self.bits, self.dtype][place].items()
        return reduce(operator.or_, (_rotated(register & x * 0x10001, -left) for left, x in moves))

    def number(self, word: T.Value, place: int, half: int, zero_point: T.Value) -> T.Value:
        pair = T.reinterpret(f"{self.dtype}x2", self._unscaled(word, place))
        return T.float32(pair[half]) * self.table_factor

    def factors(self, scales: T.Value, offsets: T.Value | None = None) -> Factors:
        return [_both_halves(scales)]

    def _scaled(self, word: T.Value, place: int, *factors: T.Value) -> T.Value:
        return self._fma(self._unscaled(word, place), factors[0], _NEGATIVE_ZEROS)

    def _unscaled(self, word: T.Value, place: int) -> T.Value:
        moves = _MOVES[self.bits, self.dtype][place].items()
        return reduce(operator.or_, (_rotated(word, left) & mask * 0x10001 for left, mask in moves))


def _facts(dtype: str) -> ml_dtypes.finfo:
    return ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))


def operand_type(x_dtype: str) -> str:
    """What the tensor cores multiply, for activations of this type."""
    return "bfloat16" if x_dtype == "float32" else x_dtype


def general_decoder(stored: StoredWeights, x_dtype: str) -> Decoder:
    """One that takes any scales and zero points that the format can have."""
    bits, dtype = stored.bits, operand_type(x_dtype)
    if not stored.is_float:
        return Decoder(bits, dtype)
    power = _facts(FLOAT_CODES[bits]).minexp - _facts(dtype).minexp
    return _Floats(bits, dtype, span=stored.least_span, table_factor=2.0**power)


def fast_decoder(stored: StoredWeights, x_dtype: str) -> Decoder:
    """For floats that is the same. For integers it needs coarse groups and no zero points."""
    if stored.is_float:
        return general_decoder(stored, x_dtype)
    if x_dtype == "float16":
        return Decoder(stored.bits, x_dtype, span=64)
    return _SymmetricBfloat16(stored.bits, "bfloat16", span=64, shrinkage=128.0)
