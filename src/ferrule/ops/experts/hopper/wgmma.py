"""For many tokens an expert: the matmul's `wgmma` kernel, on the tiles that the sort lists."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.hopper.schedule import Schedule
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper import wgmma_tiles
from ferrule.ops.matmul.hopper.wgmma import multiply_tiles
from ferrule.ops.matmul.hopper.wgmma_epilogue import ALL_CONSUMERS
from ferrule.ops.matmul.hopper.wgmma_tiles import WARPGROUP_N, Place


class Tiling(wgmma_tiles.Tiling):
    def multiply(
        self,
        problem: GpuProblem,
        projection: Projection,
        routing: Routing,
        results: T.Buffer,
        activation: Activation,
    ) -> None:
        scheduler = _Scheduler(self, problem, projection, routing)
        epilogue = _Epilogue(self, problem, projection, activation, results)
        multiply_tiles(problem, self, scheduler, epilogue)


@T.meta_class
class _Scheduler(Schedule, wgmma_tiles.TilesInTurn):
    def __init__(
        self, tiling: Tiling, problem: GpuProblem, projection: Projection, routing: Routing
    ) -> None:
        super().__init__(projection, routing, tiling.channels, tiling.ctas_per_sm)
        self.splits: Index = 1
        self.heights = [on_host(T.min(width, routing.height)) for width in tiling.widths]
        self._iterations = on_host(T.ceildiv(problem.depth, tiling.depth))

    def span(self, tile: T.Value, split: T.Value) -> tuple[T.Value, T.Value]:
        return T.int32(0), self._iterations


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
        factors, start = T.alloc_local((2, 2), "float32"), first_channel + warp * TILE_N
        channel = T.min(start, T.int32(self._problem.channels) - TILE_N) + T.lane_id() // 4
        biases = self._projection.load_biases(start)
        for half in T.unroll(2):
            factors[0, half] = self._problem.channel_factors[channel + half * 8]
            factors[1, half] = biases[half]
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
        biases = self._projection.as_biases(factors[1, :])
        for number, start in enumerate(range(0, tiling.tokens, tiling.subtile_tokens)):
            if start >= rows:
                return
            subtile = self._subtiles[group, number % tiling.subtile_buffers, :]
            if number == 0 or tiling.subtile_buffers == 1:
                T.cuda.warpgroup_sync(ALL_CONSUMERS + 1 + group)
            for row in tuple(range(0, tiling.subtile_tokens, 16)):
                own = [(sums[(start + row) // 2 + i], i // 2 % 2) for i in range(8)]
                values = [T.fma(x, factors[0, half], biases[half]) for x, half in own]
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
