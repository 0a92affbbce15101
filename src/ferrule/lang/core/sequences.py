"""Sequences whose length is known only at run time, as that of a variadic input is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NoReturn

from ferrule.ir import build
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Assign, Body, Call, For, If, Let, Var
from ferrule.ir.types import INT32, INT64
from ferrule.lang.core import values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value, computed


@dataclass(frozen=True, eq=False)
class RunTimeSequence:
    """A `for` over it is a run-time loop. It is parsed once, with `item` of the loop's index."""

    name: str
    length: Value
    item: Callable[[Value], object]  # For an index that is known to be in range.

    def mapped(self, change: Callable[[object], object]) -> RunTimeSequence:
        return RunTimeSequence(self.name, self.length, lambda index: change(self.item(index)))

    def loop(self, index: Var, body: Body) -> For:
        bounds = build.integer(0), build.cast(self.length.expr, INT32), build.integer(1)
        return For(index, *bounds, None, body, current().span)

    def __reversed__(self) -> RunTimeSequence:
        return RunTimeSequence(self.name, self.length, lambda i: self.item(self.length - 1 - i))

    def __iter__(self) -> Iterator[object]:
        self._refuse_listing()

    def __len__(self) -> int:
        self._refuse_listing()

    def __bool__(self) -> bool:
        raise error(f"`{self.name}` is not a condition", f"test len({self.name})")

    def _refuse_listing(self) -> NoReturn:
        raise error(
            f"the length of `{self.name}` is only known at run time, so it cannot be listed or "
            "unpacked",
            "index it, loop over it with `for`, or give a generator to sum, min, max, any or all",
        )


@dataclass(frozen=True, eq=False)
class Spread:
    """`*items` among the arguments of a helper, whose own `*items` then is that sequence."""

    items: RunTimeSequence


def enumerated(items: RunTimeSequence, start: int | Value = 0) -> RunTimeSequence:
    return RunTimeSequence(items.name, items.length, lambda i: (i + start, items.item(i)))


def zipped(*all_items: object, strict: bool = False) -> RunTimeSequence:
    found = [items for items in all_items if isinstance(items, RunTimeSequence)]
    if len(found) < len(all_items):
        raise error(
            f"`{found[0].name}` can only be zipped with a slice of itself",
            "use enumerate, and index the other",
        )
    for other in found[1:] if strict else ():
        is_equal = found[0].length == other.length
        current().require(is_equal.expr, "assert", "zip() got sequences of different lengths")
    length = reduce(lambda a, b: values.choose(a < b, a, b), (items.length for items in found))
    return RunTimeSequence(found[0].name, length, lambda i: tuple(x.item(i) for x in found))


def summed(items: RunTimeSequence, start: int | float | Value = 0) -> Value:
    def zero(item: Value) -> Value:
        dtype = build.dtype_of(item.expr)
        # Python's integers do not overflow.
        is_narrow = not dtype.is_float and dtype.bits < 64
        return Value(values.convert(0, INT64 if is_narrow else dtype)) + start

    return _folded(items, zero, lambda total, item: total + item)


def any_or_all(is_any: bool, items: RunTimeSequence) -> Value:
    """As in Python, no item is computed after one that settles it."""
    return _folded(
        items.mapped(lambda item: Value(values.as_condition(item))),
        lambda _: Value(build.FALSE if is_any else build.TRUE),
        lambda _, item: item,
        goes_on=lambda found: Value(build.negation(found.expr)) if is_any else found,
    )


def extreme(pick: Callable[[Value, Value], Value], items: RunTimeSequence) -> Value:
    # There is always one part, and hosts wait for a kernel that could fail.
    if items.length.expr != Call(host.PART_COUNT, (), INT32):
        message = f"min() or max() got nothing from `{items.name}`"
        current().require((items.length > 0).expr, "assert", message)
    first = Value(values.as_expr(items.item(Value(build.integer(0)))))
    rest = RunTimeSequence(items.name, items.length - 1, lambda i: items.item(i + 1))
    return _folded(rest, lambda _: first, pick)


def _folded(
    items: RunTimeSequence,
    first: Callable[[Value], Value],
    combine: Callable[[Value, Value], Value],
    goes_on: Callable[[Value], Value] | None = None,
) -> Value:
    """`first` gives the value to start from, for the type of an item."""
    builder, index = current(), Var("index", INT32)
    with builder.nested("loop") as frame:
        item = Value(values.as_expr(items.item(Value(index))))
    start = first(item).expr
    result = Var(builder.name_hint or "result", start.type)
    updated = values.convert(combine(Value(result), item), build.dtype_of(start))
    body: Body = (*frame.body, Assign(result, updated, builder.span))
    if goes_on is not None:
        body = (If(goes_on(Value(result)).expr, body, (), builder.span),)
    builder.emit(Let(result, start, builder.span))
    builder.emit(items.loop(index, body))
    return computed(result)


def has_sequence(items: Sequence[object]) -> bool:
    return any(isinstance(item, RunTimeSequence) for item in items)
