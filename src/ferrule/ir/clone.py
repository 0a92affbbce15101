"""Copying code with new variables, so that it can be inlined more than once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ferrule.ir import analysis, visit
from ferrule.ir.nodes import (
    Address,
    Allocate,
    Assign,
    Block,
    Body,
    Buffer,
    Effect,
    Expr,
    For,
    Function,
    Jump,
    Label,
    Let,
    Load,
    Place,
    Stmt,
    TensorParam,
    Var,
)


class _Copier:
    def __init__(self, declared: set[Var | Label | None] | None = None) -> None:
        """With `declared`, only those variables and labels are made anew."""
        self._declared = declared
        self.replacements: Mapping[Var, Expr] = {}
        self._variables: dict[Var, Var] = {}
        self._buffers: dict[Buffer, Buffer] = {}
        self._labels: dict[Label, Label] = {}

    def variable(self, var: Var) -> Var:
        if self._declared is not None and var not in self._declared:
            return var
        return self._variables.setdefault(var, replace(var))

    def buffer(self, old: Buffer) -> Buffer:
        if old not in self._buffers:
            shape, strides = (tuple(map(self.expression, x)) for x in (old.shape, old.strides))
            fixed = tuple((self.expression(i), self.expression(n)) for i, n in old.fixed_axes)
            self._buffers[old] = Buffer(
                old.name, self.variable(old.data), old.dtype, shape, strides, fixed
            )
        return self._buffers[old]

    def expression(self, expr: Expr) -> Expr:
        if isinstance(expr, Var):
            return self.replacements.get(expr) or self.variable(expr)
        if isinstance(expr, Load | Address):
            expr = replace(expr, buffer=self.buffer(expr.buffer))
        return visit.map_operands(expr, self.expression)

    def _place(self, place: Place) -> Place:
        return self.variable(place) if isinstance(place, Var) else place

    def statement(self, stmt: Stmt) -> tuple[Stmt]:
        stmt = visit.map_expressions(stmt, self.expression)
        match stmt:
            case Let() | Allocate() | For():
                stmt = replace(stmt, var=self.variable(stmt.var))
            case Assign():
                stmt = replace(stmt, place=self._place(stmt.place))
            case Effect():
                stmt = replace(stmt, outputs=tuple(map(self._place, stmt.outputs)))
            case Block():
                stmt = replace(stmt, label=self._labels.setdefault(stmt.label, replace(stmt.label)))
            case Jump(to=Label() as label) if self._declared is None or label in self._declared:
                stmt = replace(stmt, to=self._labels.setdefault(label, replace(label)))
        return (stmt,)


def function(original: Function) -> Function:
    copier = _Copier()
    params = tuple(
        replace(param, buffer=copier.buffer(param.buffer))
        if isinstance(param, TensorParam)
        else copier.variable(param)
        for param in original.params
    )
    body = visit.rewrite_statements(original.body, copier.statement)
    return replace(original, params=params, body=body)


def fragment(
    body: Body, replacements: Mapping[Var, Expr], *results: Expr
) -> tuple[Body, list[Expr]]:
    """Statements, and expressions that follow them, with some of their free variables replaced."""
    inner = visit.statements(body)
    copier = _Copier({s.label if isinstance(s, Block) else analysis.declared(s) for s in inner})
    copier.replacements = replacements
    return visit.rewrite_statements(body, copier.statement), [*map(copier.expression, results)]
