"""Element-wise formulas. A chain of operators on tiles is one formula, and so one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ferrule.ir import clone, visit
from ferrule.ir.nodes import Body, Const, Expr, Let, Load, Var
from ferrule.ir.types import DType
from ferrule.lang.core import values
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value

Shape: TypeAlias = tuple[int, ...]
# For each axis of one thing, the axis of another that it runs along. None for an extent of 1.
Axes: TypeAlias = tuple[int | None, ...]


@dataclass(eq=False)
class Variable:
    """A tile that is kept somewhere."""

    name: str
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Read:
    variable: Variable
    axes: Axes


@dataclass(frozen=True)
class Position:
    """An element's index along an axis, as an int32."""

    axis: int


@dataclass(frozen=True, eq=False)
class Apply:
    """Scalar code, whose parameters take the operands' elements."""

    parameters: tuple[Var, ...]
    body: Body
    result: Expr
    operands: tuple[Formula, ...]

    @property
    def expressions(self) -> list[Expr]:
        """All the parts of its code."""
        return [*visit.all_expressions(self.body), *visit.subexpressions(self.result)]

    @property
    def is_pure(self) -> bool:
        """Whether it gives the same value at any later time, if the variables that it names do."""
        has_loads = any(isinstance(expr, Load) for expr in self.expressions)
        return not has_loads and all(isinstance(stmt, Let) for stmt in self.body)


Formula: TypeAlias = Read | Position | Apply


def own_axes(shape: Shape) -> Axes:
    return tuple(axis if extent > 1 else None for axis, extent in enumerate(shape))


def whole(variable: Variable) -> Read:
    return Read(variable, own_axes(variable.shape))


def constant(value: Expr) -> Apply:
    return Apply((), (), value, ())


def trace(
    function: Callable[..., object], operands: Sequence[Formula], dtypes: Sequence[DType]
) -> Apply:
    """Record what a function does with one element of each operand."""
    parameters = tuple(Var("element", dtype) for dtype in dtypes)
    with current().nested("branch") as frame:
        result = values.as_expr(function(*map(Value, parameters)))
    return Apply(parameters, frame.body, result, tuple(operands))


def parts(*roots: Formula) -> Iterator[Formula]:
    """The formulas and all that they contain, each once."""
    pending, seen = list(reversed(roots)), set[Formula]()
    while pending:
        if (formula := pending.pop()) not in seen:
            seen.add(formula)
            yield formula
            pending += reversed(formula.operands) if isinstance(formula, Apply) else ()


def reads(*roots: Formula) -> list[Read]:
    return [part for part in parts(*roots) if isinstance(part, Read)]


def replace_leaves(root: Formula, change: Callable[[Read | Position], Formula]) -> Formula:
    done: dict[Formula, Formula] = {}

    def rebuild(formula: Formula) -> Formula:
        if formula not in done:
            done[formula] = (
                replace(formula, operands=tuple(map(rebuild, formula.operands)))
                if isinstance(formula, Apply)
                else change(formula)
            )
        return done[formula]

    return rebuild(root)


def along(formula: Formula, axes: Axes) -> Formula:
    """The formula with its axis `i` running along `axes[i]`."""

    def move(leaf: Read | Position) -> Formula:
        if isinstance(leaf, Read):
            return Read(leaf.variable, tuple(x if x is None else axes[x] for x in leaf.axes))
        moved = axes[leaf.axis]
        assert moved is not None
        return Position(moved)

    is_unmoved = all(moved in (None, axis) for axis, moved in enumerate(axes))
    return formula if is_unmoved else replace_leaves(formula, move)


def evaluate(root: Formula, leaf_value: Callable[[Read | Position], Value]) -> Value:
    """Emit the code for one element."""
    builder, done = current(), dict[Formula, Expr]()

    def element(formula: Formula) -> Expr:
        if formula not in done:
            value = applied(formula) if isinstance(formula, Apply) else leaf_value(formula).expr
            done[formula] = value if isinstance(value, Const) else builder.let("v", value)
        return done[formula]

    def applied(formula: Apply) -> Expr:
        arguments = dict(zip(formula.parameters, map(element, formula.operands), strict=True))
        body, (result,) = clone.fragment(formula.body, arguments, formula.result)
        builder.frame.statements += body
        return result

    # The last step is left as an expression, so that two conversions can be joined.
    return Value(applied(root)) if isinstance(root, Apply) else leaf_value(root)
