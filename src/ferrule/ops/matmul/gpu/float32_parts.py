"""float32 activations for the tensor cores, as three bfloat16 numbers that add up to each one.

The codes are exact in bfloat16, so every product is exact. Scales are applied to sums, in float32.
"""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.gpu.fragments import TILE_K

PARTS = 3
SHRINKAGE = 2.0**14  # Codes are divided by this, so that 64 products cannot overflow.
_THREADS = 256


@T.inline
def in_bfloat16_parts(x: T.Buffer) -> T.Buffer:
    """Three rows for each of x, padded along K to whole weight tiles."""
    tokens, width = x.shape[0], T.ceildiv(x.shape[1], TILE_K) * TILE_K
    parts = ferrule.workspace((tokens, PARTS, width), "uint16")
    _split_rows(x, parts)
    return parts.view("bfloat16").view(tokens * PARTS, width)


@T.jit
def _split_rows(x: T.Buffer, parts: T.Buffer) -> None:
    pieces = T.uint32(T.ceildiv(parts.shape[2], _THREADS))
    T.device_entry()
    row, piece = divmod(T.cta_id([x.shape[0] * pieces], dtype="uint32"), pieces)
    k = piece * _THREADS + T.thread_id([_THREADS])
    T.ptx.griddepcontrol.launch_dependents()  # The product can fetch its weights meanwhile.
    T.ptx.griddepcontrol.wait()
    if k < parts.shape[2]:
        rest = x[row, k] if k < x.shape[1] else 0.0
        for part in T.unroll(PARTS):
            # Truncating cannot overflow, as rounding could.
            leading = T.reinterpret("uint32", rest) & 0xFFFF0000
            parts[row, part, k] = leading >> 16
            taken = T.reinterpret("float32", leading)
            rest = 0.0 if rest == taken else rest - taken  # An infinity leaves nothing.
