"""On Hopper: the matmul's `wgmma` kernel, on the tiles that the sort lists."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.projections import Projection, row_of_interleaved
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.wgmma import multiply_tiles
from ferrule.ops.matmul.hopper.wgmma_epilogue import ALL_CONSUMERS
from ferrule.ops.matmul.hopper.wgmma_tiles import WARPGROUP_N, Place, Tiling

# Each with the most rows for an expert, on average, for which it is chosen.
TILINGS = (
    (Tiling(16, consumers=1, steps=2, ctas_per_sm=4, narrower=(8,), shares_loop=True), 12),
    (Tiling(160, consumers=3, narrower=(32, 64, 96, 128, 144), shares_loop=True), 1 << 30),
)


@T.inline
def multiply(
    tiling: Tiling,
    x: T.Buffer,
    projection: Projection,
    routing: Routing,
    results: T.Buffer,
    activation: Activation,
) -> None:
    problem = GpuProblem(projection, x, None, row_multiple=1)
    scheduler = _Scheduler(tiling, problem, projection, routing)
    epilogue = _Epilogue(tiling, problem, projection, activation, results)
    multiply_tiles(problem, tiling, scheduler, epilogue)


@T.meta_class
class _Scheduler:
    """Persistent CTAs take the columns of each token tile in turn."""

    splits = 1

    def __init__(
        self, tiling: Tiling, problem: GpuProblem, projection: Projection, routing: Routing
    ) -> None:
        self._tiling, self._projection, self._routing = tiling, projection, routing
        self._columns = on_host(T.ceildiv(projection.channels, tiling.channels))
        self._iterations = on_host(T.ceildiv(problem.depth, tiling.depth))
        room = T.multiprocessors() * tiling.ctas_per_sm
        self.clusters = on_host(T.min(routing.tiles.shape[0] * self._columns, room))
        self.heights = [on_host(T.min(width, routing.height)) for width in tiling.widths]

    @T.inline
    def _entry(self, tile: T.Value) -> list[T.Value]:
        return self._routing.tile(T.uint32(tile) // T.uint32(self._columns))

    @T.inline
    def count_tiles(self, cluster: T.Value) -> T.Value:
        """Ends a CTA that has none."""
        T.ptx.griddepcontrol.wait()
        # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
        count = T.tvm_warp_shuffle(0xFFFFFFFF, self._entry(cluster)[3], 0) * self._columns
        if cluster >= count:
            T.thread_return()
        return count

    @T.inline
    def locate(self, tile: T.Value) -> Place:
        expert, first, rows, _ = self._entry(tile)
        column = T.int32(T.uint32(tile) % T.uint32(self._columns))
        return first, expert * self._projection.channels + column * self._tiling.channels, rows

    def first_iteration(self, split: T.Value) -> T.Value:
        return split * self._iterations


@T.meta_class
class _Epilogue:
    """Threads do the stores, since TMA's would run on into the next expert's rows."""

    def __init__(
        self,
        tiling: Tiling,
        problem: GpuProblem,
        projection: Projection,
        activation: Activation,
        results: T.Buffer,
    ) -> None:
        self._tiling, self._problem, self._projection = tiling, problem, projection
        self._activation, self._results = activation, results

    def allocate(self, pool: T.SMEMPool, stages: T.Buffer) -> None:
        tiling = self._tiling
        shape = (tiling.consumers, tiling.subtile_buffers, tiling.subtile_tokens * WARPGROUP_N)
        self._subtiles = pool.alloc(shape, self._results.dtype, align=1024)

    def start(self) -> None:
        pass

    def finish(self) -> None:
        pass

    @T.inline
    def read_factors(self, first_channel: T.Value, warp: T.Value) -> T.Buffer:
        factors, projection = T.alloc_local((2, 2), "float32"), self._projection
        tile_start = T.min(first_channel + warp * TILE_N, T.int32(self._problem.channels) - TILE_N)
        channel, inner = tile_start + T.lane_id() // 4, projection.channels // 2
        row = channel if projection.is_down else row_of_interleaved(channel, inner)
        for half in T.unroll(2):
            factors[half, 0] = self._problem.channel_factors[channel + half * 8]
            factors[half, 1] = projection.bias(row + half * (8 if projection.is_down else inner))
        return factors

    @T.inline
    def store(
        self, sums: T.Buffer, factors: T.Buffer, place: Place, warp: T.Value, split: T.Value
    ) -> None:
        tiling, results, (first, channel, rows) = self._tiling, self._results, place
        group, halvings = warp // 4, T.int32(not self._projection.is_down)
        own_row, piece = divmod(T.thread_id_in_wg(), 8)
        within = T.int32(T.uint32(channel) % T.uint32(self._projection.channels))
        column = (within + group * WARPGROUP_N >> halvings) + piece * 8
        has_piece = piece < 8 >> halvings and column < results.shape[1]
        for number, start in enumerate(range(0, tiling.tokens, tiling.subtile_tokens)):
            if start >= rows:
                return
            subtile = self._subtiles[group, number % tiling.subtile_buffers, :]
            if number == 0 or tiling.subtile_buffers == 1:
                T.cuda.warpgroup_sync(ALL_CONSUMERS + 1 + group)
            for row in tuple(range(0, tiling.subtile_tokens, 16)):
                own = [sums[(start + row) // 2 + i] for i in range(8)]
                values = [T.fma(x, *factors[i // 2 % 2, :]) for i, x in enumerate(own)]
                self._transpose(values, subtile[row * WARPGROUP_N :], warp % 4)
            T.cuda.warpgroup_sync(ALL_CONSUMERS + 1 + group)
            for row in T.unroll(0, tiling.subtile_tokens, 16):
                if has_piece and start + row + own_row < rows:
                    at = T.cuda.swizzle((row + own_row) * 128 + piece * 16, 128) // 2
                    vector = subtile.vload([at], f"{results.dtype}x8")
                    results.vstore([first + start + row + own_row, column], vector)

    @T.inline
    def _transpose(self, values: list[T.Value], target: T.Buffer, warp: T.Value) -> None:
        """A warp's results for 16 tokens, into rows of 128 bytes."""
        lane, packed = T.lane_id(), "f16x2" if target.dtype == "float16" else "bf16x2"

        def put(pairs: list[tuple[T.Value, T.Value]], byte: T.Value) -> None:
            words = T.alloc_local((len(pairs),), "uint32")
            for i, (low, high) in enumerate(pairs):
                T.ptx.cvt.rn[packed].f32(words[i], high, low)
            address = target.ptr_to([T.cuda.swizzle(byte, 128) // 2])
            T.ptx[f"stmatrix.sync.aligned.m8n8.x{len(pairs)}.trans.shared.b16"](address, *words)

        if self._projection.is_down:
            byte = (lane // 16 * 8 + lane % 8) * 128 + warp * 32 + (lane & 8) * 2
            put([(values[i], values[i + 1]) for i in (0, 2, 4, 6)], byte)
        else:
            joined = [self._activation(values[i], values[i + 2]) for i in (0, 1, 4, 5)]
            put([(joined[0], joined[1]), (joined[2], joined[3])], lane % 16 * 128 + warp * 16)
