"""Walking and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import is_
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
_SIMPLE = frozenset((Let, Assign, Effect))  # Most statements are these, which have no body.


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


def subexpressions(*roots: Expr) -> list[Expr]:
    """The expressions and all that they contain, parents first."""
    found = [*roots]
    for expr in found:
        # The compiler's hottest loop, so the common kinds do not go through `operands`.
        if type(expr) is Call:
            found += expr.args
        elif type(expr) is not Var and type(expr) is not Const:
            found += operands(expr)
    return found


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """A statement's own expressions, without those of the statements in it."""
    match stmt:
        case Let():
            return () if stmt.value is None else (stmt.value,)
        case Assign():
            return (stmt.place, stmt.value)
        case Effect():
            return stmt.outputs + stmt.args
        case Allocate():
            return (stmt.count,)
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
    if type(stmt) in _SIMPLE:
        return ()
    if isinstance(stmt, If):
        return (stmt.then, stmt.otherwise)
    return (stmt.body,) if isinstance(stmt, _WITH_A_BODY) else ()


def statements(body: Iterable[Stmt]) -> list[Stmt]:
    """Every statement in program order, nested ones included."""
    found = []
    for stmt in body:
        found.append(stmt)
        if type(stmt) not in _SIMPLE:
            for inner in bodies(stmt):
                found += statements(inner)
    return found


def all_expressions(body: Iterable[Stmt]) -> list[Expr]:
    return subexpressions(*[expr for stmt in statements(body) for expr in expressions(stmt)])


def written_places(stmt: Stmt) -> tuple[Place, ...]:
    if isinstance(stmt, Assign):
        return (stmt.place,)
    return stmt.outputs if isinstance(stmt, Effect) else ()


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild an expression from its changed operands. A buffer keeps its pointer."""
    if isinstance(expr, Call):
        args = tuple(map(change, expr.args))
        return expr if all(map(is_, args, expr.args)) else build.call(expr.op, args, expr.type)
    if isinstance(expr, Load):
        return Load(expr.buffer, tuple(map(change, expr.indices)), expr.type, expr.span)
    if isinstance(expr, Address):
        return Address(expr.buffer, tuple(map(change, expr.indices)), expr.type)
    return expr


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to every part of an expression, operands first."""
    if type(expr) is Var or type(expr) is Const:
        return change(expr)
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
        case If():
            return If(change(stmt.condition), stmt.then, stmt.otherwise, stmt.span)
        case While():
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
    if type(stmt) in _SIMPLE:
        return stmt
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.then), change(stmt.otherwise), stmt.span)
    if isinstance(stmt, _WITH_A_BODY):
        return replace(stmt, body=change(stmt.body))
    return stmt


def rewrite_statements(body: Body, change: Callable[[Stmt], Iterable[Stmt]]) -> Body:
    """Replace every statement by any number of others, innermost first."""
    found: list[Stmt] = []
    inner = partial(rewrite_statements, change=change)
    for stmt in body:
        found += change(map_bodies(stmt, inner))
    return tuple(found)


def rewrite_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Apply `change` to every part of every expression, operands first."""
    return rewrite_statements(
        body, lambda stmt: (map_expressions(stmt, lambda expr: rewrite(expr, change)),)
    )
