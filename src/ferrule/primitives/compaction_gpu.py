"""Ordered compaction on a GPU.

There are three kernels. `_mark` tests the elements: a warp takes a few *rounds* of 1024, and stores
one bit for each. `_scan_counts` turns the CTAs' counts into offsets. `_expand` turns the bits into
results a whole CTA at a time, because memory takes long runs of writes faster than short ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias

from ferrule import lang as T
from ferrule import workspace
from ferrule.primitives.annotations import (
    Emit,
    Index,
    Item,
    Keep,
    Pad,
)
from ferrule.primitives.dtypes import itemsize
from ferrule.primitives.launches import follow_previous_kernel
from ferrule.primitives.scans import ALL_LANES, block_reduce, block_scan

_WARPS, _ROUND, _MOST_ROUNDS = 8, 1024, 4
_THREADS = 32 * _WARPS
_LIST = 32 * _THREADS  # The hits that a CTA lists at a time.
_SCAN_WARPS, _SCAN_SHARE = 16, 4
_BATCH = 4  # Results that a thread reads before it writes the first.
_LONE_WARPS, _LONE_SHARE = 32, 4  # For a small input, of which one CTA does everything.


class Candidates(NamedTuple):
    """The indices below `size`, and the test that decides which of them are *hits*."""

    size: T.Value
    keep: Keep  # Of an index.
    # Where `keep(index)` is `keep_value(elements[index])`, several elements come with one load.
    elements: T.Buffer | None = None
    keep_value: Keep = T.bool


# One row of results: its `emit`, and a function that gives the element at which the row starts.
Row: TypeAlias = tuple[Emit[Item], Callable[[], Index]]


@T.meta_class
class EmitRows(Generic[Item]):
    """An `emit` in parts, for results that go to rows which start at different alignments."""

    def __init__(self, *parts: Row[Item]) -> None:
        self.parts = parts

    def __call__(self, position: T.Value, item: Item) -> None:
        for emit, _ in self.parts:
            emit(position, item)


class Marks(NamedTuple):
    bits: T.Buffer  # [cta, warp, round, lane]
    starts: T.Buffer  # Of each CTA's results.


@T.inline
def select(candidates: Candidates, count: T.Buffer, capacity: Index | None) -> Callable[..., None]:
    """Gives the function that launches `read`, `emit` and `pad`."""
    size = candidates.size
    # Longer rounds make fewer counts to sum, once there are CTAs enough to fill the GPU.
    rounds = T.int32(T.max(T.min(size // (2048 * _WARPS * _ROUND), _MOST_ROUNDS), 1))
    ctas = T.max(T.ceildiv(size, rounds * _WARPS * _ROUND), 1)
    marks = Marks(
        workspace((ctas, _WARPS, rounds, 32), "uint32"),
        workspace((ctas,), "int64"),
    )
    # With a capacity, nobody needs the count before the results are written.
    most = _LONE_SHARE * 32 * _LONE_WARPS
    is_one_launch = T.meta_var(capacity is not None and 0 <= capacity <= most and size <= most)
    if not is_one_launch:
        _mark(candidates, marks, count)
        if ctas > 1:
            _scan_counts(marks.starts, count)

    def finish(read: Callable[[T.Value], Item], emit: Emit[Item], pad: Pad | None) -> None:
        if capacity is not None and is_one_launch:
            _compact_in_one_cta(candidates, count, capacity, read, emit, pad)
        else:
            _expand(marks, count, T.int64(-1 if capacity is None else capacity), read, emit, pad)

    return finish


@T.inline
def _compact_in_one_cta(
    candidates: Candidates,
    count: T.Buffer,
    capacity: Index,
    read: Callable[[T.Value], Item],
    emit: Emit[Item],
    pad: Pad | None,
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
def _mark(candidates: Candidates, marks: Marks, count: T.Buffer) -> None:
    (ctas, _, rounds, _), elements = marks.bits.shape, candidates.elements
    is_aligned = elements is not None and T.is_aligned(elements, 16)
    T.device_entry("mark")
    # Left to itself, the compiler saves registers by having few loads in flight.
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 4})
    cta = T.cta_id([ctas])
    lane, warp = T.thread_id([32, _WARPS])
    follow_previous_kernel()
    found = 0
    for turn in T.serial(rounds, unroll=False):
        first = ((cta * _WARPS + warp) * rounds + turn) * _ROUND
        words, is_whole = marks.bits[cta, warp, turn, :], first + _ROUND <= candidates.size
        if elements is not None and is_aligned and is_whole:
            found += _mark_vectors(elements, candidates.keep_value, first, lane, words)
        else:
            found += _mark_indices(candidates, first, lane, words)
    total = block_reduce(T.int32(found), _WARPS)
    if lane == 0 and warp == 0:
        marks.starts[cta] = total if ctas > 1 else 0
        if ctas == 1:
            count[0] = total


@T.inline
def _mark_indices(
    candidates: Candidates, first: T.Value, lane: T.Value, words: T.Buffer
) -> T.Value:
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
def _mark_vectors(
    elements: T.Buffer, keep: Keep, first: T.Value, lane: T.Value, words: T.Buffer
) -> T.Value:
    """The same with fewer, longer rows, of which each lane reads 16 bytes."""
    dtype, column = elements.dtype, T.uint32(0)
    width = 16 // itemsize(dtype)
    rows = 32 // width
    places = [first + (row * 32 + lane) * width for row in range(rows)]
    vectors = [_load(elements, place, f"{dtype}x{width}") for place in places]
    for bit in T.unroll(32):
        column |= T.uint32(T.bool(keep(vectors[bit // width][bit % width]))) << bit
    words[lane % rows * width + lane // rows] = _transpose_bits(column, lane, width)
    return T.popcount(column)


@T.inline
def _load(elements: T.Buffer, place: T.Value, dtype: str) -> T.Value:
    """As a streaming load, so that the input does not push the bits out of the L2 cache."""
    words = T.alloc_local((4,), "uint32")
    T.ptx.ld.global_.cs.v4.b32(*words, elements.ptr_to([place]))
    return T.reinterpret(dtype, T.vector(*words))


@T.inline
def _transpose_bits(column: T.Value, lane: T.Value, width: int) -> T.Value:
    """Among 32 / `width` adjacent lanes, field j of lane i becomes field i of lane j.

    A field has `width` bits. Ever smaller squares are swapped across the diagonal.
    """
    word = column
    for bits in [bits for bits in (16, 8, 4, 2, 1) if bits >= width]:
        low, is_upper = T.uint32(ALL_LANES // ((1 << bits) + 1)), lane & bits // width != 0
        other = T.tvm_warp_shuffle_xor(ALL_LANES, word, bits // width)
        kept = ~low if is_upper else low
        word = (word & kept) | ((other >> bits if is_upper else other << bits) & ~kept)
    return word


@T.jit
def _scan_counts(starts: T.Buffer, count: T.Buffer[(), None]) -> None:  # type: ignore[type-arg, syntax]
    """Replaces each CTA's count by the sum of those before it."""
    T.device_entry()
    thread = T.thread_id([32 * _SCAN_WARPS])
    follow_previous_kernel()
    total = T.int64(0)
    for chunk in range(0, starts.size, _SCAN_SHARE * 32 * _SCAN_WARPS):
        places = [chunk + thread * _SCAN_SHARE + i for i in range(_SCAN_SHARE)]
        counts = [T.int32(starts[place]) if place < starts.size else T.int32(0) for place in places]
        before, in_chunk = block_scan(T.int32(sum(counts)), _SCAN_WARPS)
        for place, own in zip(places, counts, strict=True):
            if place < starts.size:
                starts[place] = total + before
            before += own
        total += in_chunk
    if thread == 0:
        count[()] = total


@T.inline
def _expand(
    marks: Marks,
    count: T.Buffer,
    capacity: T.Value,
    read: Callable[[T.Value], Item],
    emit: Emit[Item],
    pad: Pad | None,
) -> None:
    ctas, _, rounds, _ = marks.bits.shape
    room = capacity if capacity >= 0 else T.max_value("int64")
    # A capacity far above the input's size gets CTAs that do nothing but pad.
    grid = T.max(ctas, 0 if pad is None else T.min(capacity // _LIST, 1024))
    parts = emit.parts if isinstance(emit, EmitRows) else [(emit, lambda: 0)]
    T.device_entry("expand")
    cta, thread = T.cta_id([grid]), T.thread_id([_THREADS])
    # Going through shared memory lets adjacent threads write adjacent results.
    offsets = T.alloc_shared((_LIST,), "uint16")
    follow_previous_kernel()
    total = count[0]
    if cta < ctas:
        words, start = marks.bits[cta, :].view(-1), marks.starts[cta]
        end = marks.starts[cta + 1] if cta + 1 < ctas else T.int64(total)
        # A turn costs much the same however few its bits, so sparse CTAs take only one.
        share = T.int32(rounds if end - start <= _LIST else 1)
        for first in T.serial(0, T.int32(rounds) * _THREADS, share * _THREADS, unroll=False):
            place = first + thread * share
            own = [words[place + i] if i < share else T.uint32(0) for i in range(_MOST_ROUNDS)]
            found = _list_bits(own, place * 32, offsets)
            hits = T.int32(T.max(T.min(T.min(room - start, found), _LIST), 0))
            for part, row_start in parts:
                # Going on from a multiple of 32 lets each store of a warp fill whole sectors.
                head = T.int32(-(row_start() + start) & 31) if hits >= _THREADS * _BATCH else 0
                _emit_list(start, cta * rounds * _LIST, offsets, (head, hits), read, part)
            start += found
    if pad is not None:
        position = total + cta * _THREADS + thread
        while position < capacity:
            pad(position)
            position += grid * _THREADS


@T.inline
def _list_bits(words: list[T.Value], place: T.Value, offsets: T.Buffer) -> T.Value:
    """Writes the places of a CTA's set bits in order, and gives their number.

    A thread has adjacent `words`, whose first bit is at `place`.
    """
    own = sum(map(T.popcount, words))
    before, found = block_scan(
        T.int32(own), _WARPS
    )  # Its barrier also ends the use of the last list.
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
def _emit_list(
    start: T.Value,
    first: T.Value,
    offsets: T.Buffer,
    counts: tuple[Index, T.Value],
    read: Callable[[T.Value], Item],
    emit: Emit[Item],
) -> None:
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
