"""Operators, conversions and vector lanes.

Integers wrap, division floors, dividing by zero gives 0, and a shift by the width or more shifts
everything out. The `lower_arithmetic` pass picks C++ operators that have this meaning.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ferrule.ir.intrinsic import Bounds, Intrinsic, Promoted
from ferrule.ir.types import BOOL, INT32, Number

NUMBERS = Promoted(("int", "uint", "float"), otherwise=INT32)
INTEGERS = Promoted(("int", "uint"))
BITS = Promoted(("int", "uint", "bool"))
COMPARABLE = Promoted(("int", "uint", "float", "bool"), result=BOOL)


def _infix(
    name: str,
    symbol: str,
    precedence: int,
    rule: Promoted,
    reference: Callable[..., Number],
    **traits: Any,
) -> Intrinsic:
    text = f"$0 {symbol} $1"
    return Intrinsic(name, text, text, rule, reference, precedence, **traits)


def helper(
    name: str, rule: Promoted | None = None, reference: Any = None, **traits: Any
) -> Intrinsic:
    """An operation that the function `fr::<name>` does on both devices."""
    return Intrinsic(name, f"fr::{name}($*)", f"fr::{name}($*)", rule, reference, **traits)


def _corners(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    """Bounds of a function that is monotonic in each operand."""

    def bounds(left: Bounds, right: Bounds) -> Bounds:
        values = [function(a, b) for a in left for b in right]
        return min(values), max(values)

    return bounds


def _quotient_bounds(function: Callable[[int, int], int]) -> Callable[..., Bounds | None]:
    def bounds(left: Bounds, right: Bounds) -> Bounds | None:
        if right[0] < 0:
            return None
        low, high = _corners(function)(left, (max(right[0], 1), max(right[1], 1)))
        return (low, high) if right[0] > 0 else (min(low, 0), max(high, 0))

    return bounds


def _shift_bounds(function: Callable[[int, int], int]) -> Callable[..., Bounds | None]:
    return lambda value, by: _corners(function)(value, by) if by[0] >= 0 and by[1] < 64 else None


def _and_bounds(left: Bounds, right: Bounds) -> Bounds | None:
    limits = [high for low, high in (left, right) if low >= 0]
    return (0, min(limits)) if limits else None


def _or_bounds(left: Bounds, right: Bounds) -> Bounds | None:
    highest = (1 << max(left[1], right[1]).bit_length()) - 1
    return (0, highest) if min(left[0], right[0]) >= 0 else None


def _floordiv(a: int, b: int) -> int:
    return a // b if b else 0


def _ceildiv(a: int, b: int) -> int:
    return -_floordiv(-a, b)


def _truncdiv(a: int, b: int) -> int:
    return _floordiv(a, b) if (a < 0) == (b < 0) else _ceildiv(a, b)


ADD = _infix("add", "+", 12, NUMBERS, operator.add, vector="$0 + $1", bounds=_corners(operator.add))
SUB = _infix("sub", "-", 12, NUMBERS, operator.sub, vector="$0 - $1", bounds=_corners(operator.sub))
MUL = _infix("mul", "*", 13, NUMBERS, operator.mul, vector="$0 * $1", bounds=_corners(operator.mul))
DIVIDE = _infix("divide", "/", 13, Promoted(("float",)), operator.truediv)
NEGATE = Intrinsic("negate", "-$0", "-$0", NUMBERS, operator.neg, 15)

FLOORDIV = helper("floordiv", INTEGERS, _floordiv, bounds=_quotient_bounds(_floordiv))
CEILDIV = helper("ceildiv", INTEGERS, _ceildiv, bounds=_quotient_bounds(_ceildiv))
TRUNCDIV = helper("truncdiv", INTEGERS, _truncdiv, bounds=_quotient_bounds(_truncdiv))
FLOORMOD = helper(
    "floormod",
    INTEGERS,
    lambda a, b: a % b if b else 0,
    bounds=lambda _, b: (0, max(b[1] - 1, 0)) if b[0] >= 0 else None,
)
TRUNCMOD = helper("truncmod", INTEGERS, lambda a, b: a - _truncdiv(a, b) * b if b else 0)

BIT_AND = _infix("bit_and", "&", 8, BITS, operator.and_, vector="$0 & $1", bounds=_and_bounds)
BIT_XOR = _infix("bit_xor", "^", 7, BITS, operator.xor, vector="$0 ^ $1", bounds=_or_bounds)
BIT_OR = _infix("bit_or", "|", 6, BITS, operator.or_, vector="$0 | $1", bounds=_or_bounds)
INVERT = Intrinsic("invert", "~$0", "~$0", INTEGERS, operator.invert, 15)
SHIFT_LEFT = helper(
    "shift_left",
    INTEGERS,
    lambda a, by: a << by if 0 <= by < 64 else 0,
    vector="fr::shift_left($*)",
    bounds=_shift_bounds(operator.lshift),
)
SHIFT_RIGHT = helper(
    "shift_right",
    INTEGERS,
    lambda a, by: a >> (by if 0 <= by < 64 else 64),
    vector="fr::shift_right($*)",
    bounds=_shift_bounds(operator.rshift),
)

# C++'s own operators, for operands on which they are known to mean the same as the above.
C_DIVIDE = _infix("c_divide", "/", 13, INTEGERS, _truncdiv)
C_REMAINDER = _infix("c_remainder", "%", 13, INTEGERS, operator.mod)
C_SHIFT_LEFT = _infix("c_shift_left", "<<", 11, INTEGERS, operator.lshift)
C_SHIFT_RIGHT = _infix("c_shift_right", ">>", 11, INTEGERS, operator.rshift)

LESS = _infix("less", "<", 10, COMPARABLE, operator.lt)
LESS_EQUAL = _infix("less_equal", "<=", 10, COMPARABLE, operator.le)
GREATER = _infix("greater", ">", 10, COMPARABLE, operator.gt)
GREATER_EQUAL = _infix("greater_equal", ">=", 10, COMPARABLE, operator.ge)
EQUAL = _infix("equal", "==", 9, COMPARABLE, operator.eq)
NOT_EQUAL = _infix("not_equal", "!=", 9, COMPARABLE, operator.ne)

# These evaluate their later operands only when those decide the result.
AND = _infix("and", "&&", 5, Promoted(("bool",)), operator.and_)
OR = _infix("or", "||", 4, Promoted(("bool",)), operator.or_)
SELECT = Intrinsic(
    "select",
    *("$0 ? $1 : $2",) * 2,
    precedence=3,
    bounds=lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
)
NOT = Intrinsic("not", "!$0", "!$0", Promoted(("bool",)), operator.not_, 15)

MINIMUM = helper("min", NUMBERS, min, bounds=_corners(min))
MAXIMUM = helper("max", NUMBERS, max, bounds=_corners(max))
ABSOLUTE = helper("abs", NUMBERS, abs, bounds=lambda a: (0, max(-a[0], a[1])))

CAST = Intrinsic("cast", *("fr::cast<$T>($0)",) * 2, bounds=lambda value: value)
C_CAST = Intrinsic("c_cast", *("$T($0)",) * 2)
REINTERPRET = Intrinsic("reinterpret", *("fr::bit_cast<$T>($0)",) * 2)
POINTER_CAST = Intrinsic("pointer_cast", *("($T)$0",) * 2, precedence=15)
ADDRESS_OF = Intrinsic("address_of", "&$0", "&$0", precedence=15)

MAKE_VECTOR = Intrinsic("vector", *("$T::of($*)",) * 2)
BROADCAST = Intrinsic("broadcast", *("$T::broadcast($0)",) * 2)
LANE = helper("lane", None)
# The lane that an index means in a vector of so many. A negative one counts from the end.
LANE_INDEX = Intrinsic("lane_index", *("(($0) & ($1 - 1))",) * 2)

# The position that a slice's bound means on an axis of some extent, from 0 to that extent.
SLICE_BOUND = Intrinsic(
    "slice_bound", "", "", None, lambda bound, extent: slice(bound).indices(max(extent, 0))[1]
)
# The same for a view's address, which may lie past the end because such a view is empty.
SLICE_START = Intrinsic("slice_start", "", "")
