"""What a `for` statement can loop over."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Reversible
from dataclasses import dataclass, replace
from typing import Any, Literal

from ferrule.lang.builtins.operations import ceildiv
from ferrule.lang.core.context import error
from ferrule.lang.core.values import Value, as_constant


@dataclass(frozen=True, eq=False)
class Range:
    start: Any
    stop: Any
    step: Any
    kind: Literal["serial", "unroll", "parallel"] = "serial"
    unroll: bool | int | None = None
    dtype: str | None = None

    def __iter__(self) -> Iterator[Any]:
        """In a comprehension, every range is expanded while parsing."""
        return iter(range(*map(operator.index, (self.start, self.stop, self.step))))

    def __reversed__(self) -> Any:
        start, stop, step = map(_signed, (self.start, self.stop, self.step))
        is_unit = isinstance(step, int) and step == 1
        last = stop - 1 if is_unit else start + (ceildiv(stop - start, step) - 1) * step
        return replace(self, start=last, stop=start - step, step=-step, dtype=None)


def _signed(bound: Any) -> Any:
    is_unsigned = isinstance(bound, Value) and bound.dtype.startswith("uint")
    return bound.astype("int64") if is_unsigned else bound


@dataclass(frozen=True, eq=False)
class Grid:
    ranges: tuple[Range, ...]


@dataclass(frozen=True, eq=False)
class ThreadBinding:
    thread: str
    extent: Any


def _bounds(start: Any, stop: Any, step: Any) -> tuple[Any, Any, Any]:
    step = 1 if step is None else step
    return (0, start, step) if stop is None else (start, stop, step)


def serial(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    unroll: bool | int | None = None,
    dtype: str | None = None,
) -> Reversible[Value]:
    """A loop like Python's `range`. `unroll` is a hint to the C++ compiler: all, none or k."""
    if unroll is not None and not isinstance(unroll, bool):
        unroll = as_constant(unroll, "unroll")
        if unroll < 1:
            raise error(f"unroll is True, False or a positive number, not {unroll}")
    return Range(*_bounds(start, stop, step), unroll=unroll, dtype=dtype)


def unroll(start: Any, stop: Any = None, step: Any = None) -> Reversible[int]:
    """A loop that is expanded while parsing. Its index is a constant, so it can index a list."""
    return Range(*_bounds(start, stop, step), kind="unroll")


def vectorized(start: Any, stop: Any = None) -> Reversible[Value]:
    """A short loop that the C++ compiler is asked to unroll, so that it can use vectors."""
    return Range(*_bounds(start, stop, 1), unroll=True)


def parallel(start: Any, stop: Any = None, step: Any = None) -> Reversible[Value]:
    """In host code, a launch whose iterations run in any order. In a kernel, an ordinary loop."""
    return Range(*_bounds(start, stop, step), kind="parallel")


def grid(*extents: Any) -> Iterable[tuple[Value, ...]]:
    """Nested loops, the last one innermost."""
    if not extents:
        raise error("T.grid needs at least one extent")
    return Grid(tuple(Range(0, extent, 1) for extent in extents))  # type: ignore[return-value]


def thread_binding(extent: Any, thread: str) -> Any:
    """The older spelling of an id: `for tx in T.thread_binding(256, thread="threadIdx.x")`."""
    return ThreadBinding(thread, extent)
