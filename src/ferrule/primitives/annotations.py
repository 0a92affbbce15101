"""The types of the primitives' arguments. The functions among them are device code."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from ferrule import lang as T

Index: TypeAlias = T.Value | int
Numeric: TypeAlias = T.Value | float
# What `read` gives and `emit` takes in a compaction: an index, a value, or a tuple of values.
Item = TypeVar("Item")

Read: TypeAlias = Callable[[T.Value], Numeric]  # read(index)
Write: TypeAlias = Callable[[T.Value, T.Value], None]  # write(index, result)
Keep: TypeAlias = Callable[[T.Value], T.Value | bool]  # keep(index), or keep(value)
Emit: TypeAlias = Callable[[T.Value, Item], None]  # emit(position, item)
Pad: TypeAlias = Callable[[T.Value], None]  # pad(position)
ReadInRow: TypeAlias = Callable[[T.Value, T.Value], T.Value]  # value(row, index)
KeepInRow: TypeAlias = Callable[[T.Value, T.Value], T.Value | bool]  # keep(row, index)
