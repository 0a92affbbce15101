"""Constructors for expressions, which fold constants as they go."""

from __future__ import annotations

from functools import lru_cache, reduce

from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Const, Expr, Text, Var
from ferrule.ir.types import BOOL, INT8, INT32, INT64, DType, Number, Pointer, Type, promote

TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
_RIGHT_IDENTITY = {
    **dict.fromkeys((ops.ADD, ops.SUB, ops.BIT_OR, ops.SHIFT_LEFT, ops.SHIFT_RIGHT, ops.OR), 0),
    **dict.fromkeys((ops.MUL, ops.FLOORDIV, ops.CEILDIV, ops.AND), 1),
}
_COMMUTATIVE = (ops.ADD, ops.MUL, ops.BIT_OR, ops.AND, ops.OR)
_ABSORBING = {ops.MUL: 0, ops.AND: 0, ops.OR: 1}


def dtype_of(expr: Expr) -> DType:
    """The type of an expression that is known not to be a pointer."""
    assert isinstance(expr.type, DType), f"expected a number, found {expr.type}"
    return expr.type


def pointer_of(expr: Expr) -> Pointer:
    """The type of an expression that is known to be a pointer."""
    assert isinstance(expr.type, Pointer), f"expected a pointer, found {expr.type}"
    return expr.type


def const(value: Number, dtype: DType) -> Const:
    return Const(dtype.convert(value), dtype)


@lru_cache(maxsize=4096, typed=True)
def integer(value: int) -> Const:
    """An int32 constant, or an int64 one when the value needs it."""
    return const(value, INT32 if INT32.lowest <= value <= INT32.highest else INT64)


def text(value: str) -> Text:
    return Text(value, Pointer(INT8, "global"))


def known_int(expr: Expr) -> int | None:
    return int(expr.value) if isinstance(expr, Const) and not expr.type.is_float else None


def call(op: Intrinsic, args: tuple[Expr, ...], result: Type) -> Expr:
    """Apply `op`, or give something simpler with the same value."""
    if op is ops.CAST:
        assert isinstance(result, DType)
        return cast(args[0], result)
    if op is ops.SELECT and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if op is ops.LANE and isinstance(vector := args[0], Call):
        lane = known_int(args[1])
        if vector.op is ops.BROADCAST:
            return vector.args[0]
        if vector.op is ops.MAKE_VECTOR and lane is not None:
            return vector.args[lane % len(vector.args)]
    # Floats wait for run time, because Python rounds differently from the device.
    if not isinstance(result, DType) or result.is_float or result.lanes > 1:
        return Call(op, args, result)
    known = [known_int(arg) for arg in args]
    if op.reference is not None and None not in known:
        needs_width = "_width" in (getattr(op.reference, "__kwdefaults__", None) or ())
        width = {"_width": dtype_of(args[0]).bits} if needs_width else {}
        return const(op.reference(*known, **width), result)
    if op in _RIGHT_IDENTITY:
        for index in (1, 0) if op in _COMMUTATIVE else (1,):
            if known[index] == _RIGHT_IDENTITY[op]:
                return args[1 - index]
            if op in _ABSORBING and known[index] == _ABSORBING[op]:
                return args[index]
    return Call(op, args, result)


def cast(expr: Expr, dtype: DType) -> Expr:
    """Convert each lane. A scalar that becomes a vector is repeated."""
    if expr.type == dtype:
        return expr
    if dtype_of(expr).lanes != dtype.lanes:
        return Call(ops.BROADCAST, (cast(expr, dtype.element),), dtype)
    if isinstance(expr, Const):
        return const(expr.value, dtype)
    return Call(ops.CAST, (expr,), dtype)


def binary(op: Intrinsic, left: Expr, right: Expr) -> Expr:
    """Apply an operator to two scalars in their common type."""
    common = promote(dtype_of(left), dtype_of(right))
    result = BOOL if op.rule is ops.COMPARABLE else common
    return call(op, (cast(left, common), cast(right, common)), result)


def negation(condition: Expr) -> Expr:
    if isinstance(condition, Call) and condition.op is ops.NOT:
        return condition.args[0]
    return call(ops.NOT, (condition,), BOOL)


def product(factors: tuple[Expr, ...]) -> Expr:
    """A product of extents: in int32 when all are constants and it fits, else in int64."""
    total = reduce(lambda a, b: binary(ops.MUL, a, cast(b, INT64)), factors, _one())
    if len(factors) == 1 and isinstance(factors[0], Var):
        return factors[0]
    return integer(int(total.value)) if isinstance(total, Const) else total


def widened(index: Expr) -> Expr:
    """Redo the sums and products of an index in 64 bits, for an axis that may need them."""
    if isinstance(index, Call) and index.type == INT32 and index.op in (ops.ADD, ops.SUB, ops.MUL):
        return call(index.op, tuple(map(widened, index.args)), INT64)
    return cast(index, INT64)


def _one() -> Expr:
    return const(1, INT64)


def dense_strides(shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
