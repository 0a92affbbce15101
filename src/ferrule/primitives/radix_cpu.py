"""A radix sort for the CPU.

Each row is cut into chunks. A pass counts the digits in each chunk, sums the counts, and moves the
keys.
"""

from __future__ import annotations

from collections.abc import Callable

from ferrule import lang as T
from ferrule import workspace
from ferrule.primitives.annotations import (
    Index,
)
from ferrule.primitives.radix import DIGITS, RadixSort

_CHUNK = 1 << 15
_BATCH = 256
_LINE = 64  # Bytes in a cache line.


class CpuRadixSort(RadixSort):
    @T.inline
    def run(self) -> None:
        self.chunks = T.ceildiv(self.length, _CHUNK)
        self.starts = workspace((self.rows, DIGITS, self.chunks), "int32")
        for _ in T.parallel(1):
            self.varying[0] = 0
        for byte in range(self.bytes):
            for number in T.parallel(self.rows * self.chunks):
                if self._is_needed(byte):
                    self._count(byte, *self._chunk(byte, number))
            for row in T.parallel(self.rows):
                if self._is_needed(byte):
                    self._sum(row)
            for number in T.parallel(self.rows * self.chunks):
                if self._is_needed(byte):
                    self._move(byte, *self._chunk(byte, number))

    @T.inline
    def _chunk(self, byte: Index, number: T.Value) -> tuple[T.Value, T.Value, T.Value, T.Value]:
        """The row, the chunk's number in it, and the range of its keys."""
        row, chunk = divmod(number, self.chunks)
        return row, chunk, chunk * _CHUNK, T.min((chunk + 1) * _CHUNK, self._length(byte, row))

    @T.inline
    def _sum(self, row: T.Value) -> None:
        total = 0
        for digit, chunk in T.grid(DIGITS, self.chunks):
            count = self.starts[row, digit, chunk]
            self.starts[row, digit, chunk], total = total, total + count
        self.sides.counts[row] = total

    @T.inline
    def _count(
        self, byte: Index, row: T.Value, chunk: T.Value, start: T.Value, stop: T.Value
    ) -> None:
        # Adjacent keys use different counters, so that equal digits do not wait for each other.
        counts = T.alloc_local((4, DIGITS), "int32")
        for copy, digit in T.grid(4, DIGITS):
            counts[copy, digit] = 0

        def count(_: Index, index: T.Value, key: T.Value, counter: T.Value) -> None:
            counts.view(-1)[counter] += 1

        source = 1 - self._destination(byte) if byte else 0
        varying = self._each_key(byte, source, row, start, stop, count, copies=4)
        for digit in range(DIGITS):
            self.starts[row, digit, chunk] = sum(counts[copy, digit] for copy in range(4))
        if byte == 0:
            T.cuda.atomic_or(self.varying.data, varying)

    @T.inline
    def _move(
        self, byte: Index, row: T.Value, chunk: T.Value, start: T.Value, stop: T.Value
    ) -> None:
        side, places = self._destination(byte), T.alloc_local((DIGITS,), "int32")
        for digit in range(DIGITS):
            places[digit] = self.starts[row, digit, chunk]

        def move(byte: Index, index: T.Value, key: T.Value, digit: T.Value) -> None:
            place, value = places[digit], self._value(byte, 1 - side, row, index)
            places[digit] = place + 1
            self._store(side, row, place, key, value)
            # A CPU does not foresee writes to hundreds of places at once.
            for each in (self.sides.keys, self.sides.values)[: 1 if self.value is None else 2]:
                T.ptx.prefetch.global_.L1(T.ptx.addr(each.ptr_to([side, row, place]), _LINE))

        self._each_key(byte, 1 - side, row, start, stop, move, copies=1)

    @T.inline
    def _each_key(
        self,
        byte: Index,
        source: Index,
        row: T.Value,
        start: T.Value,
        stop: T.Value,
        use: Callable[[int, T.Value, T.Value, T.Value], None],
        copies: int,
    ) -> T.Value:
        """Calls `use(byte, index, key, digit)`, and gives the bits in which the keys vary.

        Adjacent keys' digits point into different `copies` of a table.
        """
        # Digits are found a batch at a time, in a loop that can be vectorised.
        digits = T.alloc_local((_BATCH,), "int32")
        sample = self.code(self.keys[0, 0])
        varying = sample ^ sample
        for first in T.serial(start, stop, _BATCH):
            length = T.int32(T.min(stop - first, _BATCH))
            if byte == 0:
                for i in range(length):
                    code = self.code(self.keys[row, first + i])
                    varying |= code ^ sample
                    digit = T.int32(code & 255) + i % copies * DIGITS
                    digits[i] = T.Select(T.bool(self.keep(row, first + i)), digit, -1)
                for i in T.serial(length, unroll=4):
                    if digits[i] >= 0:
                        use(0, first + i, self.keys[row, first + i], digits[i])
            else:
                keys = self.sides.keys[source, row, first:]
                for i in range(length):
                    digits[i] = self._digit(keys[i], byte) + i % copies * DIGITS
                for i in T.serial(length, unroll=4):
                    use(1, first + i, keys[i], digits[i])
        return varying
