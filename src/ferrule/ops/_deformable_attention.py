"""Multi-scale deformable attention, as in Deformable DETR."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import (
    DLPackTensor,
    Examples,
    InputSpec,
    TensorT,
)
from ferrule.ops.any_floats import FLOATS
from ferrule.ops.calls import reused
from ferrule.plugins.calling.access import direct

_GPU_LANES = {"float32": 4, "float16": 8, "bfloat16": 8}  # The channels in one 16-byte load.


@ferrule.plugin(namespace="ferrule")
class DeformableAttentionPlugin:
    """For each query and head, a weighted sum of bilinear samples from several feature maps."""

    value = ferrule.Input(*FLOATS, ndim=4)  # [batch, pixels, heads, channels]
    shapes = ferrule.Input("int64", "int32", ndim=2)  # [levels, 2]: height and width
    starts = ferrule.Input(like="shapes", ndim=1)  # [levels]: the first pixel of each
    locations = ferrule.Input(*FLOATS, ndim=6)  # Like weights, with x and y
    weights = ferrule.Input(like="value", ndim=5)  # [batch, queries, heads, levels, points]

    def outputs(
        self,
        value: InputSpec,
        shapes: InputSpec,
        starts: InputSpec,
        locations: InputSpec,
        weights: InputSpec,
    ) -> ferrule.TensorSpec:
        batch, _, heads, channels = value.shape
        _, queries, _, levels, points = weights.shape
        for name, tensor, expected in (
            ("weights", weights, (batch, queries, heads, levels, points)),
            ("locations", locations, (batch, queries, heads, levels, points, 2)),
            ("shapes", shapes, (levels, 2)),
            ("starts", starts, (levels,)),
        ):
            ferrule.require(
                tensor.shape == expected, f"{name} must be {expected}, but is {tensor.shape}"
            )
        return ferrule.TensorSpec((batch, queries, heads * channels), value.dtype)

    def enqueue(
        self,
        value: T.Buffer,
        shapes: T.Buffer,
        starts: T.Buffer,
        locations: T.Buffer,
        weights: T.Buffer,
        y: T.Buffer,
    ) -> None:
        size = T.prod(value.shape[1:])
        assert size < 2**31, f"one image's values must be fewer than 2^31, but are {size}"
        lanes = T.meta_var(16 if ferrule.target().device == "cpu" else _GPU_LANES[value.dtype])
        if value.shape[3] % lanes == 0 and T.is_aligned(value, 16) and T.is_aligned(y, 16):
            _attend(value, shapes, starts, locations, weights, y, lanes)
        else:
            _attend(value, shapes, starts, locations, weights, y, 1)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        shapes, starts = np.array([[4, 5], [2, 3]]), np.array([0, 20])
        for channels in (16, 7):
            value = rng.standard_normal((1, 26, 3, channels), np.float32)
            locations = rng.uniform(-0.2, 1.2, (1, 5, 3, 2, 4, 2)).astype(np.float32)
            yield {}, (value, shapes, starts, locations, rng.random((1, 5, 3, 2, 4), np.float32))
        shapes, starts = np.array([[1, 6], [3, 2], [1, 1]]), np.array([0, 6, 12])
        value, weights = (rng.standard_normal(s, "f") for s in ((2, 13, 1, 32), (2, 4, 1, 3, 5)))
        locations = rng.uniform(-2, 3, (*weights.shape, 2)).astype(np.float32) ** 3 / 4
        yield {}, (value, shapes, starts, locations, weights)

    def reference(
        self,
        value: np.ndarray,
        shapes: np.ndarray,
        starts: np.ndarray,
        locations: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        (batch, _, heads, channels), queries = value.shape, weights.shape[1]
        total = np.zeros((batch, queries, heads, channels))
        image, head = np.arange(batch).reshape(-1, 1, 1, 1), np.arange(heads).reshape(-1, 1)
        for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
            pixels = value[:, start : start + height * width]
            framed = np.zeros((batch, height + 5, width + 5, heads, channels))
            framed[:, 2:-3, 2:-3] = pixels.reshape(batch, height, width, heads, channels)
            extents = np.array([width, height], np.float64)
            at = np.fmin(np.fmax(locations[:, :, :, level] * extents - 0.5, -2), extents) + 2
            for corner in itertools.product((0, 1), repeat=2):
                tap = at.astype(int) + corner
                share = np.prod(1 - abs(tap - at), axis=-1) * weights[:, :, :, level]
                total += (framed[image, tap[..., 1], tap[..., 0], head] * share[..., None]).sum(3)
        return total.reshape(batch, queries, heads * channels).astype(value.dtype)


@T.inline
def _attend(
    value: T.Buffer,
    shapes: T.Buffer,
    starts: T.Buffer,
    locations: T.Buffer,
    weights: T.Buffer,
    y: T.Buffer,
    lanes: int,
) -> None:
    """One iteration computes `lanes` adjacent channels of one head for one query."""
    batch, pixels, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    rows, stride = batch * queries * heads, T.int32(heads * channels)
    images = value.view(batch, pixels * heads * channels)
    row_weights = weights.view(rows, levels, points)
    row_locations = locations.view(rows, levels, points, 2)
    suffix = f"x{lanes}" if lanes > 1 else ""
    for worker in T.parallel(y.size // lanes):
        row = worker * lanes // channels
        query, channel = divmod(worker * lanes, stride)
        image = images[query // queries, :]
        total = T.cast(0.0, f"float32{suffix}")
        for level in range(levels):
            rows_given, columns_given, start = shapes[level, 0], shapes[level, 1], starts[level]
            is_small = T.uint64(rows_given | columns_given | start) < 2**31
            fits = is_small and start + T.int64(rows_given) * columns_given <= pixels
            assert fits, "a level's start and shape reach outside `value`"
            height, width = T.int32(rows_given), T.int32(columns_given)
            first = T.int32(start) * stride + T.int32(channel)
            for point in T.serial(T.int32(points), unroll=4):
                weight = T.float32(row_weights[row, level, point])
                left, across = _cell(row_locations[row, level, point, 0], width)
                top, down = _cell(row_locations[row, level, point, 1], height)
                for dy, dx in itertools.product((0, 1), repeat=2):
                    share = weight * (down if dy else 1 - down) * (across if dx else 1 - across)
                    offset = first + ((top + dy) * width + left + dx) * stride
                    is_inside = (T.uint32(top + dy) < height) & (T.uint32(left + dx) < width)
                    found = T.cast(0.0, f"{value.dtype}{suffix}")
                    if is_inside:
                        found = image.vload([offset], found.dtype)
                    total = T.fma(T.cast(found, total.dtype), share, total)
        y.view(-1).vstore([worker * lanes], T.cast(total, f"{y.dtype}{suffix}"))


@T.inline
def _cell(location: T.Value, extent: T.Value) -> tuple[T.Value, T.Value]:
    """The pixel before a location from 0 to 1, and how far on the location lies."""
    position = T.fma(T.float32(location), T.float32(extent), -0.5)
    position = T.min(T.max(position, -2.0), T.float32(extent))  # NaN is outside too.
    return T.int32(T.floor(position)), position - T.floor(position)


def deformable_attention(
    value: TensorT,
    shapes: DLPackTensor,
    starts: DLPackTensor,
    locations: DLPackTensor,
    weights: DLPackTensor,
) -> TensorT:
    """Multi-scale deformable attention, as [batch, queries, heads * channels].

    `value` is [batch, pixels, heads, channels], and holds each level's pixels in row-major order.
    Level l is `shapes[l]` = (height, width) and begins at pixel `starts[l]`. `weights` is
    [batch, queries, heads, levels, points], and `locations` adds an axis with x and y from 0 to 1.
    """
    result: TensorT = _call()(value, shapes, starts, locations, weights)
    return result


@reused("DeformableAttentionPlugin")
def _call(creator: ferrule.Creator) -> Callable[..., object]:
    return direct(creator())
