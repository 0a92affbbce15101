"""Reading the weights in the form in which they are stored, which is the same on every device."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index

if TYPE_CHECKING:
    from ferrule.ops.matmul.plugin import QuantizedMatmulPlugin


@T.meta_class
class StoredWeights:
    """The plugin's fields as buffers. Codes and zero points are read as unsigned numbers."""

    def __init__(self, plugin: QuantizedMatmulPlugin) -> None:
        self.bits, self.channels, self.depth = plugin.bits, plugin.channels, plugin.depth
        self.group_size = T.max(
            T.min(T.Select(plugin.group_size > 0, plugin.group_size, self.depth), self.depth), 1
        )
        self.groups = T.ceildiv(self.depth, self.group_size)
        self.has_zero_points = plugin.zero_points.size > 0
        self.weight, self._scales, self._zero_points = (
            cast(T.Buffer, array) for array in (plugin.weight, plugin.scales, plugin.zero_points)
        )

    def has_spans_of(self, length: int) -> Condition:
        """Whether each aligned run of so many weights along K lies within one group."""
        return (self.groups <= 1) | (self.group_size % length == 0)

    @T.inline
    def code(self, channel: Index, k: Index) -> T.Value:
        row = channel * T.ceildiv(self.depth * self.bits, 8)
        byte = T.uint32(T.uint8(self.weight[row + k * self.bits // 8]))
        code = byte if self.bits == 8 else byte >> T.uint32(k % 2 * 4) & 15
        return code if self.has_zero_points else code ^ (1 << self.bits - 1)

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
