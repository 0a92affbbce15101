"""Ordered compaction.

The input is read once, into one bit per element and a count per tile. The counts are summed, which
settles the size of the result before it needs memory. Then each tile expands its bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule import lang as T
from ferrule.lang.host import workspace
from ferrule.plugins.host_values import target
from ferrule.primitives.scans import ALL_LANES, block_exclusive_sum

_WARPS = 8
_WORDS = 32 * _WARPS  # In a tile: one for each thread.
_TILE = 32 * _WORDS
_SCAN_WARPS = 16


@T.inline
def compact(
    size: Any, keep: Callable[[Any], Any], emit: Callable[[Any, Any], None], count: Any
) -> None:
    """In host code: find the indices below `size` for which `keep(index)` holds.

    Their number goes to the scalar tensor `count`. Then `emit(position, index)` runs once for each,
    where `position` counts them in order of index. Both functions are device code.
    """
    tiles = T.max(T.ceildiv(T.int64(size), _TILE), 1)
    bits = workspace((tiles, _WORDS), "uint32")
    starts = workspace((tiles,), "int64")
    if target().device == "cuda":
        _mark_on_gpu(T.int64(size), keep, bits, starts, count.view(1))
        if tiles > 1:
            _sum_tiles_on_gpu(starts, count)
        _expand_on_gpu(emit, bits, starts)
    else:
        _compact_on_cpu(T.int64(size), keep, emit, bits, starts, count.view(1))


@T.inline
def _mark_on_gpu(size: Any, keep: Any, bits: Any, starts: Any, count: Any) -> None:
    T.device_entry("mark")
    tile = T.cta_id([bits.shape[0]])
    thread = T.thread_id([_WORDS])
    warp, lane = divmod(thread, 32)
    # A warp reads 32 rows of 32 elements, and votes only when all those loads are under way.
    first = tile * _TILE + warp * 1024 + lane
    column = T.uint32(0)
    if (tile + 1) * _TILE <= size:
        for row in T.serial(32, unroll=True):
            column |= T.uint32(T.bool(keep(first + row * 32))) << row
    else:
        for row in T.serial(32, unroll=True):
            if first + row * 32 < size:
                column |= T.uint32(T.bool(keep(first + row * 32))) << row
    word = _transpose_bits(column, lane)
    bits[tile, thread] = word
    found = T.cuda.cta_sum(T.popcount(word), _WARPS, T.alloc_shared((_WARPS,), "int32").data)
    if thread == 0:
        starts[tile] = found if bits.shape[0] > 1 else 0
        if bits.shape[0] == 1:
            count[0] = found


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
def _sum_tiles_on_gpu(starts: T.Buffer, count: T.Buffer[(), None]) -> None:
    """Replaces each tile's count by the sum of those before it."""
    share = 16
    T.device_entry()
    thread = T.thread_id([32 * _SCAN_WARPS])
    total = T.int64(0)
    for chunk in range(0, starts.size, share * 32 * _SCAN_WARPS):
        first = chunk + thread * share
        counts = [
            T.int32(starts[first + i]) if first + i < starts.size else 0 for i in range(share)
        ]
        before, in_chunk = block_exclusive_sum(sum(counts), _SCAN_WARPS)
        for i, own in enumerate(counts):
            if first + i < starts.size:
                starts[first + i] = total + before
            before += own
        total += in_chunk
    if thread == 0:
        count[()] = total


@T.inline
def _expand_on_gpu(emit: Any, bits: Any, starts: Any) -> None:
    T.device_entry("expand")
    tile = T.cta_id([bits.shape[0]])
    thread = T.thread_id([_WORDS])
    word, start = bits[tile, thread], starts[tile]
    slot, found = block_exclusive_sum(T.popcount(word), _WARPS)
    # Going through shared memory lets adjacent threads write adjacent results.
    offsets = T.alloc_shared((_TILE,), "uint16")
    while word != 0:
        offsets[slot] = thread * 32 + T.ctz(word)
        word &= word - 1
        slot += 1
    T.cuda.cta_sync()
    for hit in range(thread, found, _WORDS):
        emit(start + hit, tile * _TILE + offsets[hit])


@T.inline
def _compact_on_cpu(size: Any, keep: Any, emit: Any, bits: Any, starts: Any, count: Any) -> None:
    for tile in T.parallel(bits.shape[0]):
        found = 0
        for slot in range(T.ceildiv(T.min(size - tile * _TILE, _TILE), 32)):
            first = tile * _TILE + slot * 32
            word = T.uint32(0)
            if first + 32 <= size:  # A constant length lets the loop be vectorised.
                for bit in T.serial(32, unroll=False):
                    word |= T.uint32(T.bool(keep(first + bit))) << bit
            else:
                for bit in range(size - first):
                    word |= T.uint32(T.bool(keep(first + bit))) << bit
            bits[tile, slot] = word
            found += T.popcount(word)
        starts[tile] = found
    for _ in T.parallel(1):
        total = T.int64(0)
        for tile in range(bits.shape[0]):
            starts[tile], total = total, total + starts[tile]
        count[0] = total
    for tile in T.parallel(bits.shape[0]):
        position = starts[tile]
        for slot in range(T.ceildiv(T.min(size - tile * _TILE, _TILE), 32)):
            word = bits[tile, slot]
            while word != 0:
                emit(position, tile * _TILE + slot * 32 + T.ctz(word))
                word &= word - 1
                position += 1
