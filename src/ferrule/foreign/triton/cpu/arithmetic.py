"""What TTIR's element-wise operations do to one element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from ferrule.foreign.triton.cpu.ttir import Operation, refusal
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic, op_of
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import BOOL, FLOAT64, INT8, UINT64, DType, integer_type
from ferrule.lang.core.context import current

Function: TypeAlias = Callable[..., Expr]

_HIGH_PRODUCT = Intrinsic("umul64hi", "", "uint64_t((unsigned __int128)($0) * ($1) >> 64)")
_ORDERS = (ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL)
_TOWARD_ZERO = "0"


def same(op: Intrinsic, *args: Expr) -> Expr:
    """An operation whose result has the type of its operands."""
    return build.call(op, args, args[0].type)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return build.call(ops.SELECT, (condition, if_true, if_false), if_true.type)


def like(number: float, model: Expr) -> Expr:
    return build.const(number, build.dtype_of(model))


def reinterpret(value: Expr, dtype: DType) -> Expr:
    return value if value.type == dtype else Call(ops.REINTERPRET, (value,), dtype)


def signed(value: Expr) -> Expr:
    """With a sign, the one bit of an `i1` is worth -1."""
    return same(ops.NEGATE, build.cast(value, INT8)) if value.type == BOOL else value


def unsigned(value: Expr) -> Expr:
    return build.cast(value, integer_type(build.dtype_of(value).bits, signed=False))


def wrapped(value: Expr, dtype: DType) -> Expr:
    """The low bits of an integer."""
    if dtype == BOOL and value.type != BOOL:
        value = same(ops.BIT_AND, value, like(1, value))
    return build.cast(value, dtype)


def _integers(op: Intrinsic, view: Function, *args: Expr) -> Expr:
    return wrapped(same(op, *map(view, args)), build.dtype_of(args[0]))


def high_product(view: Function, a: Expr, b: Expr) -> Expr:
    """The upper half of the full product of two integers, seen as `signed` or `unsigned`."""
    dtype = build.dtype_of(a)
    if dtype.bits < 64:
        wide = integer_type(64, signed=view is signed)
        product = same(ops.MUL, build.cast(view(a), wide), build.cast(view(b), wide))
        return build.cast(same(ops.SHIFT_RIGHT, product, build.const(dtype.bits, wide)), dtype)
    high = build.cast(Call(_HIGH_PRODUCT, (unsigned(a), unsigned(b)), UINT64), dtype)
    for x, y in ((a, b), (b, a)) if view is signed else ():
        high = same(ops.SUB, high, select(build.binary(ops.LESS, x, like(0, x)), y, like(0, x)))
    return high


def _either_is_nan(a: Expr, b: Expr) -> Expr:
    return same(ops.BIT_OR, build.binary(ops.NOT_EQUAL, a, a), build.binary(ops.NOT_EQUAL, b, b))


def _keeping_nan(op: Intrinsic, a: Expr, b: Expr) -> Expr:
    return select(_either_is_nan(a, b), same(ops.ADD, a, b), same(op, a, b))


def _compare_integers(predicate: int, a: Expr, b: Expr) -> Expr:
    view = signed if 2 <= predicate < 6 else unsigned
    op = (ops.EQUAL, ops.NOT_EQUAL, *_ORDERS, *_ORDERS)[predicate]
    return build.binary(op, view(a), view(b))


def _compare_floats(predicate: int, a: Expr, b: Expr) -> Expr:
    """Predicates 0 to 7 are false for NaN. Each of the others is the negation of one of those."""
    if predicate >= 8:
        return build.negation(_compare_floats((6, 5, 4, 3, 2, 1, 7, 0)[predicate - 8], a, b))
    if predicate == 0:
        return build.FALSE
    if predicate == 6:
        return same(ops.BIT_OR, build.binary(ops.LESS, a, b), build.binary(ops.GREATER, a, b))
    if predicate == 7:
        return build.negation(_either_is_nan(a, b))
    return build.binary((ops.EQUAL, *_ORDERS[2:], *_ORDERS[:2])[predicate - 1], a, b)


def _narrowed_toward_zero(dtype: DType, value: Expr) -> Expr:
    nearest = current().share(build.cast(value, dtype))
    sizes = (same(ops.ABSOLUTE, build.cast(x, FLOAT64)) for x in (nearest, value))
    bits = integer_type(dtype.bits, signed=False)
    excess = build.cast(build.binary(ops.GREATER, *sizes), bits)
    return reinterpret(same(ops.SUB, reinterpret(nearest, bits), excess), dtype)


def _clamp(extreme: Function, value: Expr, low: Expr, high: Expr) -> Expr:
    return extreme(ops.MINIMUM, current().share(extreme(ops.MAXIMUM, value, low)), high)


def _divide_elements(divide: Function, a: Expr, b: Expr) -> Expr:
    """Masked elements often divide by zero, harmlessly, so the checker must not see that."""
    return divide(a, select(build.cast(b, BOOL), b, like(1, b)))


_INTEGER_DIVISIONS: dict[str, Function] = {
    "arith.divsi": partial(_integers, ops.TRUNCDIV, signed),
    "arith.divui": partial(_integers, ops.TRUNCDIV, unsigned),
    "arith.remsi": partial(_integers, ops.TRUNCMOD, signed),
    "arith.remui": partial(_integers, ops.TRUNCMOD, unsigned),
}
_MATH = (math.exp, math.exp2, math.log, math.log2, math.sqrt, math.rsqrt, math.erf, math.sin)
_MORE_MATH = (math.cos, math.tanh, math.floor, math.ceil, math.fma)
_PLAIN: dict[str, Function] = {
    **_INTEGER_DIVISIONS,
    "arith.addi": partial(_integers, ops.ADD, signed),
    "arith.subi": partial(_integers, ops.SUB, signed),
    "arith.muli": partial(_integers, ops.MUL, signed),
    "arith.shli": partial(_integers, ops.SHIFT_LEFT, signed),
    "arith.shrsi": partial(_integers, ops.SHIFT_RIGHT, signed),
    "arith.shrui": partial(_integers, ops.SHIFT_RIGHT, unsigned),
    "arith.minsi": partial(_integers, ops.MINIMUM, signed),
    "arith.minui": partial(_integers, ops.MINIMUM, unsigned),
    "arith.maxsi": partial(_integers, ops.MAXIMUM, signed),
    "arith.maxui": partial(_integers, ops.MAXIMUM, unsigned),
    "math.absi": partial(_integers, ops.ABSOLUTE, signed),
    "tt.mulhiui": partial(high_product, unsigned),
    "arith.andi": partial(same, ops.BIT_AND),
    "arith.ori": partial(same, ops.BIT_OR),
    "arith.xori": partial(same, ops.BIT_XOR),
    "arith.addf": partial(same, ops.ADD),
    "arith.subf": partial(same, ops.SUB),
    "arith.mulf": partial(same, ops.MUL),
    "arith.divf": partial(same, ops.DIVIDE),
    "arith.remf": partial(same, op_of(math.fmod)),
    "arith.negf": partial(same, ops.NEGATE),
    "arith.minnumf": partial(same, ops.MINIMUM),
    "arith.maxnumf": partial(same, ops.MAXIMUM),
    "arith.minimumf": partial(_keeping_nan, ops.MINIMUM),
    "arith.maximumf": partial(_keeping_nan, ops.MAXIMUM),
    "arith.select": select,
    "math.absf": partial(same, ops.ABSOLUTE),
    "tt.approx_divf": partial(same, ops.DIVIDE),
    "tt.precise_divf": partial(same, ops.DIVIDE),
    "tt.precise_sqrt": partial(same, op_of(math.sqrt)),
    **{f"math.{op_of(x).name}": partial(same, op_of(x)) for x in (*_MATH, *_MORE_MATH)},
}


def is_cheap(operation: Operation) -> bool:
    is_integer = not any(x.type.dtype.is_float for x in (*operation.operands, *operation.results))
    return is_integer and operation.name not in _INTEGER_DIVISIONS


def function_of(operation: Operation) -> Function | None:
    """None if the operation is not one of these."""
    if len(operation.results) != 1:
        return None
    name, (shape, dtype, _) = operation.name, operation.results[0].type
    match name:
        case "arith.cmpi":
            return partial(_compare_integers, operation.integer("predicate"))
        case "arith.cmpf":
            return partial(_compare_floats, operation.integer("predicate"))
        case "tt.clampf":
            return partial(_clamp, _keeping_nan if operation.integer("propagateNan") else same)
        case "tt.fp_to_fp" if operation.attributes.get("rounding") == _TOWARD_ZERO:
            return partial(_narrowed_toward_zero, dtype)
        case "arith.extf" | "arith.truncf" | "tt.fp_to_fp" | "arith.fptosi":
            return lambda x: build.cast(x, dtype)
        case "arith.fptoui":
            return lambda x: wrapped(build.cast(x, integer_type(dtype.bits, signed=False)), dtype)
        case "arith.extsi" | "arith.sitofp":
            return lambda x: build.cast(signed(x), dtype)
        case "arith.extui" | "arith.uitofp":
            return lambda x: build.cast(unsigned(x), dtype)
        case "arith.trunci":
            return lambda x: wrapped(x, dtype)
        case "tt.bitcast" | "arith.bitcast":
            return lambda x: reinterpret(x, dtype)
        case _ if shape and name in _INTEGER_DIVISIONS:
            return partial(_divide_elements, _PLAIN[name])
    return _PLAIN.get(name)


def constant(operation: Operation) -> Expr:
    """The value of every element of an `arith.constant`."""
    text = operation.attributes["value"].removeprefix("dense<").removesuffix(">")
    dtype = operation.results[0].type.dtype
    if text.startswith(("[", '"')):
        raise refusal(operation.span, "a constant tensor whose elements differ")
    if text in ("true", "false"):
        return build.const(text == "true", dtype)
    if text.startswith("0x"):
        bits = build.const(int(text, 16), integer_type(dtype.bits, signed=False))
        return reinterpret(bits, dtype)
    return build.const(float(text) if dtype.is_float else int(text), dtype)
