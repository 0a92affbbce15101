"""From a stage's weights to operand A. With few tokens, these instructions set the speed."""

from __future__ import annotations

from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul import fragments

# Symmetric weights that become bfloat16 are this much too small.
SHRINKAGE = 128.0


def pair(low: float, high: float, dtype: str) -> Any:
    return T.reinterpret("uint32", T.vector(T.cast(low, dtype), T.cast(high, dtype)))


@T.inline
def _ptx(name: str, *operands: Any) -> Any:
    result: T.uint32
    T.ptx[name](result, *operands)  # noqa: F821
    return result  # noqa: F821


def symmetric_factors(scales: Any, bits: int, dtype: str) -> list[Any]:
    """What `symmetric_fragment` needs for a group, from a table's word of scales."""
    if dtype == "float16":
        return [fragments.both_halves(scales), [fragments.symmetric_offsets(bits, dtype)] * 2]
    # The second channel's 4-bit codes stay in the upper half of their bytes.
    slopes = pair(2.0**126, 2.0 ** (118 + bits), dtype)
    offsets = pair(-(2.0 ** (bits - 8)), -(2.0 ** (bits - 8)), dtype)
    return [fragments.both_halves(_ptx("mul.bf16x2", scales, word)) for word in (slopes, offsets)]


def symmetric_fragment(words: Any, part: int, bits: int, dtype: str, factors: Any) -> list[Any]:
    """`fragments.to_fragment` for weights without zero points.

    As the low byte of a bfloat16, a code is worth code * 2**-133. The offset is a power of two, so
    its product with a scale is exact, and one multiply-add does the rest with a single rounding.
    """
    if dtype == "float16":
        return fragments.to_fragment(words, part, bits, dtype, *factors)
    if bits == 4:
        wholes = (words[part], words[part] >> 8)
        codes = [word & mask for word in wholes for mask in (0x000F000F, 0x00F000F0)]
    else:
        wholes = words[2 * part : 2 * part + 2]
        codes = [_ptx("prmt.b32", word, 0, which) for word in wholes for which in (0x4240, 0x4341)]
    slopes, offsets = factors
    return [_ptx("fma.rn.bf16x2", x, slopes[i % 2], offsets[i % 2]) for i, x in enumerate(codes)]
