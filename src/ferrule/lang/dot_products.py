"""Dot products of bytes."""

from __future__ import annotations

from typing import Any

from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.nodes import Call
from ferrule.ir.types import INT32, DType
from ferrule.lang import values
from ferrule.lang.context import error

_DOT4 = Intrinsic("dot4", "fr::dot4($*)", "fr::dot4($*)")
_DOT2 = Intrinsic("dot2", "fr::dot2($*)", "fr::dot2($*)")


def dot4(a: Any, b: Any, sums: Any = 0) -> Any:
    """`sums` plus the dot product of each four lanes of two vectors of int8 or uint8.

    The result is int32, with a quarter of the lanes. It is one instruction on a GPU, and on a CPU
    with VNNI when one side is signed and the other is not.
    """
    left, right = values.as_expr(a), values.as_expr(b)
    lanes = {
        side.lanes if isinstance(side, DType) and side.is_integer and side.bits == 8 else 0
        for side in (left.type, right.type)
    }
    if len(lanes) > 1 or min(lanes) < 4:
        raise error(
            "T.dot4 takes two vectors of 4 or more int8 or uint8, of one length, not "
            f"{left.type} and {right.type}",
            "T.reinterpret makes them from words",
        )
    result, start = INT32.with_lanes(min(lanes) // 4), values.as_expr(sums)
    if start.type not in (INT32, result):
        raise error(f"the sums of this T.dot4 are {result}, not {start.type}", "convert them first")
    return values.computed(Call(_DOT4, (left, right, values.convert(sums, result)), result))


def dot2(a: Any, b: Any, sums: Any) -> Any:
    """`sums` plus the dot product of each two lanes, which is quick with AVX2 or AVX-512.

    It takes uint8, int8 and int16, or int16, int16 and int32. Two products of bytes must fit int16
    together, which is why this is not part of the language.
    """
    operands = tuple(map(values.as_expr, (a, b, sums)))
    return values.computed(Call(_DOT2, operands, operands[-1].type))
