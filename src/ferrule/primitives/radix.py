"""A radix sort, from the lowest byte up.

Each row is cut into chunks. A pass counts the digits in each chunk, sums the counts, and moves the
keys. No block waits for another. A byte in which all keys agree needs no pass, so small numbers
in a wide type cost little.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ferrule import lang as T
from ferrule.ir.types import SCALARS
from ferrule.lang.host import workspace
from ferrule.plugins.host_values import target
from ferrule.primitives.ordering import sort_code
from ferrule.primitives.scans import ALL_LANES, block_scan, warp_scan

_DIGITS = 256  # Also the threads of a block: one looks after each digit.
_WARPS = _DIGITS // 32
_ITEMS = 8
_TILE = _DIGITS * _ITEMS
_CPU_TILE = 1 << 15
_CPU_BATCH = 256
_MOST_CHUNKS = 512  # In a row. About as many blocks as a large GPU holds.


@T.meta_class
class RadixSort:
    @T.inline
    def __init__(self, keys: Any, value: Any, descending: bool, keep: Any, sides: Any) -> None:
        self.keys, self.value, self.keep, self.sides = keys, value, keep, sides
        self.code = partial(sort_code, descending=descending)
        self.is_gpu = target().device == "cuda"
        rows, length = T.int64(keys.shape[0]), T.int32(keys.shape[1])
        tile = _TILE if self.is_gpu else _CPU_TILE
        chunks = T.min(T.ceildiv(length, tile), _MOST_CHUNKS)
        span = T.ceildiv(length, chunks * tile) * tile
        self.rows, self.length, self.chunks, self.span = rows, length, chunks, span
        self.starts = workspace((rows, _DIGITS, chunks), "int32")  # Among the keys of one digit.
        self.totals = workspace((rows, _DIGITS), "int32")
        self.varying = workspace((1,), "uint64")  # The bits in which keys differ.

    @T.inline
    def run(self) -> None:
        for _ in T.parallel(1):
            self.varying[0] = 0
        for byte in range(SCALARS[self.keys.dtype].bytes):
            if self.is_gpu:
                self._count_on_gpu(byte)
                self._sum_on_gpu(byte)
                self._move_on_gpu(byte)
            else:
                self._pass_on_cpu(byte)

    @T.inline
    def _is_needed(self, byte: Any) -> Any:
        """The first pass always is, since it reads the input and drops what is not kept."""
        return byte == 0 or (self.varying[0] >> 8 * byte) & 255 != 0

    @T.inline
    def _destination(self, byte: Any) -> Any:
        varying, side = self.varying[0], 0
        for later in range(byte + 1, SCALARS[self.keys.dtype].bytes):
            side ^= (varying >> 8 * later) & 255 != 0
        return side

    @T.inline
    def _chunk(self, byte: Any, number: Any) -> tuple[Any, Any, Any, Any]:
        """The row, the chunk's number in it, and the range of its keys."""
        row, chunk = number // self.chunks, T.int32(number % self.chunks)
        length = self.length if byte == 0 else self.sides.counts[row]
        return row, chunk, chunk * self.span, T.min((chunk + 1) * self.span, length)

    @T.inline
    def _digit(self, key: Any, byte: Any) -> Any:
        return T.int32(self.code(key) >> (8 * byte & 8 * SCALARS[key.dtype].bytes - 1)) & 255

    @T.inline
    def _value(self, byte: Any, side: Any, row: Any, index: Any) -> Any:
        if self.value is None:
            return 0
        if byte == 0:
            return T.cast(self.value(row, index), self.sides.values.dtype)
        return self.sides.values[side, row, index]

    @T.inline
    def _store(self, side: Any, row: Any, place: Any, key: Any, value: Any) -> None:
        self.sides.keys[side, row, place] = key
        if self.value is not None:
            self.sides.values[side, row, place] = value

    @T.inline
    def _load_tile(self, byte: Any, side: Any, row: Any, indices: Any, stop: Any) -> Any:
        """The keys, and whether each takes part. No load waits for the one before it."""
        keys, kept = T.alloc_local((_ITEMS,), self.keys.dtype), T.alloc_local((_ITEMS,), "bool")
        if byte == 0:
            for i, index in enumerate(indices):
                keys[i] = self.keys[row, T.min(index, stop - 1)]
                kept[i] = T.bool(self.keep(row, T.min(index, stop - 1))) & (index < stop)
        else:
            for i, index in enumerate(indices):
                keys[i], kept[i] = self.sides.keys[side, row, T.min(index, stop - 1)], index < stop
        return keys, kept

    @T.inline
    def _count_on_gpu(self, byte: Any) -> None:
        T.device_entry("count_digits")
        thread, block = T.thread_id([_DIGITS]), T.cta_id([self.rows * self.chunks])
        if not self._is_needed(byte):
            return
        row, chunk, start, stop = self._chunk(byte, block)
        source = 1 - self._destination(byte) if byte else 0
        counts = T.alloc_shared((_DIGITS,), "int32")
        counts[thread] = 0
        T.cuda.cta_sync()
        sample, varying = self.code(self.keys[0, 0]), T.uint64(0)
        for tile in range(start, stop, _TILE):
            indices = [tile + i * _DIGITS + thread for i in range(_ITEMS)]
            keys, kept = self._load_tile(byte, source, row, indices, stop)
            for i in T.unroll(_ITEMS):
                if kept[i]:
                    T.cuda.atomic_add(counts.ptr_to([self._digit(keys[i], byte)]), 1)
                    varying |= self.code(keys[i]) ^ sample
        T.cuda.cta_sync()
        self.starts[row, thread, chunk] = counts[thread]
        if byte == 0:
            scratch = T.alloc_shared((_WARPS,), "uint64")
            varying = T.cuda.cta_reduce(varying, lambda a, b: a | b, _WARPS, scratch)
            if thread == 0:
                T.cuda.atomic_or(self.varying.data, varying)

    @T.inline
    def _sum_on_gpu(self, byte: Any) -> None:
        """A warp turns one digit's counts into the sums of those before them."""
        T.device_entry("sum_digits")
        warp, lane = T.warp_id([_WARPS]), T.lane_id([32])
        row, digit = divmod(T.cta_id([self.rows * (_DIGITS // _WARPS)]) * _WARPS + warp, _DIGITS)
        if not self._is_needed(byte):
            return
        chunks = [first + lane for first in range(0, _MOST_CHUNKS, 32)]
        counts = [self.starts[row, digit, c] if c < self.chunks else 0 for c in chunks]
        total = 0
        for chunk, count in zip(chunks, counts, strict=True):
            if chunk - lane < self.chunks:
                through = total + warp_scan(count)
                if chunk < self.chunks:
                    self.starts[row, digit, chunk] = through - count
                total = T.tvm_warp_shuffle(ALL_LANES, through, 31)
        if lane == 0:
            self.totals[row, digit] = total

    @T.inline
    def _move_on_gpu(self, byte: Any) -> None:
        T.device_entry("move_keys")
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 4})
        thread, block = T.thread_id([_DIGITS]), T.cta_id([self.rows * self.chunks])
        if not self._is_needed(byte):
            return
        row, chunk, start, stop = self._chunk(byte, block)
        if start >= stop:
            return
        side, (warp, lane) = self._destination(byte), divmod(thread, 32)
        place, count = block_scan(self.totals[row, thread], _WARPS)
        place += self.starts[row, thread, chunk]  # Of the next key with this thread's digit.
        if byte == 0 and chunk == 0 and thread == 0:
            self.sides.counts[row] = count

        # A tile is sorted in shared memory first, so that adjacent threads write adjacent keys.
        staged_keys = T.alloc_shared((_TILE,), self.keys.dtype)
        if self.value is not None:
            staged_values = T.alloc_shared((_TILE,), self.sides.values.dtype)
        seen = T.alloc_shared((_WARPS, _DIGITS), "int32")
        shifts = T.alloc_shared((_DIGITS,), "int32")
        for tile in range(start, stop, _TILE):
            indices = [tile + (warp * _ITEMS + i) * 32 + lane for i in range(_ITEMS)]
            keys, kept = self._load_tile(byte, 1 - side, row, indices, stop)
            for i in T.unroll(_DIGITS // 32):
                seen[warp, i * 32 + lane] = 0
            digits = [self._digit(keys[i], byte) for i in range(_ITEMS)]
            ranks = [_rank_in_warp(digits[i], kept[i], seen[warp]) for i in range(_ITEMS)]
            values = [self._value(byte, 1 - side, row, T.min(i, stop - 1)) for i in indices]
            T.cuda.cta_sync()
            counts = [seen[other, thread] for other in range(_WARPS)]
            slot, staged = block_scan(sum(counts), _WARPS)
            shifts[thread] = place - slot
            place += sum(counts)
            for other in T.unroll(_WARPS):
                seen[other, thread] = slot
                slot += counts[other]
            T.cuda.cta_sync()
            for i in T.unroll(_ITEMS):
                if kept[i]:
                    slot = seen[warp, digits[i]] + ranks[i]
                    staged_keys[slot] = keys[i]
                    if self.value is not None:
                        staged_values[slot] = values[i]
            T.cuda.cta_sync()
            for i in T.serial(thread, staged, _DIGITS, unroll=2):
                key, value = staged_keys[i], 0 if self.value is None else staged_values[i]
                self._store(side, row, shifts[self._digit(key, byte)] + i, key, value)

    @T.inline
    def _each_key(self, byte: Any, source: Any, row: Any, start: Any, stop: Any, use: Any) -> Any:
        """Calls `use(byte, index, key, digit)`, and gives the bits in which the keys vary."""
        # Digits are found a batch at a time, in a loop that can be vectorised.
        digits = T.alloc_local((_CPU_BATCH,), "int32")
        sample = self.code(self.keys[0, 0])
        varying = sample ^ sample
        for first in range(T.int64(start), stop, _CPU_BATCH):
            length = T.min(stop - first, _CPU_BATCH)
            if byte == 0:
                for i in range(length):
                    code = self.code(self.keys[row, first + i])
                    digits[i], varying = code & 255, varying | code ^ sample
                for i in range(length):
                    if self.keep(row, first + i):
                        use(0, first + i, self.keys[row, first + i], digits[i])
            else:
                keys = self.sides.keys[source, row, first:]
                for i in range(length):
                    digits[i] = self._digit(keys[i], byte)
                for i in T.serial(length, unroll=4):
                    use(1, first + i, keys[i], digits[i])
        return varying

    @T.inline
    def _pass_on_cpu(self, byte: Any) -> None:
        for number in T.parallel(self.rows * self.chunks):
            if self._is_needed(byte):
                self._count_on_cpu(byte, *self._chunk(byte, number))
        for row in T.parallel(self.rows):
            if self._is_needed(byte):
                total = 0
                for digit, chunk in T.grid(_DIGITS, self.chunks):
                    count = self.starts[row, digit, chunk]
                    self.starts[row, digit, chunk], total = total, total + count
                self.sides.counts[row] = total
        for number in T.parallel(self.rows * self.chunks):
            if self._is_needed(byte):
                self._move_on_cpu(byte, *self._chunk(byte, number))

    @T.inline
    def _count_on_cpu(self, byte: Any, row: Any, chunk: Any, start: Any, stop: Any) -> None:
        # Adjacent keys use different counters, so that equal digits do not wait for each other.
        counts = T.alloc_local((4, _DIGITS), "int32")
        for copy, digit in T.grid(4, _DIGITS):
            counts[copy, digit] = 0

        def count(_: Any, index: Any, key: Any, digit: Any) -> None:
            counts[index & 3, digit] += 1

        source = 1 - self._destination(byte) if byte else 0
        varying = self._each_key(byte, source, row, start, stop, count)
        for digit in range(_DIGITS):
            self.starts[row, digit, chunk] = sum(counts[copy, digit] for copy in range(4))
        if byte == 0:
            T.cuda.atomic_or(self.varying.data, varying)

    @T.inline
    def _move_on_cpu(self, byte: Any, row: Any, chunk: Any, start: Any, stop: Any) -> None:
        side, places = self._destination(byte), T.alloc_local((_DIGITS,), "int32")
        for digit in range(_DIGITS):
            places[digit] = self.starts[row, digit, chunk]

        def move(byte: Any, index: Any, key: Any, digit: Any) -> None:
            place, value = places[digit], self._value(byte, 1 - side, row, index)
            places[digit] = place + 1
            self._store(side, row, place, key, value)

        self._each_key(byte, 1 - side, row, start, stop, move)


@T.inline
def _rank_in_warp(digit: Any, is_kept: Any, seen: Any) -> Any:
    """How many keys with this digit the warp has met before this one. `seen` counts them."""
    alike = T.cuda.ballot_sync(ALL_LANES, is_kept)
    for bit in T.unroll(8):
        is_set = digit & 1 << bit != 0
        votes = T.cuda.ballot_sync(ALL_LANES, is_set)
        alike &= votes if is_set else ~votes
    lower = T.popcount(alike & (T.uint32(1) << T.lane_id()) - 1)
    T.cuda.warp_sync()
    earlier = seen[digit]
    T.cuda.warp_sync()
    if is_kept and lower == 0:
        seen[digit] = earlier + T.popcount(alike)
    return earlier + lower
