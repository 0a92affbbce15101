"""Pools boxes of one feature map, or of a pyramid of them, to a fixed size."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops._roi_align_kernels import Regions, pool
from ferrule.ops.annotations import Examples, Index, InputSpec, TensorT, shape_of
from ferrule.ops.any_floats import FLOATS, AnyFloats, UntypedTensor
from ferrule.ops.calls import reused
from ferrule.ops.limits import MAX_INPUTS
from ferrule.plugins.calling.access import direct

_LARGEST_SETTING = 2**14  # Of a result's side, and of a sampling ratio.
_NUDGE = 1e-6  # So that rounding does not put a box of a canonical size one level too low.


@ferrule.plugin(namespace="ferrule")
class RoiAlignPlugin:
    """Each box as [channels, output_height, output_width], from the level that suits its size."""

    boxes = ferrule.Input(*FLOATS, ndim=2)  # [K, 4]: x1, y1, x2, y2. In [K, 5] the image is first.
    images = ferrule.Input("int64", ndim=1)  # [K]. Without it, boxes of [K, 4] are in image 0.
    levels = ferrule.Input(*FLOATS, ndim=4)  # [N, C, H, W], the finest first
    scales: list[float]  # For each level, its pixels in one unit of the boxes.
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = -1  # Samples along a bin's side. Up to 0, it is the side, rounded up.
    aligned: bool = False
    canonical_scale: float = 224.0
    canonical_level: int = 4

    def validate(self) -> None:
        for name, side in (
            ("output_height", self.output_height),
            ("output_width", self.output_width),
        ):
            fits = (side >= 1) & (side <= _LARGEST_SETTING)
            ferrule.require(fits, f"{name} must be from 1 to {_LARGEST_SETTING}, not {side}")
        ferrule.require(
            self.sampling_ratio <= _LARGEST_SETTING,
            f"sampling_ratio must be at most {_LARGEST_SETTING}, not {self.sampling_ratio}",
        )
        ferrule.require(
            self.canonical_scale > 0, f"canonical_scale must be above 0, not {self.canonical_scale}"
        )

    def outputs(
        self, boxes: InputSpec, images: InputSpec | None = None, *levels: InputSpec
    ) -> ferrule.TensorSpec:
        count, columns = boxes.shape
        if images is None:
            ferrule.require(
                (columns == 4) | (columns == 5),
                f"boxes must be [K, 4] or [K, 5], not {boxes.shape}",
            )
        else:
            ferrule.require(
                (columns == 4) & (images.shape[0] == count),
                f"boxes and images must be [K, 4] and [K], not {boxes.shape} and {images.shape}",
            )
        ferrule.require(
            len(levels) == len(self.scales),
            f"there are {len(levels)} levels, but {len(self.scales)} scales",
        )
        batch, channels = levels[0].shape[:2]
        for level in levels[1:]:
            ferrule.require(
                (level.shape[0] == batch) & (level.shape[1] == channels),
                f"each level must have {batch} images of {channels} channels, unlike {level.shape}",
            )
        shape = count, channels, self.output_height, self.output_width
        return ferrule.TensorSpec(shape, levels[0].dtype)

    def enqueue(
        self, boxes: UntypedTensor, images: T.Buffer | None, *levels: T.Buffer, y: T.Buffer
    ) -> None:
        scales = self.checked_scales(len(levels))
        if y.size == 0:
            return
        for level in levels:
            size = T.prod(level.shape[1:])
            assert size > 0, "a level has no pixels to sample"
            assert size < 2**30, f"an image of a level has fewer than 2^30 elements, not {size}"
        bins = y.size // y.shape[1]
        assert bins < 2**29, f"the boxes have fewer than 2^29 bins in all, not {bins}"
        pool(levels, self.locate(boxes, images, levels, scales), self.sampling_ratio <= 0, y)

    def checked_scales(self, count: Index) -> T.Value:
        """As a vector, which a kernel gets among its arguments, so that nothing is uploaded."""
        scales = T.alloc_local((MAX_INPUTS,), "float32")
        for i in T.serial(MAX_INPUTS, unroll=False):
            scales[i] = self.scales[T.min(i, count - 1)]
            assert 0 < scales[i] < math.inf, "a scale must be above 0, and finite"
            if 0 < i < count:
                assert scales[i] < scales[i - 1], "the finest level must come first"
        return T.vector(*(scales[i] for i in range(MAX_INPUTS)))

    def locate(
        self,
        boxes: UntypedTensor,
        images: T.Buffer | None,
        levels: Sequence[T.Buffer],
        scales: T.Value,
    ) -> Regions:
        """A box that has no level or no image gets no samples, and so gives zeros."""
        (count, columns), batch, last = boxes.shape, levels[0].shape[0], len(levels) - 1
        regions = Regions(*(ferrule.workspace((count,), x) for x in ("float32x4", "int32x4")))
        numbers, sides = AnyFloats(boxes), (self.output_width, self.output_height)
        for box in T.parallel(count):
            row = T.alloc_local((5,), "float32")
            row[0] = 0.0
            numbers.read(box * columns, columns, row[5 - columns :])
            image = T.int64(row[0]) if row[0] >= 0 else T.int64(-1)
            if images is not None:
                image = images[box]
            level = 0
            if last > 0:
                side = T.sqrt((row[3] - row[1]) * (row[4] - row[2]))
                wanted = (
                    T.float32(self.canonical_level) + T.log2(side / self.canonical_scale) + _NUDGE
                )
                finest, coarsest = (T.int32(-T.log2(scales[i])) for i in (0, last))
                level = T.min(T.max(T.int32(T.floor(wanted)), finest), coarsest) - finest
                level = -1 if T.isnan(side) else level
            regions.frames[box], regions.grids[box] = T.float32x4(0), T.int32x4(0)
            assert 0 <= image < batch, "a box's image is outside the batch"
            if 0 <= level <= last:
                shift = 0.5 if self.aligned else 0.0
                left, top, right, bottom = (row[i] * scales[level] - shift for i in range(1, 5))
                sizes = [
                    (length if self.aligned else T.max(length, 1.0)) / T.float32(bins)
                    for length, bins in zip((right - left, bottom - top), sides, strict=True)
                ]
                samples = [
                    T.int32(self.sampling_ratio)
                    if self.sampling_ratio > 0
                    else T.int32(T.max(T.ceil(size), 0.0))
                    for size in sizes
                ]
                regions.frames[box] = T.vector(left, top, *sizes)
                regions.grids[box] = T.vector(*samples, level, T.int32(image))
        return regions

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        def boxes(count: int, largest: float) -> np.ndarray:
            corners = rng.uniform(-8, 30, (count, 2))
            sides = largest ** rng.random((count, 2))
            return np.concatenate([corners, corners + sides], 1, dtype=np.float32)

        levels = [rng.standard_normal((2, 9, 16 >> i, 20 >> i), np.float32) for i in range(3)]
        fields = {
            "scales": [0.5, 0.25, 0.125],
            "output_height": 3,
            "sampling_ratio": 2,
            "canonical_scale": 30.0,
        }
        yield fields, (boxes(11, 40), rng.integers(0, 2, 11), *levels)
        fields = {"scales": [0.5], "output_height": 2, "output_width": 3, "aligned": True}
        yield fields, (boxes(6, 200), rng.integers(0, 2, 6), levels[0])

    def reference(
        self, boxes: np.ndarray, images: np.ndarray | None, *levels: np.ndarray
    ) -> np.ndarray:
        boxes, scales = boxes.astype(np.float32), np.array(self.scales, np.float32)
        if images is None:
            images = boxes[:, 0] if boxes.shape[1] == 5 else np.zeros(len(boxes))
        if not ((images >= 0) & (images < len(levels[0]))).all():
            raise ValueError("a box's image is outside the batch")
        if not (scales > np.append(scales[1:], 0)).all():
            raise ValueError("the scales must fall, and be above 0")
        finest, coarsest = (int(-np.log2(scales[i])) for i in (0, -1))
        y = np.zeros((len(boxes), levels[0].shape[1], self.output_height, self.output_width))
        for result, image, corners in zip(y, images, boxes[:, -4:].reshape(-1, 2, 2), strict=True):
            with np.errstate(all="ignore"):
                ratio = np.sqrt(np.prod(corners[1] - corners[0])) / np.float32(self.canonical_scale)
                wanted = np.floor(self.canonical_level + np.log2(ratio) + _NUDGE)
            level = np.clip(wanted, finest, coarsest) - finest if len(levels) > 1 else 0
            if level < len(levels):
                x = levels[int(level)][int(image)].astype(np.float64)
                (left, top), (right, bottom) = corners * scales[int(level)] - 0.5 * self.aligned
                down = self.weights(top, bottom, self.output_height, x.shape[1])
                result[...] = down @ x @ self.weights(left, right, self.output_width, x.shape[2]).T
        return y.astype(levels[0].dtype)

    def weights(self, start: np.float32, stop: np.float32, bins: int, extent: int) -> np.ndarray:
        """For the reference: what each pixel of an axis adds to each bin, as [bins, extent]."""
        size = (stop - start if self.aligned else max(stop - start, np.float32(1))) / bins
        samples = self.sampling_ratio if self.sampling_ratio > 0 else max(math.ceil(size), 0)
        steps = (np.arange(samples, dtype=np.float32) + 0.5) * size / samples
        at = (start + np.arange(bins, dtype=np.float32)[:, None] * size + steps)[..., None]
        tents = np.maximum(1 - abs(np.clip(at, 0, extent - 1) - np.arange(extent)), 0)
        return np.asarray((tents * ((at >= -1) & (at <= extent))).sum(1) / max(samples, 1))


def roi_align(
    x: TensorT | Sequence[TensorT],
    boxes: TensorT | Sequence[TensorT],
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> TensorT:
    """As `torchvision.ops.roi_align`. The boxes are [K, 5], or a list with [L, 4] for each image.

    With lists of levels and of their scales, the finest first, each box is pooled from the level
    that torchvision's `MultiScaleRoIAlign` gives it. A box whose image is outside the batch reads
    nothing and raises `ExecutionError`, on a GPU from a later call.
    """
    images = None
    if isinstance(boxes, (list, tuple)):
        boxes, images = _joined(boxes)
    elif (shape := shape_of(boxes))[1:] != (5,):
        raise ferrule.ArgumentError(f"boxes must be [K, 5] or a list of [L, 4], not {shape}")
    call = _call(_several(output_size), _several(spatial_scale), sampling_ratio, aligned)
    result: TensorT = call(boxes, images, *_several(x))
    return result


def _several(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def _joined(lists: Sequence[Any]) -> tuple[Any, Any]:
    """All the images' boxes, and the image of each, as integers: 16-bit floats would round them."""
    shapes = [shape_of(each) for each in lists]
    if not shapes or any(shape[1:] != (4,) for shape in shapes):
        raise ferrule.ArgumentError(f"a list of boxes has [L, 4] for each image, not {shapes}")
    if len(lists) == 1:
        return lists[0], None
    library = _library_of(lists[0])
    images = [library.full_like(each[:, 0], i, dtype=library.int64) for i, each in enumerate(lists)]
    return library.concatenate(lists), library.concatenate(images)


def _library_of(tensor: Any) -> Any:
    """The module of its functions. PyTorch's and CuPy's tensors do not name theirs."""
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__()
    for name, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
        if name in sys.modules and isinstance(tensor, getattr(sys.modules[name], kind)):
            return sys.modules[name]
    raise ferrule.ArgumentError(f"boxes of {type(tensor)} must be joined into one [K, 5] first")


@reused("RoiAlignPlugin")
def _call(
    creator: ferrule.Creator,
    size: tuple[int, ...],
    scales: tuple[float, ...],
    ratio: int,
    aligned: bool,
) -> Callable[..., object]:
    if len(size) not in (1, 2):
        raise ferrule.ArgumentError(f"output_size is one integer or two, not {size}")
    sides = {"output_height": size[0], "output_width": size[-1]}
    return direct(creator(scales=list(scales), sampling_ratio=ratio, aligned=aligned, **sides))
