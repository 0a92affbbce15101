"""Dot products of short integers."""

from __future__ import annotations

from typing import Any

from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.nodes import Call
from ferrule.ir.types import INT8, INT16, INT32, UINT8, DType
from ferrule.lang.core import values
from ferrule.lang.core.context import error
from ferrule.lang.core.values import Value

_DOT4 = Intrinsic("dot4", "fr::dot4($*)", "fr::dot4($*)")
_DOT2 = Intrinsic("dot2", "fr::dot2($*)", "fr::dot2($*)")


def dot4(a: Any, b: Any, sums: Any = 0) -> Value:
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


def dot2(a: Any, b: Any, sums: Any) -> Value:
    """`sums` plus the dot product of each two lanes: one instruction with AVX2 or AVX-512.

    uint8 times int8 gives int16, in which each dot product saturates before it is added.
    int16 times int16 gives int32. `sums` has that type, and half the lanes.
    """
    operands = tuple(map(values.as_expr, (a, b, sums)))
    types = [operand.type for operand in operands]
    lanes = types[0].lanes if isinstance(types[0], DType) else 0
    if lanes < 4 or types not in [
        [left.with_lanes(lanes), right.with_lanes(lanes), total.with_lanes(lanes // 2)]
        for left, right, total in ((UINT8, INT8, INT16), (INT16, INT16, INT32))
    ]:
        raise error(
            "T.dot2 takes vectors of uint8, int8 and int16, or of int16, int16 and int32, the last "
            f"with half the lanes and at least 2, not {', '.join(map(str, types))}"
        )
    return values.computed(Call(_DOT2, operands, types[-1]))
