"""For a few tokens an expert: the stages of the matmul's narrow kernel, in persistent CTAs.

The producer runs on into the next tile while the consumers finish one, so memory is never idle.
This takes `mma.sync`, because a `wgmma` for 8 tokens is too slow to keep up with memory.

An SM has one CTA, of several *teams* that each have a producer and a ring. Smaller CTAs would start
while the kernel before still runs, and crowd onto whichever SMs were free then.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.hopper.schedule import Schedule
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper import narrow_tiles
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES, LaneOffsets, Stage
from ferrule.ops.matmul.mma.warp_sums import WarpSums
from ferrule.tile import TmaRing

_SHARED_WORDS, _RESERVED_WORDS = 228 * 256, 256  # Of an SM, and by the driver for each CTA.
_MOST_STAGES, _WHOLE_WARP = 16, 0xFFFFFFFF


@dataclass(frozen=True)
class Tiling:
    """A team's consumer warps form a grid: columns split the channels, and rows split K."""

    tokens: int = 16
    columns: int = 2
    teams: int = 4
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


class _Offsets(LaneOffsets):
    def pin(self, table_bytes: list[T.Value]) -> None:
        """Keeps the assembler from working the offsets out again in every turn of the main loop.

        It cannot see through a shuffle. `table_bytes` has the host's offset for each 16 of K.
        """

        def kept(at: Index) -> T.Value:
            return T.tvm_warp_shuffle(_WHOLE_WARP, at, T.lane_id())

        self._x = [[[kept(at) for at in both] for both in groups] for groups in self._x]
        self._table_bytes = table_bytes

    def table_word(self, memory: T.Buffer, step: int, tile: int, k: int, plane: int) -> T.Value:
        later = self._table_bytes[(step * TILE_K + k) // 16]
        start = T.ptx.addr(memory.ptr_to([self._tables[tile]]), later)
        return T.decl_buffer((16,), "uint32", data=start)[plane * 8]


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
    layout = narrow_tiles.Tiling(tiling.tokens, steps=8 // problem.bits)
    stage = Stage(problem, layout, tiling, routing.height)
    schedule = Schedule(projection, routing, tiles * TILE_N, tiling.teams)
    ctas = on_host(T.min(schedule.clusters, T.multiprocessors()))
    iterations = on_host(T.ceildiv(problem.packed.shape[1], stage.steps))
    spans = [k >> problem.span_shift for k in range(0, layout.steps * TILE_K, 16)]
    table_bytes = [on_host(span * problem.span_words * 4) for span in spans]
    groups = T.meta_var(tiling.tokens // 8)
    other_words = T.meta_var(consumers * groups * 128 + 4 * _MOST_STAGES)
    room = (_SHARED_WORDS - _RESERVED_WORDS) // tiling.teams - other_words
    stages = on_host(T.min(room // stage.words, _MOST_STAGES))
    ring_words = on_host(stages * stage.words)

    T.device_entry("experts_narrow")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    cta, thread = T.cta_id([ctas]), T.thread_id([32 * (consumers + 1) * tiling.teams])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    number = T.tvm_warp_shuffle(_WHOLE_WARP, thread // 32, 0)
    producer = number - consumers * tiling.teams  # The producers are the last warps.
    team, warp = number // consumers if producer < 0 else producer, number % consumers
    lane, first_own = thread % 32, team * ctas + cta
    words = (ring_words + other_words) * tiling.teams
    shared = T.alloc_buffer((words,), "uint32", scope="shared.dyn", align=1024)
    start = shared.ptr_to([ring_words * tiling.teams])
    rest = T.decl_buffer((tiling.teams, other_words), "uint32", data=start)
    outboxes = rest[team, 4 * _MOST_STAGES :].view("float32").view(consumers, groups, 32, 4)

    def ring_of(team: Index) -> TmaRing:
        return TmaRing(rest[team, : 4 * _MOST_STAGES].view("uint64").view(2, -1), stages)

    ring = ring_of(team)
    column, row = divmod(warp, tiling.rows)

    def memory(position: T.Value) -> T.Buffer:
        start = T.ptx.addr(shared.data, 4 * (team * ring_words + position * stage.words))
        return T.decl_buffer((stage.words,), "uint32", data=start)

    def produce(count: T.Value) -> None:
        for tile in T.serial(first_own, count, schedule.clusters, unroll=False):
            first, channel, _ = schedule.locate(tile)
            for index in T.serial(iterations, unroll=False):
                ring.acquire()
                ring.expect(ring.stage, stage.bytes(tiles))
                full = ring.barrier(ring.stage)
                stage.fetch_weights(memory(ring.stage), full, index, channel // TILE_N, tiles)
                stage.fetch_activations(memory(ring.stage), full, index, first)
                ring.advance()

    def multiply_tile(sums: WarpSums, offsets: LaneOffsets, tokens: int, is_fast: bool) -> None:
        for _ in T.serial(iterations, unroll=False):
            ring.wait()
            own = memory(T.tvm_warp_shuffle(_WHOLE_WARP, ring.stage, 0))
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
        T.ptx.bar.sync(1 + team * tiling.columns + column, 32 * tiling.rows)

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
        offsets = _Offsets(stage, layout, row, own_tiles, first_tile, tiles)
        offsets.pin(table_bytes)
        bias_bits = projection.load_biases(channel + warp * TILE_N)
        if not problem.is_fast:
            multiply_tile(sums, offsets, tiling.tokens, False)
        elif T.tvm_warp_shuffle(_WHOLE_WARP, rows, 0) <= 8:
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

    if thread == 32:
        stage.prefetch_maps()
    for each in tuple(range(tiling.teams)):
        ring_of(each).initialize(consumers)
    T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cta_sync()
    count = schedule.count_tiles(first_own)
    T.ptx.griddepcontrol.launch_dependents()
    if producer < 0:
        for tile in T.serial(first_own, count, schedule.clusters, unroll=False):
            compute(tile)
    elif T.cuda.elect_sync():
        produce(count)
