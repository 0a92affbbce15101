"""What Python's built-in functions and `in` mean when they are given run-time values."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math
from ferrule.ir.nodes import Assign, Block, Body, Const, Expr, If, Jump, Label
from ferrule.lang.builtins import operations
from ferrule.lang.core import expansion, sequences, values
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.extensions import Aggregate
from ferrule.lang.core.values import Value, as_condition, computed


def negation(value: object) -> Value | bool:
    return computed(build.negation(as_condition(value))) if isinstance(value, Value) else not value


def _any(items: Iterable[object]) -> Value | bool:
    """As in Python, no item is computed after one that is true."""
    builder, end = current(), Label("any")
    statements = builder.frame.statements
    tests: list[tuple[int, Expr]] = []  # Each with the position at which it is made.
    for item, _ in expansion.bounded(items, may_stop=True):
        test = as_condition(item)
        if test != build.FALSE:
            tests.append((len(statements), test))
            builder.may_jump_to(end)
        if test == build.TRUE:
            break
    builder.arrive_at(end)
    if not tests or isinstance(tests[0][1], Const):
        return bool(tests)
    if tests[0][0] == len(statements):
        return computed(_either([test for _, test in tests]))
    parts = [(test, builder.frame.cut(position)) for position, test in reversed(tests)]
    found = builder.let("found", build.FALSE, mutable=True)
    builder.note_assignment(found)
    leave = (Assign(found, build.TRUE, builder.span), Jump(end, builder.span))
    body: Body = tuple(
        stmt for test, rest in parts[::-1] for stmt in (If(test, leave, (), builder.span), *rest)
    )
    builder.emit(Block(end, body, builder.span))
    return computed(found)


def _either(tests: list[Expr]) -> Expr:
    """Their `or`. A long one is grouped in halves, which keeps the expression shallow."""
    if len(tests) <= 32:
        return reduce(partial(build.binary, ops.OR), tests)
    half = len(tests) // 2
    return build.binary(ops.OR, _either(tests[:half]), _either(tests[half:]))


def _all(items: Iterable[object]) -> Value | bool:
    return negation(_any(map(negation, items)))


def contains(item: Any, items: Any) -> Any:
    if isinstance(item, Value) and isinstance(items, range) and items:
        values.as_integer(item, "a value that is looked for in a range")
        low, high, step = *sorted((items[0], items[-1])), abs(items.step)
        return (low <= item) & (item <= high) & (item % step == low % step)
    is_listed = isinstance(items, tuple | list | set | frozenset | range)
    if (is_listed and has_value([item, items])) or isinstance(items, Iterator | BufferView | Value):
        return _any(item == candidate for candidate in items)
    return item in items


def has_value(items: object) -> bool:
    return isinstance(items, Value | Aggregate) or (
        isinstance(items, tuple | list) and any(map(has_value, items))
    )


def _extreme(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *items: reduce(function, items[0] if len(items) == 1 else items)


def _to_int(value: Value, rounding: Callable[[Any], Any] = lambda x: x) -> Any:
    is_integer = build.dtype_of(values.as_expr(value)).is_integer
    return value if is_integer else rounding(value).astype("int32")


_ON_VALUES: dict[int, Callable[..., Any]] = {
    id(builtins.min): _extreme(operations.min),
    id(builtins.max): _extreme(operations.max),
    id(builtins.bool): lambda value: computed(as_condition(value)),
    id(builtins.int): _to_int,
    id(builtins.float): lambda x: x if x.dtype in ("float32", "float64") else x.astype("float32"),
    id(builtins.round): lambda value: _to_int(value, math.round),
}


_ON_SEQUENCES: dict[int, Callable[..., Any]] = {
    id(builtins.len): lambda items: items.length,
    id(builtins.enumerate): sequences.enumerated,
    id(builtins.zip): sequences.zipped,
    id(builtins.sum): sequences.summed,
    id(builtins.min): partial(sequences.extreme, operations.min),
    id(builtins.max): partial(sequences.extreme, operations.max),
    id(builtins.any): partial(sequences.any_or_all, True),
    id(builtins.all): partial(sequences.any_or_all, False),
}


def meaning_of(function: Any, args: list[Any], options: dict[str, Any]) -> Any:
    """The function to call in place of one of Python's. An iterator in `args` may be listed."""
    if id(function) in _ON_SEQUENCES and sequences.has_sequence(args):
        return _ON_SEQUENCES[id(function)]
    if function is any or function is all:
        return _any if function is any else _all
    if id(function) not in _ON_VALUES:
        return function
    if function in (min, max) and len(args) == 1 and isinstance(args[0], Iterator | BufferView):
        args[0] = [item for item, _ in expansion.bounded(args[0])]
    if not has_value(args):
        return function
    if options:
        raise error(f"{function.__name__}() takes no keywords with run-time values")
    return _ON_VALUES[id(function)]
