"""Run-time loops and branches for plain Python, in which the lowerings are written."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import reduce

from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Allocate, Body, Expr, For, If, Stmt, Var
from ferrule.ir.types import INT32, DType
from ferrule.lang.core import values
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Numeric, Value


def let(name: str, value: Numeric) -> Value:
    """The value in a form that is cheap to repeat and never changes."""
    return Value(current().share(values.as_expr(value), name))


@contextmanager
def loop(
    name: str,
    start: Index,
    stop: Index,
    step: int = 1,
    *,
    unroll: bool | int | None = None,
    dtype: DType = INT32,
) -> Iterator[Value]:
    builder, index = current(), Var(name, dtype)
    first, last, stride = (builder.share(values.convert(x, dtype)) for x in (start, stop, step))
    if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= step:
        yield Value(first)
        return
    with builder.nested("loop") as frame:
        yield Value(index)
    builder.emit(For(index, first, last, stride, unroll, frame.body, builder.span))


@contextmanager
def unrolled(counts: Sequence[int], last_step: int = 1) -> Iterator[list[Value]]:
    """Nested loops that the C++ compiler unrolls, which is much quicker than doing so here."""
    steps = [1] * (len(counts) - 1) + [last_step]
    with ExitStack() as loops:
        yield [
            loops.enter_context(loop("r", 0, count, step, unroll=True))
            for count, step in zip(counts, steps, strict=False)
        ]


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    builder, test = current(), values.as_condition(condition)
    with builder.nested("branch") as frame:
        yield
    builder.emit(If(test, frame.body, (), builder.span))


@contextmanager
def otherwise() -> Iterator[None]:
    """The other arm of the `when` that has just ended."""
    builder = current()
    branch = builder.frame.statements[-1]
    assert isinstance(branch, If)
    with builder.nested("branch") as frame:
        yield
    builder.frame.statements[-1] = replace(branch, otherwise=frame.body)


@contextmanager
def at_depth(depth: int) -> Iterator[None]:
    """Statements for an outer block, which run before the inner one that is still open."""
    builder = current()
    frames, builder.frames = builder.frames, builder.frames[:depth]
    try:
        yield
    finally:
        builder.frames = frames


def on_host() -> AbstractContextManager[None]:
    """Statements that run before the launch of the kernel that is being parsed."""
    builder = current()
    assert builder.kernel_frame is not None
    return at_depth(builder.frames.index(builder.kernel_frame))


def every(*conditions: Value | bool) -> Value:
    start: Expr = build.TRUE
    tests = map(values.as_condition, conditions)
    return Value(reduce(lambda a, b: build.binary(ops.AND, a, b), tests, start))


def lane_of(vector: Value, lane: Index) -> Value:
    """One lane, by an index that is known to be in range. A scalar is its own only lane."""
    dtype = build.dtype_of(vector.expr)
    if dtype.lanes == 1:
        return vector
    return Value(build.call(ops.LANE, (vector.expr, values.convert(lane, INT32)), dtype.element))


def assign(scalar: Value, value: Numeric) -> None:
    """Store to a variable from `T.local_scalar`."""
    assert scalar.place is not None
    values.store(scalar.place, value)


@contextmanager
def unchecked_arrays(but: Collection[Var] = ()) -> Iterator[None]:
    """Hides from the checker the arrays that a lowering allocates here for itself."""

    def hide(stmt: Stmt) -> Body:
        if isinstance(stmt, Allocate) and stmt.var not in but:
            return (replace(stmt, is_checked=False),)
        return (stmt,)

    with current().nested("branch") as frame:
        yield
    current().frame.statements += visit.rewrite_statements(frame.body, hide)
