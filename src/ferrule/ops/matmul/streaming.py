"""The `mma.sync` kernel, for Ampere and later.

A block owns a few tiles of channels, and its warps share out K. Each warp streams its own weights
and activations through a ring in shared memory, so no warp waits for another until the final sum.
With int4, memory delivers a block of weights in the time of about 150 instructions, so a stage of
the ring holds a run of blocks and its addresses are worked out once.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul import fragments
from ferrule.ops.matmul.fragments import STEP, TILE
from ferrule.ops.matmul.problem import GpuProblem

_SHARED_WORDS = 96 * 1024 // 4  # What every supported GPU gives a block.
_MOST_WARPS = 16
_MMA = {
    dtype: f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
    for dtype, name in (("float16", "f16"), ("bfloat16", "bf16"))
}


@dataclass(frozen=True)
class Tiling:
    tiles: int  # Of 16 channels, in a block of threads.
    tokens: int  # In a block of threads: a multiple of 8.
    run: int  # The blocks of weights along K in a stage: 1, 2 or 4.
    stages: int
    warps_per_multiprocessor: int
    span: int = 64  # The K that shares its scales: 64 or 16.
    is_symmetric: bool = False  # Promises that there are no zero points, which saves instructions.


_FEW_TOKENS = {  # By the bits of a weight.
    8: Tiling(tiles=1, tokens=8, run=4, stages=2, warps_per_multiprocessor=48),
    4: Tiling(tiles=1, tokens=8, run=4, stages=3, warps_per_multiprocessor=24),
}
_FINE_GROUPS = Tiling(tiles=2, tokens=8, run=2, stages=2, warps_per_multiprocessor=24, span=16)
_SOME_TOKENS = Tiling(
    tiles=2, tokens=16, run=1, stages=2, warps_per_multiprocessor=32, is_symmetric=True
)
_MANY_TOKENS = Tiling(tiles=4, tokens=32, run=1, stages=3, warps_per_multiprocessor=8, span=16)


@T.inline
def multiply_streaming(problem: GpuProblem, *, most_tokens: int | None = None) -> None:
    """Launches the tiling that suits the problem, which has no more than `most_tokens`."""
    few, is_coarse = _FEW_TOKENS[problem.bits], problem.span_shift >= 6
    is_simple = is_coarse and problem.tables.shape[2] == 1
    if problem.tokens <= 4 and is_simple:
        stream_weights(problem, replace(few, is_symmetric=True))
    elif problem.bits == 4 and problem.tokens <= 4 and is_coarse:  # What AWQ and GPTQ make.
        stream_weights(problem, few)
    elif problem.tokens <= 8:
        stream_weights(problem, _FINE_GROUPS)
    elif most_tokens is not None and most_tokens <= 8:
        return
    elif problem.tokens <= 16 and is_simple:
        stream_weights(problem, _SOME_TOKENS)
    else:
        stream_weights(problem, _MANY_TOKENS)


@T.meta_class
class _Stage:
    """Where things lie in a stage, in words: weights, then tables, then rows of activations."""

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        self.depth = tiling.run * STEP
        self.block_words = problem.bits * 32
        self.tile_words = tiling.run * self.block_words
        self.tables_at = tiling.tiles * self.tile_words
        self.table_words = self.depth // tiling.span * 16
        self.x_at = self.tables_at + tiling.tiles * self.table_words
        self.row_words = self.depth // 2 + 4  # The padding keeps `ldmatrix` free of bank conflicts.
        self.words = self.x_at + T.int32(T.min(problem.tokens, tiling.tokens)) * self.row_words


def _copy(target: Any, word: Any, source: Any, offset: Any, is_present: Any) -> None:
    """Starts to copy the 16 bytes at a byte offset, or zeros for what is not present."""
    size = T.Select(is_present, T.uint32(16), T.uint32(0))
    T.ptx.cp.async_.cg.shared.global_(target.ptr_to([word]), T.ptx.addr(source, offset), 16, size)


@T.inline
def stream_weights(problem: GpuProblem, tiling: Tiling) -> None:
    layout, dtype = _Stage(problem, tiling), problem.x.dtype
    steps, width = T.int32(problem.blocks.shape[1]), T.int32(problem.x.shape[1])
    runs = T.ceildiv(steps, tiling.run)
    channel_blocks = T.uint32(T.ceildiv(problem.blocks.shape[0], tiling.tiles))
    blocks = channel_blocks * T.ceildiv(problem.tokens, tiling.tokens)
    sums_words = tiling.tokens * (tiling.tiles * TILE + 4)
    wanted = T.multiprocessors() * tiling.warps_per_multiprocessor // T.max(blocks, 1)
    room = _SHARED_WORDS // T.max(tiling.stages * layout.words, sums_words)
    most = T.int32(max(min(max(wanted, 2), _MOST_WARPS, room, runs), 1))
    turns = T.max(T.ceildiv(runs, most), 1)
    warps = T.max(T.ceildiv(runs, turns), 1)  # No more than it takes for that many turns.
    warp_words = T.max(T.min(tiling.stages, turns) * layout.words, sums_words)
    shift, span_words = problem.span_shift, T.int32(problem.tables.shape[2]) * 8
    table_words = T.int32(problem.tables.shape[1]) * span_words
    stage_table_words = T.max(layout.depth >> shift, 1) * span_words

    T.device_entry("stream_weights")
    token_block, channel_block = divmod(
        T.cta_id([blocks], dtype="uint32"), T.max(channel_blocks, 1)
    )
    lane, warp = T.thread_id([32, warps])
    shared = T.alloc_buffer((warps, warp_words), "uint32", scope="shared.dyn")
    first_token, first_tile = (
        T.int64(token_block) * tiling.tokens,
        T.int32(channel_block) * tiling.tiles,
    )
    tokens = T.int32(T.min(problem.tokens - first_token, tiling.tokens))
    tiles = [
        T.min(first_tile + i, T.int32(problem.blocks.shape[0]) - 1) for i in range(tiling.tiles)
    ]
    weights = [problem.blocks.ptr_to([tile, 0, 0, lane, 0]) for tile in tiles]
    tables = [problem.tables.ptr_to([tile, 0, 0, 0]) for tile in tiles]
    rows_at_once = 4 // tiling.run
    first_row, piece = divmod(lane, 8 * tiling.run)
    activations = problem.x.ptr_to([first_token + first_row, piece * 8])

    def fetch_weights(run: Any, stage: Any) -> None:
        target = stage[lane * 4 :]
        for i, source in enumerate(weights):
            start = T.ptx.addr(source, run * (layout.tile_words * 4))
            for word in T.unroll(0, layout.tile_words, 128):
                is_present = (
                    word < layout.block_words
                    or run * tiling.run + word // layout.block_words < steps
                )
                _copy(target, i * layout.tile_words + word, start, word * 4, is_present)
        for word in T.unroll(0, layout.table_words, 128):
            if word + lane * 4 < stage_table_words:
                place = (run * layout.depth >> shift) * span_words + word + lane * 4
                for i, source in enumerate(tables):
                    _copy(
                        target,
                        layout.tables_at + i * layout.table_words + word,
                        source,
                        place * 4,
                        place < table_words,
                    )

    def fetch_activations(run: Any, stage: Any) -> None:
        target = stage[layout.x_at + first_row * layout.row_words + piece * 4 :]
        source, is_present = (
            T.ptx.addr(activations, run * (layout.depth * 2)),
            run * layout.depth + piece * 8 < width,
        )
        for row in T.unroll(0, tiling.tokens, rows_at_once):
            if row >= tokens:
                return
            if rows_at_once == 1 or row + first_row < tokens:
                _copy(
                    target, row * layout.row_words, source, T.int64(width) * (row * 2), is_present
                )

    def load_activations(stage: Any, step: Any, group: Any) -> Any:
        # Tokens that do not exist repeat the last one; their sums are never stored.
        row = stage[
            layout.x_at
            + T.min(group * 8 + lane % 8, tokens - 1) * layout.row_words
            + lane // 8 * 4 :
        ]
        b = T.alloc_local((8,), "uint32")
        for half in T.unroll(2):
            registers = [b[half * 4 + i].as_reference() for i in range(4)]
            T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(
                *registers, row.ptr_to([step * 32 + half * 16])
            )
        return b

    def read_factors(stage: Any, i: Any, k: Any) -> Any:
        table = stage[(k >> shift) * span_words + lane // 4 :]
        at = layout.tables_at + i * layout.table_words
        if tiling.is_symmetric:
            return fragments.symmetric_factors(table[at], problem.bits, dtype)
        offsets = (
            table[at + 8] if span_words > 8 else fragments.symmetric_offsets(problem.bits, dtype)
        )
        return fragments.both_halves(table[at]), fragments.both_halves(offsets)

    def multiply(stage: Any) -> None:
        own = stage[lane * 4 :]
        convert = fragments.symmetric_fragment if tiling.is_symmetric else fragments.to_fragment
        for step in tuple(range(tiling.run)):
            b = [load_activations(stage, step, group) for group in range(tiling.tokens // 8)]
            for i in tuple(range(tiling.tiles)):
                places = [
                    [i * layout.tile_words + step * layout.block_words + load * 128]
                    for load in range(problem.bits // 4)
                ]
                words = [word for place in places for word in fragments.load_words(own, place)]
                spans = [
                    read_factors(stage, i, step * STEP + k) for k in range(0, STEP, tiling.span)
                ]
                for part in tuple(range(4)):
                    a = convert(words, part, problem.bits, dtype, *spans[part * 16 // tiling.span])
                    for group, operand in enumerate(b):
                        d = [sums[i, group, j].as_reference() for j in range(4)]
                        T.ptx[_MMA[dtype]](*d, *a, operand[2 * part], operand[2 * part + 1], *d)

    sums = T.alloc_local((tiling.tiles, tiling.tokens // 8, 4), "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0
    ring = shared[warp]
    # No kernel writes the weights, so they are fetched while the one before is still running.
    for turn in T.serial(T.min(tiling.stages, turns), unroll=False):
        if warp + turn * warps < runs:
            fetch_weights(warp + turn * warps, ring[turn * layout.words :])
    channels = [
        T.min(tile * TILE + lane // 4 + half * 8, problem.channels - 1)
        for tile in tiles
        for half in range(2)
    ]
    scales = [problem.largest_scales[channel] for channel in channels]
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
    for turn in T.serial(tiling.stages, unroll=False):
        if warp + turn * warps < runs:
            fetch_activations(warp + turn * warps, ring[turn * layout.words :])
        T.ptx.cp.async_.commit_group()
    start = 0
    for run in T.serial(warp, runs, warps, unroll=False):
        stage, ahead = ring[start:], run + tiling.stages * warps
        T.ptx.cp.async_.wait_group(tiling.stages - 1)
        T.cuda.warp_sync()
        multiply(stage)
        T.cuda.warp_sync()
        if ahead < runs:
            fetch_weights(ahead, stage)
            fetch_activations(ahead, stage)
        T.ptx.cp.async_.commit_group()
        start = 0 if start == (tiling.stages - 1) * layout.words else start + layout.words
    if tiling.is_symmetric:
        for j in T.unroll(sums.size):
            sums.view(-1)[j] *= fragments.shrinkage(dtype)
    _add_across_warps(
        problem, shared.view("float32"), sums, scales, first_token, tokens, first_tile * TILE
    )


@T.inline
def _add_across_warps(
    problem: GpuProblem,
    partial: Any,
    sums: Any,
    scales: Any,
    first_token: Any,
    tokens: Any,
    first_channel: Any,
) -> None:
    """In a fixed order, so that every run gives the same result."""
    warp, lane = divmod(T.thread_id(), 32)
    warps, columns = T.int32(partial.shape[0]), sums.shape[0] * TILE
    for i, group, j in itertools.product(*map(range, sums.shape)):
        row, column = group * 8 + lane % 4 * 2 + j % 2, i * TILE + lane // 4 + j // 2 * 8
        partial[warp, row * (columns + 4) + column] = sums[i, group, j] * scales[2 * i + j // 2]
    T.cuda.cta_sync()
    result = warp * 32 + lane
    while result < tokens * columns:
        row, column = divmod(result, columns)
        if first_channel + column < problem.channels:
            total = 0.0
            for other in T.serial(warps, unroll=4):
                total += partial[other, row * (columns + 4) + column]
            problem.epilogue.store(first_token + row, first_channel + column, total)
        result += warps * 32
