"""What the radix sorts for the GPU and the CPU have in common.

They take a byte at a time, from the lowest up. A byte in which all keys agree needs no pass, so
small numbers in a wide type cost little.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ferrule import lang as T
from ferrule import workspace
from ferrule.primitives.annotations import (
    Index,
    KeepInRow,
    ReadInRow,
)
from ferrule.primitives.dtypes import itemsize
from ferrule.primitives.ordering import sort_code

DIGITS = 256


class Sides(NamedTuple):
    """The two copies of the rows that a sort's passes alternate between: [2, rows, length]."""

    keys: T.Buffer
    values: T.Buffer  # For a sort that has no values, this is `keys` again, and is not used.
    counts: T.Buffer  # [rows]


@T.meta_class
class RadixSort:
    """The keys go back and forth between two `sides`, and end on the first."""

    @T.inline
    def __init__(
        self,
        keys: T.Buffer,
        value: ReadInRow | None,
        descending: bool,
        keep: KeepInRow,
        sides: Sides,
    ) -> None:
        self.keys, self.value, self.keep, self.sides = keys, value, keep, sides
        self.code, self.bytes = partial(sort_code, descending=descending), itemsize(keys.dtype)
        self.rows, self.length = T.int64(keys.shape[0]), T.int32(keys.shape[1])
        self.varying = workspace((1,), "uint64")  # The bits in which keys differ.

    @T.inline
    def _is_needed(self, byte: Index) -> T.Value | bool:
        """The first pass always is, since it reads the input and drops what is not kept."""
        return byte == 0 or (self.varying[0] >> 8 * byte) & 255 != 0

    @T.inline
    def _destination(self, byte: Index) -> Index:
        later = self.varying[0] >> 8 * byte
        return sum(T.int32(later & 255 << 8 * i != 0) for i in range(1, self.bytes)) & 1

    @T.inline
    def _length(self, byte: Index, row: T.Value) -> T.Value:
        return self.length if byte == 0 else self.sides.counts[row]

    @T.inline
    def _digit(self, key: T.Value, byte: Index) -> T.Value:
        return T.int32(self.code(key) >> (8 * byte & 8 * self.bytes - 1)) & 255

    @T.inline
    def _value(self, byte: Index, side: Index, row: T.Value, index: T.Value) -> Index:
        if self.value is None:
            return 0
        if byte == 0:
            return T.cast(self.value(row, index), self.sides.values.dtype)
        return self.sides.values[side, row, index]

    @T.inline
    def _store(self, side: Index, row: T.Value, place: Index, key: T.Value, value: Index) -> None:
        self.sides.keys[side, row, place] = key
        if self.value is not None:
            self.sides.values[side, row, place] = value
