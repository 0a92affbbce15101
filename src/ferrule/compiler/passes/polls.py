"""On the CPU, lets a host stop a loop that may never end, as Python does at Ctrl-C.

A poll keeps a loop from being vectorised, so two sorts go without. One has few turns. The other is
an innermost loop that steps through memory, which ends before the memory does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import build, visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import (
    Address,
    Body,
    Call,
    Effect,
    Expr,
    For,
    Function,
    Launch,
    Let,
    Load,
    Stmt,
    While,
)

# The operand is the number of statements that one turn is taken to run.
_IN_KERNEL = Intrinsic("poll", "", "thread.poll($0)", where="device")
_IN_HOST = Intrinsic("poll", "", "if (frame.must_stop()) return", where="host")
_MOST_UNPOLLED = 1 << 16  # Statements, which is also the guess for a loop of unknown length.
_STEPPING = (ops.ADD, ops.SUB, ops.MUL, ops.NEGATE, ops.SHIFT_LEFT, ops.CAST)


def poll_in_long_loops(function: Function) -> Function:
    return replace(function, body=_with_polls(function.body, _IN_HOST))


def _with_polls(body: Body, poll: Intrinsic) -> Body:
    def change(stmt: Stmt) -> Stmt:
        inner_poll = _IN_KERNEL if isinstance(stmt, Launch) else poll
        changed = visit.map_bodies(stmt, lambda inner: _with_polls(inner, inner_poll))
        if not _may_be_long(stmt):
            return changed
        assert isinstance(changed, For | While)
        is_innermost = not any(map(_may_be_long, visit.statements(changed.body)))
        if is_innermost and isinstance(changed, For) and _steps_through_memory(changed):
            return changed
        work = min(_work(changed.body), _MOST_UNPOLLED) if is_innermost else _MOST_UNPOLLED
        first = Effect(poll, (), (build.integer(work + 1),), stmt.span)
        return replace(changed, body=(first, *changed.body))

    return tuple(map(change, body))


def _may_be_long(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return _turns(stmt) is None or _work((stmt,)) > _MOST_UNPOLLED
    return isinstance(stmt, While)


def _turns(loop: For) -> int | None:
    start, stop, step = map(build.known_int, (loop.start, loop.stop, loop.step))
    if start is None or stop is None or not step:
        return None
    return max(-((start - stop) // step), 0)


def _work(body: Body) -> int:
    """The statements that it runs, if each loop of unknown length has one turn."""
    total = 0
    for stmt in body:
        turns = _turns(stmt) if isinstance(stmt, For) else None
        total += 1 + sum(map(_work, visit.bodies(stmt))) * (1 if turns is None else turns)
    return total


def _steps_through_memory(loop: For) -> bool:
    stepping: set[Expr] = {loop.var}

    def terms(expr: Expr) -> Iterator[Expr]:
        if isinstance(expr, Call) and expr.op in _STEPPING:
            for operand in expr.args:
                yield from terms(operand)
        elif not isinstance(expr, Call | Load | Address):
            yield expr

    for stmt in visit.statements(loop.body):
        if isinstance(stmt, Let) and stmt.value and not stepping.isdisjoint(terms(stmt.value)):
            stepping.add(stmt.var)
    return any(
        not stepping.isdisjoint(terms(index))
        for expr in visit.all_expressions(loop.body)
        if isinstance(expr, Load | Address)
        for index in expr.indices
    )
