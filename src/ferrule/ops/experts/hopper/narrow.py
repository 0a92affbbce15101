"""For a few tokens an expert: the stages of the matmul's narrow kernel, in persistent CTAs.

The producer runs on into the next tile while the consumers finish one, so memory is never idle.
This takes `mma.sync`, because a `wgmma` for 8 tokens is too slow to keep up with memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ferrule import lang as T
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.hopper.schedule import Schedule
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper import narrow_tiles
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES, LaneOffsets, Stage
from ferrule.ops.matmul.mma.warp_sums import WarpSums
from ferrule.tile import TmaRing

_SHARED_WORDS, _RESERVED_WORDS = 228 * 256, 256  # Of an SM, and by the driver for each CTA.
_MOST_STAGES = 16


@dataclass(frozen=True)
class Tiling:
    """The consumer warps form a grid, whose columns split the channels and whose rows split K."""

    tokens: int = 16
    columns: int = 4
    ctas_per_sm: int = 2
    depth: int = 8  # A warp's steps in a stage, times the bits of a weight.
    prefetch: int = 6144
    rows = WARP_TILES  # So that each warp of a column finishes one of its tiles.

    @property
    def most_tiles(self) -> int:
        return self.columns * WARP_TILES

    def multiply(
        self,
        problem: GpuProblem,
        projection: Projection,
        routing: Routing,
        results: T.Buffer,
        activation: Activation,
    ) -> None:
        _multiply(self, problem, projection, routing, results, activation)


@T.inline
def _multiply(
    tiling: Tiling,
    problem: GpuProblem,
    projection: Projection,
    routing: Routing,
    results: T.Buffer,
    activation: Activation,
) -> None:
    tiles, consumers = T.meta_var((tiling.most_tiles, tiling.rows * tiling.columns))
    layout = narrow_tiles.Tiling(tiling.tokens, steps=max(tiling.depth // problem.bits, 1))
    stage = Stage(problem, layout, tiling, routing.height)
    schedule = Schedule(projection, routing, tiles * TILE_N, tiling.ctas_per_sm)
    iterations = on_host(T.ceildiv(problem.packed.shape[1], stage.steps))
    groups = T.meta_var(tiling.tokens // 8)
    other_words = T.meta_var(consumers * groups * 128 + 4 * _MOST_STAGES)
    room = _SHARED_WORDS // tiling.ctas_per_sm - _RESERVED_WORDS - other_words
    stages = on_host(T.min(room // stage.words, _MOST_STAGES))
    ring_words = on_host(stages * stage.words)
    down = projection.down_weights
    down_columns = on_host(T.ceildiv(projection.hidden, tiles * TILE_N))
    ahead = on_host(T.min(down.shape[1] * problem.bits * 128, tiling.prefetch))

    T.device_entry("experts_narrow")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": tiling.ctas_per_sm})
    cta, thread = T.cta_id([schedule.clusters]), T.thread_id([32 * consumers + 32])
    warp, lane = T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0), thread % 32
    shared = T.alloc_buffer((ring_words + other_words,), "uint32", scope="shared.dyn", align=1024)
    rest = T.decl_buffer((other_words,), "uint32", data=shared.ptr_to([ring_words]))
    ring = TmaRing(rest[: 4 * _MOST_STAGES].view("uint64").view(2, _MOST_STAGES), stages)
    outboxes = rest[4 * _MOST_STAGES :].view("float32").view(consumers, groups, 32, 4)
    column, row = divmod(warp, tiling.rows)

    def memory() -> T.Buffer:
        return shared[ring.stage * stage.words :]

    def produce(count: T.Value) -> None:
        for tile in T.serial(cta, count, schedule.clusters, unroll=False):
            first, channel, _ = schedule.locate(tile)
            for index in T.serial(iterations, unroll=False):
                ring.acquire()
                ring.expect(ring.stage, stage.bytes(tiles))
                full = ring.barrier(ring.stage)
                stage.fetch_weights(memory(), full, index, channel // TILE_N, tiles)
                stage.fetch_activations(memory(), full, index, first)
                ring.advance()
        if tiling.prefetch and not projection.is_down:
            prefetch_down()

    def prefetch_down() -> None:
        """Keeps memory busy between the kernels, with the start of this CTA's first tile there."""
        token_tile, own = divmod(cta, down_columns)
        expert, _, rows, _ = routing.tile(T.min(token_tile, routing.tiles.shape[0] - 1))
        if rows > 0 and token_tile < routing.tiles.shape[0]:
            first = expert * (projection.hidden // TILE_N) + own * tiles
            for tile in T.serial(first, T.min(first + tiles, down.shape[0]), unroll=False):
                T.ptx["cp.async.bulk.prefetch.L2.global"](down[tile, :].data, T.uint32(ahead))

    def multiply_tile(sums: WarpSums, offsets: LaneOffsets, tokens: int, is_fast: bool) -> None:
        for _ in T.serial(iterations, unroll=False):
            ring.wait()
            own = memory()
            for step in tuple(range(layout.steps)):
                b, weights = offsets.activations(own, step, tokens), offsets.weights(own, step)
                if is_fast:
                    sums.add_fast_step(weights, b, offsets.fast_scales(own, step))
                else:
                    sums.add_step(weights, b, partial(offsets.table_word, own, step))
            T.cuda.warp_sync()
            ring.release(ring.stage, lane == 0)
            ring.advance()
        if is_fast:
            sums.undo_shrinkage()

    def sync_column() -> None:
        T.ptx.bar.sync(1 + column, 32 * tiling.rows)

    def store(values: T.Value, token: T.Value, rows: T.Value, channel: T.Value) -> None:
        """A lane's four results: two tokens from `token`, for each of its two channels."""
        for i in T.unroll(2):
            if token + i < rows:
                if projection.is_down:
                    for half in T.unroll(2):
                        results[token + i, channel + half * 8 + lane // 4] = values[2 * half + i]
                else:
                    joined = activation(values[i], values[2 + i])
                    results[token + i, channel // 2 + lane // 4] = joined

    def compute(tile: T.Value) -> None:
        first, channel, rows = schedule.locate(tile)
        first_tile, own_tiles = channel // TILE_N, column * WARP_TILES
        sums = WarpSums(problem, (first_tile + own_tiles, first_tile + tiles), 2, tiling.tokens)
        offsets = LaneOffsets(stage, layout, row, own_tiles, first_tile, tiles)
        bias_bits = projection.load_biases(channel + warp * TILE_N)
        if not problem.is_fast:
            multiply_tile(sums, offsets, tiling.tokens, False)
        elif T.tvm_warp_shuffle(0xFFFFFFFF, rows, 0) <= 8:
            multiply_tile(sums, offsets, 8, True)
        else:
            multiply_tile(sums, offsets, tiling.tokens, True)
        both = [[sums.scaled(i, group) for i in range(2)] for group in range(groups)]
        sync_column()  # The other warp has read what this one sent for the tile before.
        for group, (even, odd) in enumerate(both):
            outboxes.vstore([warp, group, lane, 0], odd if row == 0 else even)
        sync_column()
        within = schedule.first_channel(tile) + warp * TILE_N
        low, high = projection.as_biases(bias_bits)
        for group, (even, odd) in enumerate(both):
            if group * 8 < rows and within < projection.channels:
                sent = outboxes.vload([warp ^ 1, group, lane, 0], "float32x4")
                values = (even if row == 0 else odd) + sent + T.vector(low, low, high, high)
                store(values, first + group * 8 + lane % 4 * 2, first + rows, within)

    if warp == consumers:
        stage.prefetch_maps()
    ring.initialize(consumers)
    T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cta_sync()
    count = schedule.count_tiles(cta)
    T.ptx.griddepcontrol.launch_dependents()
    if warp < consumers:
        for tile in T.serial(cta, count, schedule.clusters, unroll=False):
            compute(tile)
    elif T.cuda.elect_sync():
        produce(count)
