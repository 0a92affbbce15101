"""The types in which operations are done, and how operands get there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic, Promoted
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Const, Expr, Var
from ferrule.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    Number,
    Pointer,
    integer_type,
    promote,
)
from ferrule.lang.core.context import active, current, error
from ferrule.lang.core.literals import Literal, is_untyped

# An expression, or a Python number that has no type yet.
Operand = Expr | Number


def fits(number: int, dtype: DType) -> bool:
    return dtype.lowest <= number <= dtype.highest


def natural_type(value: Operand) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FLOAT32
    if isinstance(value, int):
        for dtype in (INT32, INT64, UINT64):
            if fits(value, dtype):
                return dtype
        raise error(f"{value} does not fit in 64 bits")
    if isinstance(value.type, Pointer):
        raise error(
            f"expected a number, found {value.type}",
            'take another address with buffer.ptr_to([i]), or use T.reinterpret("uint64", p)',
        )
    return value.type


def to_type(value: Operand, dtype: DType) -> Expr:
    if isinstance(value, int | float):
        if dtype == FLOAT32:
            return Literal(dtype.convert(value), dtype, FLOAT64.convert(value))
        return build.cast(build.const(value, dtype.element), dtype)
    if natural_type(value).lanes not in (1, dtype.lanes):
        raise error(f"expected {dtype}, found {value.type}", "the numbers of lanes must agree")
    if dtype.element == FLOAT64 and (builder := active.get()):
        if isinstance(value, Literal):
            return to_type(value.exact, dtype)
        builder.widens_untyped |= is_untyped(value, builder.untyped)
    return build.cast(value, dtype)


def common_type(operands: Sequence[Operand]) -> DType:
    """The type in which values meet. A literal adapts to the others."""
    types = [natural_type(x) for x in operands if not isinstance(x, int | float)]
    lanes = max((dtype.lanes for dtype in types), default=1)
    common = reduce(promote, types, BOOL)
    for literal in operands:
        if isinstance(literal, float):
            common = promote(common, FLOAT32)
        elif type(literal) is int and not common.is_float:
            is_held = common.bits >= 32 and fits(literal, common)
            common = common if is_held else promote(common, natural_type(literal))
    return common.with_lanes(lanes)


def _comparison_type(operands: Sequence[Operand]) -> DType:
    """A type that holds both sides exactly, where there is one."""
    types = {natural_type(x).element for x in operands if not isinstance(x, int | float)}
    common = common_type(operands)
    if len(types) == 1 and (only := min(types, key=str)).is_float:
        literals = (abs(x) for x in operands if isinstance(x, int | float))
        common = common if max(literals, default=0) > only.largest_finite else only
        if common.is_narrow_float and any(type(x) is int for x in operands):
            common = FLOAT32
    elif common.is_float and types != {common.element}:
        is_wide = any(t.is_integer and t.bits > 16 for t in types)
        common = FLOAT64 if is_wide else promote(common, FLOAT32)
    elif common.kind == "uint" and any(map(may_be_negative, operands)):
        common = integer_type(min(2 * common.bits, 64), signed=common.bits < 64)
    return common.with_lanes(common_type(operands).lanes)


def may_be_negative(value: Operand) -> bool:
    if isinstance(value, Const):
        return value.value < 0
    return value < 0 if isinstance(value, int | float) else natural_type(value).kind == "int"


_SYMBOLS = {ops.FLOORDIV: "//", ops.FLOORMOD: "%", ops.SHIFT_LEFT: "<<", ops.SHIFT_RIGHT: ">>"}
_HINTS = {
    ops.DIVIDE: "use // to divide integers, or convert one side with T.float32()",
    ops.FLOORDIV: "for floats, use T.floor(a / b)",
    ops.FLOORMOD: "for floats, use T.fmod(a, b)",
    ops.INVERT: "`not` negates a bool",
}


def operand_type(op: Intrinsic, rule: Promoted, operands: Sequence[Operand]) -> DType:
    if rule is ops.COMPARABLE:
        return _comparison_type(operands)
    common = common_type(operands)
    if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and common.is_integer:
        # The type of the count never decides whether the sign is shifted in.
        left = operands[0]
        if not isinstance(left, int | float) and natural_type(left).bits == common.bits:
            common = natural_type(left).with_lanes(common.lanes)
    if common.kind == "uint" and op is not ops.BIT_AND:
        for literal in operands:
            if isinstance(literal, int) and literal < 0:
                raise error(f"{literal} is not a {common}", "convert the other side to int64")
    if common.kind in rule.kinds:
        return common
    if rule.otherwise is not None:
        return rule.otherwise.with_lanes(common.lanes)
    if common.is_bool and "int" in rule.kinds and op is not ops.INVERT:
        return INT32.with_lanes(common.lanes)
    symbol = _SYMBOLS.get(op) or (op.cpu.replace("$0", "").replace("$1", "").strip())
    name = symbol if op.precedence or op in _SYMBOLS else op.name
    wanted = "floats" if "float" in rule.kinds else "integers"
    raise error(f"`{name}` takes {wanted}, not {common}", _HINTS.get(op, "convert it first"))


def lanewise(op: Intrinsic, args: tuple[Expr, ...], result: DType) -> Expr:
    """Apply an operation to whole vectors if it can take them, and else to each lane."""
    if result.lanes == 1 or op.vector is not None:
        return build.call(op, args, result)
    lanes = zip(*(lanes_of(arg) for arg in args), strict=True)
    return Call(ops.MAKE_VECTOR, tuple(build.call(op, x, result.element) for x in lanes), result)


def lanes_of(vector: Expr) -> list[Expr]:
    dtype = build.dtype_of(vector)
    if isinstance(vector, Call) and vector.op is ops.BROADCAST:
        return [current().share(vector.args[0])] * dtype.lanes
    if not isinstance(vector, Var) and getattr(vector, "op", None) is not ops.MAKE_VECTOR:
        vector = current().share(vector)
    indices = map(build.integer, range(dtype.lanes))
    return [build.call(ops.LANE, (vector, index), dtype.element) for index in indices]


def unify(operands: Sequence[Operand]) -> list[Expr]:
    """Alternatives for one value, converted to one type."""
    exprs = [x for x in operands if not isinstance(x, int | float)]
    if any(isinstance(x.type, Pointer) for x in exprs):
        if len(exprs) != len(operands) or len({x.type for x in exprs}) > 1:
            raise error("pointers to choose from must have the same type and kind of memory")
        return exprs
    common = common_type(operands)
    if common.kind == "uint" and any(isinstance(x, int) and x < 0 for x in operands):
        raise error(f"one choice is {common} and another is negative", "convert both to one type")
    return [to_type(x, common) for x in operands]
