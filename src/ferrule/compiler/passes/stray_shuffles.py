"""Follows what a shuffle reads from outside its mask, which is undefined, to where it is used.

Reading it is no fault: in a reduction by `shuffle_down`, the upper lanes add such values to sums
that nothing stores. So each variable and local array that one can reach gets a mark, which is 0 or
names the shuffle and the lane.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce

from ferrule.errors import Span
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import (
    Allocate,
    Assign,
    Body,
    Buffer,
    Call,
    Const,
    Effect,
    Expr,
    For,
    If,
    Jump,
    Label,
    Launch,
    Let,
    Load,
    Place,
    Stmt,
    Var,
    While,
)
from ferrule.ir.types import INT32, Pointer

_ALL_LANES = 0xFFFFFFFF
_DEFINED = build.const(0, INT32)
_REQUIRE = Intrinsic("require_defined", "", "fr::check::require_defined(thread, $*)")
_MARK_SOURCE = {
    op: Intrinsic(
        f"mark_{op.name}",
        "",
        "$0 = fr::check::mark_source($0, $1, $2, "
        f"fr::source_lane<fr::Shuffle::{mode}>(thread.lane(), $3, $4))",
    )
    for mode, op in threads.SHUFFLES.items()
}


def follow_stray_shuffles(body: Body, site: Callable[[Span, str], Const]) -> Body:
    """`site` numbers a place in the source, with the name of what is there."""

    def change(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Launch) and any(map(_may_stray, visit.statements(stmt.body))):
            stmt = replace(stmt, body=_Marks(stmt.body, site).body(stmt.body, _DEFINED))
        yield stmt

    return visit.rewrite_statements(body, change)


def _may_stray(stmt: Stmt) -> bool:
    is_shuffle = isinstance(stmt, Effect) and stmt.op in _MARK_SOURCE
    return is_shuffle and build.known_int(visit.expressions(stmt)[1]) != _ALL_LANES


def _either(*marks: Expr) -> Expr:
    possible = [mark for mark in marks if mark != _DEFINED]
    return reduce(lambda a, b: build.binary(ops.MAXIMUM, a, b), possible) if possible else _DEFINED


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return (
        then if then == otherwise else build.call(ops.SELECT, (condition, then, otherwise), INT32)
    )


def _holder(place: Place) -> Var:
    return place if isinstance(place, Var) else place.buffer.data


def _only_computes(stmt: Effect) -> bool:
    return bool(stmt.outputs) and not (stmt.op.accesses or stmt.op.waits or stmt.op.user_source)


def _plain_arrays(body: Body) -> set[Var]:
    """The local arrays that are reached only element by element, and through no other pointer."""
    statements, origins = list(visit.statements(body)), analysis.Origins(body)
    arrays = {
        stmt.var
        for stmt in statements
        if isinstance(stmt, Allocate) and build.pointer_of(stmt.var).scope == "local"
    }
    for load in visit.all_expressions(body):
        if isinstance(load, Load):
            data = load.buffer.data
            if (
                data not in arrays
                or not load.type == load.buffer.dtype == build.pointer_of(data).pointee
            ):
                arrays -= {origin for origin in origins.of(data) if isinstance(origin, Var)}
    return arrays


class _Marks:
    def __init__(self, body: Body, site: Callable[[Span, str], Const]) -> None:
        self._site = site
        self._arrays = _plain_arrays(body)
        self._marks: dict[Var, Var] = {}
        count = -1
        while count != len(self._marks):
            count = len(self._marks)
            self._spread(body, False)

    def _spread(self, body: Body, is_steered: bool) -> None:
        """Give a mark to each thing that is computed from one which has a mark."""
        for stmt in body:
            inputs = stmt.args if isinstance(stmt, Effect) else visit.expressions(stmt)
            is_reached = any(x in self._marks for x in visit.subexpressions(*inputs))
            if is_steered or is_reached or _may_stray(stmt):
                for place in (stmt.var,) if isinstance(stmt, Let) else visit.written_places(stmt):
                    if self._can_mark(place) and (holder := _holder(place)) not in self._marks:
                        kind = INT32 if isinstance(place, Var) else Pointer(INT32, "local")
                        self._marks[holder] = Var(f"{holder.name}_mark", kind)
            for inner in visit.bodies(stmt):
                self._spread(inner, is_steered or (is_reached and isinstance(stmt, If)))

    def _can_mark(self, place: Place) -> bool:
        if isinstance(place, Var):
            return not isinstance(place.type, Pointer)
        return place.buffer.data in self._arrays

    def _mark_place(self, place: Place) -> Place | None:
        mark = self._marks.get(_holder(place))
        if mark is None or isinstance(place, Var):
            return mark if mark and mark.type == INT32 else None
        return Load(replace(place.buffer, data=mark, dtype=INT32), place.indices, INT32, place.span)

    def _of(self, expr: Expr) -> Expr:
        if isinstance(expr, Call) and expr.op is ops.SELECT:
            condition, then, otherwise = map(self._of, expr.args)
            return _either(condition, _select(expr.args[0], then, otherwise))
        if isinstance(expr, Call) and expr.op in (ops.AND, ops.OR):
            # A defined operand that settles the result makes the other one irrelevant.
            first, second = map(self._of, expr.args)
            a, b = expr.args if expr.op is ops.AND else map(build.negation, expr.args)
            is_defined = build.binary(ops.EQUAL, first, _DEFINED)
            return _select(is_defined, _select(a, second, _DEFINED), _select(b, first, second))
        own = self._mark_place(expr) if isinstance(expr, Var | Load) else None
        return _either(own or _DEFINED, *map(self._of, visit.operands(expr)))

    def _require(self, span: Span, *marks: Expr) -> Iterator[Stmt]:
        if (mark := _either(*marks)) != _DEFINED:
            yield Effect(_REQUIRE, (), (self._site(span, ""), mark), span)

    def _store(self, place: Place, mark: Expr, span: Span) -> Iterator[Stmt]:
        if isinstance(place, Load):
            yield from self._require(span, *map(self._of, place.indices))
        if target := self._mark_place(place):
            yield Assign(target, mark, span)
        else:
            yield from self._require(span, mark)

    def body(self, body: Body, steering: Expr) -> Body:
        """`steering` is the mark of the conditions that lead here."""
        return tuple(new for stmt in body for new in self._statement(stmt, steering))

    def _statement(self, stmt: Stmt, steering: Expr) -> Iterator[Stmt]:
        span = stmt.span
        match stmt:
            case Let(var, value) if var in self._marks:
                yield Let(self._marks[var], self._of(value) if value else _DEFINED, span)
                yield stmt
            case Assign(place, value):
                yield from self._store(place, _either(self._of(value), steering), span)
                yield stmt
            case Allocate(var, count) if var in self._marks:
                yield stmt
                yield from _cleared_array(self._marks[var], count, span)
            case Effect():
                yield from self._effect(stmt, steering)
            case If(condition) if self._of(condition) != _DEFINED and self._is_contained(stmt):
                yield from self._steered(stmt, steering)
            case _:
                used = list(self._require(span, *map(self._of, visit.expressions(stmt))))
                yield from used
                changed = visit.map_bodies(stmt, lambda inner: self.body(inner, steering))
                yield (
                    replace(changed, body=(*changed.body, *used))
                    if isinstance(changed, While)
                    else changed
                )

    def _is_contained(self, branch: If) -> bool:
        """Whether all that it can do is to choose between values."""
        return not any(
            (isinstance(stmt, Effect) and not _only_computes(stmt))
            or (isinstance(stmt, Jump) and not isinstance(stmt.to, Label))
            for stmt in visit.statements((branch,))
        )

    def _steered(self, branch: If, steering: Expr) -> Iterator[Stmt]:
        """What either side would write is undefined, whichever is taken."""
        span, mark = branch.span, Var("steering", INT32)
        yield Let(mark, _either(self._of(branch.condition), steering), span)
        outer = set(analysis.free_variables((branch,)))
        written = (x for stmt in visit.statements((branch,)) for x in visit.written_places(stmt))
        for place in dict.fromkeys(written):
            is_fixed = isinstance(place, Var) or all(isinstance(i, Const) for i in place.indices)
            if is_fixed and _holder(place) in outer and (target := self._mark_place(place)):
                yield Assign(target, _either(target, mark), span)
        yield visit.map_bodies(branch, lambda inner: self.body(inner, mark))

    def _effect(self, stmt: Effect, steering: Expr) -> Iterator[Stmt]:
        span, marks = stmt.span, [self._of(arg) for arg in stmt.args]
        result: Expr = _DEFINED
        if stmt.op in _MARK_SOURCE:
            mask, _, lane, width = stmt.args
            yield from self._require(span, marks[0])
            result = Var("received", INT32)
            yield Let(result, _DEFINED, span)
            if marks[1] != _DEFINED:  # A mark travels with its value.
                yield Effect(stmt.op, (result,), (mask, marks[1], lane, width), span)
            operands = (self._site(span, stmt.op.name), mask, lane, width)
            yield Effect(_MARK_SOURCE[stmt.op], (result,), operands, span)
            result = _either(result, marks[2])
        elif _only_computes(stmt):
            result = _either(*marks, steering)
        else:
            yield from self._require(span, *marks)
        for place in stmt.outputs:
            yield from self._store(place, result, span)
        yield stmt


def _cleared_array(marks: Var, count: Expr, span: Span) -> Iterator[Stmt]:
    yield Allocate(marks, count, INT32.bytes, span)
    index, one = Var("index", count.type), build.const(1, build.dtype_of(count))
    element = Load(Buffer(marks.name, marks, INT32, (count,), (one,)), (index,), INT32, span)
    start = build.const(0, build.dtype_of(count))
    yield For(index, start, count, one, None, (Assign(element, _DEFINED, span),), span)
