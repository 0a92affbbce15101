"""One call of the matmul, as the tensor-core kernels take it."""

from __future__ import annotations

from typing import Any

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul import fragments
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.stored import StoredWeights

_THREADS = 256


@T.meta_class
class GpuProblem:
    def __init__(self, plugin: Any, x: Any, epilogue: Epilogue) -> None:
        stored = StoredWeights(plugin)
        self.bits, self.channels, self.depth = stored.bits, stored.channels, stored.depth
        self.tokens = x.shape[0]
        self.x = _with_aligned_rows(x)
        self.blocks, self.largest_scales = plugin.blocks, plugin.largest_scales
        self.tables = getattr(plugin, f"{x.dtype}_tables")
        self.span_shift = fragments.span_shift(stored)
        self.epilogue = epilogue


@T.inline
def _with_aligned_rows(x: Any) -> Any:
    """x, or a padded copy when its rows do not start on the 16 bytes that wide copies need."""
    tokens, depth = x.shape
    width = T.ceildiv(depth, 8) * 8
    padded = ferrule.workspace((0 if width == depth else tokens, width), x.dtype)
    _pad_rows(x, padded)
    return T.decl_buffer((tokens, width), x.dtype, data=x.data if width == depth else padded.data)


@T.jit
def _pad_rows(x: T.Buffer, padded: T.Buffer) -> None:
    T.device_entry()
    row = T.cta_id([padded.shape[0]])
    for k in range(T.thread_id([_THREADS]), padded.shape[1], _THREADS):
        padded[row, k] = x[row, k] if k < x.shape[1] else T.cast(0, x.dtype)
