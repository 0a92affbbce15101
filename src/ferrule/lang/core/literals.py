"""Float literals, which keep their precision on the way through variables.

A number that is made of literals alone is computed in float32. Where it then meets a float64, it is
computed again in float64, from the literals as they were written.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsic import Promoted
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Assign, Body, Call, Const, Effect, Expr, Let, Stmt, Var, node
from ferrule.ir.types import FLOAT32, FLOAT64


@node(eq=False)
class Literal(Const):
    """A float32 constant that nobody asked to have rounded."""

    exact: float


def is_untyped(expr: Expr, variables: Collection[Var]) -> bool:
    """Whether a float32 is made only of literals and of those variables."""
    if expr.type != FLOAT32:
        return False
    if not isinstance(expr, Call):
        return isinstance(expr, Literal) or expr in variables
    if expr.op is ops.SELECT:
        return all(is_untyped(arm, variables) for arm in expr.args[1:])
    return isinstance(expr.op.rule, Promoted) and all(is_untyped(x, variables) for x in expr.args)


def restore_precision(body: Body, variables: set[Var]) -> Body:
    """`variables` began as literals. Each that needs one gets a float64 twin."""
    return _Restoration(body, variables).run(body)


class _Restoration:
    def __init__(self, body: Body, variables: set[Var]) -> None:
        variables = variables - analysis.exposed_variables(body)
        self._values: defaultdict[Var, list[Expr]] = defaultdict(list)
        for stmt in visit.statements(body):
            match stmt:
                case Let(var, value) | Assign(Var() as var, value) if value is not None:
                    self._values[var].append(value)
                case Effect():
                    variables.difference_update(stmt.outputs)
        # Those that only ever hold literals, and those that a twin could differ from.
        self._pure, self._inexact = set(variables), set[Var]()
        while mixed := self._with_a_value(self._pure, lambda x: not is_untyped(x, self._pure)):
            self._pure -= mixed
        while more := self._with_a_value(variables - self._inexact, self._is_inexact):
            self._inexact |= more
        self._twins: dict[Var, Var] = {}

    def _with_a_value(self, variables: set[Var], test: Callable[[Expr], bool]) -> set[Var]:
        return {var for var in variables if any(map(test, self._values[var]))}

    def _is_inexact(self, expr: Expr) -> bool:
        if isinstance(expr, Literal):
            return expr.exact != expr.value
        if not isinstance(expr, Call):
            return expr in self._inexact
        if expr.op is ops.SELECT:
            return any(map(self._is_inexact, expr.args[1:]))
        return is_untyped(expr, self._pure)

    def _exact(self, expr: Expr) -> Expr:
        if isinstance(expr, Literal):
            return Const(expr.exact, FLOAT64)
        if isinstance(expr, Const) or not self._is_inexact(expr):
            return build.cast(expr, FLOAT64)
        if isinstance(expr, Var):
            return self._twins.setdefault(expr, Var(expr.name, FLOAT64))
        assert isinstance(expr, Call)
        kept = expr.args[: expr.op is ops.SELECT]
        return Call(expr.op, (*kept, *map(self._exact, expr.args[len(kept) :])), FLOAT64)

    def run(self, body: Body) -> Body:
        def widen(expr: Expr) -> Expr:
            is_cast = isinstance(expr, Call) and expr.op is ops.CAST and expr.type == FLOAT64
            source = visit.operands(expr)[0] if is_cast else expr
            return self._exact(source) if is_cast and source.type == FLOAT32 else expr

        def with_twin(stmt: Stmt) -> Iterator[Stmt]:
            if isinstance(stmt, Let) and stmt.var in self._twins:
                value = stmt.value and self._exact(stmt.value)
                yield replace(stmt, var=self._twins[stmt.var], value=value)
            elif isinstance(stmt, Assign) and isinstance(stmt.place, Var) and stmt.place in done:
                yield replace(stmt, place=self._twins[stmt.place], value=self._exact(stmt.value))
            yield stmt

        body, done = visit.rewrite_expressions(body, widen), set[Var]()
        # The values of a twin may need more twins.
        while pending := self._twins.keys() - done:
            done |= pending
            for value in (value for var in pending for value in self._values[var]):
                self._exact(value)
        return visit.rewrite_statements(body, with_twin)
