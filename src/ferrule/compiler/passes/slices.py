"""Spells out the bounds of slices. One that cannot be negative needs no test of its sign."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cache

from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host, threads
from ferrule.ir.nodes import Assign, Body, Call, Const, Effect, Expr, For, Function, Let, Var
from ferrule.ir.types import INT64, integer_type

_COUNTS = (
    *threads.BLOCK_INDEX,
    *threads.THREAD_INDEX,
    *(host.SLOT_EXTENT, host.SLOT_PRODUCT, host.SLOT_RANK, host.CHECKED_EXTENT),
    *(host.MULTIPROCESSORS, ops.ABSOLUTE, ops.SLICE_BOUND),
)
# These give no negative result if none of their operands is negative, or if one is not.
_NEED_ALL = (
    *(ops.ADD, ops.MUL, ops.FLOORDIV, ops.CEILDIV, ops.TRUNCDIV, ops.TRUNCMOD),
    *(ops.MINIMUM, ops.BIT_OR, ops.BIT_XOR),
)
_NEED_ONE = (ops.MAXIMUM, ops.BIT_AND)


def lower_slices(function: Function) -> Function:
    signs = cache(lambda: _Signs(function.body))

    def lower(expr: Expr) -> Expr:
        if not isinstance(expr, Call) or expr.op not in (ops.SLICE_START, ops.SLICE_BOUND):
            return expr
        dtype, (bound, extent) = build.dtype_of(expr), expr.args
        is_from_start = build.dtype_of(bound).kind == "uint" or signs().is_natural(bound)
        if is_from_start and expr.op is ops.SLICE_START:
            return bound
        bound = build.widened(bound) if dtype == INT64 else build.cast(bound, dtype)
        extent, zero = build.cast(extent, dtype), build.const(0, dtype)
        if is_from_start:
            # Compared without signs, a bound that has overflowed is still past the end.
            unsigned = integer_type(dtype.bits, signed=False)
            least = build.binary(ops.MINIMUM, *(build.cast(x, unsigned) for x in (bound, extent)))
            return build.cast(least, dtype)
        from_end = build.binary(ops.MAXIMUM, build.binary(ops.ADD, bound, extent), zero)
        arms = (from_end, build.binary(ops.MINIMUM, bound, extent))
        return build.call(ops.SELECT, (build.binary(ops.LESS, bound, zero), *arms), dtype)

    used = {expr.op for expr in visit.all_expressions(function.body) if type(expr) is Call}
    if not used & {ops.SLICE_START, ops.SLICE_BOUND}:
        return function
    return replace(function, body=visit.rewrite_expressions(function.body, lower))


class _Signs:
    """Finds the integers that are never negative. Like offsets, they are taken not to overflow."""

    def __init__(self, body: Body) -> None:
        sources: defaultdict[Var, list[Expr]] = defaultdict(list)
        unknown = analysis.exposed_variables(body)
        for stmt in visit.statements(body):
            match stmt:
                case Let(var, value) | Assign(Var() as var, value) if value is not None:
                    sources[var].append(value)
                case For():
                    sources[stmt.var] += (stmt.start, stmt.step)
                case Effect(outputs=(Var() as var,)) if stmt.op in threads.SHUFFLES.values():
                    sources[var].append(stmt.args[1])
                case Effect():
                    unknown.update(place for place in stmt.outputs if isinstance(place, Var))
        # A variable may feed itself, so each is believed until one of its values says otherwise.
        self._natural = sources.keys() - unknown
        count = -1
        while count != len(self._natural):
            count = len(self._natural)
            for var, values in sources.items():
                if var in self._natural and not all(map(self.is_natural, values)):
                    self._natural.remove(var)

    def is_natural(self, expr: Expr) -> bool:
        if isinstance(expr, Const):
            return expr.value >= 0
        if not isinstance(expr, Call):
            return isinstance(expr, Var) and expr in self._natural
        if expr.op is ops.CAST:
            source, result = build.dtype_of(expr.args[0]), build.dtype_of(expr)
            if source.is_float or result.is_float:
                return False
            if source.kind != "int" and source.highest <= result.highest:
                return True
            return result.bits >= 32 and self.is_natural(expr.args[0])
        if expr.op in _COUNTS:
            return True
        if expr.op in _NEED_ONE:
            return any(map(self.is_natural, expr.args))
        deciding = {
            ops.SELECT: expr.args[1:],
            ops.FLOORMOD: expr.args[1:],
            ops.SHIFT_RIGHT: expr.args[:1],
        }.get(expr.op, expr.args if expr.op in _NEED_ALL else ())
        return bool(deciding) and all(map(self.is_natural, deciding))
