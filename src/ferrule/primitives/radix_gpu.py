"""A radix sort for the GPU, after Adinets and Merrill's Onesweep.

One launch counts the digits of every byte. Then each pass is one launch, in which a CTA sorts a
tile. It learns where the tile's keys go by decoupled look-back, from the *reports* that the earlier
tiles publish. A CTA has a thread for each digit.
"""

from __future__ import annotations

from collections.abc import Callable

from ferrule import lang as T
from ferrule import workspace
from ferrule.primitives.annotations import (
    Index,
)
from ferrule.primitives.dtypes import itemsize
from ferrule.primitives.launches import follow_previous_kernel
from ferrule.primitives.radix import DIGITS, RadixSort
from ferrule.primitives.scans import ALL_LANES, block_scan

_WARPS = DIGITS // 32
_MOST_ITEMS, _MOST_PAIRS = 32, 16  # In one thread: keys alone, or with their values.
_STAGED_BYTES = 36 * 1024
_WINDOW = 8  # Earlier tiles whose reports are fetched at once.
_MOST_COUNTING_CTAS = 512  # For a row. Each ends with an atomic for every digit.
_COUNTING_ITEMS = 8
_ABSENT = DIGITS  # The digit of what takes no part. Counting it too saves a branch for each key.
_NOT_A = 0x0F


class GpuRadixSort(RadixSort):
    @property
    def items(self) -> int:
        value_bytes = 0 if self.value is None else itemsize(self.sides.values.dtype)
        fitting = _STAGED_BYTES // DIGITS // int(self.bytes + value_bytes)
        return min(_MOST_ITEMS if self.value is None else _MOST_PAIRS, fitting)

    @T.inline
    def run(self) -> None:
        self.tiles = T.ceildiv(self.length, self.items * DIGITS)
        self.totals = workspace((self.rows, self.bytes, DIGITS), "int32")
        self.tickets = workspace((self.rows, self.bytes), "int32")
        # For each side, tile and digit: 0 at first, then ~(the tile's count), and at last 1 + the
        # place after the tile's last such key. A window may reach back before the first tile.
        self.reports = workspace((2, _WINDOW + self.rows * self.tiles, DIGITS), "int32")
        for i in T.parallel(T.max(self.reports.size, self.totals.size)):
            for each in (self.reports, self.totals, self.tickets, self.varying):
                if i < each.size:
                    each.view(-1)[i] = 0
        self._count()
        for byte in range(self.bytes):
            self._move(byte)

    @T.inline
    def _count(self) -> None:
        share = _COUNTING_ITEMS * DIGITS
        ctas = T.min(T.ceildiv(self.length, 2 * share), _MOST_COUNTING_CTAS)
        T.device_entry("count_digits")
        thread, (row, cta) = T.thread_id([DIGITS]), divmod(T.cta_id([self.rows * ctas]), ctas)
        counts = T.alloc_shared((self.bytes, DIGITS), "int32")
        for byte in T.unroll(self.bytes):
            counts[byte, thread] = 0
        T.cuda.cta_sync()
        follow_previous_kernel()
        sample = self.code(self.keys[0, 0])
        varying, own = sample ^ sample, thread // 32 * _COUNTING_ITEMS * 32 + thread % 32
        for start in range(T.int32(cta) * share, self.length, ctas * share):
            first, keys = start + own, T.alloc_local((_COUNTING_ITEMS,), self.keys.dtype)
            _gather(keys, lambda i: self.keys[row, i], first, self.length)
            for i in T.unroll(_COUNTING_ITEMS):
                if 32 * i < self.length - first and self.keep(row, first + 32 * i):
                    varying |= self.code(keys[i]) ^ sample
                    for byte in T.unroll(self.bytes):
                        T.cuda.atomic_add(counts.ptr_to([byte, self._digit(keys[i], byte)]), 1)
        scratch = T.alloc_shared((_WARPS,), "uint64")
        in_cta = T.cuda.cta_reduce(T.uint64(varying), lambda a, b: a | b, _WARPS, scratch)
        if thread == 0:
            T.cuda.atomic_or(self.varying.data, in_cta)
        for byte in T.unroll(self.bytes):
            if counts[byte, thread]:
                T.cuda.atomic_add(self.totals.ptr_to([row, byte, thread]), counts[byte, thread])

    @T.inline
    def _move(self, byte: Index) -> None:
        T.device_entry("move_keys")
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 3 if self.items <= _MOST_PAIRS else 2})
        row = T.uint32(T.cta_id([self.rows * self.tiles])) // T.uint32(self.tiles)
        thread, ticket = T.thread_id([DIGITS]), T.shared_scalar("int32")
        warp, lane = divmod(thread, 32)
        seen = T.alloc_shared((_WARPS, DIGITS + 1), "int32")
        for other in T.unroll(_WARPS):
            seen[other, thread] = 0
        if lane == 0:
            seen[warp, _ABSENT] = 0
        follow_previous_kernel()
        if thread == 0:  # A CTA may only wait for those that have started.
            ticket = T.cuda.atomic_add(self.tickets.ptr_to([row, byte]), 1)
        side, stop = self._destination(byte), self._length(byte, row)
        if not self._is_needed(byte):
            return
        T.cuda.cta_sync()
        tile = ticket
        number, start = _WINDOW + row * self.tiles + tile, tile * self.items * DIGITS
        self.reports[1 - side, number, thread] = 0  # For the next pass.
        if start >= stop:
            return

        first = start + warp * self.items * 32 + lane
        keys, digits, values = self._load_tile(byte, 1 - side, row, first, stop)
        # Counting before ranking lets the tile report early.
        for i in T.unroll(self.items):
            T.cuda.atomic_add(seen.ptr_to([warp, digits[i]]), 1)
        T.cuda.cta_sync()
        counts = [seen[other, thread] for other in range(_WARPS)]
        count, report, place = sum(counts), self.reports.ptr_to([side, number, thread]), 0
        if tile == 0:
            place, length = block_scan(self.totals[row, byte, thread], _WARPS)
            if byte == 0 and thread == 0:
                self.sides.counts[row] = length
        T.ptx.st.relaxed.gpu.global_.s32(report, ~count if tile else 1 + place + count)

        # The tile is sorted in shared memory first, so that adjacent threads write adjacent keys.
        first_slot, staged = block_scan(T.int32(count), _WARPS)
        for other in T.unroll(_WARPS):
            seen[other, thread] = first_slot + sum(counts[:other])
        T.cuda.cta_sync()
        staged_keys = T.alloc_shared((self.items * DIGITS,), self.keys.dtype)
        if self.value is not None:
            staged_values = T.alloc_shared(staged_keys.shape, self.sides.values.dtype)
        for i in T.unroll(self.items):
            slot = _rank_in_warp(digits[i], seen[warp, :])
            if digits[i] != _ABSENT:
                staged_keys[slot] = keys[i]
                if self.value is not None:
                    staged_values[slot] = values[i]

        if tile > 0:
            place = _look_back(self.reports[side, :, thread], number)
            T.ptx.st.relaxed.gpu.global_.s32(report, 1 + place + count)
        shifts = T.alloc_shared((DIGITS,), "int32")
        shifts[thread] = place - first_slot
        T.cuda.cta_sync()
        for slot in T.serial(thread, staged, DIGITS, unroll=4):
            key, value = staged_keys[slot], 0 if self.value is None else staged_values[slot]
            self._store(side, row, T.uint32(shifts[self._digit(key, byte)] + slot), key, value)

    @T.inline
    def _load_tile(
        self, byte: Index, side: Index, row: T.Value, first: T.Value, stop: T.Value
    ) -> tuple[T.Buffer, T.Buffer, T.Buffer]:
        """A thread's keys, their digits and their values. Without values, the last is not used."""
        value, keys = self.value, T.alloc_local((self.items,), self.keys.dtype)
        values = keys if value is None else T.alloc_local(keys.shape, self.sides.values.dtype)
        kept = [32 * i < stop - first for i in range(self.items)]
        if byte == 0:
            _gather(keys, lambda i: self.keys[row, i], first, stop)
            if value is not None:
                _gather(values, lambda i: value(row, i), first, stop)
        else:
            _gather(keys, lambda i: self.sides.keys[side, row, i], first, stop)
            if self.value is not None:
                _gather(values, lambda i: self.sides.values[side, row, i], first, stop)
        digits = T.alloc_local(keys.shape, "int32")
        for i in T.unroll(self.items):
            digits[i] = T.Select(kept[i], self._digit(keys[i], byte), _ABSENT)
        if byte == 0:
            for i in T.unroll(self.items):
                if kept[i] and not self.keep(row, first + 32 * i):
                    digits[i] = _ABSENT
        return keys, digits, values


@T.inline
def _gather(
    items: T.Buffer, read: Callable[[T.Value], T.Value], first: T.Value, stop: T.Value
) -> None:
    """Reads every 32nd element, from `first` up to `stop`. No load waits for another."""
    for i in T.unroll(items.size):
        is_there = 32 * i < stop - first
        items[i] = read(T.int64(first) + 32 * i) if is_there else T.cast(0, items.dtype)


@T.inline
def _look_back(reports: T.Buffer, number: T.Value) -> Index:
    """Where one digit's keys go, for the tile with this number. A row's first tile knows."""
    place, latest, window = 0, -1, T.alloc_local((_WINDOW,), "int32")
    while latest <= 0:
        earlier = reports[number - _WINDOW :]
        for i in T.unroll(_WINDOW):
            T.ptx.ld.relaxed.gpu.global_.s32(window[i], earlier.ptr_to([_WINDOW - 1 - i]))
        latest = -1
        for i in T.unroll(_WINDOW):
            latest = window[i] if latest < 0 else latest
            if latest < 0:
                place, number = place + ~latest, number - 1
    return place + latest - 1


@T.inline
def _rank_in_warp(digit: T.Value, seen: T.Buffer) -> T.Value:
    """This lane's slot for its digit. `seen` holds each digit's next free one, and moves on."""
    alike, lane, is_set = T.uint32(ALL_LANES), T.lane_id(), 0
    for bit in T.unroll(_ABSENT.bit_length()):
        # Only as PTX do these tests become one instruction for all bits, in place of three each.
        T.ptx.and_.b32(is_set, digit, 1 << bit)
        votes = T.cuda.ballot_sync(ALL_LANES, is_set != 0)
        T.ptx.lop3.b32(votes, votes, 0, 0, _NOT_A, pred=is_set == 0)
        alike &= votes
    lower = T.popcount(alike & (T.uint32(1) << lane) - 1)
    T.cuda.warp_sync()
    slot = seen[digit] + lower
    T.cuda.warp_sync()
    if alike >> lane == 1:
        seen[digit] = slot + 1
    return slot
