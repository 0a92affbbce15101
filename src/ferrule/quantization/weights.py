"""Quantized weights, and making them from floats."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.files import PathLike
from ferrule.quantization.checkpoints import Checkpoint
from ferrule.quantization.packing import unpack_codes
from ferrule.runtime.tensor import as_array

SMALLEST_GROUP = 16
_CHUNK_ELEMENTS = 1 << 22  # Rows are converted this many weights at a time, to bound the memory.


def _as_array(value: Any, name: str, *, integers: bool) -> NDArray[Any]:
    array = as_array(value, name)
    if array.dtype.kind not in "iu" and (integers or "float" not in array.dtype.name):
        raise ArgumentError(
            f"`{name}` must hold {'integers' if integers else 'numbers'}, but is {array.dtype}"
        )
    return array


def check_format(bits: int, group_size: int | None) -> None:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ArgumentError(f"bits is 8 or 4, not {bits!r}")
    if group_size is not None and (
        not isinstance(group_size, int | np.integer) or not SMALLEST_GROUP <= group_size < 1 << 63
    ):
        raise ArgumentError(
            f"group_size is an integer from {SMALLEST_GROUP} up, or None for one scale per row; "
            f"not {group_size!r}"
        )


def _check_range(array: NDArray[Any], name: str, low: int, high: int, reason: str) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        raise ArgumentError(
            f"{reason}, `{name}` must be from {low} to {high}, but runs from {array.min()} to "
            f"{array.max()}"
        )


def _check_span(start: int, stop: int, extent: int, name: str) -> None:
    are_integers = all(isinstance(end, int | np.integer) for end in (start, stop))
    if not are_integers or not 0 <= start <= stop <= extent:
        raise ArgumentError(f"the weight has {extent} {name}, so none from {start} to {stop}")


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _row_chunks(rows: int, columns: int) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _spread(per_group: NDArray[Any], group_size: int | None, columns: int) -> NDArray[Any]:
    """Values for each group, in a shape that broadcasts against the weights."""
    if per_group.ndim < 2 or group_size is None:
        return per_group.reshape(-1, 1)
    return per_group[:, np.arange(columns) // group_size]


class QuantizedWeight:
    """An [N, K] matrix whose weights are `(code - zero_point) * scale`. It never changes.

    `codes` are signed without zero points and unsigned with them. `scales` and `zero_points` are
    [N], or [N, ceil(K / group_size)], or one number for the whole matrix. With an `input_order`,
    as GPTQ's act-order needs, column k of `codes` meets `x[..., input_order[k]]`.
    """

    def __init__(
        self,
        codes: Any,
        scales: Any,
        zero_points: Any = None,
        bits: int = 8,
        group_size: int | None = None,
        *,
        input_order: Any = None,
    ) -> None:
        check_format(bits, group_size)
        given = _as_array(codes, "codes", integers=True)
        if given.ndim != 2:
            raise ArgumentError(f"`codes` must be [N, K], but has shape {given.shape}")
        self._shape = given.shape[0], given.shape[1]
        self._bits = bits = int(bits)
        self._group_size = None if group_size is None else int(group_size)
        with np.errstate(over="ignore"):
            self._scales = self._per_group(
                _as_array(scales, "scales", integers=False).astype(np.float32), "scales"
            )
        if not np.isfinite(self._scales).all():
            raise ArgumentError("`scales` must be finite in float32, but some are NaN or infinite")
        self._zero_points = None
        if zero_points is None:
            _check_range(
                given,
                "codes",
                -(1 << bits - 1),
                (1 << bits - 1) - 1,
                f"with {bits} bits and no zero points",
            )
        else:
            points = _as_array(zero_points, "zero_points", integers=True)
            _check_range(given, "codes", 0, (1 << bits) - 1, f"with {bits} bits and zero points")
            # GPTQ stores each zero point less one, so a 4-bit one can be 16.
            _check_range(points, "zero_points", 0, min(1 << bits, 255), f"with {bits} bits")
            self._zero_points = self._per_group(points.astype(np.uint8), "zero_points")
            if self._zero_points.shape != self._scales.shape:
                raise ArgumentError(
                    f"`zero_points` has shape {points.shape}, but `scales` has {self._scales.shape}"
                )
        stored = given.astype(np.uint8, order="C")
        if bits == 4:
            high = stored[:, 1::2] << 4
            stored = stored[:, ::2] & np.uint8(15)
            stored[:, : high.shape[1]] |= high
        self._stored = _frozen(stored)
        self._input_order = None
        if input_order is not None:
            order = _as_array(input_order, "input_order", integers=True).astype(np.int64)
            if order.ndim != 1 or not np.array_equal(np.sort(order), np.arange(given.shape[1])):
                raise ArgumentError(
                    f"`input_order` must hold each number below K = {given.shape[1]} once"
                )
            self._input_order = _frozen(order)

    @staticmethod
    def load(path: PathLike, layer: str) -> QuantizedWeight:
        """A layer of a GPTQ, AWQ or compressed-tensors checkpoint, given as its folder or file."""
        return Checkpoint(path).weight(layer, QuantizedWeight)

    def _per_group(self, array: NDArray[Any], name: str) -> NDArray[Any]:
        rows, columns = self._shape
        groups = 1 if self._group_size is None else -(-columns // self._group_size)
        accepted = [(rows, groups), *([(rows,)] if groups == 1 else [])]
        if array.shape in accepted:
            return _frozen(array.reshape(accepted[self._group_size is None]).copy())
        if array.size == 1 and self._group_size is None:
            return _frozen(array.reshape(()))
        wanted = accepted[self._group_size is None]
        raise ArgumentError(
            f"for codes of shape {self._shape} and group_size={self._group_size}, `{name}` must "
            f"have shape {wanted}, but has {array.shape}"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def group_size(self) -> int | None:
        return self._group_size

    @property
    def scales(self) -> NDArray[np.float32]:
        return self._scales

    @property
    def zero_points(self) -> NDArray[np.uint8] | None:
        return self._zero_points

    @property
    def input_order(self) -> NDArray[np.int64] | None:
        return self._input_order

    @property
    def codes(self) -> NDArray[Any]:
        """One integer for each weight."""
        return unpack_codes(
            self._stored, self._shape[1], self._bits, signed=self._zero_points is None
        )

    def dequantize(self) -> NDArray[np.float32]:
        """The weights that the codes stand for."""
        weights = self.codes.astype(np.float32)
        if self._zero_points is not None:
            weights -= _spread(self._zero_points, self._group_size, self._shape[1])
        weights *= _spread(self._scales, self._group_size, self._shape[1])
        return weights if self._input_order is None else weights[:, np.argsort(self._input_order)]

    def rows(self, start: int, stop: int) -> QuantizedWeight:
        """These output features, without loss."""
        _check_span(start, stop, self._shape[0], "rows")
        scales, points = (
            array if array is None or not array.ndim else array[start:stop]
            for array in (self._scales, self._zero_points)
        )
        stored, signed = self._stored[start:stop], points is None
        codes = unpack_codes(stored, self._shape[1], self._bits, signed=signed)
        return QuantizedWeight(
            codes, scales, points, self._bits, self._group_size, input_order=self._input_order
        )

    def columns(self, start: int, stop: int) -> QuantizedWeight:
        """These columns of `codes`, without loss. A start inside a group makes groups smaller."""
        _check_span(start, stop, self._shape[1], "columns")
        scales, points, size = self._scales, self._zero_points, self._group_size
        if self._group_size and (size := math.gcd(start, self._group_size)):
            if size < SMALLEST_GROUP:
                raise ArgumentError(
                    f"groups of {self._group_size} cannot be split at column {start}, which would "
                    f"leave groups of {size}; the smallest has {SMALLEST_GROUP}. Split elsewhere"
                )
            groups = np.arange(start, stop, size) // self._group_size
            scales, points = scales[:, groups], None if points is None else points[:, groups]
        return QuantizedWeight(self.codes[:, start:stop], scales, points, self._bits, size)

    def fields(self) -> dict[str, Any]:
        """The fields that give a `QuantizedMatmulPlugin` these weights.

        The plugin knows nothing of `input_order`: gather `x` by it first.
        """
        scales, points, group_size = self._scales, self._zero_points, self._group_size
        if not self._shape[1]:  # With no weights, only the scales can say how many rows there are.
            scales, points, group_size = np.ones(self._shape[0], np.float32), None, None
        return {
            "weight": self._stored.view(np.int8).reshape(-1),
            "scales": scales.reshape(-1),
            "zero_points": np.empty(0, np.int8)
            if points is None
            else points.view(np.int8).reshape(-1),
            "bits": self._bits,
            "group_size": group_size or 0,
            "in_features": self._shape[1],
        }

    def __repr__(self) -> str:
        kind = "symmetric" if self._zero_points is None else "with zero points"
        form = f"{self._bits} bits, group_size={self._group_size}, {kind}"
        return f"<QuantizedWeight {self._shape}, {form}>"


def quantize(
    weight: Any, bits: int = 8, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """Round an [N, K] matrix to the nearest codes, with a scale for each row or group along K."""
    check_format(bits, group_size)
    if not isinstance(symmetric, int | np.bool_) or symmetric not in (False, True):
        raise ArgumentError(f"symmetric is True or False, not {symmetric!r:.60}")
    bits = int(bits)  # A narrow NumPy integer would overflow below.
    matrix = _as_array(weight, "weight", integers=False)
    if matrix.ndim != 2:
        raise ArgumentError(f"`weight` must be [N, K], but has shape {matrix.shape}")
    rows, columns = matrix.shape
    starts = np.arange(0, columns, group_size) if group_size else np.zeros(1, np.intp)
    codes = np.zeros(matrix.shape, np.int8 if symmetric else np.uint8)
    scales, points = (
        np.ones((rows, len(starts)), np.float32),
        np.zeros((rows, len(starts)), np.uint8),
    )
    for chunk in _row_chunks(rows if columns else 0, columns):
        values = matrix[chunk].astype(np.float64)
        low = np.minimum(np.minimum.reduceat(values, starts, axis=1), 0)
        high = np.maximum(np.maximum.reduceat(values, starts, axis=1), 0)
        if not (np.maximum(high, -low) <= np.finfo(np.float32).max).all():
            row, column = np.argwhere(~(np.abs(values) <= np.finfo(np.float32).max))[0]
            raise ArgumentError(
                f"`weight` must be finite in float32, but weight[{chunk.start + row}, {column}] is "
                f"{values[row, column]}"
            )
        top = (1 << bits - symmetric) - 1
        scales[chunk] = _as_scale((np.maximum(high, -low) if symmetric else high - low) / top)
        points[chunk] = 0 if symmetric else np.clip(np.rint(-low / scales[chunk]), 0, top)
        # A code stops short where the nearest one would stand for more than float32 can hold.
        reach = np.floor(np.finfo(np.float32).max / scales[chunk].astype(np.float64))
        scale, point, reach = (
            _spread(x, group_size, columns) for x in (scales[chunk], points[chunk], reach)
        )
        steps = np.clip(np.rint(values / scale), -reach, reach)
        codes[chunk] = np.clip(steps + point, -top if symmetric else 0, top)
    return QuantizedWeight(codes, scales, None if symmetric else points, bits, group_size)


def _as_scale(exact: NDArray[np.float64]) -> NDArray[np.float32]:
    """Never zero. A subnormal is rounded up, or its coarse steps could clip a weight."""
    scale = exact.astype(np.float32)
    is_short = (scale < np.finfo(np.float32).tiny) & ((scale < exact) | (scale == 0))
    return np.where(is_short, np.nextafter(scale, np.float32(1)), scale)
