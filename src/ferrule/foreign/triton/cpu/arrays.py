"""The local arrays that hold a program's tensors."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ferrule.ir import build, visit
from ferrule.ir.nodes import Allocate, Body, Expr, For, Load, Stmt, Var, While
from ferrule.ir.types import Type


def _last_uses(body: Body) -> dict[Var, int]:
    """For each array, the last statement that needs it, counting in program order."""
    last: dict[Var, int] = {}
    number = 0

    def scan(statements: Body) -> set[Var]:
        """Gives the arrays that the statements use and do not declare."""
        nonlocal number
        used, declared = set[Var](), set[Var]()
        for stmt in statements:
            parts = visit.subexpressions(*visit.expressions(stmt))
            own = {x.buffer.data for x in parts if isinstance(x, Load)}
            if isinstance(stmt, Allocate):
                declared.add(stmt.var)
                own.add(stmt.var)
            last.update(dict.fromkeys(own, number))
            number += 1
            inner = set[Var]().union(*map(scan, visit.bodies(stmt)))
            if isinstance(stmt, For | While):  # The next turn needs them again.
                last.update(dict.fromkeys(inner, number - 1))
            used |= own | inner
        return used - declared

    scan(body)
    return last


def share_arrays(body: Body) -> Body:
    """Lets tensors take turns in a few arrays, so that they stay in the cache."""
    last, shared = _last_uses(body), dict[Var, Allocate]()
    pools = defaultdict[tuple[Type, Expr], dict[Allocate, int]](dict)
    for number, stmt in enumerate(visit.statements(body)):
        # An array of vectors is meant for registers.
        is_plain = isinstance(stmt, Allocate) and build.pointer_of(stmt.var).pointee.lanes == 1
        if isinstance(stmt, Allocate) and is_plain and not stmt.is_checked:
            busy_until = pools[stmt.var.type, stmt.count]
            shared[stmt.var] = next((x for x, end in busy_until.items() if end < number), stmt)
            busy_until[shared[stmt.var]] = last[stmt.var]

    def redirect(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer.data in shared:
            return replace(expr, buffer=replace(expr.buffer, data=shared[expr.buffer.data].var))
        return expr

    def remove(stmt: Stmt) -> Body:
        return () if isinstance(stmt, Allocate) and stmt.var in shared else (stmt,)

    body = visit.rewrite_statements(visit.rewrite_expressions(body, redirect), remove)
    return (*dict.fromkeys(shared.values()), *body)
