"""The `mma.sync` kernel, for Ampere and later.

A block owns a few tiles of channels, and its warps share out K. Each warp streams its own weights
and activations through a ring in shared memory, so no warp waits for another until the final sum.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul import fragments
from ferrule.ops.matmul.fragments import STEP, TILE
from ferrule.ops.matmul.problem import GpuProblem

# Rows of activations are padded by 16 bytes, which keeps `ldmatrix` free of bank conflicts.
_ROW_WORDS = STEP // 2 + 4
_TABLE_WORDS = 4 * 2 * 8  # Up to four spans in a step, of two kinds.
_SHARED_WORDS = 96 * 1024 // 4  # What every supported GPU gives a block.


@dataclass(frozen=True)
class Tiling:
    tiles: int  # Of 16 channels, in a block.
    tokens: int  # In a block: a multiple of 8.
    stages: int
    warps_per_multiprocessor: int


@T.inline
def stream_weights(problem: GpuProblem, tiling: Tiling, is_plain: bool) -> None:
    bits, dtype = problem.bits, problem.x.dtype
    tiles, groups, loads = tiling.tiles, tiling.tokens // 8, bits // 4
    steps = T.int32(problem.blocks.shape[1])
    channel_blocks = T.int32(T.ceildiv(problem.blocks.shape[0], tiles))
    token_blocks = T.ceildiv(problem.tokens, tiling.tokens)
    rows = T.int32(T.min(problem.tokens, tiling.tokens))
    tables_at = tiles * loads * 128
    x_at = tables_at + (0 if is_plain else tiles * _TABLE_WORDS)
    stage_words = x_at + rows * _ROW_WORDS
    sums_words = tiling.tokens * (tiles * TILE + 4)
    warp_words = T.max(tiling.stages * stage_words, sums_words)
    wanted = (
        T.multiprocessors()
        * tiling.warps_per_multiprocessor
        // T.max(channel_blocks * token_blocks, 1)
    )
    warps = T.int32(
        T.max(T.min(T.min(T.max(wanted, 2), 16), T.min(steps, _SHARED_WORDS // warp_words)), 1)
    )

    T.device_entry("stream_weights")
    token_block, channel_block = divmod(
        T.cta_id([channel_blocks * token_blocks], dtype="uint32"), T.uint32(channel_blocks)
    )
    lane, warp = T.thread_id([32, warps])
    shared = T.alloc_buffer((warps, warp_words), "uint32", scope="shared.dyn")
    first_token = T.int64(token_block) * tiling.tokens
    tokens = T.int32(T.min(problem.tokens - first_token, tiling.tokens))
    tile_ids = [T.min(channel_block * tiles + i, problem.blocks.shape[0] - 1) for i in range(tiles)]

    def copy(stage: Any, word: Any, source: Any, *size: Any) -> None:
        T.ptx.cp.async_.cg.shared.global_(
            shared.ptr_to([warp, stage * stage_words + word]), source, 16, *size
        )

    def fetch_weights(step: Any, stage: Any) -> None:
        for i, tile in enumerate(tile_ids):
            for load in T.unroll(loads):
                copy(
                    stage,
                    (i * loads + load) * 128 + lane * 4,
                    problem.blocks.ptr_to([tile, step, load, lane, 0]),
                )
            if not is_plain:
                span, kind = (step * STEP >> problem.span_shift) + lane // 4, lane // 2 % 2
                is_in_step = lane // 4 <= STEP - 1 >> problem.span_shift
                if is_in_step and span < problem.tables.shape[1] and kind < problem.tables.shape[2]:
                    copy(
                        stage,
                        tables_at + i * _TABLE_WORDS + lane * 4,
                        problem.tables.ptr_to([tile, span, kind, lane % 2 * 4]),
                    )

    def fetch_activations(step: Any, stage: Any) -> None:
        k = step * STEP + lane % 8 * 8
        size = T.uint32(16 if k < problem.x.shape[1] else 0)  # The rest is filled with zeros.
        for first_row in T.unroll(0, tiling.tokens, 4):
            row = first_row + lane // 8
            if row < tokens:
                source = problem.x.ptr_to([first_token + row, k if size else 0])
                copy(stage, x_at + row * _ROW_WORDS + lane % 8 * 4, source, size)

    def multiply(step: Any, stage: Any) -> None:
        start = stage * stage_words
        b = T.alloc_local((groups, 8), "uint32")
        for group in T.unroll(groups):
            # Tokens that do not exist repeat the last one; their sums are never stored.
            row = start + x_at + T.min(group * 8 + lane % 8, tokens - 1) * _ROW_WORDS
            for half in T.unroll(2):
                registers = [b[group, half * 4 + i].as_reference() for i in range(4)]
                T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(
                    *registers, shared.ptr_to([warp, row + half * 16 + lane // 8 * 4])
                )
        for i in T.unroll(tiles):
            places = [[warp, start + (i * loads + load) * 128 + lane * 4] for load in range(loads)]
            words = [word for place in places for word in fragments.load_words(shared, place)]
            factors = fragments.GroupFactors(problem, is_plain)
            for part in T.unroll(4):
                factors.read(
                    shared[warp, start + tables_at + i * _TABLE_WORDS :], 16, step, part, lane
                )
                a = factors.fragment(words, part)
                for group in T.unroll(groups):
                    d = [sums[i, group, j].as_reference() for j in range(4)]
                    kind = "f16" if dtype == "float16" else "bf16"
                    T.ptx[f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"](
                        *d, *a, b[group, 2 * part], b[group, 2 * part + 1], *d
                    )

    sums = T.alloc_local((tiles, groups, 4), "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0
    for stage in T.unroll(tiling.stages - 1):
        if warp + stage * warps < steps:
            fetch_weights(warp + stage * warps, stage)
            fetch_activations(warp + stage * warps, stage)
        T.ptx.cp.async_.commit_group()
    current, free = 0, tiling.stages - 1
    for step in T.serial(warp, steps, warps, unroll=False):
        ahead = step + (tiling.stages - 1) * warps
        if ahead < steps:
            fetch_weights(ahead, free)
            fetch_activations(ahead, free)
        T.ptx.cp.async_.commit_group()
        T.ptx.cp.async_.wait_group(tiling.stages - 1)
        T.cuda.warp_sync()
        multiply(step, current)
        T.cuda.warp_sync()
        current, free = (0 if current == tiling.stages - 1 else current + 1), current

    # The warps' sums are added in a fixed order, so every run gives the same result.
    partial, pitch = shared.view("float32"), tiles * TILE + 4
    for i, group, j in [
        (i, group, j) for i in range(tiles) for group in range(groups) for j in range(4)
    ]:
        row, column = group * 8 + lane % 4 * 2 + j % 2, i * TILE + lane // 4 + j // 2 * 8
        partial[warp, row * pitch + column] = sums[i, group, j]
    T.cuda.cta_sync()
    for result in T.serial(warp * 32 + lane, tokens * tiles * TILE, warps * 32, unroll=False):
        row, column = divmod(result, tiles * TILE)
        channel = channel_block * tiles * TILE + column
        if channel < problem.channels:
            scale, total = problem.largest_scales[channel], 0.0
            for other in range(warps):
                total += partial[other, row * pitch + column]
            problem.epilogue.store(first_token + row, channel, total * scale)
