"""A radix sort for the GPU, after Adinets and Merrill's Onesweep.

One launch counts the digits of every byte. Then a pass is one launch, in which a block sorts a tile
and learns from the blocks before it where the tile's keys go. A block has a thread for each digit.
"""

from __future__ import annotations

from typing import Any

from ferrule import lang as T
from ferrule.ir.types import SCALARS
from ferrule.lang.host import workspace
from ferrule.primitives.radix import DIGITS, RadixSort
from ferrule.primitives.scans import ALL_LANES, block_scan

_WARPS = DIGITS // 32
_MOST_ITEMS = 16  # Keys in one thread.
_STAGED_BYTES = 36 * 1024
_RESIDENT_BLOCKS = 3
_WINDOW = 8  # Earlier tiles whose reports are fetched at once.
_MOST_COUNTING_BLOCKS = 512  # For a row. Each ends with an atomic for every digit.


class GpuRadixSort(RadixSort):
    @property
    def items(self) -> int:
        value_bytes = 0 if self.value is None else SCALARS[self.sides.values.dtype].bytes
        return min(_MOST_ITEMS, _STAGED_BYTES // DIGITS // int(self.bytes + value_bytes))

    @T.inline
    def run(self) -> None:
        self.tiles = T.ceildiv(self.length, self.items * DIGITS)
        self.totals = workspace((self.rows, self.bytes, DIGITS), "int32")
        self.tickets = workspace((self.bytes,), "int32")
        # For each side, tile and digit: 0 at first, then ~(the tile's count), and at last 1 + the
        # count up to the tile's end.
        self.reports = workspace((2, self.rows * self.tiles, DIGITS), "int32")
        for i in T.parallel(T.max(self.reports.size, self.totals.size)):
            for each in (self.reports, self.totals, self.tickets, self.varying):
                if i < each.size:
                    each.view(-1)[i] = 0
        self._count()
        for byte in range(self.bytes):
            self._move(byte)

    @T.inline
    def _load(self, byte: Any, side: Any, row: Any, indices: Any, stop: Any) -> Any:
        """The keys, and a bit for each that takes part. No load waits for the one before it."""
        keys, kept = T.alloc_local((len(indices),), self.keys.dtype), 0
        if byte == 0:
            for i, index in enumerate(indices):
                keys[i] = self.keys[row, T.min(index, stop - 1)]
                kept |= (
                    T.int32(T.bool(self.keep(row, T.min(index, stop - 1))) & (index < stop)) << i
                )
        else:
            for i, index in enumerate(indices):
                keys[i] = self.sides.keys[side, row, T.min(index, stop - 1)]
                kept |= T.int32(index < stop) << i
        return keys, kept

    @T.inline
    def _count(self) -> None:
        blocks = T.min(self.tiles, _MOST_COUNTING_BLOCKS)
        T.device_entry("count_digits")
        thread, (row, block) = T.thread_id([DIGITS]), divmod(T.cta_id([self.rows * blocks]), blocks)
        counts = T.alloc_shared((self.bytes, DIGITS), "int32")
        for byte in T.unroll(self.bytes):
            counts[byte, thread] = 0
        T.cuda.cta_sync()
        sample, varying = self.code(self.keys[0, 0]), T.uint64(0)
        for first in range(T.int32(block) * 8 * DIGITS, self.length, blocks * 8 * DIGITS):
            indices = [first + i * DIGITS + thread for i in range(8)]
            keys, kept = self._load(0, 0, row, indices, self.length)
            for i in T.unroll(8):
                if kept >> i & 1:
                    varying |= self.code(keys[i]) ^ sample
                    for byte in T.unroll(self.bytes):
                        T.cuda.atomic_add(counts.ptr_to([byte, self._digit(keys[i], byte)]), 1)
        scratch = T.alloc_shared((_WARPS,), "uint64")
        varying = T.cuda.cta_reduce(varying, lambda a, b: a | b, _WARPS, scratch)
        if thread == 0:
            T.cuda.atomic_or(self.varying.data, varying)
        for byte in T.unroll(self.bytes):
            if counts[byte, thread]:
                T.cuda.atomic_add(self.totals.ptr_to([row, byte, thread]), counts[byte, thread])

    @T.inline
    def _move(self, byte: Any) -> None:
        T.device_entry("move_keys")
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": _RESIDENT_BLOCKS})
        T.cta_id([self.rows * self.tiles])
        thread, ticket = T.thread_id([DIGITS]), T.shared_scalar("uint32")
        if not self._is_needed(byte):
            return
        if thread == 0:  # A block may only wait for those that have started.
            ticket = T.cuda.atomic_add(self.tickets.ptr_to([byte]), 1)
        side, (warp, lane) = self._destination(byte), divmod(thread, 32)
        seen = T.alloc_shared((_WARPS, DIGITS), "int32")
        for other in T.unroll(_WARPS):
            seen[other, thread] = 0
        T.cuda.cta_sync()
        number = T.int32(ticket)
        row, tile = (T.int32(x) for x in divmod(ticket, T.uint32(self.tiles)))
        self.reports[1 - side, number, thread] = 0  # For the next pass.
        start, stop = tile * self.items * DIGITS, self._length(byte, row)
        if start >= stop:
            return

        indices = [start + (warp * self.items + i) * 32 + lane for i in range(self.items)]
        keys, kept = self._load(byte, 1 - side, row, indices, stop)
        # Counting before ranking starts all the loads together, and lets the tile report early.
        in_row = self.totals[row, byte, thread]
        digits = [self._digit(keys[i], byte) for i in range(self.items)]
        for i, digit in enumerate(digits):
            if kept >> i & 1:
                T.cuda.atomic_add(seen.ptr_to([warp, digit]), 1)
        values = [self._value(byte, 1 - side, row, T.min(i, stop - 1)) for i in indices]
        T.cuda.cta_sync()
        counts = [seen[other, thread] for other in range(_WARPS)]
        count, reports = sum(counts), self.reports[side, :, thread]
        T.ptx.st.relaxed.gpu.global_.s32(reports.ptr_to([number]), ~count)

        # The tile is sorted in shared memory first, so that adjacent threads write adjacent keys.
        place, length = block_scan(in_row, _WARPS)
        if byte == 0 and tile == 0 and thread == 0:
            self.sides.counts[row] = length
        slot, staged = block_scan(count, _WARPS)
        place -= slot
        for other in T.unroll(_WARPS):
            seen[other, thread] = slot
            slot += counts[other]
        T.cuda.cta_sync()
        staged_keys = T.alloc_shared((self.items * DIGITS,), self.keys.dtype)
        if self.value is not None:
            staged_values = T.alloc_shared(staged_keys.shape, self.sides.values.dtype)
        for i, digit in enumerate(digits):
            slot = _rank_in_warp(digit, kept >> i & 1 != 0, seen[warp])
            if kept >> i & 1:
                staged_keys[slot] = keys[i]
                if self.value is not None:
                    staged_values[slot] = values[i]

        earlier = _look_back(reports, number, tile)
        T.ptx.st.relaxed.gpu.global_.s32(reports.ptr_to([number]), 1 + earlier + count)
        shifts = T.alloc_shared((DIGITS,), "int32")
        shifts[thread] = place + earlier
        T.cuda.cta_sync()
        for i in T.serial(thread, staged, DIGITS, unroll=4):
            key, value = staged_keys[i], 0 if self.value is None else staged_values[i]
            self._store(side, row, shifts[self._digit(key, byte)] + i, key, value)


@T.inline
def _look_back(reports: Any, number: Any, tiles: Any) -> Any:
    """One digit's count in the `tiles` that come before the tile with this number."""
    total, window = 0, T.alloc_local((_WINDOW,), "int32")
    while tiles > 0:
        for i in T.unroll(_WINDOW):
            earlier = reports.ptr_to([number - T.min(i + 1, tiles)])
            T.ptx.ld.relaxed.gpu.global_.s32(window[i], earlier)
        for i in T.unroll(_WINDOW):
            if window[i] == 0 or tiles == 0:
                break
            total += window[i] - 1 if window[i] > 0 else ~window[i]
            number, tiles = number - 1, 0 if window[i] > 0 else tiles - 1
    return total


@T.inline
def _rank_in_warp(digit: Any, is_kept: Any, seen: Any) -> Any:
    """This lane's slot for its digit. `seen` holds each digit's next free one, and moves on."""
    alike = T.cuda.ballot_sync(ALL_LANES, is_kept)
    for bit in T.unroll(8):
        spread = digit << 31 - bit >> 31
        alike &= ~(T.cuda.ballot_sync(ALL_LANES, spread != 0) ^ T.uint32(spread))
    lower = T.popcount(alike & (T.uint32(1) << T.lane_id()) - 1)
    T.cuda.warp_sync()
    earlier = seen[digit]
    T.cuda.warp_sync()
    if is_kept and lower == 0:
        seen[digit] = earlier + T.popcount(alike)
    return earlier + lower
