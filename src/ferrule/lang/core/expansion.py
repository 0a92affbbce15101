"""Limits on how far loops, comprehensions and helpers are expanded while parsing."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ferrule.lang.core.context import current, error

MAX_UNROLLED = 4096  # Iterations of one loop.
MAX_COPIES = 1 << 16  # Of the code in nested loops and comprehensions.
_MAX_RECURSIVE_CALLS = 1 << 14
_MAX_STEPS = 1 << 19  # Iterations and calls in a whole function.
_HINT = "loop over range() at run time, or compute constants outside the kernel"

_Item = TypeVar("_Item")


def bounded(
    items: Iterable[_Item], most: int = MAX_COPIES, *, around: int = 1, may_stop: bool = False
) -> Iterator[tuple[_Item, int]]:
    """Each item, with how many copies of its code there will be. Too many are refused at once.

    `around` is the number of copies of the loop itself.
    """
    iterator = iter(items)
    length = min(_length(iterator), most) if may_stop else _length(iterator)
    for count, item in enumerate(iterator, 1):
        if max(length, count) > most:
            raise error(f"cannot unroll more than {most} iterations", _HINT)
        if (copies := around * max(length, count)) > MAX_COPIES:
            raise error(
                f"with the loops around it, this would be unrolled {copies} times, "
                f"but the limit is {MAX_COPIES}",
                _HINT,
            )
        _step()
        yield item, copies


def _length(iterator: Iterator[object]) -> int:
    """How many items are to come, or 0 if that cannot be told."""
    if type(iterator) not in (enumerate, zip, map):
        return operator.length_hint(iterator)
    sources = (x for x in iterator.__reduce__()[1] if isinstance(x, Iterator))
    return min(map(_length, sources), default=0)


@contextmanager
def copied(copies: int) -> Iterator[None]:
    """Parse one of so many copies."""
    builder = current()
    around, builder.copies = builder.copies, copies
    yield
    builder.copies = around


@contextmanager
def call_of(helper: object, name: str) -> Iterator[None]:
    """Parse one call of a helper."""
    calls = current().recursive_calls
    is_outermost = helper not in calls
    calls[helper] = calls.get(helper, 0) + 1
    if calls[helper] > _MAX_RECURSIVE_CALLS:
        raise error(
            f"`{name}` is inlined into itself more than {_MAX_RECURSIVE_CALLS} times", _HINT
        )
    _step()
    yield
    if is_outermost:
        del calls[helper]


def _step() -> None:
    builder = current()
    builder.steps += 1
    if builder.steps > _MAX_STEPS:
        raise error(f"the function expands to more than {_MAX_STEPS} iterations and calls", _HINT)
