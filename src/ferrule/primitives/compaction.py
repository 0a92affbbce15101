"""Ordered compaction.

The input is read once, into one bit per element and a count per tile. The counts are summed, which
settles the size of the result before it needs memory. Then each tile expands its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ferrule import lang as T
from ferrule import target, workspace
from ferrule.primitives import compaction_gpu
from ferrule.primitives.annotations import (
    Emit,
    Index,
    Item,
    Keep,
    Pad,
)
from ferrule.primitives.compaction_gpu import Candidates, EmitRows, Row

_WORDS = 256  # In a tile on the CPU.
_TILE = 32 * _WORDS
_BATCH = 4


def _itself(index: T.Value) -> T.Value:
    return index


class Selection:
    """The indices that `select` has found."""

    def __init__(self, finish: Callable[..., None]) -> None:
        self._finish = finish

    def for_each(
        self,
        emit: Emit[Item] | Sequence[Row[Item]],
        *,
        read: Callable[[T.Value], Item] | None = None,
        pad: Pad | None = None,
    ) -> None:
        """Launches `emit(position, index)` for each of them.

        With `read`, `emit` gets `read(index)` in place of the index. A GPU has several reads under
        way at once. With a capacity, positions stop there, and `pad(position)` runs for those left
        over.

        When the results go to several rows, `emit` can be a list with a pair for each row: its
        `emit`, and a function that gives the element at which it starts. A GPU then aligns its
        stores to each row.
        """
        whole = EmitRows(*emit) if isinstance(emit, Sequence) else emit
        self._finish(_itself if read is None else read, whole, pad)


@T.inline
def select(size: Index, keep: Keep, count: T.Buffer, *, capacity: Index | None = None) -> Selection:
    """The first half of `compact`, for host code that picks its `emit` or uses several.

    With a `capacity` from 0 up, `keep` may run and `count` be written as late as in `for_each`.
    """
    return _select(Candidates(T.int64(size), keep), count.view(1), capacity)


@T.inline
def select_values(
    x: T.Buffer, keep: Keep, count: T.Buffer, *, capacity: Index | None = None
) -> Selection:
    """`select` for the flat indices of `x` whose elements pass `keep(value)`, with wider loads."""
    # Booleans are loaded as bytes, and a true one need not be 1.
    is_bool = T.meta_var(x.dtype == "bool")
    elements = (x.view("uint8") if is_bool else x).view(-1)

    def passes(value: T.Value) -> T.Value | bool:
        return keep(value != 0 if is_bool else value)

    candidates = Candidates(T.int64(x.size), lambda at: passes(elements[at]), elements, passes)
    return _select(candidates, count.view(1), capacity)


@T.inline
def _select(candidates: Candidates, count: T.Buffer, capacity: Index | None) -> Selection:
    if target().device == "cuda":
        return Selection(compaction_gpu.select(candidates, count, capacity))
    tiles = T.ceildiv(candidates.size, _TILE)
    bits, starts = workspace((tiles, _WORDS), "uint32"), workspace((tiles,), "int64")
    _mark_on_cpu(candidates.size, candidates.keep, bits, starts, count)
    expand = partial(_expand_on_cpu, candidates.size, bits, starts)
    room = T.int64(-1 if capacity is None else capacity)
    return Selection(partial(_cut_and_pad_on_cpu, expand, count, room))


def compact(size: Index, keep: Keep, emit: Emit[T.Value], count: T.Buffer) -> None:
    """In host code: find the indices below `size` for which `keep(index)` holds.

    Their number goes to the scalar tensor `count`. Then `emit(position, index)` runs once for each,
    where `position` counts them in order of index. Both functions are device code.
    """
    select(size, keep, count).for_each(emit)


@T.inline
def _cut_and_pad_on_cpu(
    expand: Callable[[Emit[T.Value]], None],
    count: T.Buffer,
    capacity: T.Value,
    read: Callable[[T.Value], Item],
    emit: Emit[Item],
    pad: Pad | None,
) -> None:
    def emit_if_room(position: T.Value, index: T.Value) -> None:
        if T.uint64(position) < T.uint64(capacity):
            emit(position, read(index))

    expand(emit_if_room)
    if pad is not None:
        for tile in T.parallel(T.ceildiv(T.max(capacity, 0), _TILE)):
            for position in T.serial(
                T.max(tile * _TILE, count[0]), T.min((tile + 1) * _TILE, capacity)
            ):
                pad(position)


@T.inline
def _mark_on_cpu(
    size: T.Value, keep: Keep, bits: T.Buffer, starts: T.Buffer, count: T.Buffer
) -> None:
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


@T.inline
def _expand_on_cpu(size: T.Value, bits: T.Buffer, starts: T.Buffer, emit: Emit[T.Value]) -> None:
    for tile in T.parallel(bits.shape[0]):
        # Branching on each bit would be mispredicted, so every word gives a few offsets, of which
        # only the true ones are counted.
        offsets, found = T.alloc_local((_TILE + _BATCH,), "uint16"), 0
        words = T.ceildiv(T.min(size - tile * _TILE, _TILE), 32)
        for slot in range(0, words, 2):
            high = bits[tile, slot + 1] if slot + 1 < words else T.uint32(0)
            word = T.uint64(high) << 32 | bits[tile, slot]
            written = found
            found += T.popcount(word)
            while True:
                for i in T.unroll(_BATCH):
                    # The top bit spares `ctz` its branch for a zero.
                    offsets[written + i] = slot * 32 + T.ctz(word | T.uint64(1) << 63)
                    word &= word - 1
                written += _BATCH
                if word == 0:
                    break
        start = starts[tile]
        for hit in range(found):
            emit(start + hit, tile * _TILE + offsets[hit])
