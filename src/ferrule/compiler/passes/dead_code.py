"""Removes variables that nothing reads, and the statements that this leaves empty."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import visit
from ferrule.ir.nodes import Allocate, Block, Body, For, Function, If, Jump, Label, Let, Stmt, Var


def remove_dead_code(function: Function) -> Function:
    # Going backwards, every use of a variable or label is met before its declaration.
    used: set[Var | Label] = set()

    def survivors(body: Body) -> Iterator[Stmt]:
        for original in reversed(body):
            stmt = visit.map_bodies(original, clean)
            if isinstance(stmt, Let | Allocate) and stmt.var not in used:
                continue
            if isinstance(stmt, If | For) and not any(visit.bodies(stmt)):
                continue
            if isinstance(stmt, Block) and stmt.label not in used:
                yield from reversed(stmt.body)
                continue
            if isinstance(stmt, Jump) and isinstance(stmt.to, Label):
                used.add(stmt.to)
            parts = visit.subexpressions(*visit.expressions(stmt))
            used.update([part for part in parts if type(part) is Var])
            yield stmt

    def clean(body: Body) -> Body:
        return tuple(survivors(body))[::-1]

    return replace(function, body=clean(function.body))
