"""Walking and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import assert_never

from ferrule.ir import build
from ferrule.ir.nodes import (
    Address,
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
    Launch,
    Let,
    Load,
    Place,
    Stmt,
    Text,
    Var,
    While,
)

_WITH_A_BODY = (For, While, Block, Launch)


def operands(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Const() | Var() | Text():
            return ()
        case Call():
            return expr.args
        case Load() | Address():
            return (expr.buffer.data, *expr.indices)
        case _:
            assert_never(expr)


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """The expressions and all that they contain, parents first."""
    pending = [*roots[::-1]]
    while pending:
        yield (expr := pending.pop())
        # The compiler's hottest loop, so the common kinds do not go through `operands`.
        if type(expr) is Call:
            pending += expr.args[::-1]
        elif type(expr) is not Var and type(expr) is not Const:
            pending += operands(expr)[::-1]


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """A statement's own expressions, without those of the statements in it."""
    match stmt:
        case Let():
            return () if stmt.value is None else (stmt.value,)
        case Assign():
            return (stmt.place, stmt.value)
        case Allocate():
            return (stmt.count,)
        case Effect():
            return (*stmt.outputs, *stmt.args)
        case Fail():
            return stmt.message
        case If() | While():
            return (stmt.condition,)
        case For():
            return (stmt.start, stmt.stop, stmt.step)
        case Launch():
            return (*stmt.grid, *stmt.block, stmt.dynamic_shared_bytes, stmt.cluster_size)
        case Block() | Jump():
            return ()
        case _:
            assert_never(stmt)


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    if isinstance(stmt, If):
        return (stmt.then, stmt.otherwise)
    return (stmt.body,) if isinstance(stmt, _WITH_A_BODY) else ()


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in program order, nested ones included."""
    pending = [*body][::-1]
    while pending:
        yield (stmt := pending.pop())
        for inner in bodies(stmt)[::-1]:
            pending += inner[::-1]


def all_expressions(body: Iterable[Stmt]) -> Iterator[Expr]:
    for stmt in statements(body):
        yield from subexpressions(*expressions(stmt))


def written_places(stmt: Stmt) -> tuple[Place, ...]:
    if isinstance(stmt, Assign):
        return (stmt.place,)
    return stmt.outputs if isinstance(stmt, Effect) else ()


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild an expression from its changed operands. A buffer keeps its pointer."""
    if isinstance(expr, Call):
        return build.call(expr.op, tuple(map(change, expr.args)), expr.type)
    if isinstance(expr, Load):
        return Load(expr.buffer, tuple(map(change, expr.indices)), expr.type, expr.span)
    if isinstance(expr, Address):
        return Address(expr.buffer, tuple(map(change, expr.indices)), expr.type)
    return expr


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to every part of an expression, operands first."""
    return change(map_operands(expr, lambda operand: rewrite(operand, change)))


def map_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Change a statement's own expressions. A variable that it writes is left alone."""

    def place(target: Place) -> Place:
        changed = target if isinstance(target, Var) else change(target)
        assert isinstance(changed, Var | Load)
        return changed

    match stmt:
        case Let():
            return stmt if stmt.value is None else Let(stmt.var, change(stmt.value), stmt.span)
        case Assign():
            return Assign(place(stmt.place), change(stmt.value), stmt.span)
        case Allocate():
            return replace(stmt, count=change(stmt.count))
        case Effect():
            outputs = tuple(map(place, stmt.outputs))
            return Effect(stmt.op, outputs, tuple(map(change, stmt.args)), stmt.span)
        case Fail():
            return replace(stmt, message=tuple(map(change, stmt.message)))
        case If() | While():
            return replace(stmt, condition=change(stmt.condition))
        case For():
            start, stop, step = map(change, expressions(stmt))
            return replace(stmt, start=start, stop=stop, step=step)
        case Launch():
            return replace(
                stmt,
                grid=tuple(map(change, stmt.grid)),
                block=tuple(map(change, stmt.block)),
                dynamic_shared_bytes=change(stmt.dynamic_shared_bytes),
                cluster_size=change(stmt.cluster_size),
            )
        case Block() | Jump():
            return stmt
        case _:
            assert_never(stmt)


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.then), change(stmt.otherwise), stmt.span)
    if isinstance(stmt, _WITH_A_BODY):
        return replace(stmt, body=change(stmt.body))
    return stmt


def rewrite_statements(body: Body, change: Callable[[Stmt], Iterable[Stmt]]) -> Body:
    """Replace every statement by any number of others, innermost first."""
    return tuple(
        new
        for stmt in body
        for new in change(map_bodies(stmt, lambda inner: rewrite_statements(inner, change)))
    )


def rewrite_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Apply `change` to every part of every expression, operands first."""
    return rewrite_statements(
        body, lambda stmt: (map_expressions(stmt, lambda expr: rewrite(expr, change)),)
    )
