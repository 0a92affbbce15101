"""Quantized weights, and making them from floats."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.files import PathLike
from ferrule.quantization.activations import w8a8_fields
from ferrule.quantization.checkpoints.reading import Checkpoint
from ferrule.quantization.formats import E4M3, E8M0, SMALLEST_GROUP, Block, Scheme, scheme_of
from ferrule.quantization.packing import pack_codes, unpack_codes
from ferrule.quantization.rounding import Grid, clipped_grid, covering_grid
from ferrule.runtime.tensor import as_array


def _has_torch_type(value: object, name: str) -> bool:
    return str(getattr(value, "dtype", "")) == f"torch.{name}"


def _as_array(value: Any, name: str, *, integers: bool) -> NDArray[Any]:
    if _has_torch_type(value, E8M0.name):  # No tensor of the runtime has this type.
        value = as_array(value.view(sys.modules["torch"].uint8), name).view(E8M0)
    array = as_array(value, name)
    if array.dtype.kind not in "iu" and (integers or "float" not in array.dtype.name):
        raise ArgumentError(
            f"`{name}` must hold {'integers' if integers else 'numbers'}, but is {array.dtype}"
        )
    return array


def _as_matrix(value: Any, name: str, *, integers: bool) -> NDArray[Any]:
    array = _as_array(value, name, integers=integers)
    if array.ndim != 2:
        raise ArgumentError(f"`{name}` must be [N, K], but has shape {array.shape}")
    return array


def _as_float32(value: Any, name: str) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        array = _as_array(value, name, integers=False).astype(np.float32)
    if not np.isfinite(array).all():
        raise ArgumentError(f"`{name}` must be finite in float32, but some are NaN or infinite")
    return array


def _as_bits(array: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[np.uint8]:
    if array.dtype not in (dtype, np.uint8, np.int8):
        raise ArgumentError(f"`{name}` must be {dtype}, or its bits as uint8, but is {array.dtype}")
    return array.view(np.uint8)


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


class QuantizedWeight:
    """An [N, K] matrix whose weights are `(code - zero_point) * scale`. It never changes.

    `codes` are signed without zero points and unsigned with them. `scales` and `zero_points` are
    [N], or [N, ceil(K / group_size)], or one number for the whole matrix. With an `input_order`,
    as GPTQ's act-order needs, column k of `codes` meets `x[..., input_order[k]]`.
    For FP8 and FP4 codes, see `from_packed`.
    """

    _zero_points: NDArray[np.uint8] | None = None
    _global_scale: NDArray[np.float32] | None = None
    _global_divisor: NDArray[np.float32] | None = None
    _input_order: NDArray[np.int64] | None = None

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
        scheme = scheme_of(bits, group_size, zero_points is None)
        given, bits = _as_matrix(codes, "codes", integers=True), scheme.format.bits
        self._hold_integers(
            scheme, pack_codes(given, bits), given.shape[1], scales, zero_points, input_order
        )
        if zero_points is None:
            half = 1 << bits - 1
            _check_range(given, "codes", -half, half - 1, f"with {bits} bits and no zero points")
        else:
            _check_range(given, "codes", 0, (1 << bits) - 1, f"with {bits} bits and zero points")

    def _hold_integers(
        self,
        scheme: Scheme,
        stored: NDArray[np.uint8],
        columns: int,
        scales: Any,
        zero_points: Any,
        input_order: Any,
    ) -> None:
        """Checkpoints' readers call this with codes that they packed, a few rows at a time."""
        self._hold(scheme, stored, columns, _as_float32(scales, "scales"))
        if zero_points is not None:
            points, bits = _as_array(zero_points, "zero_points", integers=True), scheme.format.bits
            # GPTQ stores each zero point less one, so a 4-bit one can be 16.
            _check_range(points, "zero_points", 0, min(1 << bits, 255), f"with {bits} bits")
            self._zero_points = self._per_block(points.astype(np.uint8), "zero_points", scheme)
            if self._zero_points.shape != self._scales.shape:
                raise ArgumentError(
                    f"`zero_points` has shape {points.shape}, but `scales` has {self._scales.shape}"
                )
        if input_order is not None:
            order = _as_array(input_order, "input_order", integers=True).astype(np.int64)
            if order.ndim != 1 or not np.array_equal(np.sort(order), np.arange(columns)):
                raise ArgumentError(f"`input_order` must hold each number below K = {columns} once")
            self._input_order = _frozen(order)

    @staticmethod
    def from_packed(
        codes: Any,
        scales: Any,
        format: str,
        *,
        block: Block = None,
        global_scale: Any = None,
        global_divisor: Any = None,
        in_features: int | None = None,
    ) -> QuantizedWeight:
        """FP8 or FP4 weights as a checkpoint has them: `code * (scale * global_scale)`.

        `codes` are of the format's type, or are bytes. A byte has two FP4 codes, the first in its
        low half, so an odd K needs `in_features`. 8-bit `scales` may be bytes too. Only NVFP4 has a
        `global_scale`, which is one number, or one for each row. With a `global_divisor` in its
        place, as compressed-tensors has, a weight is `code * (scale / global_divisor)`.
        """
        scheme = scheme_of(format=format, block=block)
        if scheme.format.float_type is None:
            raise ArgumentError("from_packed is for FP8 and FP4; give integers to QuantizedWeight")
        weight = object.__new__(QuantizedWeight)
        stored, columns = _float_codes(codes, scheme, in_features)
        weight._hold(scheme, stored, columns, _float_scales(scales, scheme))
        if global_divisor is not None:
            if global_scale is not None:
                raise ArgumentError("give a global_scale or a global_divisor, but not both")
            divisors, by_row = _as_float32(global_divisor, "global_divisor"), Scheme(scheme.format)
            weight._global_divisor = weight._per_block(divisors, "global_divisor", by_row)
            with np.errstate(all="ignore"):
                global_scale = _as_float32(np.asarray(1 / divisors), "1 / global_divisor")
        if (global_scale is None) == (scheme.format.scale_type == E4M3):
            problem = "needs a" if global_scale is None else "has no"
            raise ArgumentError(f"{format} {problem} global_scale")
        if global_scale is not None:
            factors = _as_float32(global_scale, "global_scale")
            weight._global_scale = weight._per_block(factors, "global_scale", Scheme(scheme.format))
        return weight

    @staticmethod
    def load(path: PathLike, layer: str) -> QuantizedWeight:
        """A layer of a quantized checkpoint, given as its folder or file."""
        return Checkpoint(path).weight(layer, QuantizedWeight)

    def _hold(
        self, scheme: Scheme, stored: NDArray[np.uint8], columns: int, scales: NDArray[Any]
    ) -> None:
        self._stored, self._shape = _frozen(stored), (len(stored), columns)
        self._scales = self._per_block(scales, "scales", scheme)
        self._scheme = scheme if self._scales.ndim else replace(scheme, group_rows=None)

    def _per_block(self, array: NDArray[Any], name: str, scheme: Scheme) -> NDArray[Any]:
        (down, across), wanted = scheme.blocks(self._shape), scheme.scales_shape(self._shape)
        if array.shape == (down, across) or (across == 1 and array.shape == (down,)):
            return _frozen(array.reshape(wanted).copy())
        if array.size == 1 and scheme.group_size is None:
            return _frozen(array.reshape(()).copy())
        is_float = scheme.format.float_type is not None
        division = f"block={scheme.block}" if is_float else f"group_size={scheme.group_size}"
        raise ArgumentError(
            f"for codes of shape {self._shape} and {division}, `{name}` must have shape {wanted}, "
            f"but has {array.shape}"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def format(self) -> str:
        return self._scheme.format.name

    @property
    def bits(self) -> int:
        return self._scheme.format.bits

    @property
    def group_size(self) -> int | None:
        return self._scheme.group_size

    @property
    def block(self) -> Block:
        """Which weights share a scale: (rows, columns), None for each row's, or "tensor"."""
        return self._scheme.block

    @property
    def scales(self) -> NDArray[Any]:
        """float32, except that MXFP4's are E8M0 and NVFP4's are E4M3."""
        return self._scales

    @property
    def global_scale(self) -> NDArray[np.float32] | None:
        return self._global_scale

    @property
    def global_divisor(self) -> NDArray[np.float32] | None:
        """If there is one, `global_scale` is its reciprocal, which the kernels multiply by."""
        return self._global_divisor

    @property
    def zero_points(self) -> NDArray[np.uint8] | None:
        return self._zero_points

    @property
    def input_order(self) -> NDArray[np.int64] | None:
        return self._input_order

    @property
    def plugin_name(self) -> str:
        """The built-in plugin that takes `fields()`."""
        is_float = self._scheme.format.float_type is not None
        return "FloatQuantizedMatmulPlugin" if is_float else "QuantizedMatmulPlugin"

    @property
    def codes(self) -> NDArray[Any]:
        """One integer, or one FP8 or FP4 number, for each weight."""
        return self._codes_in(self._stored)

    def _codes_in(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        float_type = self._scheme.format.float_type
        signed = float_type is None and self._zero_points is None
        codes = unpack_codes(stored, self._shape[1], self.bits, signed=signed)
        return codes if float_type is None else codes.view(float_type)

    def dequantize(self) -> NDArray[np.float32]:
        """The weights that the codes stand for."""
        weights, whole = self.codes.astype(np.float32), (range(self._shape[0]), self._shape[1])
        if self._zero_points is not None:
            weights -= self._scheme.spread(self._zero_points, *whole)
        steps = self._scheme.spread(self._scales.astype(np.float32), *whole)
        if self._global_divisor is not None:
            steps /= self._global_divisor.reshape(-1, 1)
        elif self._global_scale is not None:
            steps *= self._global_scale.reshape(-1, 1)
        weights *= steps
        return weights if self._input_order is None else weights[:, np.argsort(self._input_order)]

    def rows(self, start: int, stop: int) -> QuantizedWeight:
        """These output features, without loss. A start inside a block makes blocks shorter."""
        _check_span(start, stop, self._shape[0], "rows")
        scheme, scales, points = self._scheme, self._scales, self._zero_points
        if scheme.group_rows:
            height = math.gcd(start, scheme.group_rows)
            blocks = np.arange(start, stop, height) // scheme.group_rows
            scales, points = scales[blocks], None if points is None else points[blocks]
            scheme = replace(scheme, group_rows=height)
        factors, divisors = (
            each[start:stop] if each is not None and each.ndim else each
            for each in (self._global_scale, self._global_divisor)
        )
        grid = Grid(scheme, scales, points, factors, global_divisor=divisors)
        return weight_of(self._codes_in(self._stored[start:stop]), grid, self._input_order)

    def columns(self, start: int, stop: int) -> QuantizedWeight:
        """These columns of `codes`, without loss. A start inside a group makes groups smaller."""
        _check_span(start, stop, self._shape[1], "columns")
        scheme, scales, points = self._scheme, self._scales, self._zero_points
        if scheme.group_size:
            size, span = math.gcd(start, scheme.group_size), scheme.format.span
            if size < SMALLEST_GROUP or size % span:
                rule = f"the smallest has {SMALLEST_GROUP}"
                raise ArgumentError(
                    f"groups of {scheme.group_size} cannot be split at column {start}, which would "
                    f"leave groups of {size}; "
                    f"{f'each has a multiple of {span}' if size % span else rule}. Split elsewhere"
                )
            groups = np.arange(start, stop, size) // scheme.group_size
            scales, points = scales[:, groups], None if points is None else points[:, groups]
            scheme = replace(scheme, group_size=size)
        grid = Grid(scheme, scales, points, self._global_scale, global_divisor=self._global_divisor)
        return weight_of(self.codes[:, start:stop], grid)

    def fields(self) -> dict[str, Any]:
        """The fields that give the plugin called `plugin_name` these weights.

        The plugin knows nothing of `input_order`: gather `x` by it first.
        """
        (rows, columns), scheme = self._shape, self._scheme
        scales, points, nothing = self._scales, self._zero_points, np.empty(0, np.int8)
        if not columns:  # With no weights, only the scales can say how many rows there are.
            scales, points, scheme = np.ones(rows, np.float32), None, Scheme(scheme.format)
        if scheme.format.float_type is None:
            others = {"zero_points": nothing if points is None else points.view(np.int8).ravel()}
        else:
            others = {
                name: scales.view(np.int8).ravel() if scales.dtype == dtype else nothing
                for name, dtype in (("e4m3_scales", E4M3), ("e8m0_scales", E8M0))
            }
            if scales.dtype != np.float32:
                scales = (
                    np.ones(1, np.float32) if self._global_scale is None else self._global_scale
                )
        fields = {
            "weight": self._stored.view(np.int8).reshape(-1),
            "scales": scales.reshape(-1),
            **others,
            "bits": self.bits,
            "group_size": scheme.group_size or 0,
            "in_features": columns,
        }
        if scheme.format.float_type is not None:
            fields |= {"out_features": rows, "group_rows": scheme.group_rows or 1}
        return fields

    def plugin_for(
        self, activations: str | None = None, activation_scale: str | float | None = None
    ) -> tuple[str, dict[str, Any]]:
        """The name and fields of the built-in plugin for these options of `quantized_matmul`."""
        if activations is None and activation_scale is None:
            return self.plugin_name, self.fields()
        if activations is None:
            raise ArgumentError("an activation_scale needs activations='fp8' or 'int8'")
        return "W8A8MatmulPlugin", w8a8_fields(
            self._scheme, self._shape[0], self.fields(), activations, activation_scale
        )

    def __repr__(self) -> str:
        if self._scheme.format.float_type is not None:
            return f"<QuantizedWeight {self._shape}, {self.format}, block={self.block!r}>"
        kind = "symmetric" if self._zero_points is None else "with zero points"
        form = f"{self.bits} bits, group_size={self.group_size}, {kind}"
        return f"<QuantizedWeight {self._shape}, {form}>"


def _float_codes(
    codes: Any, scheme: Scheme, in_features: int | None
) -> tuple[NDArray[np.uint8], int]:
    """A packed copy, and K."""
    if scheme.format.bits == 4 and _has_torch_type(codes, "float4_e2m1fn_x2"):
        codes = codes.view(sys.modules["torch"].uint8)  # An element is a byte with two codes.
    given, format = _as_matrix(codes, "codes", integers=False), scheme.format
    assert format.float_type is not None
    if given.dtype == format.float_type:
        stored, widths = pack_codes(given, format.bits), [given.shape[1]]
    else:
        stored = _as_bits(given, format.float_type, "codes").copy()
        most = stored.shape[1] * 8 // format.bits
        widths = [most, most - 1] if format.bits == 4 and most else [most]
    if in_features is not None and not (
        isinstance(in_features, int | np.integer) and in_features in widths
    ):
        raise ArgumentError(f"in_features is {in_features!r:.60}, but a row has {widths[0]} codes")
    # The two NaNs are the greatest bytes, read with and without a sign.
    if format.bits == 8 and stored.size and (stored.max() == 255 or stored.view("i1").max() == 127):
        row, column = np.argwhere(stored & 127 == 127)[0]
        raise ArgumentError(f"`codes` must be finite, but codes[{row}, {column}] is NaN")
    return stored, widths[0] if in_features is None else int(in_features)


def _float_scales(scales: Any, scheme: Scheme) -> NDArray[Any]:
    given, dtype = _as_array(scales, "scales", integers=False), scheme.format.scale_type
    if dtype != np.float32:
        given = _as_bits(given, dtype, "scales").view(dtype)
    elif given.dtype in (np.uint8, np.int8):
        raise ArgumentError(
            f"the `scales` of {scheme.format.name} are floats, but these are {given.dtype}. If "
            "they are exponents, view them as float8_e8m0fnu"
        )
    finite = _as_float32(given, "scales")
    return finite if dtype == np.float32 else given


def weight_of(
    codes: NDArray[Any], grid: Grid, input_order: NDArray[np.int64] | None = None
) -> QuantizedWeight:
    scheme, scales, points = grid.scheme, grid.scales, grid.zero_points
    if scheme.format.float_type is None:
        return QuantizedWeight(
            codes, scales, points, scheme.format.bits, scheme.group_size, input_order=input_order
        )
    return QuantizedWeight.from_packed(
        codes,
        scales,
        scheme.format.name,
        block=scheme.block,
        global_scale=grid.global_scale if grid.global_divisor is None else None,
        global_divisor=grid.global_divisor,
    )


def quantize(
    weight: Any,
    bits: int = 8,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    format: str | None = None,
    block: Block = None,
    clip: bool = False,
) -> QuantizedWeight:
    """Round an [N, K] matrix to the nearest codes.

    Integers have a scale for each row, or for each group along K. `format` may instead be "fp8",
    "mxfp4" or "nvfp4". FP8 has a scale for each row, for each `block` of (rows, columns), or with
    `block="tensor"` for the whole matrix. With `clip`, each scale is searched for the least squared
    error, instead of just reaching the largest weight.
    """
    scheme = scheme_of(bits, group_size, symmetric, format, block)
    return rounded(_as_matrix(weight, "weight", integers=False), scheme, clip=clip)


def rounded(matrix: NDArray[Any], scheme: Scheme, *, clip: bool) -> QuantizedWeight:
    grid = (clipped_grid if clip else covering_grid)(matrix, scheme)
    return weight_of(grid.codes_of(matrix), grid)
