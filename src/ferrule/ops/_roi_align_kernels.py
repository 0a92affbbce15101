"""The kernels of `roi_align`.

A box is divided into *bins*, one for each pixel of its result. A bin is the mean of a grid of
bilinear *samples*, and a sample has two *taps* along each axis: a pixel, and its weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ferrule import lang as T
from ferrule.ops.annotations import Condition

_THREADS = 256
_CHANNELS = 8  # For one thread.


class Regions(NamedTuple):
    """Where each box lies, in the pixels of its level."""

    frames: T.Buffer  # float32x4: the left and the top, and a bin's width and height.
    grids: T.Buffer  # int32x4: a bin's samples across and down, the level and the image.


@T.meta_class
class _Axis:
    """The samples of one bin along one axis."""

    def __init__(self, start: T.Value, size: T.Value, samples: T.Value, extent: T.Value) -> None:
        self.start, self.size, self.samples, self.extent = start, size, samples, extent

    @T.inline
    def span(self, is_adaptive: Condition) -> tuple[T.Value, T.Value]:
        """Leaves out samples that are far outside, so that a wild box takes a bounded time."""
        first, count = T.int32(0), self.samples
        if is_adaptive and count > 16:  # They are then from half a pixel to one apart.
            before = T.int32((-1 - self.start) / self.size * T.float32(count))
            first = T.min(T.max(before, 1) - 1, count)
            count = T.min(count - first, 2 * self.extent + 8)
        return first, first + count

    def position(self, sample: T.Value) -> T.Value:
        return self.start + (T.float32(sample) + 0.5) * self.size / T.float32(self.samples)

    def reaches(self, position: T.Value) -> T.Value:
        return (position >= -1) & (position <= T.float32(self.extent))

    def taps(self, position: T.Value) -> list[tuple[T.Value, T.Value]]:
        inside = T.min(T.max(position, 0.0), T.float32(self.extent - 1))
        low, fraction = T.min(T.int32(inside), self.extent - 1), inside - T.floor(inside)
        return [(low, 1 - fraction), (T.min(low + 1, self.extent - 1), fraction)]


@T.inline
def pool(levels: Sequence[T.Buffer], regions: Regions, is_adaptive: Condition, y: T.Buffer) -> None:
    """A thread finds the taps of one bin once, for several channels.

    Those channels go slowest, so that all the boxes read a plane while the cache holds it.
    """
    boxes, channels, height, width = (T.uint32(extent) for extent in y.shape)
    bins, results = height * width, y.view(y.shape[0], y.shape[1], y.shape[2] * y.shape[3])
    blocks, groups = T.ceildiv(boxes * bins, _THREADS), T.ceildiv(channels, _CHANNELS)

    T.device_entry("pool_bins")
    group, part = divmod(T.uint32(T.cta_id([T.int64(blocks) * groups])), blocks)
    own = part * _THREADS + T.uint32(T.thread_id([_THREADS]))
    box, place = divmod(T.min(own, boxes * bins - 1), bins)
    row, column = divmod(place, width)
    frame, grid = regions.frames[box], regions.grids[box]
    level = levels[grid[2]]  # type: ignore[call-overload]  # A variadic input takes a Value.
    first = group * _CHANNELS
    level_height, level_width = T.int32(level.shape[2]), T.int32(level.shape[3])
    across = _Axis(frame[0] + T.float32(column) * frame[2], frame[2], grid[0], level_width)
    down = _Axis(frame[1] + T.float32(row) * frame[3], frame[3], grid[1], level_height)
    pixels = T.uint32(level_height * level_width)
    image = level.view(-1)[T.int64(grid[3]) * (channels * pixels) :]
    planes = [T.min(first + k, channels - 1) * pixels for k in range(_CHANNELS)]

    totals = T.alloc_local((_CHANNELS,), "float32")
    for k in T.unroll(_CHANNELS):
        totals[k] = 0.0
    (left, right), (top, bottom) = across.span(is_adaptive), down.span(is_adaptive)
    for j in T.serial(left, right, unroll=False):
        at_x = across.position(j)
        columns = across.taps(at_x)
        for i in T.serial(top, bottom if across.reaches(at_x) else top, unroll=False):
            at_y = down.position(i)
            if down.reaches(at_y):
                for (r, by_row), (c, by_column) in itertools.product(down.taps(at_y), columns):
                    pixel, weight = T.uint32(r * level_width + c), by_row * by_column
                    for k in T.unroll(_CHANNELS):
                        totals[k] = T.fma(T.float32(image[planes[k] + pixel]), weight, totals[k])

    share = 1 / T.max(T.float32(grid[0]) * T.float32(grid[1]), 1.0)
    for k in T.unroll(_CHANNELS):
        if own < boxes * bins and first + k < channels:
            results[box, first + k, place] = totals[k] * share
