"""Choosing a matrix's scales, and the nearest code for each weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.quantization.formats import E4M3, E8M0, Scheme

Floats: TypeAlias = NDArray[np.floating[Any]]

_CHUNK_ELEMENTS = 1 << 22  # Rows are converted this many weights at a time, to bound the memory.
_CACHED_ELEMENTS = 1 << 16  # A search takes this many at a time, which stay in the cache.
_LARGEST = float(np.finfo(np.float32).max)
# What a search multiplies each block's range by. The first wins a tie. Floats are coarsest at the
# top, so they can gain from a wider range too.
_INTEGER_RANGES = np.linspace(1, 0.525, 20)
_FLOAT_RANGES = np.concatenate([np.linspace(1, 0.75, 6), np.linspace(1.05, 1.7, 14)])


@dataclass(frozen=True)
class Grid:
    """The values that a matrix's weights may take. Its arrays have an entry for each block."""

    scheme: Scheme
    scales: NDArray[Any]
    zero_points: NDArray[np.uint8] | None = None
    global_scale: NDArray[np.float32] | None = None
    is_clipped: bool = False  # If so, signed integers go one lower, as int4 does to -8.
    global_divisor: NDArray[np.float32] | None = None  # Of stored weights; see `from_packed`.

    @property
    def steps(self) -> NDArray[np.float32]:
        """What a code of one stands for."""
        steps = self.scales.astype(np.float32)
        return steps if self.global_scale is None else steps * self.global_scale

    @property
    def code_type(self) -> np.dtype[Any]:
        if (float_type := self.scheme.format.float_type) is not None:
            return float_type
        return np.dtype(np.int8 if self.zero_points is None else np.uint8)

    def nearest(self, values: Floats, steps: Floats, points: NDArray[Any] | int) -> Floats:
        """How many steps from zero each value's nearest code is."""
        top = _top_code(self.scheme)
        exact = values / np.where(steps == 0, np.inf, steps)
        if (float_type := self.scheme.format.float_type) is not None:
            return np.asarray(np.clip(exact, -top, top).astype(float_type), exact.dtype)
        # A code stops short where the nearest one would stand for more than float32 can hold.
        reach = np.floor(_LARGEST / np.abs(steps, dtype=np.float64))
        least = -top - self.is_clipped if self.scheme.symmetric else 0.0 - points
        low, high = np.maximum(least, -reach), np.minimum(top - points, reach)
        return np.minimum(
            np.maximum(np.rint(exact), low.astype(exact.dtype)), high.astype(exact.dtype)
        )

    def codes_of(self, matrix: NDArray[Any]) -> NDArray[Any]:
        codes, steps = np.zeros(matrix.shape, self.code_type), self.steps
        for rows in _row_chunks(matrix.shape):
            chunk, place = slice(rows.start, rows.stop), (rows, matrix.shape[1])
            points = 0 if self.zero_points is None else self.scheme.spread(self.zero_points, *place)
            levels = self.nearest(
                matrix[chunk].astype(np.float64), self.scheme.spread(steps, *place), points
            )
            codes[chunk] = levels if self.zero_points is None else levels + points
        return codes


def _row_chunks(shape: tuple[int, ...], elements: int = _CHUNK_ELEMENTS) -> Iterator[range]:
    rows, columns = shape
    step = max(elements // max(columns, 1), 1)
    return (range(at, min(at + step, rows)) for at in range(0, rows if columns else 0, step))


def covering_grid(matrix: NDArray[Any], scheme: Scheme) -> Grid:
    """The grid that reaches each block's least and greatest weight."""
    low, high = _ranges(matrix, scheme)
    global_scale = None
    if scheme.format.scale_type == E4M3:
        largest = min(np.maximum(high, -low).max(initial=0), _LARGEST * (1 - 2**-20))
        global_scale = _as_scale(np.float64(largest or 1) / (448 * _top_code(scheme)))
    return _grid_between(low, high, scheme, global_scale)


def clipped_grid(matrix: NDArray[Any], scheme: Scheme, importance: Floats | None = None) -> Grid:
    """The grid with each block's least squared error, where `importance` weighs the columns."""
    covering = covering_grid(matrix, scheme)
    if not matrix.size:
        return covering
    low, high = _ranges(matrix, scheme)

    def grid_for(factors: Floats) -> Grid:
        ends = (np.clip(end * factors, -_LARGEST, _LARGEST) for end in (low, high))
        grid = _grid_between(next(ends), next(ends), scheme, covering.global_scale)
        return replace(grid, is_clipped=True)

    # As [row, group, weight], with zeros to fill the last group.
    size = min(scheme.group_size or matrix.shape[1], matrix.shape[1])
    padding = -matrix.shape[1] % size
    shares = np.ones(matrix.shape[1]) if importance is None else importance / importance.max()
    shares = np.pad(shares.astype(np.float32), (0, padding)).reshape(-1, size)
    values = np.pad(matrix.astype(np.float32), [(0, 0), (0, padding)])
    values = values.reshape(len(matrix), -1, size)
    unit = np.maximum(covering.steps, np.finfo(np.float32).tiny)
    best, least = np.ones(low.shape), np.full(low.shape, np.inf)
    for factor in _INTEGER_RANGES if scheme.format.float_type is None else _FLOAT_RANGES:
        errors = _errors(grid_for(factor), values, shares, unit)
        best[errors < least], least = factor, np.fmin(errors, least)
    return grid_for(best)


def _errors(grid: Grid, values: Floats, shares: Floats, unit: Floats) -> Floats:
    """For each block, in units of its own, since the squares of weights could overflow."""
    errors = np.zeros(unit.shape)
    with np.errstate(over="ignore", invalid="ignore"):  # Such a grid then loses.
        all_steps = grid.steps
        for rows in _row_chunks((len(values), shares.size), _CACHED_ELEMENTS):
            blocks = np.arange(rows.start, rows.stop) // (grid.scheme.group_rows or len(values))
            chunk, steps = values[rows.start : rows.stop], all_steps[blocks, :, None]
            points = 0 if grid.zero_points is None else grid.zero_points[blocks, :, None]
            change = (grid.nearest(chunk, steps, points) * steps - chunk) / unit[blocks, :, None]
            np.add.at(errors, blocks, np.einsum("ngk,ngk,gk->ng", change, change, shares))
    return errors


def _top_code(scheme: Scheme) -> float:
    if scheme.format.float_type is not None:
        return float(ml_dtypes.finfo(scheme.format.float_type).max)
    return float((1 << scheme.format.bits - scheme.symmetric) - 1)


def _ranges(matrix: NDArray[Any], scheme: Scheme) -> tuple[Floats, Floats]:
    """Each block's least and greatest weight, counting zero as one."""
    low, high = np.zeros((2, *scheme.blocks(matrix.shape)))
    for rows in _row_chunks(matrix.shape):
        values = matrix[rows.start : rows.stop].astype(np.float64)
        if not -_LARGEST <= values.min() <= values.max() <= _LARGEST:
            row, column = np.argwhere(~(np.abs(values) <= _LARGEST))[0]
            raise ArgumentError(
                f"`weight` must be finite in float32, but weight[{rows[row]}, {column}] is "
                f"{values[row, column]}"
            )
        starts = np.arange(0, matrix.shape[1], scheme.group_size or matrix.shape[1])
        blocks = np.arange(rows.start, rows.stop) // (scheme.group_rows or len(matrix))
        np.minimum.at(low, blocks, np.minimum.reduceat(values, starts, axis=1))
        np.maximum.at(high, blocks, np.maximum.reduceat(values, starts, axis=1))
    return low, high


def _grid_between(
    low: Floats, high: Floats, scheme: Scheme, global_scale: NDArray[np.float32] | None
) -> Grid:
    top, largest = _top_code(scheme), np.maximum(high, -low)
    if not scheme.symmetric:
        scales = _as_scale((high - low) / top)
        return Grid(scheme, scales, np.clip(np.rint(-low / scales), 0, top).astype(np.uint8))
    if global_scale is not None:
        exact = np.clip(largest / top / global_scale, 2**-9, 448)
        return Grid(scheme, exact.astype(E4M3), None, global_scale)
    if scheme.format.scale_type == E8M0:
        # The largest weight is from 3.5 steps up to 7, where 8 would be nearer than 6.
        fraction, exponent = np.frexp(np.maximum(largest, 2.0**-127))
        biased = np.clip(exponent - 3 + (fraction >= 7 / 8), -127, 125) + 127
        return Grid(scheme, biased.astype(np.uint8).view(E8M0))
    if scheme.format.float_type is not None:  # The top code must stay finite.
        largest = np.minimum(largest, _LARGEST * (1 - 2**-20))
    return Grid(scheme, _as_scale(largest / top))


def _as_scale(exact: Floats | np.float64) -> NDArray[Any]:
    """Never zero. A subnormal is rounded up, or its coarse steps could clip a weight."""
    scale = exact.astype(np.float32)
    is_short = (scale < np.finfo(np.float32).tiny) & ((scale < exact) | (scale == 0))
    return np.where(is_short, np.nextafter(scale, np.float32(1)), scale)
