"""Replaces variables that only rename a constant or a variable, and settles known branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ferrule.ir import analysis, visit
from ferrule.ir.nodes import Address, Body, Const, Expr, Function, If, Jump, Let, Load, Stmt, Var


def propagate_copies(function: Function) -> Function:
    everything = visit.statements(function.body)
    writes = Counter(x for stmt in everything for x in visit.written_places(stmt) if type(x) is Var)
    exposed = analysis.exposed_variables(function.body)
    mutated = writes.keys() | exposed
    known: dict[Var, Const | Var] = {}

    def substitute(expr: Expr) -> Expr:
        if type(expr) is Var:
            return known.get(expr, expr)
        if isinstance(expr, (Load, Address)) and isinstance(
            data := known.get(expr.buffer.data), Var
        ):
            return replace(expr, buffer=replace(expr.buffer, data=data))
        return expr

    def statements(body: Body) -> Iterator[Stmt]:
        declared = {s.var for s in body if isinstance(s, Let) and s.value is None} - exposed
        for original in body:
            # Such a variable is how an instruction returns its result. From here on it is fixed.
            for place in visit.written_places(original):
                if isinstance(place, Var) and place in declared and writes[place] == 1:
                    mutated.discard(place)
            stmt = visit.map_expressions(original, lambda expr: visit.rewrite(expr, substitute))
            match stmt:
                case Let(var, Const() | Var() as value) if not {var, value} & mutated:
                    known[var] = value
                case If(Const(taken), then, otherwise):
                    yield from statements(then if taken else otherwise)
                case _:
                    yield visit.map_bodies(stmt, reachable)

    def reachable(body: Body) -> Body:
        kept = []
        for stmt in statements(body):
            kept.append(stmt)
            if isinstance(stmt, Jump):
                break
        return tuple(kept)

    return replace(function, body=reachable(function.body))
