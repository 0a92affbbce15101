"""The invariants of the IR. A failure here is a bug in Ferrule, never a user's mistake."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.ir import analysis, visit
from ferrule.ir.intrinsic import Promoted, Signature
from ferrule.ir.nodes import (
    Address,
    Assign,
    Block,
    Body,
    Call,
    Const,
    Effect,
    Expr,
    For,
    Function,
    If,
    Jump,
    Launch,
    Let,
    Load,
    Stmt,
    TensorParam,
    Var,
    While,
)
from ferrule.ir.types import BOOL, DType


class InvalidIRError(AssertionError):
    def __init__(self, stmt: Stmt, problem: str) -> None:
        super().__init__(f"invalid IR from {stmt.span}: {problem}")


def parameter_variables(function: Function) -> set[Var]:
    """The variables that a call defines: scalars, pointers and the extents in shapes."""
    found: set[Var] = set()
    for param in function.params:
        parts = (
            (param.buffer.data, *param.buffer.shape) if isinstance(param, TensorParam) else (param,)
        )
        found.update(part for part in parts if isinstance(part, Var))
    return found


def undeclared_uses(body: Body, visible: set[Var]) -> Iterator[tuple[Stmt, Var]]:
    """Each use of a variable outside the scope that declares it. `visible` changes meanwhile."""
    own = []
    for stmt in body:
        for expr in visit.subexpressions(*visit.expressions(stmt)):
            if type(expr) is Var:
                if expr not in visible:
                    yield stmt, expr
            elif type(expr) is Load or type(expr) is Address:
                for part in visit.subexpressions(*expr.buffer.strides):
                    if type(part) is Var and part not in visible:
                        yield stmt, part
        var = analysis.declared(stmt)
        if var and var not in visible:
            visible.add(var)
            own.append(var)
        for inner in visit.bodies(stmt):
            yield from undeclared_uses(inner, visible)
        if isinstance(stmt, For) and own[-1:] == [var]:
            visible.remove(own.pop())
    visible.difference_update(own)


def verify(function: Function) -> None:
    for stmt, var in undeclared_uses(function.body, parameter_variables(function)):
        raise InvalidIRError(stmt, f"{var.name} is not in scope")
    verify_types(function)


def verify_types(function: Function) -> None:
    """All the invariants but those of scopes."""
    _verify_body(function.body, "host", frozenset(("return",)))


def _verify_body(body: Body, side: str, exits: frozenset[object]) -> None:
    for stmt in body:
        problems = [*_statement_problems(stmt, side, exits)]
        for expr in visit.subexpressions(*visit.expressions(stmt)):
            if type(expr) is not Var and (type(expr) is not Const or expr.type.lanes > 1):
                problems += _expression_problems(expr, side)
        if problems:
            raise InvalidIRError(stmt, problems[0])
        for inner in visit.bodies(stmt):
            if isinstance(stmt, Launch):
                _verify_body(inner, "device", frozenset(("return",)))
            elif isinstance(stmt, Block):
                _verify_body(inner, side, exits | {stmt.label})
            else:
                loop = {"break", "continue"} if isinstance(stmt, For | While) else set()
                _verify_body(inner, side, exits | loop)


def _statement_problems(stmt: Stmt, side: str, exits: frozenset[object]) -> Iterator[str]:
    match stmt:
        case Let(value=value) if value is not None and value.type != stmt.var.type:
            yield f"{stmt.var.name} is {stmt.var.type} but starts as {value.type}"
        case Assign() if stmt.place.type != stmt.value.type:
            yield f"{stmt.value.type} is stored as {stmt.place.type}"
        case If() | While() if stmt.condition.type != BOOL:
            yield f"a condition is {stmt.condition.type}"
        case For() if any(bound.type != stmt.var.type for bound in visit.expressions(stmt)):
            yield "a loop's bounds differ in type from its variable"
        case Jump() if stmt.to not in exits:
            yield f"nothing to {stmt.to} from"
        case Launch() if side != "host" or len(stmt.grid) != 3 or len(stmt.block) != 3:
            yield "a launch is nested or lacks an axis"
        case Effect() if stmt.op.where not in ("anywhere", side):
            yield f"{stmt.op} is in {side} code"


def _expression_problems(expr: Expr, side: str) -> Iterator[str]:
    match expr:
        case Const() if expr.type.lanes > 1:
            yield "a constant is a vector"
        case Call() if expr.op.where not in ("anywhere", side):
            yield f"{expr.op} is in {side} code"
        case Call() if isinstance(expr.op.rule, Promoted) and len({a.type for a in expr.args}) > 1:
            yield f"the operands of {expr.op} differ in type"
        case Call() if isinstance(rule := expr.op.rule, Signature):
            if tuple(arg.type for arg in expr.args) != rule.operands:
                yield f"the operands of {expr.op} do not fit its signature"
        case Load() | Address():
            if len(expr.indices) != len(expr.buffer.strides):
                yield f"{expr.buffer.name} has the wrong number of indices"
            if not all(isinstance(i.type, DType) and i.type.is_integer for i in expr.indices):
                yield f"an index of {expr.buffer.name} is not an integer"
