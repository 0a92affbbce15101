"""The warp-specialised kernel for Hopper.

One thread, the producer, fills a ring of stages through TMA with weights, their scales and
activations. The consumer warpgroups dequantize the weights in registers, as operand A of `wgmma`,
which reads the activations straight from shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import TMA_LOAD, GpuProblem, on_host
from ferrule.ops.matmul.hopper.stream_k import Division, StreamKScheduler
from ferrule.ops.matmul.hopper.wgmma_epilogue import ALL_CONSUMERS, WgmmaEpilogue
from ferrule.ops.matmul.hopper.wgmma_tiles import Place, TileScheduler, Tiling, tokens_in_a_tile
from ferrule.tile import TmaRing


class Scheduler(Protocol):
    """Says which tiles there are, as a `TileScheduler` does."""

    clusters: T.Value
    splits: Index
    heights: list[T.Value]  # A tile loads the fewest of so many rows of x that hold its tokens.

    def count_tiles(self, cluster: T.Value) -> T.Value: ...
    def first_tile(self, cluster: T.Value) -> T.Value: ...
    def next_tile(self, tile: T.Value) -> T.Value: ...
    def locate(self, tile: T.Value) -> Place: ...

    def span(self, tile: T.Value, split: T.Value) -> tuple[T.Value, T.Value]:
        """The first iteration along K, and the one after the last."""

    def completes(self, sums: T.Buffer, tile: T.Value, warp: T.Value) -> Condition:
        """Whether the sums go on to the epilogue. It may first add other CTAs' to them."""


class TileEpilogue(Protocol):
    """Takes each tile's sums, as a `WgmmaEpilogue` does."""

    def allocate(self, pool: T.SMEMPool, stages: T.Buffer) -> None: ...
    def start(self) -> None: ...
    def read_factors(self, first_channel: T.Value, warp: T.Value) -> T.Buffer: ...
    def store(
        self, sums: T.Buffer, factors: T.Buffer, place: Place, warp: T.Value, split: T.Value
    ) -> None: ...
    def finish(self) -> None: ...


@T.meta_class
class _TensorMaps:
    """The tensor maps through which a stage is filled. TMA reads zeros outside a tensor."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, heights: list[T.Value]) -> None:
        tiles, steps, loads = problem.packed.shape[:3]
        self.x = [T.tensor_map(problem.x, (height, TILE_K), swizzle=128) for height in heights]
        box = (tiling.channels // TILE_N, tiling.steps, problem.bits * 32)
        packed = problem.packed.view(tiles, steps, loads * 128)
        self.weights = T.tensor_map(packed, box, l2_promotion=256)
        self.row_words = on_host(T.max(tiling.depth >> problem.span_shift, 1) * problem.span_words)
        tables = problem.tables.view(tiles, problem.tables.shape[1] * problem.span_words)
        self.tables = T.tensor_map(tables, (box[0], self.row_words))
        self.stage_words = on_host(problem.has_tables * tiling.table_words)
        self.weight_bytes = on_host(
            self.weights.box_bytes + problem.has_tables * self.tables.box_bytes
        )


@T.meta_class
class _Stages:
    """What the ring's stages hold, in shared memory."""

    def __init__(self, pool: T.SMEMPool, tiling: Tiling, bits: int, dtype: str) -> None:
        self.count = stages = tiling.stages(bits)
        self.x = pool.alloc((stages, tiling.steps, tiling.tokens, TILE_K), dtype, align=1024)
        shape = (stages, tiling.channels // TILE_N, tiling.steps, bits * 32)
        self.weights = pool.alloc(shape, "uint32", align=128)
        self.tables = pool.alloc((stages, tiling.table_words), "uint32", align=128)
        self.memory = T.decl_buffer((pool.offset,), "uint8", data=self.x.data)

    @T.inline
    def clear_rows_from(self, tokens: T.Value, threads: int) -> None:
        """TMA never writes these rows of x, but `wgmma` may read them."""
        rows = self.x.view("uint32").view(-1, self.x.shape[2] * TILE_K // 2)
        for i in T.serial(
            tokens * 32 + T.thread_id() * 4, rows.shape[1], threads * 4, unroll=False
        ):
            for step in T.serial(rows.shape[0], unroll=False):
                rows.vstore([step, i], T.Broadcast(T.uint32(0), 4))
        T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.bar.sync(ALL_CONSUMERS, threads)


@T.inline
def multiply_with_wgmma(
    problem: GpuProblem, tiling: Tiling, channels: tuple[Index, Index], division: Division
) -> None:
    """Compute the channels from `channels[0]` to `channels[1]`."""
    tokens = on_host(tokens_in_a_tile(problem, division.width))
    epilogue = WgmmaEpilogue(problem, tiling, tokens, division.splits)
    tiles = T.meta_var((problem, tiling, channels, tokens, division.splits, epilogue.uses_tma))
    scheduler = StreamKScheduler(*tiles, division) if tiling.streams_k else TileScheduler(*tiles)
    multiply_tiles(problem, tiling, scheduler, epilogue)


@T.inline
def multiply_tiles(
    problem: GpuProblem, tiling: Tiling, scheduler: Scheduler, epilogue: TileEpilogue
) -> None:
    bits, dtype, warps = T.meta_var((problem.bits, problem.x.dtype, 4 * tiling.consumers))
    heights = scheduler.heights
    maps = _TensorMaps(problem, tiling, heights)

    T.device_entry(f"wgmma_{tiling.channels}x{tiling.tokens}")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": tiling.ctas_per_sm})
    cluster, split = T.cluster_id([scheduler.clusters]), T.cta_id_in_cluster([scheduler.splits])
    thread = T.thread_id([32 * warps + 128])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    warp, lane = T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0), thread % 32
    pool = T.SMEMPool()
    stages = _Stages(pool, tiling, bits, dtype)
    ring = TmaRing(pool.alloc((2, stages.count), "uint64"), stages.count)
    epilogue.allocate(pool, stages.memory)
    pool.commit()
    own_tokens, own_iterations = heights[-1], 0  # In a consumer's tile.

    def height_for(tokens: T.Value) -> T.Value:
        height = heights[-1]
        for lower in reversed(heights[:-1]):
            height = (
                lower if (tiling.shares_loop or problem.is_fast) and tokens <= lower else height
            )
        return height

    def fetch_weights(stage: Index, channel: T.Value, height: T.Value, index: T.Value) -> None:
        full = ring.barrier(stage)
        ring.expect(stage, maps.weight_bytes + height * (2 * tiling.depth))
        corner = (0, index * tiling.steps, channel // TILE_N)
        T.ptx[TMA_LOAD.format(3)](stages.weights[stage, :].data, maps.weights, *corner, full)
        if problem.has_tables:
            word = (index * tiling.depth >> problem.span_shift) * problem.span_words
            target = stages.tables[stage, :].data
            T.ptx[TMA_LOAD.format(2)](target, maps.tables, word, channel // TILE_N, full)

    def fetch_activations(stage: Index, token: T.Value, height: T.Value, index: T.Value) -> None:
        for source, own_height in zip(maps.x, heights, strict=True):
            if len(heights) == 1 or height == own_height:
                for step in T.unroll(tiling.steps):
                    k, full = (index * tiling.steps + step) * TILE_K, ring.barrier(stage)
                    T.ptx[TMA_LOAD.format(2)](stages.x[stage, step, :].data, source, k, token, full)
                return

    def produce(tiles: T.Value) -> None:
        tile = scheduler.first_tile(cluster)
        (token, channel, tokens), (first, last) = (
            scheduler.locate(tile),
            scheduler.span(tile, split),
        )
        # The weights do not come from the previous kernel, so their first loads need not wait.
        ahead = T.min(last - first, stages.count)
        for stage in T.serial(ahead, unroll=False):
            fetch_weights(stage, channel, height_for(tokens), first + stage)
        T.ptx.griddepcontrol.wait()
        while tile < tiles:
            height = height_for(tokens)
            for index in T.serial(first, last, unroll=False):
                if ahead > 0:
                    ahead -= 1
                else:
                    ring.acquire()
                    fetch_weights(ring.stage, channel, height, index)
                fetch_activations(ring.stage, token, height, index)
                ring.advance()
            tile = scheduler.next_tile(tile)
            if tile < tiles:  # At the loop's top, these divisions would delay the first load of x.
                token, channel, tokens = scheduler.locate(tile)
                first, last = scheduler.span(tile, split)

    def table_place(k: Index) -> T.Value:
        return warp * maps.row_words + (k >> problem.span_shift) * problem.span_words + lane // 4

    def table_word(k: Index, plane: int) -> T.Value:
        return stages.tables[ring.stage, table_place(k) + plane * 8]

    def find_scales() -> list[T.Value]:
        """Where a stage has the lane's scales for each step, if a step has no more than one.

        Without tables, a thread keeps its own in the first stage, so the main loop has no branch.
        """
        steps = T.meta_var(range(tiling.steps if problem.fast.span == TILE_K else 0))
        places = [table_place(step * TILE_K) if problem.has_tables else thread for step in steps]
        # The shuffle keeps the compiler from working them out again in the main loop.
        return [T.tvm_warp_shuffle(0xFFFFFFFF, T.int32(at), lane) for at in places]

    def words_of(step: Index) -> list[T.Value]:
        return fragments.load_weight_tile(stages.weights[ring.stage, warp, step, lane * 4 :], bits)

    def release(stage: Index) -> None:
        if stage >= 0 and lane == 0:
            ring.release(stage)

    def multiply_batch(
        sums: T.Buffer, weights: list[list[T.Value]], places: Sequence[tuple[Index, int]]
    ) -> None:
        x = T.cuda.wgmma.descriptor(stages.x[ring.stage, :], swizzle=128)
        operand = "f16" if dtype == "float16" else "bf16"
        for width in tiling.widths if tiling.shares_loop else (2 * sums.size,):
            if width == 2 * sums.size or own_tokens <= width:
                instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{operand}.{operand}"
                T.ptx.wgmma.fence.sync.aligned()
                for a, (step, part) in zip(weights, places, strict=True):
                    offset = T.uint32(step * tiling.tokens * TILE_K + part * 16) // 8
                    T.ptx[instruction](*sums[: width // 2], *a, x + offset, True, 1, 1, 0)
                T.ptx.wgmma.commit_group.sync.aligned()
                return

    def multiply_fast_stage(scales_at: list[T.Value], sums: T.Buffer, previous: Index) -> None:
        decoder = problem.fast
        words = [words_of(step) for step in range(tiling.steps)]
        spans = tuple(range(0, tiling.depth, decoder.span))
        own = [stages.tables.view(-1)[ring.stage * maps.stage_words + at] for at in scales_at]
        scales = own or [table_word(k, 0) for k in spans]
        factors = [decoder.factors(word) for word in scales]
        for batch, places in enumerate(tiling.fragments_by_batch):
            # The same batch of the stage before must be done with its registers.
            T.ptx.wgmma.wait_group.sync.aligned(tiling.batches - 1)
            if batch == tiling.batches - 1:
                release(previous)
            weights = [
                decoder.fragment(words[s], part, factors[(s * TILE_K + part * 16) // decoder.span])
                for s, part in places
            ]
            multiply_batch(sums, weights, places)

    def general_factors(k: Index) -> tuple[T.Value, T.Value]:
        symmetric = problem.general.symmetric_offsets()
        return table_word(k, 0), table_word(k, 1) if problem.has_offsets else symmetric

    def multiply_general_stage(sums: T.Buffer, previous: Index) -> None:
        # ptxas gives each wgmma in the code registers of its own, so this loop stays rolled.
        for step in T.serial(tiling.steps, unroll=False):
            words = words_of(step)
            for parts in ((0, 1), (2, 3)):
                tables = [general_factors(step * TILE_K + part * 16) for part in parts]
                T.ptx.wgmma.wait_group.sync.aligned(1)
                if parts[0] and step == 0:
                    release(previous)
                weights = [
                    problem.general.fragment(words, part, problem.general.factors(*own))
                    for part, own in zip(parts, tables, strict=True)
                ]
                multiply_batch(sums, weights, [(step, part) for part in parts])

    def multiply_tile(sums: T.Buffer, multiply_stage: Callable[[T.Buffer, Index], None]) -> None:
        previous = -1
        for _ in T.serial(own_iterations, unroll=False):
            ring.wait()
            multiply_stage(sums, previous)
            previous = ring.stage
            ring.advance()
        T.ptx.wgmma.wait_group.sync.aligned(0)
        release(previous)

    def multiply_fast_tile(
        sums: T.Buffer, scales_at: list[T.Value], widths: tuple[int, ...]
    ) -> None:
        if len(widths) > 1 and (tiling.shares_loop or own_tokens > widths[0]):
            multiply_fast_tile(sums, scales_at, widths[1:])
        else:
            multiply_tile(sums[: widths[0] // 2], partial(multiply_fast_stage, scales_at))

    def consume(tiles: T.Value) -> None:
        nonlocal own_tokens, own_iterations
        sums = T.alloc_local((tiling.tokens // 2,), "float32")
        stages.clear_rows_from(heights[-1], 32 * warps)
        scales_at, tile = find_scales(), scheduler.first_tile(cluster)
        while tile < tiles:
            token, channel, tokens = scheduler.locate(tile)
            own_tokens = tokens if len(heights) == 1 else T.tvm_warp_shuffle(0xFFFFFFFF, tokens, 0)
            first, last = scheduler.span(tile, split)
            own_iterations = last - first
            if not problem.has_tables:
                stages.tables[0, thread] = problem.per_channel_scales(channel // TILE_N + warp)
            # For a first tile, all of the above overlaps the end of the previous kernel.
            T.ptx.griddepcontrol.wait()
            T.ptx.griddepcontrol.launch_dependents()
            factors = epilogue.read_factors(channel, warp)
            for i in T.serial(sums.size, unroll=True):
                sums[i] = 0.0
            T.cuda.wgmma.noop_barrier(*sums)
            if problem.is_fast:
                multiply_fast_tile(sums, scales_at, tiling.widths)
            else:
                multiply_tile(sums, multiply_general_stage)
            T.cuda.wgmma.noop_barrier(*sums)
            if problem.fast.shrinkage != 1:
                for i in T.serial(sums.size, unroll=True):
                    sums[i] *= problem.fast.shrinkage if problem.is_fast else 1.0
            if scheduler.completes(sums, tile, warp):
                epilogue.store(sums, factors, (token, channel, tokens), warp, split)
            tile = scheduler.next_tile(tile)
        epilogue.finish()

    if warp == warps:
        for source in (maps.weights, maps.tables, *maps.x):
            T.ptx.prefetch.tensormap(source)
    ring.initialize(warps)
    epilogue.start()
    T.ptx.fence.mbarrier_init.release.cluster()
    if scheduler.splits > 1:
        T.ptx.barrier.cluster.arrive.relaxed()
        T.ptx.barrier.cluster.wait()
    T.cuda.cta_sync()
    count = scheduler.count_tiles(cluster)
    if warp >= warps:
        T.ptx.setmaxnreg.dec.sync.aligned.u32(tiling.registers[0])
        if warp == warps and T.cuda.elect_sync():
            produce(count)
    else:
        T.ptx.setmaxnreg.inc.sync.aligned.u32(tiling.registers[1])
        consume(count)
