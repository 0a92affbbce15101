"""Placing buffers in one block of memory, so that those alive at different times share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 256


class Lifetime(NamedTuple):
    """A buffer that is needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


class _Heap:
    def __init__(self) -> None:
        self.size = 0
        self._hole_ends: dict[int, int] = {}  # By where they start.
        self._hole_starts: dict[int, int] = {}  # By where they end.

    def take(self, size: int) -> int:
        holes = ((end - start, start) for start, end in self._hole_ends.items())
        tightest = min((hole for hole in holes if hole[0] >= size), default=None)
        # When nothing fits the heap grows, starting inside the hole at its end if there is one.
        start = tightest[1] if tightest else self._hole_starts.get(self.size, self.size)
        if start in self._hole_ends:
            end = self._hole_ends.pop(start)
            del self._hole_starts[end]
            if end > start + size:
                self._add_hole(start + size, end)
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        end = start + size
        self._add_hole(self._hole_starts.pop(start, start), self._hole_ends.pop(end, end))

    def _add_hole(self, start: int, end: int) -> None:
        self._hole_ends[start] = end
        self._hole_starts[end] = start


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the size of the whole."""
    events = []
    for index, (size, first, last) in enumerate(buffers):
        if size:
            size += -size % ALIGNMENT
            # Within a step, everything is placed, the largest first, before anything is released.
            events += [(first, False, -size, index), (last, True, -size, index)]
    heap, offsets = _Heap(), [0] * len(buffers)
    for _, released, negated_size, index in sorted(events):
        if released:
            heap.release(offsets[index], -negated_size)
        else:
            offsets[index] = heap.take(-negated_size)
    return offsets, heap.size
