"""Finds, as a formula, how much workspace some host code takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import (
    Allocate,
    Assign,
    Block,
    Body,
    Call,
    Const,
    Effect,
    Expr,
    Fail,
    For,
    If,
    Jump,
    Label,
    Let,
    Stmt,
    Text,
    Var,
    While,
)
from ferrule.ir.types import INT64, MAX_ELEMENTS, MAX_RANK, SCALARS, TYPE_CODES, DType
from ferrule.lang.core import targets
from ferrule.lang.tuning import configurations, on_demand
from ferrule.plugins.rules.formulas import Op, Term, constant, negated, remainder, term, unknown

ALIGNMENT = 256
_MOST_TURNS = 16
_MOST_PART_TURNS = 4096  # In all, of the loops over parts that are followed turn by turn.
_ZERO, _ONE = constant(0), constant(1)


def _of(op: Op) -> Callable[..., Term]:
    return lambda *operands: term(op, *operands)


_OPERATIONS: dict[Intrinsic, Callable[..., Term]] = {
    ops.ADD: _of(Op.SUM),
    ops.SUB: _of(Op.SUBTRACT),
    ops.MUL: _of(Op.PRODUCT),
    ops.NEGATE: lambda a: term(Op.SUBTRACT, _ZERO, a),
    ops.FLOORDIV: _of(Op.FLOOR_DIVIDE),
    ops.CEILDIV: _of(Op.CEIL_DIVIDE),
    ops.FLOORMOD: lambda a, b: term(
        Op.MAX, term(Op.MIN, b, _ZERO), term(Op.MIN, remainder(a, b), term(Op.MAX, b, _ZERO))
    ),
    ops.MINIMUM: _of(Op.MIN),
    ops.MAXIMUM: _of(Op.MAX),
    ops.ABSOLUTE: lambda a: term(Op.MAX, a, term(Op.SUBTRACT, _ZERO, a)),
    ops.LESS: _of(Op.LESS),
    ops.GREATER: lambda a, b: term(Op.LESS, b, a),
    ops.LESS_EQUAL: lambda a, b: negated(term(Op.LESS, b, a)),
    ops.GREATER_EQUAL: lambda a, b: negated(term(Op.LESS, a, b)),
    ops.EQUAL: _of(Op.EQUAL),
    ops.NOT_EQUAL: lambda a, b: negated(term(Op.EQUAL, a, b)),
    ops.AND: _of(Op.MIN),
    ops.OR: _of(Op.MAX),
    ops.NOT: negated,
    ops.SELECT: _of(Op.SELECT),
    ops.SLICE_BOUND: lambda bound, extent: term(
        Op.SELECT,
        term(Op.LESS, bound, _ZERO),
        term(Op.MAX, term(Op.SUM, bound, extent), _ZERO),
        term(Op.MIN, bound, extent),
    ),
    host.CHECKED_EXTENT: lambda a: a,
    host.MULTIPROCESSORS: lambda: (
        constant(targets.EMULATED_MULTIPROCESSORS)
        if targets.emulates_a_gpu()
        else term(Op.MULTIPROCESSORS)
    ),
    host.PART_COUNT: lambda: term(Op.PART_COUNT),
}


class HostFormulas:
    """Follows host code symbolically. Each statement counts under the condition that it is reached.

    `prepared_shapes` holds the extents of the slots that prepare steps fill.
    """

    def __init__(self, body: Body, prepared_shapes: dict[int, list[Term]]) -> None:
        self._prepared_shapes = prepared_shapes
        self._values: dict[Var, Term] = {}
        self._declared_if: dict[Var, Term] = {}
        self._reached = _ONE
        self._exits: dict[Label, Term] = {}
        self._used = self._peak = _ZERO
        self._turns_left = _MOST_PART_TURNS
        self.result_shapes: list[list[Term]] = []
        self.surveyed_launches: list[tuple[Term, ...]] = []
        self.deferred_launches: dict[int, Term] = {}  # By its bit, whether each is reached.
        self._follow(body)
        self.workspace_bytes = term(Op.MAX, self._peak, self._used)

    def _follow(self, body: Body) -> None:
        for stmt in body:
            if isinstance(stmt, Fail):
                return  # The call is over, and its workspace no longer matters.
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let(var, value) if value is not None:
                self._values[var], self._declared_if[var] = self._term(value), self._reached
            case Assign(Var() as var, value) if self._declared_if.get(var) is self._reached:
                self._values[var] = self._term(value)
            case Assign(Var() as var, value):
                new = self._term(value)
                self._values[var] = term(Op.SELECT, self._reached, new, self._values.get(var, new))
            case Allocate(var, count) if build.pointer_of(var).scope == "global":
                size = term(
                    Op.PRODUCT, self._term(count), constant(build.pointer_of(var).pointee.bytes)
                )
                chunks = term(Op.CEIL_DIVIDE, term(Op.MAX, size, _ZERO), constant(ALIGNMENT))
                taken = term(
                    Op.SELECT, self._reached, term(Op.PRODUCT, chunks, constant(ALIGNMENT)), _ZERO
                )
                self._used = term(Op.SUM, self._used, taken)
            case Effect(op=host.KEEP_RESULT | host.KEEP_NUMBER):
                self.result_shapes.append([self._term(extent) for extent in stmt.args[2:]])
            case Effect(op=configurations.SURVEYED_LAUNCH):
                self.surveyed_launches.append(tuple(map(self._term, stmt.args)))
            case Effect(op=on_demand.DEFERRED_LAUNCH, args=(Const(value=int(bit)),)):
                earlier = self.deferred_launches.get(bit, _ZERO)
                self.deferred_launches[bit] = _either(self._reached, earlier)
            case Effect():
                self._forget((stmt,))
            case If():
                self._branch(stmt)
            case For() if turns := _few_turns(stmt):
                for index in turns:
                    self._values[stmt.var] = constant(index)
                    self._follow(stmt.body)
            case For() if most := self._turns_over_parts(stmt):
                self._each_turn(stmt, most)
            case For() | While():
                self._loop(stmt)
            case Block(label, body):
                before = self._reached
                self._follow(body)
                self._reached = _either(self._reached, self._exits.pop(label, _ZERO))
                if all(jump.to is label for jump in _jumps(body)):
                    self._reached = before
            case Jump(to) if to not in ("break", "continue"):
                if isinstance(to, Label):
                    self._exits[to] = _either(self._reached, self._exits.get(to, _ZERO))
                self._reached = _ZERO

    def _branch(self, stmt: If) -> None:
        before, condition, used = self._reached, self._term(stmt.condition), self._used
        ends = []
        for side, body in ((condition, stmt.then), (negated(condition), stmt.otherwise)):
            self._reached, self._used = _both(before, side), used
            self._follow(body)
            ends.append((self._reached, self._used))
        self._reached = _either(ends[0][0], ends[1][0]) if _jumps((stmt,)) else before
        self._used = term(Op.SELECT, condition, ends[0][1], ends[1][1])

    def _turns_over_parts(self, loop: For) -> int:
        """The most that a loop has, if only the number of parts decides that. Otherwise 0."""
        bounds = [self._term(bound) for bound in (loop.start, loop.stop, loop.step)]
        if not bounds[2].value or all(bound.value is not None for bound in bounds):
            return 0
        most = 0
        for count in range(1, host.MAX_TENSORS + 1):
            start, stop, step = (_with_part_count(bound, count).value for bound in bounds)
            if start is None or stop is None or step is None:
                return 0
            most = max(most, -((start - stop) // step))
        return most if most <= min(host.MAX_TENSORS, self._turns_left) else 0

    def _each_turn(self, loop: For, turns: int) -> None:
        """Keeps a sum over the parts exact, where `_loop` would forget it."""
        self._turns_left -= turns
        start, step, used = self._term(loop.start), self._term(loop.step), self._used
        end, after = Label("loop"), Label("turn")
        body = Block(after, _jumping_to(loop.body, {"break": end, "continue": after}), loop.span)
        comparison = ops.LESS if (step.value or 0) > 0 else ops.GREATER
        guarded = If(build.binary(comparison, loop.var, loop.stop), (body,), (), loop.span)
        for turn in range(turns):
            self._values[loop.var] = term(Op.SUM, start, term(Op.PRODUCT, step, constant(turn)))
            self._branch(guarded)
            self._peak, self._used = term(Op.MAX, self._peak, self._used), used
        self._reached = _either(self._reached, self._exits.pop(end, _ZERO))

    def _loop(self, loop: For | While) -> None:
        before, used = self._reached, self._used
        if isinstance(loop, For):
            self._values[loop.var] = term(
                Op.SELECT, unknown(0, 1), self._term(loop.start), self._term(loop.stop)
            )
        self._forget(loop.body)
        # Any turn may be the one that runs, or none.
        self._reached = _both(before, unknown(0, 1))
        self._follow(loop.body)
        self._forget(loop.body)
        self._peak = term(Op.MAX, self._peak, self._used)
        self._reached = _both(before, unknown(0, 1)) if _jumps(loop.body) else before
        self._used = used

    def _forget(self, body: Body) -> None:
        for var in analysis.mutated_variables(body):
            self._values[var] = _anything(var)

    def _term(self, expr: Expr) -> Term:
        if isinstance(expr, Var):
            return self._values.get(expr) or _anything(expr)
        if isinstance(expr, Const) and _is_integer(expr):
            return constant(int(expr.value))
        if not isinstance(expr, Call) or not _is_integer(expr):
            return _anything(expr)
        if expr.op.name.startswith("slot_"):
            return self._slot_query(expr)
        if not all(map(_is_integer, expr.args)):
            return _anything(expr)
        args = [self._term(arg) for arg in expr.args]
        is_bool = build.dtype_of(expr).is_bool
        op = (
            {ops.BIT_AND: ops.AND, ops.BIT_OR: ops.OR}.get(expr.op, expr.op) if is_bool else expr.op
        )
        if op is ops.CAST:
            return negated(negated(args[0])) if is_bool else args[0]
        if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and (by := args[1].value) in range(63):
            return term(
                Op.PRODUCT if op is ops.SHIFT_LEFT else Op.FLOOR_DIVIDE,
                args[0],
                constant(1 << (by or 0)),
            )
        if op is ops.BIT_AND and (mask := args[1].value) is not None:
            return _masked(args[0], mask)
        return _OPERATIONS[op](*args) if op in _OPERATIONS else _anything(expr)

    def _slot_query(self, call: Call) -> Term:
        if (slot := build.known_int(call.args[0])) is not None:
            return self._query_of(slot, call)
        # It is a part. A turn that no call reaches may name one beyond the last.
        chosen, last = self._term(call.args[0]), host.MAX_TENSORS - 1
        if chosen.value is not None:
            return self._query_of(max(0, min(chosen.value, last)), call)
        answer = self._query_of(last, call)
        for slot in range(last):
            is_that = term(Op.EQUAL, chosen, constant(slot))
            answer = term(Op.SELECT, is_that, self._query_of(slot, call), answer)
        return answer

    def _query_of(self, slot: int, call: Call) -> Term:
        rest = call.args[1:]
        if isinstance(text := rest[0] if rest else None, Text):
            return term(Op.EQUALS_TEXT, slot, (text.value,))
        args = [self._term(arg) for arg in rest]
        if slot in self._prepared_shapes:
            if call.op is host.SLOT_ELEMENT:
                return _anything(call)
            return _query_known_shape(
                call.op, self._prepared_shapes[slot], [arg.value for arg in args]
            )
        match call.op:
            case host.SLOT_EXTENT:
                return term(Op.EXTENT, slot, args[0], 1)
            case host.SLOT_PRODUCT:
                return term(Op.EXTENT_PRODUCT, slot, *args)
            case host.SLOT_RANK:
                return term(Op.RANK, slot)
            case host.SLOT_TYPE:
                return term(Op.TYPE, slot)
            case host.SLOT_BYTES:
                count = term(Op.EXTENT_PRODUCT, slot, _ZERO, constant(MAX_RANK))
                return term(Op.PRODUCT, count, _element_bytes(term(Op.TYPE, slot)))
            case host.SLOT_ELEMENT:
                return term(Op.FIELD, slot, args[0])
        return _anything(call)


def _few_turns(loop: For) -> range:
    """Those of a short loop that only computes, which can be followed exactly. Otherwise none."""
    start, stop, step = map(build.known_int, (loop.start, loop.stop, loop.step))
    only_computes = all(isinstance(stmt, Let | Assign) for stmt in loop.body)
    if start is None or stop is None or not step or not only_computes:
        return range(0)
    turns = range(start, stop, step)
    return range(0) if turns[_MOST_TURNS:] else turns


@cache
def _with_part_count(value: Term, count: int) -> Term:
    if value.op is Op.PART_COUNT:
        return constant(count)
    if value.known_from != "fields":
        return value
    parts = (_with_part_count(x, count) if isinstance(x, Term) else x for x in value.operands)
    return term(value.op, *parts)


def _jumping_to(body: Body, labels: dict[object, Label]) -> Body:
    """A loop's body, with these labels in place of its own `break` and `continue`."""

    def changed(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Jump) and stmt.to in labels:
            return Jump(labels[stmt.to], stmt.span)
        if isinstance(stmt, If | Block):
            return visit.map_bodies(stmt, lambda inner: _jumping_to(inner, labels))
        return stmt

    return tuple(map(changed, body))


def _masked(value: Term, mask: int) -> Term:
    """`value & mask`, which is exact where it rounds down to a power of two."""
    if mask >= 0:
        return unknown(0, mask)
    rounded = term(Op.PRODUCT, term(Op.FLOOR_DIVIDE, value, constant(-mask)), constant(-mask))
    return rounded if (-mask).bit_count() == 1 else term(Op.SUBTRACT, value, unknown(0, ~mask))


def _element_bytes(type_code: Term) -> Term:
    size = _ZERO
    for name, code in TYPE_CODES.items():
        is_that = term(Op.EQUAL, type_code, constant(code))
        size = term(Op.SELECT, is_that, constant(SCALARS[name].bytes), size)
    return size


def _query_known_shape(op: Intrinsic, shape: list[Term], axes: list[int | None]) -> Term:
    if op is host.SLOT_EXTENT and axes[0] is not None:
        return shape[axes[0]] if -len(shape) <= axes[0] < len(shape) else _ONE
    if op is not host.SLOT_PRODUCT or None in axes:
        return unknown(0, MAX_ELEMENTS)
    total = _ONE
    for extent in shape[axes[0] : axes[1]]:
        total = term(Op.PRODUCT, total, extent)
    return total


def _jumps(body: Body) -> list[Jump]:
    """The host code's jumps that leave `body`, other than out of a loop or after a failure."""
    found: list[Jump] = []
    for stmt in body:
        if isinstance(stmt, Fail):
            break
        if isinstance(stmt, Jump) and stmt.to not in ("break", "continue"):
            found.append(stmt)
        elif isinstance(stmt, If | For | While | Block):
            label = stmt.label if isinstance(stmt, Block) else None
            found += [
                jump
                for inner in visit.bodies(stmt)
                for jump in _jumps(inner)
                if jump.to is not label
            ]
    return found


def _both(a: Term, b: Term) -> Term:
    return term(Op.SELECT, a, b, _ZERO)


def _either(a: Term, b: Term) -> Term:
    return a if b is _ZERO else term(Op.SELECT, a, _ONE, b)


def _is_integer(expr: Expr) -> bool:
    return isinstance(expr.type, DType) and expr.type.lanes == 1 and not expr.type.is_float


def _anything(expr: Expr) -> Term:
    dtype = expr.type
    if not isinstance(dtype, DType) or not _is_integer(expr):
        return _ZERO
    # The range of an int32 is no useful bound: it would silently ask for gigabytes.
    return unknown(dtype.lowest, dtype.highest if dtype.bits < 32 else INT64.highest)
