"""The greedy step of NMS.

Both functions go through each row's sorted `candidates`, whose boxes `corners(row, index)` gives.
They put the survivors' indices in `kept[row]`, up to `rules.most()`, and their number in `counts`.
A candidate is compared only with the boxes that were kept, so there is no N x N matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index, Numeric
from ferrule.primitives import Sorted

Box: TypeAlias = T.Value | list[T.Value]  # x1, y1, x2, y2
_ALL_LANES = 0xFFFFFFFF
_CHUNK = 128  # Candidates in one CTA.
_WORDS = _CHUNK // 32  # In a bit mask of a chunk. Each candidate has a thread for each word.


class Rules(NamedTuple):
    """Functions for device code, since a setting may lie in a device's memory."""

    takes_part: Callable[[T.Value], Condition]  # Of a score.
    iou_threshold: Callable[[], Numeric]
    most: Callable[[], Index]  # Boxes in a row.


@T.inline
def _overlap(a: Box, b: Box) -> tuple[T.Value, T.Value]:
    """The areas of the intersection and of the union."""
    width, height = (T.max(T.min(a[i + 2], b[i + 2]) - T.max(a[i], b[i]), 0.0) for i in (0, 1))
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height, areas - width * height


@T.inline
def _suppresses(a: Box, b: Box, threshold: Numeric) -> T.Value:
    common, union = _overlap(a, b)
    return common > 0 and common / union > threshold


@T.inline
def select_on_gpu(
    candidates: Sorted,
    corners: Callable[[T.Value, T.Value], T.Value],
    rules: Rules,
    kept: T.Buffer,
    counts: T.Buffer,
) -> None:
    """Each CTA takes a chunk of candidates.

    All CTAs test theirs against the boxes that have been kept so far, as those appear. Only the
    choice within a chunk has to wait for the chunks before it.
    """
    (rows, room), size = kept.shape, candidates.keys.shape[1]
    kept_boxes = ferrule.workspace((rows, room), "float32x4")
    progress = ferrule.workspace((rows,), "uint64")  # Chunks done << 32 | boxes kept.
    tickets = ferrule.workspace((1,), "int32")
    for row in T.parallel(rows):
        progress[row], counts[row] = 0, 0
        if row == 0:
            tickets[0] = 0

    T.device_entry("select_boxes")
    T.cta_id([rows * T.ceildiv(size, _CHUNK)])
    own, word = T.thread_id([_CHUNK, _WORDS])
    is_leader, news = own == 0 and word == 0, T.shared_scalar("uint64")
    if is_leader:  # A CTA may only wait for those that have started.
        news = T.cuda.atomic_add(tickets.data, 1)
    T.cuda.cta_sync()
    chunk, row = divmod(T.int64(news), rows)
    present = candidates.counts[row] - chunk * _CHUNK
    if present <= 0:
        return
    threshold, most = rules.iou_threshold(), rules.most()
    index = candidates.values[row, chunk * _CHUNK + T.min(own, present - 1)]
    box, boxes = corners(row, index), T.alloc_shared((_CHUNK,), "float32x4")
    is_alive = T.alloc_shared((_WORDS, _CHUNK), "bool")
    if word == 0:
        boxes[own] = box
    T.cuda.cta_sync()
    rivals = T.alloc_shared((_WORDS, _CHUNK), "uint32")  # The earlier candidates that overlap one.
    found = T.uint32(0)
    for bit in range(T.min(own - word * 32, 32)):
        found |= T.uint32(_suppresses(boxes[word * 32 + bit], box, threshold)) << bit
    rivals[word, own] = found

    alive, done, total = own < present, 0, 0
    while done < chunk:
        if is_leader:
            latest = T.uint64(0)
            while latest >> 32 <= done and T.int32(latest) < most:
                T.ptx.ld.acquire.gpu.global_.u64(latest, progress.ptr_to([row]))
            news = latest
        T.cuda.cta_sync()
        tested, done, total = total, T.int32(news >> 32), T.int32(news)
        if total >= most:
            return
        for first in range(tested, total, _CHUNK):
            if word == 0 and first + own < total:
                boxes[own] = kept_boxes[row, first + own]
            T.cuda.cta_sync()
            for other in T.serial(
                word, T.min(total - first, _CHUNK) if alive else 0, _WORDS, unroll=4
            ):
                alive &= not _suppresses(boxes[other], box, threshold)
            T.cuda.cta_sync()
        T.cuda.cta_sync()
    is_alive[word, own] = alive
    T.cuda.cta_sync()

    chosen = _choose(is_alive, rivals)
    rank = total + sum(T.popcount(chosen[w] & _bits_below(own - 32 * w)) for w in range(_WORDS))
    is_chosen = any(own // 32 == w and chosen[w] >> own % 32 & 1 != 0 for w in range(_WORDS))
    if word == 0 and is_chosen and rank < most:
        kept[row, rank], kept_boxes[row, rank] = index, box
    T.cuda.cta_sync()
    if is_leader:
        total = T.min(total + sum(T.popcount(bits) for bits in chosen), T.int32(most))
        counts[row] = total
        T.ptx.st.release.gpu.global_.u64(
            progress.ptr_to([row]), T.uint64((chunk + 1) << 32 | total)
        )


@T.inline
def _bits_below(count: T.Value) -> T.Value:
    return ~(T.uint32(_ALL_LANES) << T.max(count, 0))


@T.inline
def _choose(is_alive: T.Buffer, rivals: T.Buffer) -> list[T.Value]:
    """The set of a chunk's candidates that are kept. Each warp works it out for itself."""
    lane, chosen = T.lane_id(), T.alloc_local((_WORDS,), "uint32")
    for word in T.unroll(_WORDS):
        own = word * 32 + lane
        is_free = all(is_alive[part, own] for part in range(_WORDS))
        for earlier in T.unroll(word):
            is_free &= rivals[earlier, own] & chosen[earlier] == 0
        # Each round settles at least one more lane, and usually a few rounds settle all.
        near, guess, better = (
            rivals[word, own],
            T.uint32(0),
            T.cuda.ballot_sync(_ALL_LANES, is_free),
        )
        while better != guess:
            guess = better
            better = T.cuda.ballot_sync(_ALL_LANES, is_free and near & guess == 0)
        chosen[word] = guess
    return [chosen[word] for word in range(_WORDS)]


@T.inline
def select_on_cpu(
    candidates: Sorted,
    corners: Callable[[T.Value, T.Value], T.Value],
    rules: Rules,
    kept: T.Buffer,
    counts: T.Buffer,
) -> None:
    rows, room = kept.shape
    # In groups of 16, coordinate by coordinate, so that one test takes a few vector instructions.
    groups = ferrule.workspace((rows, T.ceildiv(room, 16), 4, 16), "float32")
    for row in T.parallel(rows):
        total, threshold, most = 0, rules.iou_threshold(), rules.most()
        for rank in range(candidates.counts[row]):
            if total == most:
                break
            index = candidates.values[row, rank]
            box = corners(row, index)
            for group in range(T.ceildiv(total, 16)):
                hits = 0
                for i in T.serial(16, unroll=False):
                    common, union = _overlap([groups[row, group, c, i] for c in range(4)], box)
                    hits |= common / union > threshold
                if hits:
                    break
            else:
                group, slot = divmod(total, 16)
                for i in range(slot, 1 + slot if slot else 16):  # Copies fill a new group.
                    for c in T.unroll(4):
                        groups[row, group, c, i] = box[c]
                kept[row, total] = index
                total += 1
        counts[row] = total
