"""The functions of `T` that are built from other operations."""

from __future__ import annotations

import builtins
import math
from typing import Any, Protocol, overload

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math as math_ops
from ferrule.ir.nodes import Call, Expr, Jump
from ferrule.ir.types import (
    FLOAT8_E8M0,
    FLOAT32,
    FLOAT64,
    INT32,
    LANE_COUNTS,
    UINT64,
    DType,
    Pointer,
    promote,
)
from ferrule.lang.builtins.allocation import as_scope
from ferrule.lang.core import promotion, values
from ferrule.lang.core.annotations import HandleType
from ferrule.lang.core.buffers import as_sequence, retype
from ferrule.lang.core.context import current, error, require_device
from ferrule.lang.core.extensions import over_aggregates
from ferrule.lang.core.values import Numeric, TypeLike, Value, as_dtype, cast, computed

_HUGE_EXPONENT = 1 << 14


class _Binary(Protocol):
    @overload
    def __call__(self, a: int, b: int) -> int: ...
    @overload
    def __call__(self, a: Numeric, b: Numeric) -> Value: ...
    @overload
    def __call__(self, a: object, b: object) -> Any: ...  # The extents of a shape rule.


def _keeps_integers(function: _Binary) -> _Binary:
    """Tells type checkers what `_binary` gives."""
    return function


def _binary(op: Intrinsic, a: Any, b: Any) -> Any:
    """Python integers stay Python integers, so that they can size things outside a kernel."""
    if isinstance(a, int) and isinstance(b, int):
        assert op.reference is not None
        return op.reference(a, b)
    for operand in (a, b):
        if hasattr(type(operand), "shape_operation"):  # An extent in a plugin's shape rule.
            return operand.shape_operation(op.name, a, b)
    return values.apply(op, a, b)


@_keeps_integers
def min(a: Any, b: Any) -> Any:
    """The smaller value. If one is NaN, the other."""
    return _binary(ops.MINIMUM, a, b)


@_keeps_integers
def max(a: Any, b: Any) -> Any:
    """The larger value. If one is NaN, the other."""
    return _binary(ops.MAXIMUM, a, b)


def abs(x: Any) -> Any:
    """The magnitude."""
    return builtins.abs(x)


@_keeps_integers
def floordiv(a: Any, b: Any) -> Any:
    """`a // b`: the quotient rounded down."""
    return _binary(ops.FLOORDIV, a, b)


@_keeps_integers
def floormod(a: Any, b: Any) -> Any:
    """`a % b`: the remainder, with the sign of b."""
    return _binary(ops.FLOORMOD, a, b)


@_keeps_integers
def ceildiv(a: Any, b: Any) -> Any:
    """The quotient rounded up. It cannot overflow, unlike `(a + b - 1) // b`."""
    return _binary(ops.CEILDIV, a, b)


@_keeps_integers
def truncdiv(a: Any, b: Any) -> Any:
    """The quotient rounded toward zero, as in C."""
    return _binary(ops.TRUNCDIV, a, b)


@_keeps_integers
def truncmod(a: Any, b: Any) -> Any:
    """The remainder with the sign of a, as in C."""
    return _binary(ops.TRUNCMOD, a, b)


def if_then_else(condition: Any, if_true: Any, if_false: Any) -> Value:
    """`if_true if condition else if_false`. Only the chosen side is evaluated."""
    return values.choose(condition, if_true, if_false)


def Select(condition: Any, if_true: Any, if_false: Any) -> Value:
    """One of two values. With a vector as the condition, each lane is chosen by itself."""
    return values.choose(condition, if_true, if_false)


def Cast(dtype: TypeLike, value: Any) -> Value:
    """`T.cast` with its arguments in the other order."""
    return cast(value, dtype)


@over_aggregates
def reinterpret(dtype: Any, value: Any) -> Value:
    """The same bits as another type of the same size. `T.handle(dtype)` is a pointer's type."""
    expr = values.as_expr(value)
    if isinstance(dtype, HandleType):
        pointee = values.storable(as_dtype(dtype.dtype or "uint8"))
        if isinstance(expr.type, Pointer):
            return computed(retype(expr, pointee))
        if expr.type != UINT64:
            raise error(f"a pointer is made from a uint64, not from {expr.type}")
        return computed(Call(ops.REINTERPRET, (expr,), Pointer(pointee, as_scope(dtype.scope))))
    wanted = as_dtype(dtype)
    size = expr.type.bytes if isinstance(expr.type, DType) else 8
    if size != wanted.bytes:
        raise error(
            f"{expr.type} has {size} bytes, but {wanted} has {wanted.bytes}",
            "T.cast converts the value instead of keeping the bits",
        )
    if wanted.is_bool:
        raise error("not every byte is a bool", "compare with 0 instead")
    return computed(expr if expr.type == wanted else Call(ops.REINTERPRET, (expr,), wanted))


def min_value(dtype: TypeLike) -> Value:
    """The most negative finite value of a type."""
    kind = as_dtype(dtype)
    is_signed_float = kind.is_float and kind.element != FLOAT8_E8M0
    return cast(-kind.largest_finite if is_signed_float else kind.lowest, dtype)


def max_value(dtype: TypeLike) -> Value:
    """The largest finite value of a type."""
    kind = as_dtype(dtype)
    return cast(kind.largest_finite if kind.is_float else kind.highest, dtype)


def infinity(dtype: TypeLike) -> Value:
    """Positive infinity."""
    if not as_dtype(dtype).is_float or as_dtype(dtype).bits <= 8:
        raise error(f"{dtype} has no infinity to convert to", "use T.max_value")
    return cast(math.inf, dtype)


def _vector_type(element: DType, lanes: int) -> DType:
    if element.lanes > 1 or lanes not in LANE_COUNTS:
        counts = ", ".join(map(str, LANE_COUNTS))
        raise error(f"a vector is made of {counts} scalars, not {lanes} of {element}")
    return element.with_lanes(lanes)


def vector(*lanes: Any) -> Value:
    """A vector of the given scalars, in their common type."""
    operands = [values.operand(lane) for lane in lanes]
    dtype = _vector_type(promotion.common_type(operands), len(lanes))
    return computed(Call(ops.MAKE_VECTOR, tuple(promotion.unify(operands)), dtype))


def Broadcast(value: Any, lanes: int) -> Value:
    """A vector with the same value in every lane."""
    element = promotion.common_type([values.operand(value)])
    return cast(value, str(_vector_type(element, values.as_constant(lanes, "a lane count"))))


def Shuffle(vectors: Any, indices: Any) -> Value:
    """The lanes at `indices` of the vectors laid end to end: a scalar for one index."""
    lanes: list[Value] = []
    for item in map(values.as_expr, as_sequence(vectors)):
        is_vector = isinstance(item.type, DType) and item.type.lanes > 1
        lanes += map(computed, promotion.lanes_of(item) if is_vector else [item])
    chosen = [values.as_constant(index, "a lane") for index in as_sequence(indices)]
    if not all(0 <= index < len(lanes) for index in chosen):
        raise error(f"the lanes are numbered from 0 to {len(lanes) - 1}, not {chosen}")
    return lanes[chosen[0]] if len(chosen) == 1 else vector(*(lanes[index] for index in chosen))


def thread_return() -> None:
    """End this thread, even from inside a helper."""
    builder = require_device("T.thread_return")
    builder.emit(Jump("return", builder.span))


def static_assert(condition: Any, message: str = "") -> None:
    """Stop parsing with an error unless a constant condition holds."""
    if not (condition.known("T.static_assert") if isinstance(condition, Value) else condition):
        raise error(f"static assertion failed: {message}" if message else "static assertion failed")


def hint(message: str = "", **attributes: Any) -> None:
    """A note for readers. It generates no code."""
    current()


def evaluate(value: Any) -> None:
    """TVM's way to write a call as a statement. The call has had its effect already."""
    current()


@over_aggregates
def ldexp(x: Any, exponent: Any) -> Value:
    """x times 2 raised to an integer power."""
    dtype = promote(promotion.common_type([values.operand(x)]), FLOAT32)
    power = values.as_integer(exponent, "the exponent")
    if power.type != INT32:
        power = values.convert(max(min(Value(power), _HUGE_EXPONENT), _least(power)), INT32)
    result = computed(Call(math_ops.LDEXP, (values.convert(x, dtype), power), dtype))
    return result.astype(x.dtype) if isinstance(x, Value) and x.dtype.type.is_float else result


def _least(power: Expr) -> int:
    return -_HUGE_EXPONENT if build.dtype_of(power).kind == "int" else 0


@over_aggregates
def nextafter(x: Any, toward: Any) -> Value:
    """The float32 or float64 that follows x in the direction of `toward`."""
    dtype = promotion.common_type([values.operand(x), values.operand(toward)])
    if dtype not in (FLOAT32, FLOAT64):
        raise error(f"T.nextafter takes float32 or float64, not {dtype}")
    args = (values.convert(x, dtype), values.convert(toward, dtype))
    return computed(Call(math_ops.NEXTAFTER, args, dtype))
