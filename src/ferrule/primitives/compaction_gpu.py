"""Ordered compaction on a GPU.

A warp takes a few rounds of 1024 elements, with a word of bits for each lane. Marking notes where
each warp's results start, so that warps expand their bits without waiting for each other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ferrule import lang as T
from ferrule.lang.host import workspace
from ferrule.primitives.scans import ALL_LANES, block_scan, warp_scan

_WARPS, _ROUND, _MOST_ROUNDS = 8, 1024, 4
_SCAN_WARPS, _SCAN_SHARE = 16, 4


class Marks(NamedTuple):
    bits: Any  # [block, warp, round, lane]
    block_starts: Any
    warp_starts: Any  # Within the block.


def _follow_previous_kernel() -> None:
    """Each kernel is made ready while the one before it runs, which hides most of its launch."""
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()


@T.inline
def mark(size: Any, keep: Any, count: Any) -> Marks:
    # Longer rounds make fewer counts to sum, once there are blocks enough to fill the GPU.
    rounds = T.int32(T.max(T.min(size // (2048 * _WARPS * _ROUND), _MOST_ROUNDS), 1))
    blocks = T.max(T.ceildiv(size, rounds * _WARPS * _ROUND), 1)
    marks = Marks(
        workspace((blocks, _WARPS, rounds, 32), "uint32"),
        workspace((blocks,), "int64"),
        workspace((blocks, _WARPS), "int32"),
    )
    _mark_blocks(size, keep, marks, count)
    if blocks > 1:
        _sum_blocks(marks.block_starts, count)
    return marks


@T.inline
def _mark_blocks(size: Any, keep: Any, marks: Marks, count: Any) -> None:
    blocks, _, rounds, _ = marks.bits.shape
    T.device_entry("mark")
    block = T.cta_id([blocks])
    lane, warp = T.thread_id([32, _WARPS])
    _follow_previous_kernel()
    found = 0
    for turn in T.serial(rounds, unroll=False):
        # A warp reads 32 rows of 32 elements, and exchanges bits only when all have arrived.
        first = ((block * _WARPS + warp) * rounds + turn) * _ROUND
        column = T.uint32(0)
        if first + _ROUND <= size:
            for row in T.serial(32, unroll=True):
                column |= T.uint32(T.bool(keep(first + lane + row * 32))) << row
        elif first < size:
            last = T.int32(size - first) - 1
            for row in T.serial(32, unroll=True):
                is_kept = T.bool(keep(first + T.min(lane + row * 32, last)))
                column |= T.uint32(is_kept & (lane + row * 32 <= last)) << row
        marks.bits[block, warp, turn, lane] = _transpose_bits(column, lane)
        found += T.popcount(column)
    before, total = block_scan(found, _WARPS)
    if lane == 0:
        marks.warp_starts[block, warp] = before
    if lane == 0 and warp == 0:
        marks.block_starts[block] = total if blocks > 1 else 0
        if blocks == 1:
            count[0] = total


@T.inline
def _transpose_bits(column: Any, lane: Any) -> Any:
    """Bit j of lane i becomes bit i of lane j, by swapping ever smaller blocks off the diagonal."""
    word = column
    for width, low in (
        (16, 0xFFFF),
        (8, 0xFF00FF),
        (4, 0xF0F0F0F),
        (2, 0x33333333),
        (1, 0x55555555),
    ):
        other = T.tvm_warp_shuffle_xor(ALL_LANES, word, width)
        kept = ~T.uint32(low) if lane & width else T.uint32(low)
        word = (word & kept) | ((other >> width if lane & width else other << width) & ~kept)
    return word


@T.jit
def _sum_blocks(starts: T.Buffer, count: T.Buffer[(), None]) -> None:
    """Replaces each block's count by the sum of those before it."""
    T.device_entry()
    thread = T.thread_id([32 * _SCAN_WARPS])
    _follow_previous_kernel()
    total = T.int64(0)
    for chunk in range(0, starts.size, _SCAN_SHARE * 32 * _SCAN_WARPS):
        places = [chunk + thread * _SCAN_SHARE + i for i in range(_SCAN_SHARE)]
        counts = [T.int32(starts[place]) if place < starts.size else 0 for place in places]
        before, in_chunk = block_scan(sum(counts), _SCAN_WARPS)
        for place, own in zip(places, counts, strict=True):
            if place < starts.size:
                starts[place] = total + before
            before += own
        total += in_chunk
    if thread == 0:
        count[()] = total


@T.inline
def expand(marks: Marks, count: Any, emit: Any, capacity: Any, pad: Any) -> None:
    blocks, _, rounds, _ = marks.bits.shape
    room = capacity if capacity >= 0 else T.max_value("int64")
    # A capacity far above the input's size gets blocks that do nothing but pad.
    grid = T.max(blocks, 0 if pad is None else T.min(capacity // (_WARPS * _ROUND), 1024))
    T.device_entry("expand")
    block = T.cta_id([grid])
    lane, warp = T.thread_id([32, _WARPS])
    # Going through shared memory lets adjacent lanes write adjacent results.
    offsets = T.alloc_shared((_WARPS, _ROUND), "uint16")[warp]
    _follow_previous_kernel()
    total = count[0]
    if block < blocks:
        start = marks.block_starts[block] + marks.warp_starts[block, warp]
        upcoming = marks.bits[block, warp, 0, lane]
        for turn in T.serial(rounds, unroll=False):
            word = upcoming
            upcoming = marks.bits[block, warp, T.min(turn + 1, rounds - 1), lane]
            found = _list_bits(word, lane, offsets)
            first = ((block * _WARPS + warp) * rounds + turn) * _ROUND
            hits = T.int32(T.max(T.min(T.min(room - start, found), _ROUND), 0))
            for hit in T.serial(lane, hits, 32, unroll=4):
                emit(start + hit, first + offsets[hit])
            T.cuda.warp_sync()
            start += found
    if pad is not None:
        position = total + (block * _WARPS + warp) * 32 + lane
        while position < capacity:
            pad(position)
            position += grid * _WARPS * 32


@T.inline
def _list_bits(word: Any, lane: Any, offsets: Any) -> Any:
    """Writes the places of a warp's set bits in order, and gives their number."""
    slot = warp_scan(T.popcount(word))
    found, rest = T.tvm_warp_shuffle(ALL_LANES, slot, 31), word
    while rest != 0:  # From the top, since the highest bit takes one instruction to find.
        bit = 31 - T.clz(rest)
        rest ^= T.uint32(1) << (bit & 31)
        slot -= 1
        offsets[slot] = lane * 32 + bit
    T.cuda.warp_sync()
    return found
