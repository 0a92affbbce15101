"""Lets other threads run, on the CPU, inside loops that may be waiting for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import build, visit
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Effect, Function, Launch, Load, Stmt, While


def yield_in_spin_waits(function: Function) -> Function:
    def in_kernel(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, While) and _may_be_waiting(stmt):
            stmt = replace(stmt, body=(Effect(threads.YIELD, (), (), stmt.span), *stmt.body))
        yield stmt

    def in_host(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Launch):
            stmt = replace(stmt, body=visit.rewrite_statements(stmt.body, in_kernel))
        yield stmt

    return replace(function, body=visit.rewrite_statements(function.body, in_host))


def _may_be_waiting(loop: While) -> bool:
    """Whether the loop uses an atomic or a fence, or reads a place that only others can change."""
    inner = list(visit.statements(loop.body))
    if any(isinstance(s, Effect) and (s.op.accesses or s.op is threads.FENCE) for s in inner):
        return True
    changing = {place for stmt in inner for place in visit.written_places(stmt)}
    changing.update(var for stmt in inner if (var := getattr(stmt, "var", None)))
    return any(
        isinstance(expr, Load)
        and build.pointer_of(expr.buffer.data).scope != "local"
        and changing.isdisjoint(visit.subexpressions(expr))
        for expr in visit.all_expressions((loop,))
    )
