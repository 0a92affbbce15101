"""Samples images and volumes at the positions that a grid gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import (
    DLPackTensor,
    Examples,
    Index,
    InputSpec,
    Numeric,
    TensorT,
)
from ferrule.ops.any_floats import FLOATS, AnyFloats, UntypedTensor
from ferrule.ops.calls import reused
from ferrule.plugins.calling.access import direct

_PADDING_MODES = ("zeros", "border", "reflection")
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # Along each axis.
_KEYS_A = -0.75  # The parameter of cubic convolution, as PyTorch and ONNX have it.
_GPU_WORKERS = 1024  # Threads wanted on each SM. With fewer points, threads split the channels.
_GPU_LOADS = 16  # In flight at once in a thread.


@ferrule.plugin(namespace="ferrule")
class GridSamplePlugin:
    """x [N, C, (D,) H, W] at the positions in grid [N, (d,) h, w, 2 or 3], from -1 to 1."""

    x = ferrule.Input(*FLOATS)
    grid = ferrule.Input(*FLOATS)
    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: str = "zeros"
    align_corners: bool = False
    tolerance = 1e-3  # A float32 position in a long axis has few bits left for its fraction.

    def validate(self) -> None:
        ferrule.require(
            self.padding_mode in _PADDING_MODES,
            f"padding_mode must be zeros, border or reflection, not {self.padding_mode}",
        )

    def outputs(self, x: InputSpec, grid: InputSpec) -> ferrule.TensorSpec:
        ferrule.require(x.ndim in (4, 5), f"x must have 4 or 5 axes, but is {x.shape}")
        if self.mode == "cubic":
            ferrule.require(x.ndim == 4, f"in cubic mode x must have 4 axes, but is {x.shape}")
        ferrule.require(
            (grid.ndim == x.ndim) & (grid.shape[0] == x.shape[0]) & (grid.shape[-1] == x.ndim - 2),
            f"for x of {x.shape}, grid must have the same rank and batch, and a last axis of "
            f"{x.ndim - 2}, but is {grid.shape}",
        )
        return ferrule.TensorSpec(x.shape[:2] + grid.shape[1:-1], x.dtype)

    def enqueue(self, x: T.Buffer, grid: UntypedTensor, y: T.Buffer) -> None:
        batch, channels, points = x.shape[0], x.shape[1], T.prod(grid.shape[1:-1])
        pixels = T.prod(x.shape[2:])
        if y.size == 0:
            return
        largest = channels * T.max(pixels, points)
        assert pixels > 0, "x has no pixels to sample"
        assert largest < 2**31, f"an image has fewer than 2^31 elements, not {largest}"
        step = 2**31 // largest  # Images in a launch, so that offsets fit a quicker 32 bits.
        for first in range(0, batch, step):
            stop = T.min(first + step, batch)
            for axes in (2,) if self.mode == "cubic" else (2, 3):
                if x.ndim == axes + 2:
                    self.sample(
                        x.view(batch, channels, pixels)[first:stop],
                        AnyFloats(grid),
                        first * points,
                        y.view(batch, channels, points)[first:stop],
                        [T.int32(x.shape[-1 - axis]) for axis in range(axes)],
                    )

    def sample(
        self,
        x: T.Buffer,
        grid: AnyFloats,
        first_point: Index,
        y: T.Buffer,
        extents: list[T.Value],
    ) -> None:
        """A *worker* is one iteration of the parallel loop: a thread on a GPU.

        It finds the taps (pixels and weights) of a few points once, and uses them for several
        channels.
        """
        (batch, channels, points), pixels = y.shape, x.shape[2]
        is_gpu = T.meta_var(ferrule.target().device == "cuda")
        corners = T.meta_var(_TAPS[self.mode] ** len(extents))
        run, together = T.meta_var((1, min(_GPU_LOADS // corners, 4)) if is_gpu else (64, 1))
        runs = T.ceildiv(points, run)
        enough_workers = T.multiprocessors() * (_GPU_WORKERS if is_gpu else 4)
        share = T.ceildiv(channels, T.ceildiv(enough_workers, batch * runs) * together) * together
        shares = T.ceildiv(channels, share)
        channels32, pixels32, points32, runs32, share32, shares32 = (
            T.uint32(n) for n in (channels, pixels, points, runs, share, shares)
        )
        source, results, axes = x.view(-1), y.view(-1), len(extents)
        for worker in T.parallel(T.uint32(batch * shares * runs)):
            rest = worker // runs32
            image = rest // shares32 if shares > 1 else rest
            first, channel = (worker - rest * runs32) * run, (rest - image * shares32) * share32
            offsets = T.alloc_local((corners, run), "int32")  # Negative outside the image.
            weights = T.alloc_local((corners, run), "float32")
            length = 1 if is_gpu else T.int32(T.min(points32 - first, run))
            mine = T.alloc_local((run, axes), "float32")
            point = first_point + (image * points32 + first)
            grid.read(point * axes, length * axes, mine.view(-1))
            if self.padding_mode == "reflection":  # Out here, the loops inside can be vectorised.
                self.locate(mine, length, extents, offsets, weights, True)
            else:
                self.locate(mine, length, extents, offsets, weights, False)

            start = image * channels32 + channel
            last = start + T.min(share32, channels32 - channel) - 1
            for plane in T.serial(start, last + 1, together, unroll=False):
                for i in range(length):
                    planes = [T.min(plane + k, last) if k else plane for k in range(together)]
                    taken = offsets[:, i], weights[:, i]
                    totals = [_blend(source, each * pixels32, *taken) for each in planes]
                    for each, total in zip(planes, totals, strict=True):
                        results[T.int64(each * points32 + first) + i] = total

    def locate(
        self,
        points: T.Buffer,
        length: Index,
        extents: list[T.Value],
        offsets: T.Buffer,
        weights: T.Buffer,
        reflects: bool,
    ) -> None:
        for i in range(length):
            taps = [self.taps(points[i, axis], n, reflects) for axis, n in enumerate(extents)]
            for corner, along in enumerate(itertools.product(*reversed(taps))):
                offset, is_inside = 0, True
                for (index, _), extent in zip(along, reversed(extents), strict=True):
                    offset = offset * extent + index
                    is_inside &= T.uint32(index) < T.uint32(extent)
                offsets[corner, i] = offset if is_inside else -1
                weights[corner, i] = math.prod(weight for _, weight in along)

    def taps(
        self, coordinate: T.Value, extent: T.Value, reflects: bool
    ) -> list[tuple[T.Value, Numeric]]:
        """Along one axis: the indices that a coordinate touches, each with its weight."""
        margin = 0.0 if self.align_corners else 0.5  # From the outer pixels' centres to -1 and 1.
        span = T.float32(extent - 1) + 2 * margin
        position = T.fma(coordinate + 1, span / 2, -margin)
        if reflects:
            distance = abs(position + margin)
            flips = T.floor(distance / span)
            rest = T.fma(-flips, span, distance)
            position = (span - rest if T.floor(flips / 2) * 2 != flips else rest) - margin
        if self.mode == "cubic":
            return self.cubic_taps(position, extent, reflects)
        # With zeros, this only tames NaN and what would overflow an index.
        beyond = 2.0 if self.padding_mode == "zeros" else 0.0
        position = T.min(T.max(position, -beyond), T.float32(extent - 1) + beyond)
        if self.mode == "nearest":
            return [(T.int32(T.nearbyint(position)), 1.0)]
        low = T.floor(position)
        return [(T.int32(low), low + 1 - position), (T.int32(low) + 1, position - low)]

    def cubic_taps(
        self, position: T.Value, extent: T.Value, reflects: bool
    ) -> list[tuple[T.Value, Numeric]]:
        """Here the padding applies to each tap, and not to the position."""
        position = T.min(T.max(position, -0.5 if reflects else -3.0), T.float32(extent + 1))
        low, last, gap = T.floor(position), extent - 1, 0 if self.align_corners else 1

        def padded(index: T.Value) -> T.Value:
            if reflects:
                index = T.min(T.max(index, -gap - index), 2 * last + gap - index)
            return index if self.padding_mode == "zeros" else T.min(T.max(index, 0), last)

        def weight(distance: T.Value, is_near: bool) -> T.Value:
            if is_near:
                return ((_KEYS_A + 2) * distance - (_KEYS_A + 3)) * distance * distance + 1
            return _KEYS_A * (distance - 1) * (distance - 2) * (distance - 2)

        return [
            (padded(T.int32(low) + step), weight(abs(position - low - step), step in (0, 1)))
            for step in (-1, 0, 1, 2)
        ]

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        for fields, x_shape, grid_shape in (
            ({}, (1, 3, 5, 7), (1, 4, 6, 2)),
            (
                {"padding_mode": "reflection", "align_corners": True},
                (2, 1, 4, 5, 6),
                (2, 1, 7, 8, 3),
            ),
        ):
            grid = rng.uniform(-1.5, 1.5, grid_shape).astype(np.float32)
            yield fields, (rng.standard_normal(x_shape, np.float32), grid)

    def reference(self, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
        margin, taps = 0 if self.align_corners else 0.5, []
        for extent, coordinate in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
            span = extent - 1 + 2 * margin
            position = ((coordinate.astype(np.float32) + 1) * np.float64(span / 2) - margin).astype(
                np.float32
            )
            with np.errstate(invalid="ignore"):
                if self.padding_mode == "reflection":
                    position = span - abs((position + margin) % (2 * span) - span) - margin
            if self.mode == "cubic":
                position = np.fmax(position, -0.5 if self.padding_mode == "reflection" else -3)
                taps.append(_cubic_reference(np.fmin(position, extent + 1)))
                continue
            beyond = 2 * (self.padding_mode == "zeros")
            position = np.fmin(np.fmax(position, -beyond), extent - 1 + beyond)
            low = np.floor(position)
            linear = [(low, low + 1 - position), (low + 1, position - low)]
            taps.append(linear if self.mode == "linear" else [(np.rint(position), low * 0 + 1)])
        frames: dict[str, Literal["constant", "edge", "reflect", "symmetric"]] = {
            "zeros": "constant",
            "border": "edge",
            "reflection": "reflect" if self.align_corners else "symmetric",
        }
        pixels = np.moveaxis(x.astype(np.float32), 1, -1)
        framed = np.pad(pixels, [(0, 0), *[(4, 4)] * len(taps), (0, 0)], frames[self.padding_mode])
        images = np.arange(len(x)).reshape(-1, *[1] * len(taps))
        total = sum(
            framed[(images, *(index.astype(int) + 4 for index, _ in corner))]
            * np.prod([weight for _, weight in corner], axis=0)[..., None]
            for corner in itertools.product(*taps)
        )
        return np.moveaxis(np.asarray(total), -1, 1).astype(x.dtype)


def _cubic_reference(position: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    near, far = [_KEYS_A + 2, -_KEYS_A - 3, 0, 1], _KEYS_A * np.array([1, -5, 8, -4])
    indices = [np.floor(position) + step for step in (-1, 0, 1, 2)]
    return [
        (index, np.polyval(polynomial, abs(position - index)))
        for index, polynomial in zip(indices, (far, near, near, far), strict=True)
    ]


@T.inline
def _blend(source: T.Buffer, start: T.Value, offsets: T.Buffer, weights: T.Buffer) -> Numeric:
    total = 0.0
    for corner in T.unroll(offsets.size):
        # Loading in any case is cheaper than a branch around the load.
        value = source[start + T.uint32(T.max(offsets[corner], 0))]
        total = T.Select(
            offsets[corner] >= 0, T.fma(T.float32(value), weights[corner], total), total
        )
    return total


def grid_sample(
    x: TensorT,
    grid: DLPackTensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> TensorT:
    """As `torch.nn.functional.grid_sample`, for 4-D and 5-D tensors.

    `mode` is "linear" (or "bilinear"), "nearest" or, in 4-D, "cubic" (or "bicubic").
    `padding_mode` is "zeros", "border" or "reflection". The grid's type need not be that of `x`.
    """
    result: TensorT = _call(mode, padding_mode, align_corners)(x, grid)
    return result


@reused("GridSamplePlugin")
def _call(
    creator: ferrule.Creator, mode: str, padding_mode: str, align_corners: bool
) -> Callable[..., object]:
    mode = mode[2:] if mode in ("bilinear", "bicubic") else mode
    return direct(creator(mode=mode, padding_mode=padding_mode, align_corners=align_corners))
