"""The `mma.sync` kernel, for every GPU from Ampere on but Hopper.

A CTA owns a few tiles of channels, and splits K among its warps. Each warp has its own `cp.async`
pipeline, a ring of stages in shared memory through which its weights and activations stream, so no
warp waits for another until the final reduction. With int4, memory delivers a weight tile in the
time of about 150 instructions. That leaves little for addressing, so a stage holds a *run* of
several weight tiles along K, whose addresses are worked out once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.warp_sums import WarpSums, load_activations, partial_words
from ferrule.tile import CopyRing

_SHARED_WORDS = 96 * 1024 // 4  # What every supported GPU gives a CTA.
_MOST_WARPS = 16


@dataclass(frozen=True)
class Tiling:
    tiles: int  # Of 16 channels, in a CTA.
    tokens: int  # In a CTA: a multiple of 8.
    run: int  # The weight tiles along K in a stage: 1, 2 or 4.
    stages: int
    warps_per_sm: int
    span: int = 64  # How much of K is known to share its scales: 64 or 16.
    is_fast: bool = False  # Only for problems that are.
    most_registers: int = 0  # For a kernel that could take more than the largest CTA leaves it.


_FEW_TOKENS = {  # By the bits of a weight.
    8: Tiling(tiles=1, tokens=8, run=4, stages=2, warps_per_sm=48),
    4: Tiling(tiles=1, tokens=8, run=4, stages=3, warps_per_sm=24),
}
_FINE_GROUPS = Tiling(tiles=2, tokens=8, run=2, stages=2, warps_per_sm=24, span=16)
_SOME_TOKENS = Tiling(tiles=2, tokens=16, run=1, stages=2, warps_per_sm=32, is_fast=True)
_MANY_TOKENS = Tiling(tiles=4, tokens=32, run=1, stages=3, warps_per_sm=8, span=16)
_MANY_PARTS = Tiling(
    tiles=2, tokens=24, run=1, stages=2, warps_per_sm=16, span=16, most_registers=128
)


@T.inline
def multiply_streaming(problem: GpuProblem) -> None:
    """Launches the tiling that suits the problem."""

    def launch(tiling: Tiling) -> None:
        fast = replace(tiling, span=problem.fast.span, is_fast=True)
        ferrule.on_demand(stream_weights, problem, fast if problem.is_always_fast else tiling)

    few = _FEW_TOKENS[problem.bits]
    if problem.parts > 1:
        if problem.tokens <= 8:
            launch(_FINE_GROUPS)
        else:
            launch(_MANY_PARTS)
    elif problem.tokens <= 4 and problem.is_fast:
        launch(replace(few, is_fast=True))
    elif (problem.bits, problem.is_always_fast) == (4, False) and (
        problem.tokens <= 4 and problem.is_coarse
    ):
        launch(few)  # What AWQ and GPTQ make.
    elif problem.tokens <= 8:
        launch(_FINE_GROUPS)
    elif problem.tokens <= 16 and problem.is_fast:
        launch(_SOME_TOKENS)
    else:
        launch(_MANY_TOKENS)


@T.meta_class
class _Stage:
    """The layout of a stage, in 32-bit words: weights, then tables, then rows of activations."""

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        self.depth = tiling.run * TILE_K
        self.step_words = problem.bits * 32
        self.tile_words = tiling.run * self.step_words
        self.tables_at = tiling.tiles * self.tile_words
        self.table_words = self.depth // tiling.span * problem.most_planes * 8
        self.x_at = self.tables_at + tiling.tiles * self.table_words
        self.row_words = self.depth // 2 + 4  # The padding keeps `ldmatrix` free of bank conflicts.
        self.words = self.x_at + T.int32(T.min(problem.tokens, tiling.tokens)) * self.row_words


def _copy(
    target: T.Buffer, word: Index, source: T.Value, offset: Index, is_present: T.Value | bool
) -> None:
    """Starts to copy the 16 bytes at a byte offset, or zeros for what is not present."""
    size = T.Select(is_present, T.uint32(16), T.uint32(0))
    T.ptx.cp.async_.cg.shared.global_(target.ptr_to([word]), T.ptx.addr(source, offset), 16, size)


@T.inline
def stream_weights(problem: GpuProblem, tiling: Tiling) -> None:
    layout = _Stage(problem, tiling)
    steps, width = T.int32(problem.packed.shape[1]), T.int32(problem.x.shape[1])
    runs = T.ceildiv(steps, tiling.run)
    channel_ctas = T.uint32(T.ceildiv(problem.token_tiles.weight_tiles, tiling.tiles))
    ctas = channel_ctas * problem.token_tiles.count(tiling.tokens)
    sums_words = partial_words(tiling.tiles, tiling.tokens)
    wanted = T.multiprocessors() * tiling.warps_per_sm // T.max(ctas, 1)
    room = _SHARED_WORDS // T.max(tiling.stages * layout.words, sums_words)
    most = T.int32(T.max(T.min(T.min(T.min(T.max(wanted, 2), _MOST_WARPS), room), runs), 1))
    turns = T.max(T.ceildiv(runs, most), 1)
    warps = T.max(T.ceildiv(runs, turns), 1)  # No more than it takes for that many turns.
    warp_words = T.max(T.min(tiling.stages, turns) * layout.words, sums_words)
    shift, span_words = problem.span_shift, problem.span_words
    table_words = T.int32(problem.tables.shape[1]) * span_words
    stage_table_words = T.max(layout.depth >> shift, 1) * span_words

    T.device_entry("stream_weights")
    if tiling.most_registers:
        T.attr({"tirx.max_registers": tiling.most_registers})
    token_cta, channel_cta = divmod(T.cta_id([ctas], dtype="uint32"), T.max(channel_ctas, 1))
    lane, warp = T.thread_id([32, warps])
    shared = T.alloc_buffer((warps, warp_words), "uint32", scope="shared.dyn")
    first_token, tokens, base = problem.token_tiles.locate(token_cta, tiling.tokens)
    first_tile = base + T.int32(channel_cta) * tiling.tiles
    end_tile = T.min(first_tile + tiling.tiles, base + T.int32(problem.token_tiles.weight_tiles))
    tiles = [T.min(first_tile + i, end_tile - 1) for i in range(tiling.tiles)]
    weights = [problem.packed.ptr_to([tile, 0, 0, lane, 0]) for tile in tiles]
    tables = [problem.tables.ptr_to([tile, 0, 0, 0]) for tile in tiles]
    memory = shared[warp, :]
    rows_at_once = 4 // tiling.run
    first_row, piece = divmod(lane, 8 * tiling.run)
    activations = problem.x.ptr_to([first_token + first_row, piece * 8])

    def fetch_weights(turn: Index, stage: Index) -> None:
        run, target = warp + turn * warps, memory[stage + lane * 4 :]
        for i, source in enumerate(weights):
            start = T.ptx.addr(source, run * (layout.tile_words * 4))
            for word in T.unroll(0, layout.tile_words, 128):
                is_present = (
                    word < layout.step_words or run * tiling.run + word // layout.step_words < steps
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

    def fetch_activations(turn: Index, stage: Index) -> None:
        run = warp + turn * warps
        target = memory[stage + layout.x_at + first_row * layout.row_words + piece * 4 :]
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

    def fetch(turn: Index, stage: Index) -> None:
        fetch_weights(turn, stage)
        fetch_activations(turn, stage)

    def multiply_step(stage: T.Buffer, step: int) -> None:
        def activations_of(group: int) -> T.Buffer:
            # Tokens that do not exist repeat the last one; their sums are never stored.
            line = layout.x_at + T.min(group * 8 + lane % 8, tokens - 1) * layout.row_words
            row = stage[line + lane // 8 * 4 :]
            return load_activations([row.ptr_to([step * 32 + half * 16]) for half in range(2)])

        def table(i: int, k: int, plane: int) -> T.Value:
            span = stage[(step * TILE_K + k >> shift) * span_words + lane // 4 :]
            return span[layout.tables_at + i * layout.table_words + plane * 8]

        b = [activations_of(group) for group in range(tiling.tokens // 8)]
        starts = [i * layout.tile_words + step * layout.step_words for i in range(tiling.tiles)]
        words = [fragments.load_weight_tile(stage[lane * 4 + at :], problem.bits) for at in starts]
        if tiling.is_fast:
            spans = tuple(range(0, TILE_K, tiling.span))
            scales = [[table(i, k, 0) for i in range(tiling.tiles)] for k in spans]
            sums.add_fast_step(words, b, scales)
        else:
            sums.add_step(words, b, table, tiling.span)

    sums = WarpSums(problem, (first_tile, end_tile), tiling.tiles, tiling.tokens)
    own_turns = turns - T.int32(warp + (turns - 1) * warps >= runs)
    ring = CopyRing(tiling.stages, tiling.stages, own_turns, fetch, layout.words)
    # No kernel writes the weights, so they are fetched while the previous kernel still runs.
    for turn in T.serial(T.min(tiling.stages, own_turns), unroll=False):
        fetch_weights(turn, turn * layout.words)
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
    ring.start(fetch_activations)
    for turn in T.serial(own_turns, unroll=False):
        ring.wait()
        T.cuda.warp_sync()
        for step in tuple(range(tiling.run)):
            multiply_step(memory[ring.stage :], step)
        T.cuda.warp_sync()
        ring.refill(turn)
        ring.advance()
    if tiling.is_fast:
        sums.undo_shrinkage()
    sums.reduce_and_store(shared.view("float32"), warp, first_token, tokens, T.cuda.cta_sync)
