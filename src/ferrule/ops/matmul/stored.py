"""Reading the weights in the form in which they are stored, which is the same on every device."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index

if TYPE_CHECKING:
    from ferrule.ops.matmul.floats import FloatQuantizedMatmulPlugin
    from ferrule.ops.matmul.integers import QuantizedMatmulPlugin

FLOAT_CODES = {8: "float8_e4m3fn", 4: "float4_e2m1fn"}
# By the bits of a float code, what a group is a multiple of.
FLOAT_SPANS = {8: 64, 4: 16}
_EXPONENT, _LEAST_NORMAL = 0x7F800000, 0x00800000  # In a float32.


class StoredWeights:
    """A plugin's fields as buffers. Codes and zero points are read as unsigned numbers."""

    is_float: bool
    has_zero_points: Condition
    sign_bits: Index  # What turns a word of stored codes into unsigned ones, by exclusive or.
    magnitude_bits: int  # A weight over its channel's factor is below two to this power.
    least_span: int  # Tensor cores take groups that are multiples of this.

    def __init__(self, plugin: QuantizedMatmulPlugin | FloatQuantizedMatmulPlugin) -> None:
        self.bits, self.channels, self.depth = plugin.bits, plugin.channels, plugin.depth
        self.group_size = T.max(
            T.min(T.Select(plugin.group_size > 0, plugin.group_size, self.depth), self.depth), 1
        )
        self.groups = T.ceildiv(self.depth, self.group_size)
        self.weight, self._scales = cast(T.Buffer, plugin.weight), cast(T.Buffer, plugin.scales)

    def has_spans_of(self, length: int) -> Condition:
        """Whether each aligned run of so many weights along K lies within one group."""
        return (self.groups <= 1) | (self.group_size % length == 0)

    @T.inline
    def code(self, channel: Index, k: Index) -> T.Value:
        row = channel * T.ceildiv(self.depth * self.bits, 8)
        byte = T.uint32(T.uint8(self.weight[row + k * self.bits // 8]))
        code = byte if self.bits == 8 else byte >> T.uint32(k % 2 * 4) & 15
        return code if self.is_float or self.has_zero_points else code ^ (1 << self.bits - 1)

    def scale(self, channel: Index, group: Index) -> T.Value:
        raise NotImplementedError

    def zero_point(self, channel: Index, group: Index) -> T.Value:
        """The code that stands for zero."""
        return T.int32(0)

    def as_factor(self, channel: Index, largest_scale: T.Value) -> T.Value:
        """What to divide a channel's scales by, before they are rounded to 16 bits."""
        return largest_scale

    def check_codes(self) -> None:
        """In a prepare step, fails if a code has no meaning."""


@T.meta_class
class StoredIntegers(StoredWeights):
    is_float, magnitude_bits, least_span = False, 8, 16

    def __init__(self, plugin: QuantizedMatmulPlugin) -> None:
        super().__init__(plugin)
        self.has_zero_points = plugin.zero_points.size > 0
        self._zero_points = cast(T.Buffer, plugin.zero_points)
        signs = T.uint32(0x80808080 if self.bits == 8 else 0x88888888)
        self.sign_bits = T.Select(self.has_zero_points, T.uint32(0), signs)

    @T.inline
    def scale(self, channel: Index, group: Index) -> T.Value:
        scales = self._scales
        return scales[0 if scales.size == 1 else channel * T.max(self.groups, 1) + group]

    @T.inline
    def zero_point(self, channel: Index, group: Index) -> T.Value:
        points = self._zero_points
        if not self.has_zero_points:
            return T.int32(1 << self.bits - 1)
        return T.int32(T.uint8(points[0 if points.size == 1 else channel * self.groups + group]))


@T.meta_class
class StoredFloats(StoredWeights):
    is_float, magnitude_bits, has_zero_points, sign_bits = True, 10, False, 0

    def __init__(self, plugin: FloatQuantizedMatmulPlugin) -> None:
        super().__init__(plugin)
        self.least_span, self._group_rows = FLOAT_SPANS[self.bits], plugin.group_rows
        self._e4m3, self._e8m0 = (
            cast(T.Buffer, array) for array in (plugin.e4m3_scales, plugin.e8m0_scales)
        )

    def _global_scale(self, channel: Index) -> T.Value:
        return self._scales[T.Select(self._scales.size == 1, 0, channel)]

    @T.inline
    def scale(self, channel: Index, group: Index) -> T.Value:
        at = channel // self._group_rows * T.max(self.groups, 1) + group
        for array, dtype in ((self._e4m3, "float8_e4m3fn"), (self._e8m0, "float8_e8m0fnu")):
            if array.size > 0:
                return T.float32(T.reinterpret(dtype, array[at])) * self._global_scale(channel)
        return self._scales[0 if self._scales.size == 1 else at]

    @T.inline
    def as_factor(self, channel: Index, largest_scale: T.Value) -> T.Value:
        """8-bit scales stay exact if this is the global scale times a power of two."""
        if self._e4m3.size + self._e8m0.size == 0 or largest_scale == 0:
            return largest_scale
        exponent = T.reinterpret("int32", largest_scale / self._global_scale(channel)) & _EXPONENT
        power = T.reinterpret("float32", T.max(exponent, _LEAST_NORMAL))
        return power * self._global_scale(channel)

    @T.inline
    def check_codes(self) -> None:
        if self.bits == 8:  # The kernels would take a NaN for 480.
            for i in T.parallel(self.weight.size):
                assert self.weight[i] & 127 != 127, "an FP8 weight is NaN"
