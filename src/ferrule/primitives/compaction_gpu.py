"""Ordered compaction on a GPU.

A warp takes a few rounds of 1024 elements, with a word of bits for each lane. A block then
expands its bits together, because memory takes long runs of writes faster than short ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule import lang as T
from ferrule import workspace
from ferrule.ir.types import SCALARS
from ferrule.primitives.launches import follow_previous_kernel
from ferrule.primitives.scans import ALL_LANES, block_reduce, block_scan

_WARPS, _ROUND, _MOST_ROUNDS = 8, 1024, 4
_THREADS = 32 * _WARPS
_LIST = 32 * _THREADS  # The hits that a block lists at a time.
_SCAN_WARPS, _SCAN_SHARE = 16, 4
_BATCH = 4  # Results that a thread reads before it writes the first.
_LONE_WARPS, _LONE_SHARE = 32, 4  # Of a block that does everything.


class Candidates(NamedTuple):
    size: Any
    keep: Callable[[Any], Any]  # Of an index.
    # Where `keep(index)` is `keep_value(elements[index])`, several elements come with one load.
    elements: Any = None
    keep_value: Any = None


@T.meta_class
class EmitRows:
    """An `emit` in parts, for results that go to rows which start at different alignments.

    A part is an `emit`, and a function that gives the element at which its row starts.
    """

    def __init__(self, *parts: tuple[Callable[[Any, Any], None], Callable[[], Any]]) -> None:
        self.parts = parts

    def __call__(self, position: Any, item: Any) -> None:
        for emit, _ in self.parts:
            emit(position, item)


class Marks(NamedTuple):
    bits: Any  # [block, warp, round, lane]
    starts: Any  # Of each block's results.


@T.inline
def select(candidates: Candidates, count: Any, capacity: Any) -> Callable[..., None]:
    """Gives the function that launches `read`, `emit` and `pad`."""
    size = candidates.size
    # Longer rounds make fewer counts to sum, once there are blocks enough to fill the GPU.
    rounds = T.int32(T.max(T.min(size // (2048 * _WARPS * _ROUND), _MOST_ROUNDS), 1))
    blocks = T.max(T.ceildiv(size, rounds * _WARPS * _ROUND), 1)
    marks = Marks(
        workspace((blocks, _WARPS, rounds, 32), "uint32"),
        workspace((blocks,), "int64"),
    )
    # With a capacity, nobody needs the count before the results are written.
    most = _LONE_SHARE * 32 * _LONE_WARPS
    is_one_launch = T.meta_var(capacity is not None and 0 <= capacity <= most and size <= most)
    if not is_one_launch:
        _mark(candidates, marks, count)
        if blocks > 1:
            _sum_blocks(marks.starts, count)

    def finish(read: Any, emit: Any, pad: Any) -> None:
        if is_one_launch:
            _compact_in_one_block(candidates, count, capacity, read, emit, pad)
        else:
            _expand(marks, count, T.int64(-1 if capacity is None else capacity), read, emit, pad)

    return finish


@T.inline
def _compact_in_one_block(
    candidates: Candidates, count: Any, capacity: Any, read: Any, emit: Any, pad: Any
) -> None:
    size, room = T.int32(candidates.size), T.int32(capacity)
    share = T.ceildiv(size, 32 * _LONE_WARPS)
    T.device_entry("compact")
    thread = T.thread_id([32 * _LONE_WARPS])
    follow_previous_kernel()
    first, word = thread * share, 0
    for i in T.unroll(_LONE_SHARE):
        if i < share and first + i < size:
            word |= T.int32(T.bool(candidates.keep(T.int64(first + i)))) << i
    position, total = block_scan(T.popcount(word), _LONE_WARPS)
    if thread == 0:
        count[0] = total
    while word != 0 and position < room:
        emit(T.int64(position), read(T.int64(first + T.ctz(word))))
        position, word = position + 1, word & word - 1
    if pad is not None:
        for rest in T.serial(total + thread, room, 32 * _LONE_WARPS, unroll=False):
            pad(T.int64(rest))


@T.inline
def _mark(candidates: Candidates, marks: Marks, count: Any) -> None:
    (blocks, _, rounds, _), elements = marks.bits.shape, candidates.elements
    is_aligned = elements is not None and T.is_aligned(elements, 16)
    T.device_entry("mark")
    # Left to itself, the compiler saves registers by having few loads under way.
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 4})
    block = T.cta_id([blocks])
    lane, warp = T.thread_id([32, _WARPS])
    follow_previous_kernel()
    found = 0
    for turn in T.serial(rounds, unroll=False):
        first = ((block * _WARPS + warp) * rounds + turn) * _ROUND
        words, is_whole = marks.bits[block, warp, turn], first + _ROUND <= candidates.size
        if elements is not None and is_aligned and is_whole:
            found += _mark_vectors(candidates, first, lane, words)
        else:
            found += _mark_indices(candidates, first, lane, words)
    total = block_reduce(found, _WARPS)
    if lane == 0 and warp == 0:
        marks.starts[block] = total if blocks > 1 else 0
        if blocks == 1:
            count[0] = total


@T.inline
def _mark_indices(candidates: Candidates, first: Any, lane: Any, words: Any) -> Any:
    """A warp reads 32 rows of 32 elements, and exchanges bits only when all have arrived."""
    keep, column = candidates.keep, T.uint32(0)
    # With `elements`, this is only for the ends, and for a tensor that is not aligned.
    if candidates.elements is None and first + _ROUND <= candidates.size:
        for row in T.serial(32, unroll=True):
            column |= T.uint32(T.bool(keep(first + lane + row * 32))) << row
    elif first < candidates.size:
        last = T.int32(T.min(candidates.size - first, _ROUND)) - 1
        for row in T.serial(32, unroll=True):
            is_kept = T.bool(keep(first + T.min(lane + row * 32, last)))
            column |= T.uint32(is_kept & (lane + row * 32 <= last)) << row
    words[lane] = _transpose_bits(column, lane, 1)
    return T.popcount(column)


@T.inline
def _mark_vectors(candidates: Candidates, first: Any, lane: Any, words: Any) -> Any:
    """The same with fewer, longer rows, of which each lane reads 16 bytes."""
    dtype, column = candidates.elements.dtype, T.uint32(0)
    width = 16 // SCALARS[dtype].bytes
    rows = 32 // width
    places = [first + (row * 32 + lane) * width for row in range(rows)]
    vectors = [_load(candidates.elements, place, f"{dtype}x{width}") for place in places]
    for bit in T.unroll(32):
        column |= T.uint32(T.bool(candidates.keep_value(vectors[bit // width][bit % width]))) << bit
    words[lane % rows * width + lane // rows] = _transpose_bits(column, lane, width)
    return T.popcount(column)


@T.inline
def _load(elements: Any, place: Any, dtype: str) -> Any:
    """As a streaming load, so that the input does not push the bits out of the L2 cache."""
    words = T.alloc_local((4,), "uint32")
    T.ptx.ld.global_.cs.v4.b32(*words, elements.ptr_to([place]))
    return T.reinterpret(dtype, T.vector(*words))


@T.inline
def _transpose_bits(column: Any, lane: Any, width: int) -> Any:
    """Among 32 / `width` adjacent lanes, field j of lane i becomes field i of lane j.

    A field has `width` bits. Ever smaller blocks are swapped across the diagonal.
    """
    word = column
    for bits in [bits for bits in (16, 8, 4, 2, 1) if bits >= width]:
        low, is_upper = T.uint32(ALL_LANES // ((1 << bits) + 1)), lane & bits // width != 0
        other = T.tvm_warp_shuffle_xor(ALL_LANES, word, bits // width)
        kept = ~low if is_upper else low
        word = (word & kept) | ((other >> bits if is_upper else other << bits) & ~kept)
    return word


@T.jit
def _sum_blocks(starts: T.Buffer, count: T.Buffer[(), None]) -> None:
    """Replaces each block's count by the sum of those before it."""
    T.device_entry()
    thread = T.thread_id([32 * _SCAN_WARPS])
    follow_previous_kernel()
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
def _expand(marks: Marks, count: Any, capacity: Any, read: Any, emit: Any, pad: Any) -> None:
    blocks, _, rounds, _ = marks.bits.shape
    room = capacity if capacity >= 0 else T.max_value("int64")
    # A capacity far above the input's size gets blocks that do nothing but pad.
    grid = T.max(blocks, 0 if pad is None else T.min(capacity // _LIST, 1024))
    parts = emit.parts if isinstance(emit, EmitRows) else [(emit, lambda: 0)]
    T.device_entry("expand")
    block, thread = T.cta_id([grid]), T.thread_id([_THREADS])
    # Going through shared memory lets adjacent threads write adjacent results.
    offsets = T.alloc_shared((_LIST,), "uint16")
    follow_previous_kernel()
    total = count[0]
    if block < blocks:
        words, start = marks.bits[block].view(-1), marks.starts[block]
        end = marks.starts[block + 1] if block + 1 < blocks else T.int64(total)
        # A turn costs much the same however few its bits, so sparse blocks take only one.
        share = T.int32(rounds if end - start <= _LIST else 1)
        for first in T.serial(0, T.int32(rounds) * _THREADS, share * _THREADS, unroll=False):
            place = first + thread * share
            own = [words[place + i] if i < share else T.uint32(0) for i in range(_MOST_ROUNDS)]
            found = _list_bits(own, place * 32, offsets)
            hits = T.int32(T.max(T.min(T.min(room - start, found), _LIST), 0))
            for part, row_start in parts:
                # Going on from a multiple of 32 lets each store of a warp fill whole sectors.
                head = T.int32(-(row_start() + start) & 31) if hits >= _THREADS * _BATCH else 0
                _emit_list(start, block * rounds * _LIST, offsets, (head, hits), read, part)
            start += found
    if pad is not None:
        position = total + block * _THREADS + thread
        while position < capacity:
            pad(position)
            position += grid * _THREADS


@T.inline
def _list_bits(words: Any, place: Any, offsets: Any) -> Any:
    """Writes the places of a block's set bits in order, and gives their number.

    A thread has adjacent `words`, whose first bit is at `place`.
    """
    own = sum(map(T.popcount, words))
    before, found = block_scan(own, _WARPS)  # Its barrier also ends the use of the last list.
    slot = before + own
    for i in tuple(reversed(range(len(words)))):
        rest = words[i]
        while rest != 0:  # From the top, since the highest bit takes one instruction to find.
            bit = 31 - T.clz(rest)
            rest ^= T.uint32(1) << (bit & 31)
            slot -= 1
            offsets[slot] = place + i * 32 + bit
    T.cuda.cta_sync()
    return found


@T.inline
def _emit_list(start: Any, first: Any, offsets: Any, counts: Any, read: Any, emit: Any) -> None:
    """`counts` has the hits that come before the first whole batch, and all of them."""
    (head, hits), hit = counts, T.thread_id()
    if hit < head:
        emit(start + hit, read(first + offsets[hit]))
    hit += head
    for _ in T.serial((hits - head) // (_THREADS * _BATCH), unroll=False):
        items = [read(first + offsets[hit + _THREADS * i]) for i in range(_BATCH)]
        for i, item in enumerate(items):
            emit(start + hit + _THREADS * i, item)
        hit += _THREADS * _BATCH
    for rest in T.serial(hit, hits, _THREADS, unroll=False):
        emit(start + rest, read(first + offsets[rest]))
