"""One call of the matmul, as the tensor-core kernels take it."""

from __future__ import annotations

from typing import Any

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.float32_parts import PARTS, in_bfloat16_parts
from ferrule.ops.matmul.stored import StoredWeights

LOAD_BOX = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_THREADS = 256


@T.inline
def on_host(expression: Any) -> Any:
    """An int32 that the kernel gets as a parameter, instead of working it out at each use."""
    number: T.let = T.int32(expression)
    return number


@T.meta_class
class GpuProblem:
    def __init__(self, plugin: Any, x: Any, epilogue: Epilogue, row_multiple: int = 8) -> None:
        """The rows of `self.x` are padded to `row_multiple`. Wide copies need 8."""
        stored = StoredWeights(plugin)
        self.bits, self.channels, self.depth = stored.bits, stored.channels, stored.depth
        # The rows of `self.x` for each of the call's.
        self.parts = PARTS if x.dtype == "float32" else 1
        self.tokens = x.shape[0] * self.parts
        self.x = in_bfloat16_parts(x) if self.parts > 1 else _with_padded_rows(x, row_multiple)
        self.blocks = plugin.blocks
        if self.parts > 1:
            self.tables = plugin.float32_tables
        else:
            self.channel_factors, self.tables = getattr(plugin, f"{x.dtype}_scales")
        self.scale_kinds = fragments.scale_kinds(x.dtype)
        _, spans, kinds, _ = self.tables.shape
        self.span_shift, self.span_words = on_host(fragments.span_shift(stored)), on_host(kinds * 8)
        self.has_offsets = on_host(stored.has_zero_points) != 0
        # The usual formats have no zero points, and at most one scale in a step.
        self.is_usual = on_host((kinds == 1) & (self.span_shift >= 6)) != 0
        self.has_tables = on_host((kinds > 1) | (spans > 1)) != 0
        self.epilogue = epilogue

    @T.inline
    def only_scales(self, tile: Any) -> Any:
        """Without `has_tables`, the lane's word of a tile's scales, which holds for all of K."""
        word = T.uint32(0)
        if self.parts == 1 and not self.has_tables:
            word = self.tables[
                T.min(tile, T.int32(self.tables.shape[0]) - 1), 0, 0, T.lane_id() // 4
            ]
        return word


@T.inline
def _with_padded_rows(x: Any, multiple: int) -> Any:
    """x itself, if it needs no padding."""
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
