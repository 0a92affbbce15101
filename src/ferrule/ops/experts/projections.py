"""The two stacks of weights, in the forms that the matmul's kernels take.

Host code goes over the two in a run-time loop, so that a kernel is compiled once for both.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, TypeAlias, cast

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.epilogue import DTYPES, AnyFloats
from ferrule.ops.matmul.gpu import fragments, tables
from ferrule.ops.matmul.gpu.decoding import operand_type
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import on_host
from ferrule.ops.matmul.stored import StoredFloats, StoredIntegers, StoredWeights

if TYPE_CHECKING:
    from ferrule.ops.experts.plugin import QuantizedExpertsPlugin
    from ferrule.ops.matmul.floats import FloatQuantizedMatmulPlugin
    from ferrule.ops.matmul.integers import QuantizedMatmulPlugin

NAMES = ("gate_up", "down")  # What their fields' names start with.
ARRAYS = ("weight", "scales", "zero_points", "e4m3_scales", "e8m0_scales")
Prepared: TypeAlias = tuple[T.Buffer | T.Value, ...]


@T.inline
def either(is_down: Condition, gate_up: T.Buffer, down: T.Buffer) -> T.Buffer:
    shape = [
        first if isinstance(first, int) else T.Select(is_down, second, first)
        for first, second in zip(gate_up.shape, down.shape, strict=True)
    ]
    return T.decl_buffer(shape, down.dtype, data=down.data if is_down else gate_up.data)


class _Fields:
    """One stack's fields, under the names that a matmul's plugin has for them."""

    def __init__(self, plugin: QuantizedExpertsPlugin, is_down: Condition) -> None:
        hidden, inner = plugin.hidden_size, plugin.intermediate_size
        self.bits = int(plugin.format[-1])
        self.group_size, self.group_rows = plugin.group_size, plugin.group_rows
        self.channels = plugin.experts * T.Select(is_down, hidden, 2 * inner)
        self.depth = T.Select(is_down, inner, hidden)
        for array in ARRAYS:
            both = [getattr(plugin, f"{name}_{array}") for name in NAMES]
            if isinstance(is_down, bool):
                setattr(self, array, both[is_down])
            else:  # Only prepare steps read the codes, which can therefore leave the GPU.
                setattr(self, array, None if array == "weight" else either(is_down, *both))


def stored(plugin: QuantizedExpertsPlugin, is_down: Condition) -> StoredWeights:
    fields = _Fields(plugin, is_down)
    if plugin.format.startswith("int"):
        return StoredIntegers(cast("QuantizedMatmulPlugin", fields))
    return StoredFloats(cast("FloatQuantizedMatmulPlugin", fields))


@T.inline
def _row_of_interleaved(channel: Index, inner: Index) -> T.Value:
    """Which row of the gate and up stack a channel is, when each weight tile has 8 rows of each.

    A lane's two channels are then a gate and its up projection, so it can apply the activation.
    """
    within = T.int32(T.uint32(channel) % T.uint32(2 * inner))
    return channel - within + within // TILE_N * 8 + within % 8 + within // 8 % 2 * T.int32(inner)


@T.meta_class
class Interleaved(StoredWeights):
    """Has the rows of `_row_of_interleaved`. With `is_down`, it leaves the stack as it is."""

    def __init__(self, plain: StoredWeights, inner: Index, is_down: Condition = False) -> None:
        vars(self).update(vars(plain))
        self.is_float, self.has_zero_points = plain.is_float, plain.has_zero_points
        self.magnitude_bits, self.least_span = plain.magnitude_bits, plain.least_span
        self._plain, self._inner, self._is_down = plain, inner, is_down

    @T.inline
    def row(self, channel: Index) -> Index:
        return channel if self._is_down else _row_of_interleaved(channel, self._inner)

    def code(self, channel: Index, k: Index) -> T.Value:
        return self._plain.code(T.int64(self.row(channel)), k)

    def scale(self, channel: Index, group: Index) -> T.Value:
        return self._plain.scale(self.row(channel), group)

    def zero_point(self, channel: Index, group: Index) -> T.Value:
        return self._plain.zero_point(self.row(channel), group)

    def as_factor(self, channel: Index, largest_scale: T.Value) -> T.Value:
        return self._plain.as_factor(self.row(channel), largest_scale)

    def check_codes(self) -> None:
        self._plain.check_codes()


def uses_wgmma(dtype: str) -> bool:
    return dtype != "float32" and ferrule.target().arch == "sm_90a"


def uses_tensor_cores(dtype: str) -> bool:
    return dtype != "float32" and ferrule.target().compute_capability >= 80


def packed_for_a_gpu(plugin: QuantizedExpertsPlugin, dtype: str) -> Prepared:
    """For each stack in turn: its weight tiles, and for tensor cores its `split_scales`."""
    gate_up, down = stored(plugin, False), stored(plugin, True)
    if uses_wgmma(dtype):
        gate_up = Interleaved(gate_up, plugin.intermediate_size)
    buffers: list[T.Buffer | T.Value] = []
    for stack in (gate_up, down):
        buffers.append(fragments.pack_weights(stack, operand_type(dtype)))
        if uses_tensor_cores(dtype):
            buffers += tables.split_scales(stack, dtype)
    return tuple(buffers)


def has_marks(prepared: Prepared) -> Condition:
    """Whether tensor cores would distort a weight of either stack."""
    return sum(x for x in prepared if isinstance(x, T.Value)) != 0


@T.meta_class
class Projection:
    """One of the two, as a `GpuProblem` needs it. `prepared` has the buffers of both."""

    def __init__(
        self,
        plugin: QuantizedExpertsPlugin,
        is_down: Condition,
        prepared: Prepared,
        biases: list[AnyFloats],
    ) -> None:
        self.is_down, self._stored = is_down, stored(plugin, is_down)
        self.channels = on_host(self._stored.channels // plugin.experts)  # Of one expert.
        half = len(prepared) // 2
        pairs = zip(prepared[:half], prepared[half:], strict=True)
        self.prepared = tuple(
            either(is_down, gate_up, down)
            for gate_up, down in pairs
            if not isinstance(gate_up, T.Value) and not isinstance(down, T.Value)
        )
        self.float16_scales = self.bfloat16_scales = self.prepared[1:]
        self._last_tile = on_host(self._stored.channels - TILE_N)
        gate_up, down = biases
        dtype_index = on_host(T.Select(is_down, down.dtype_index, gate_up.dtype_index))
        self._bias = AnyFloats(either(is_down, gate_up.raw, down.raw), dtype_index)

    def stored(self) -> StoredWeights:
        return self._stored

    def packed_for(self, dtype: str) -> T.Buffer:
        return self.prepared[0]

    @T.inline
    def bias(self, row: Index) -> T.Value:
        """For a row of the whole stack."""
        return self._bias.load(row) if self._bias.raw.size > 0 else T.float32(0)

    @T.inline
    def load_biases(self, tile_start: T.Value) -> T.Buffer:
        """The bits of the biases of a lane's two channels of an interleaved weight tile.

        To convert them, which `as_biases` does after the main loop, is to wait for them.
        """
        bits, bias = T.alloc_local((2,), "uint32"), self._bias
        bits[0] = bits[1] = 0
        if bias.raw.size > 0:
            channel, inner = (
                T.min(tile_start, self._last_tile) + T.lane_id() // 4,
                self.channels // 2,
            )
            row = channel if self.is_down else _row_of_interleaved(channel, inner)
            for half, own in enumerate((row, row + (8 if self.is_down else inner))):
                if bias.dtype_index == DTYPES.index("float32"):
                    bits[half] = bias.view("float32").view("uint32")[own]
                else:
                    bits[half] = bias.view("float16").view("uint16")[own]
        return bits.view("float32")

    def as_biases(self, bits: T.Buffer) -> list[T.Value]:
        biases = [bits[0], bits[1]]
        for dtype, half in itertools.product(("float16", "bfloat16"), range(2)):
            narrow = T.reinterpret(dtype, T.uint16(T.reinterpret("uint32", bits[half])))
            is_held = self._bias.dtype_index == DTYPES.index(dtype)
            biases[half] = T.Select(is_held, T.float32(narrow), biases[half])
        return biases
