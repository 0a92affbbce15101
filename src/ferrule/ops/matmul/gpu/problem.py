"""One call of the matmul, as the tensor-core kernels take it."""

from __future__ import annotations

import copy
from typing import Protocol

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.decoding import fast_decoder, general_decoder
from ferrule.ops.matmul.gpu.float32_parts import PARTS, in_bfloat16_parts
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.tables import scale_planes, span_shift
from ferrule.ops.matmul.stored import StoredWeights

TMA_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_THREADS = 256


@T.inline
def on_host(expression: Index) -> T.Value:
    """An int32 that the kernel gets as a parameter, instead of working it out at each use."""
    number: T.let = T.int32(expression)
    return number  # type: ignore[no-any-return]


class Weights(Protocol):
    """They also have the prepared tables, under the names that a `Matmul` has for them."""

    def stored(self) -> StoredWeights: ...
    def packed_for(self, dtype: str) -> T.Buffer: ...


@T.meta_class
class TokenTiles:
    """Divides the tokens among CTAs. Unlike the tokens of experts, all meet the same weights."""

    def __init__(self, tokens: Index, weight_tiles: Index) -> None:
        self._tokens = tokens
        self.weight_tiles = weight_tiles  # How many, along the channels, each token meets.

    def count(self, height: Index) -> Index:
        return T.ceildiv(self._tokens, height)

    @T.inline
    def locate(self, index: T.Value, height: Index) -> tuple[T.Value, T.Value, Index]:
        """In a kernel: a tile's first token, its number of tokens, and its first weight tile."""
        first = T.int64(index) * height
        return first, T.int32(T.min(self._tokens - first, height)), T.int32(0)


@T.meta_class
class GpuProblem:
    """The operands in their packed forms, and the facts about the format that kernels branch on."""

    def __init__(
        self, plugin: Weights, x: T.Buffer, epilogue: Epilogue, row_multiple: int = 8
    ) -> None:
        """`self.x` has its rows padded to a multiple of `row_multiple`: 16-byte copies need 8."""
        stored = plugin.stored()
        self.bits, self.channels, self.depth = stored.bits, stored.channels, stored.depth
        # A float32 row of x becomes several bfloat16 rows of `self.x`, and `tokens` counts those.
        self.parts = PARTS if x.dtype == "float32" else 1
        self.tokens = x.shape[0] * self.parts
        self.x = in_bfloat16_parts(x) if self.parts > 1 else _with_padded_rows(x, row_multiple)
        self.packed: T.Buffer = plugin.packed_for(x.dtype)
        self.tables: T.Buffer
        self.channel_factors: T.Buffer
        if self.parts > 1:
            self.tables = getattr(plugin, f"{x.dtype}_tables")
        else:
            self.channel_factors, self.tables, *_ = getattr(plugin, f"{x.dtype}_scales")
        self.general, self.fast = general_decoder(stored, x.dtype), fast_decoder(stored, x.dtype)
        self.scale_planes = scale_planes(x.dtype)
        self.most_planes = self.scale_planes + (not stored.is_float)
        _, spans, planes, _ = self.tables.shape
        self.span_shift, self.span_words = on_host(span_shift(stored)), on_host(planes * 8)
        self.has_offsets = not stored.is_float and on_host(stored.has_zero_points) != 0
        # Whether the fast decoder applies. Where that is a constant, kernels have a single path.
        self.is_coarse = stored.has_spans_of(self.fast.span)
        self.is_always_fast = stored.is_float and self.parts == 1
        self.is_fast: Condition = (
            self.is_always_fast or on_host((planes == 1) & self.is_coarse) != 0
        )
        # With one scale for each channel and no zero points, the main loop need read no tables.
        self.has_tables = self.fast.span < TILE_K or on_host((planes > 1) | (spans > 1)) != 0
        self.epilogue = epilogue
        self.token_tiles = TokenTiles(self.tokens, self.packed.shape[0])

    def on_path(self, is_fast: bool) -> GpuProblem:
        """The same problem, for kernels that hold only the fast path or only the general one."""
        known = copy.copy(self)
        known.is_fast = is_fast
        return known

    @T.inline
    def per_channel_scales(self, tile: T.Value) -> T.Value:
        """Without `has_tables`, the lane's word of a tile's scales, which holds for all of K."""
        word = T.uint32(0)
        if self.parts == 1 and not self.has_tables:
            word = self.tables[
                T.min(tile, T.int32(self.tables.shape[0]) - 1), 0, 0, T.lane_id() // 4
            ]
        return word


@T.inline
def _with_padded_rows(x: T.Buffer, multiple: int) -> T.Buffer:
    """x itself, if it needs no padding."""
    if multiple == 1:
        return x
    tokens, depth = x.shape
    width = T.ceildiv(depth, multiple) * multiple
    padded = ferrule.workspace((0 if width == depth else tokens, width), x.dtype)
    _pad_rows(x, padded)
    return T.decl_buffer((tokens, width), x.dtype, data=x.data if width == depth else padded.data)


@T.jit
def _pad_rows(x: T.Buffer, padded: T.Buffer) -> None:
    T.device_entry()
    row = T.cta_id([padded.shape[0]])
    for k in range(T.thread_id([_THREADS]), padded.shape[1], _THREADS):
        padded[row, k] = x[row, k] if k < x.shape[1] else T.cast(0, x.dtype)
