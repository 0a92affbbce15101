"""The warp-specialised kernel for Hopper.

One thread, the producer, has the copy engine fill a ring of stages with weights, their scales and
activations. The consumer warpgroups convert the weights in registers, and multiply them by the
activations where those lie.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import STEP, TILE
from ferrule.ops.matmul.gpu.problem import LOAD_BOX, GpuProblem, on_host
from ferrule.ops.matmul.hopper.wgmma_results import Results
from ferrule.ops.matmul.hopper.wgmma_tiles import Schedule, Tiling


@T.meta_class
class _Sources:
    """The tensor maps through which a stage is filled. They give zeros beyond every edge."""

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        tiles, steps, loads = problem.blocks.shape[:3]
        self.x = T.tensor_map(problem.x, (tiling.tokens, STEP), swizzle=128)
        box = (tiling.channels // TILE, tiling.steps, problem.bits * 32)
        blocks = problem.blocks.view(tiles, steps, loads * 128)
        self.weights = T.tensor_map(blocks, box, l2_promotion=256)
        self.row_words = on_host(T.max(tiling.depth >> problem.span_shift, 1) * problem.span_words)
        tables = problem.tables.view(tiles, problem.tables.shape[1] * problem.span_words)
        self.tables = T.tensor_map(tables, (box[0], self.row_words))
        self.stage_bytes = on_host(
            tiling.steps * self.x.box_bytes
            + self.weights.box_bytes
            + problem.has_tables * self.tables.box_bytes
        )


@T.meta_class
class _Ring:
    """The stages in shared memory, and the one that this thread has come to."""

    def __init__(self, pool: Any, tiling: Tiling, bits: int, dtype: str) -> None:
        self.length = stages = tiling.stages(bits)
        self.x = pool.alloc((stages, tiling.steps, tiling.tokens, STEP), dtype, align=1024)
        shape = (stages, tiling.channels // TILE, tiling.steps, bits * 32)
        self.weights = pool.alloc(shape, "uint32", align=128)
        self.tables = pool.alloc((stages, tiling.table_words), "uint32", align=128)
        self.memory = T.decl_buffer((pool.offset,), "uint8", data=self.x.data)
        self.filled = pool.alloc((stages,), "uint64")
        self.emptied = pool.alloc((stages,), "uint64")
        self.stage, self.parity = T.local_scalar("int32"), T.local_scalar("int32")

    @T.inline
    def start(self, readers: Any) -> None:
        self.stage = 0
        self.parity = 0
        if T.thread_id() < self.length:
            T.ptx.mbarrier.init.shared.b64(self.filled.ptr_to([T.thread_id()]), 1)
            T.ptx.mbarrier.init.shared.b64(self.emptied.ptr_to([T.thread_id()]), readers)

    @T.inline
    def advance(self) -> None:
        self.stage += 1
        if self.stage == self.length:
            self.stage = 0
            self.parity ^= 1


@T.inline
def multiply_with_wgmma(problem: GpuProblem, tiling: Tiling, channels: Any, splits: Any) -> None:
    """Compute the channels from `channels[0]` to `channels[1]`. K has at least `splits` stages."""
    bits, dtype, warps = T.meta_var((problem.bits, problem.x.dtype, 4 * tiling.consumers))
    results = Results(problem, tiling, splits)
    schedule = Schedule(problem, tiling, channels, splits, results.are_copied)
    sources = _Sources(problem, tiling)

    T.device_entry(f"wgmma_{tiling.channels}x{tiling.tokens}")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": tiling.residents})
    cluster, split = T.cluster_id([schedule.clusters]), T.cta_id_in_cluster([schedule.splits])
    thread = T.thread_id([32 * warps + 128])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    warp, lane = T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0), thread % 32
    pool = T.SMEMPool()
    ring = _Ring(pool, tiling, bits, dtype)
    results.allocate(pool, ring.memory)
    pool.commit()
    first, last = schedule.first_slice(split), schedule.first_slice(split + 1)

    def fetch_weights(stage: Any, channel: Any, index: Any) -> None:
        filled = ring.filled.ptr_to([stage])
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, sources.stage_bytes)
        corner = (0, index * tiling.steps, channel // TILE)
        T.ptx[LOAD_BOX.format(3)](ring.weights[stage].data, sources.weights, *corner, filled)
        if problem.has_tables:
            word = (index * tiling.depth >> problem.span_shift) * problem.span_words
            target = ring.tables[stage].data
            T.ptx[LOAD_BOX.format(2)](target, sources.tables, word, channel // TILE, filled)

    def fetch_activations(stage: Any, token: Any, index: Any) -> None:
        for step in T.unroll(tiling.steps):
            k, filled = (index * tiling.steps + step) * STEP, ring.filled.ptr_to([stage])
            T.ptx[LOAD_BOX.format(2)](ring.x[stage, step].data, sources.x, k, token, filled)

    def produce() -> None:
        # The weights do not come from the previous kernel, so the first need not wait for it.
        ahead, (_, first_channel) = T.min(last - first, ring.length), schedule.corner(cluster)
        for stage in T.serial(ahead, unroll=False):
            fetch_weights(stage, first_channel, first + stage)
        T.ptx.griddepcontrol.wait()
        tile = cluster
        while tile < schedule.tiles:
            token, channel = schedule.corner(tile)
            for index in T.serial(first, last, unroll=False):
                if ahead > 0:
                    ahead -= 1
                else:
                    T.cuda.mbarrier_wait(ring.emptied.ptr_to([ring.stage]), ring.parity ^ 1)
                    fetch_weights(ring.stage, channel, index)
                fetch_activations(ring.stage, token, index)
                ring.advance()
            tile += schedule.clusters

    def table_word(k: Any, kind: int) -> Any:
        at = warp * sources.row_words + (k >> problem.span_shift) * problem.span_words
        return ring.tables[ring.stage, at + kind * 8 + lane // 4]

    def words_of(step: Any) -> Any:
        return fragments.load_block(ring.weights[ring.stage, warp, step, lane * 4 :], bits)

    def release(stage: Any) -> None:
        if stage >= 0 and lane == 0:
            T.ptx.mbarrier.arrive.shared.b64(ring.emptied.ptr_to([stage]))

    def multiply_batch(sums: Any, weights: Any, places: Any) -> None:
        x = T.cuda.wgmma.descriptor(ring.x[ring.stage], swizzle=128)
        kind = "f16" if dtype == "float16" else "bf16"
        instruction = f"wgmma.mma_async.sync.aligned.m64n{tiling.tokens}k16.f32.{kind}.{kind}"
        T.ptx.wgmma.fence.sync.aligned()
        for a, (step, part) in zip(weights, places, strict=True):
            offset = T.uint32(step * tiling.tokens * STEP + part * 16) // 8
            T.ptx[instruction](*sums, *a, x + offset, True, 1, 1, 0)
        T.ptx.wgmma.commit_group.sync.aligned()

    def multiply_usual_stage(only: Any, sums: Any, previous: Any) -> None:
        steps = range(tiling.steps)
        words = [words_of(step) for step in steps]
        scales = [table_word(step * STEP, 0) if problem.has_tables else only for step in steps]
        factors = [fragments.symmetric_factors(word, bits, dtype) for word in scales]
        convert = fragments.symmetric_fragment
        for batch, places in enumerate(tiling.fragments_by_batch):
            # The same batch of the stage before must be done with its registers.
            T.ptx.wgmma.wait_group.sync.aligned(tiling.batches - 1)
            if batch == tiling.batches - 1:
                release(previous)
            weights = [convert(words[s], part, bits, dtype, *factors[s]) for s, part in places]
            multiply_batch(sums, weights, places)

    def any_factors(k: Any) -> Any:
        symmetric = fragments.symmetric_offsets(bits, dtype)
        return table_word(k, 0), table_word(k, 1) if problem.has_offsets else symmetric

    def multiply_any_stage(sums: Any, previous: Any) -> None:
        # ptxas gives each wgmma in the code registers of its own, so this loop stays rolled.
        for step in T.serial(tiling.steps, unroll=False):
            words = words_of(step)
            for parts in ((0, 1), (2, 3)):
                tables = [any_factors(step * STEP + part * 16) for part in parts]
                T.ptx.wgmma.wait_group.sync.aligned(1)
                if parts[0] and step == 0:
                    release(previous)
                weights = [
                    fragments.to_fragment(
                        words, part, bits, dtype, *map(fragments.both_halves, own)
                    )
                    for part, own in zip(parts, tables, strict=True)
                ]
                multiply_batch(sums, weights, [(step, part) for part in parts])

    def multiply_tile(sums: Any, multiply_stage: Any) -> None:
        previous = -1
        for _ in T.serial(first, last, unroll=False):
            T.cuda.mbarrier_wait(ring.filled.ptr_to([ring.stage]), ring.parity)
            multiply_stage(sums, previous)
            previous = ring.stage
            ring.advance()
        T.ptx.wgmma.wait_group.sync.aligned(0)
        release(previous)

    def consume() -> None:
        sums = T.alloc_local((tiling.tokens // 2,), "float32")
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()
        tile = cluster
        while tile < schedule.tiles:
            token, channel = schedule.corner(tile)
            factors = results.read_factors(channel, warp)
            for i in T.serial(sums.size, unroll=True):
                sums[i] = 0.0
            T.cuda.wgmma.noop_barrier(*sums)
            if problem.is_usual:
                only = problem.only_scales(channel // TILE + warp)
                multiply_tile(sums, partial(multiply_usual_stage, only))
            else:
                multiply_tile(sums, multiply_any_stage)
            T.cuda.wgmma.noop_barrier(*sums)
            if dtype == "bfloat16":
                for i in T.serial(sums.size, unroll=True):
                    sums[i] *= fragments.shrinkage(dtype) if problem.is_usual else 1.0
            if results.are_copied:
                results.copy_out(sums, factors, token, channel, warp)
            else:
                results.add_and_store(sums, factors, token, channel, warp, split)
            tile += schedule.clusters
        results.finish()

    if warp == warps:
        for source in (sources.weights, sources.tables, sources.x):
            T.ptx.prefetch.tensormap(source)
    ring.start(warps)
    results.start()
    T.ptx.fence.mbarrier_init.release.cluster()
    if schedule.splits > 1:
        T.ptx.barrier.cluster.arrive.relaxed()
        T.ptx.barrier.cluster.wait()
    T.cuda.cta_sync()
    if warp >= warps:
        T.ptx.setmaxnreg.dec.sync.aligned.u32(tiling.registers[0])
        if warp == warps and T.cuda.elect_sync():
            produce()
    else:
        T.ptx.setmaxnreg.inc.sync.aligned.u32(tiling.registers[1])
        consume()
