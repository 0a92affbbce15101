"""Picks, for each operation, C++ that has the language's meaning.

That is the plain operator where the ranges of the operands prove it, and a helper elsewhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ferrule.compiler.ranges import Ranges, fits, is_scalar_integer
from ferrule.ir import build, visit
from ferrule.ir.intrinsic import Bounds, Promoted
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import (
    Body,
    Call,
    Const,
    Expr,
    For,
    Function,
    If,
    Launch,
    Let,
    Stmt,
    Var,
)
from ferrule.ir.types import FLOAT32, DType, integer_type

_WRAPPING = {op: ops.helper(op.name) for op in (ops.ADD, ops.SUB, ops.MUL, ops.NEGATE)}
_TRIP_COUNT = ops.helper("trip_count")
_QUOTIENTS = {
    ops.FLOORDIV: ops.C_DIVIDE,
    ops.TRUNCDIV: ops.C_DIVIDE,
    ops.FLOORMOD: ops.C_REMAINDER,
    ops.TRUNCMOD: ops.C_REMAINDER,
}


def lower_arithmetic(function: Function) -> Function:
    return replace(function, body=_Lowering(function.body).body(function.body))


class _Lowering:
    def __init__(self, body: Body) -> None:
        self._ranges = Ranges(body)

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Let) and stmt.value is not None:
            value, bounds = self._expr(stmt.value)
            self._ranges.define(stmt.var, bounds)
            yield Let(stmt.var, value, stmt.span)
            return
        lowered = visit.map_expressions(stmt, lambda expr: self._expr(expr)[0])
        if isinstance(stmt, Launch):
            self._ranges.enter_launch(stmt)
        elif isinstance(stmt, For) and isinstance(lowered, For):
            self._ranges.enter_loop(stmt)
            yield from self._loop(
                replace(lowered, body=self.body(stmt.body)), self._steps_safely(stmt)
            )
            return
        elif isinstance(stmt, If) and isinstance(lowered, If):
            with self._ranges.assuming(stmt.condition):
                then = self.body(stmt.then)
            yield replace(lowered, then=then, otherwise=self.body(stmt.otherwise))
            return
        yield visit.map_bodies(lowered, self.body)

    def _steps_safely(self, loop: For) -> bool:
        """Whether the step has one known value, and taking it past `stop` cannot overflow."""
        step, stop = build.known_int(loop.step), self._ranges.of(loop.stop)
        assert stop
        if not step:
            return False
        beyond = stop[1] + step - 1 if step > 0 else stop[0] + step + 1
        return fits((beyond, beyond), build.dtype_of(loop.var))

    def _loop(self, loop: For, steps_safely: bool) -> Iterator[Stmt]:
        def fixed(role: str, value: Expr) -> Expr:
            if isinstance(value, Const | Var) and value not in self._ranges.mutated:
                return value
            lets.append(Let(Var(f"{loop.var.name}_{role}", value.type), value, loop.span))
            return lets[-1].var

        lets: list[Let] = []
        if steps_safely:
            loop = replace(loop, stop=fixed("stop", loop.stop))
        else:
            # Counting the turns cannot overflow, and lets the C++ compiler unroll.
            dtype = build.dtype_of(loop.var)
            start, step = fixed("start", loop.start), fixed("step", loop.step)
            turn = Var(f"{loop.var.name}_turn", integer_type(max(dtype.bits, 32), signed=False))
            turns = fixed("turns", Call(_TRIP_COUNT, (start, loop.stop, step), turn.type))
            travelled = Call(_WRAPPING[ops.MUL], (Call(ops.C_CAST, (turn,), dtype), step), dtype)
            index = Let(loop.var, Call(_WRAPPING[ops.ADD], (start, travelled), dtype), loop.span)
            zero, one = (build.const(n, build.dtype_of(turn)) for n in (0, 1))
            loop = For(turn, zero, turns, one, loop.unroll, (index, *loop.body), loop.span)
        yield from lets
        yield loop

    def _offset(self, index: Expr) -> Expr:
        return self._expr(index, is_offset=True)[0]

    def _expr(self, expr: Expr, *, is_offset: bool = False) -> tuple[Expr, Bounds | None]:
        if type(expr) is not Call:
            lowered = visit.map_operands(expr, self._offset)
            return lowered, self._ranges.given(expr, ())
        is_offset = is_offset and expr.op in (ops.ADD, ops.SUB, ops.MUL)
        pairs = [self._expr(arg, is_offset=is_offset) for arg in expr.args]
        args, operands = tuple(arg for arg, _ in pairs), [bounds for _, bounds in pairs]
        call = Call(expr.op, args, expr.type)
        bounds = self._ranges.given(expr, operands)
        if _has_narrow_float_operands(call):
            return _in_float32(call), bounds
        if call.op is ops.CAST and _is_plain_conversion(call):
            return Call(ops.C_CAST, args, call.type), bounds
        if bounds is None or not args or not is_scalar_integer(args[0].type):
            return _keeping_sign_of_zero(call), bounds
        # An offset within its buffer fits by the choice of its type.
        cannot_wrap = is_offset or fits(self._ranges.exact(expr, operands), build.dtype_of(expr))
        return _integer_operation(call, operands, cannot_wrap), bounds


def _has_narrow_float_operands(call: Call) -> bool:
    return isinstance(call.op.rule, Promoted) and build.dtype_of(call.args[0]).is_narrow_float


def _in_float32(call: Call) -> Expr:
    result = build.dtype_of(call)
    wide = FLOAT32.with_lanes(build.dtype_of(call.args[0]).lanes)
    args = tuple(build.cast(arg, wide) for arg in call.args)
    return build.cast(
        _keeping_sign_of_zero(Call(call.op, args, wide if result.is_float else result)), result
    )


def _keeping_sign_of_zero(call: Call) -> Call:
    """GCC turns `0.0f - float(i)` into a negation, which gives -0, unless a call hides the 0."""
    if call.op not in (ops.ADD, ops.SUB) or not build.dtype_of(call).is_float:
        return call
    zero = build.const(0, build.dtype_of(call).element)
    may_fold = all(isinstance(arg, Call) or arg == zero for arg in call.args)
    tempting = (ops.C_CAST, ops.SELECT, ops.NEGATE)
    is_tempted = any(isinstance(arg, Call) and arg.op in tempting for arg in call.args)
    return replace(call, op=_WRAPPING[call.op]) if may_fold and is_tempted else call


def _is_plain_conversion(call: Call) -> bool:
    source, result = build.dtype_of(call.args[0]), build.dtype_of(call)
    if result.lanes > 1 or source.is_narrow_float or result.is_narrow_float:
        return False
    return not (source.is_float and result.is_integer)


def _integer_operation(call: Call, operands: Sequence[Bounds | None], cannot_wrap: bool) -> Expr:
    dtype = build.dtype_of(call)
    if dtype.bits < 32:
        if call.op in _WRAPPING:
            return replace(call, op=_WRAPPING[call.op])
        # C++ computes these in int.
        is_widened = call.op in (ops.BIT_AND, ops.BIT_OR, ops.BIT_XOR, ops.INVERT)
        return Call(ops.C_CAST, (call,), dtype) if is_widened else call
    if call.op in _WRAPPING:
        return call if cannot_wrap or dtype.kind == "uint" else replace(call, op=_WRAPPING[call.op])
    if len(operands) != 2 or operands[0] is None or operands[1] is None:
        return call
    return _division_or_shift(call, dtype, operands[0], operands[1], cannot_wrap)


def _division_or_shift(
    call: Call, dtype: DType, left: Bounds, right: Bounds, cannot_wrap: bool
) -> Expr:
    value, divisor = call.args[0], right[0]
    if call.op in (ops.FLOORDIV, ops.FLOORMOD) and right[1] == divisor > 0 == divisor & divisor - 1:
        if call.op is ops.FLOORMOD:
            return Call(ops.BIT_AND, (value, build.const(divisor - 1, dtype)), dtype)
        return Call(ops.C_SHIFT_RIGHT, (value, build.const(divisor.bit_length() - 1, dtype)), dtype)
    if call.op in _QUOTIENTS and left[0] >= 0 and right[0] > 0:
        return replace(call, op=_QUOTIENTS[call.op])
    is_short_shift = right[0] >= 0 and right[1] < dtype.bits
    if call.op is ops.SHIFT_RIGHT and is_short_shift:
        return replace(call, op=ops.C_SHIFT_RIGHT)
    stays_in_range = dtype.kind == "uint" or (cannot_wrap and left[0] >= 0)
    if call.op is ops.SHIFT_LEFT and is_short_shift and stays_in_range:
        return replace(call, op=ops.C_SHIFT_LEFT)
    return call
