"""The *narrow* kernel: Hopper's `mma.sync` kernel for a few tokens, bound by reading the weights.

One producer thread fills a ring of stages through TMA, and up to eight consumer warps multiply. A
CTA takes under half of an SM's shared memory. Through programmatic dependent launch, the next
layer's CTA moves into the other half, and fills its ring with weights while this layer finishes.
"""

from __future__ import annotations

from functools import partial

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES, LaneOffsets, Partition, Stage, Tiling
from ferrule.ops.matmul.mma.warp_sums import WarpSums, partial_words
from ferrule.tile import TmaRing

_KIB = 256  # In words.
_HALF_ROOM, _MOST_STAGES = 112 * _KIB, 16
# The next kernel may start when a CTA has this much left to request. If it started sooner, its
# loads would delay this kernel's; if later, memory would stand idle between the two.
_LEAD = 72 * _KIB


@T.inline
def multiply_narrow(problem: GpuProblem, tiling: Tiling) -> None:
    """The rows of x must be padded to a multiple of TILE_K, since its tensor map has such rows."""
    partition = Partition(problem, tiling)
    stage = Stage(problem, tiling, partition, T.min(problem.tokens, tiling.tokens))
    iterations = on_host(T.ceildiv(problem.packed.shape[1], stage.steps))
    stages = on_host(T.min(T.min(_HALF_ROOM // stage.words, _MOST_STAGES), iterations))
    launch_next_at = on_host(iterations - 1 - _LEAD // stage.words)
    consumers, sums_words = (
        partition.rows * partition.columns,
        partial_words(WARP_TILES, tiling.tokens),
    )
    words = T.max(stages * stage.words, consumers * sums_words)
    if problem.parts > 1 and partition.ctas <= T.multiprocessors():
        # This starts while the kernel that splits x into parts still holds some of the SMs.
        # Asking for over half of an SM's shared memory keeps two CTAs from sharing a free one.
        words = _HALF_ROOM + 2 * _KIB

    T.device_entry(f"narrow_{tiling.tokens}")
    T.attr({"tirx.max_registers": 96})  # So that two CTAs fit on an SM.
    first_token, first_tile, tiles = partition.of_cta(T.cta_id([partition.ctas], dtype="uint32"))
    thread = T.thread_id([32 * consumers + 32])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    warp = T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0)
    shared = T.alloc_buffer((words + 4 * _MOST_STAGES,), "uint32", scope="shared.dyn", align=1024)
    barriers = shared[words:][: 4 * _MOST_STAGES].view("uint64").view(2, _MOST_STAGES)
    ring = TmaRing(barriers, stages)

    def slot(position: Index) -> tuple[T.Buffer, T.Value]:
        return shared[position * stage.words :], ring.barrier(position)

    def fetch_weights(position: Index, index: T.Value) -> None:
        ring.expect(position, stage.bytes(tiles))
        stage.fetch_weights(*slot(position), index, first_tile, tiles)

    def produce() -> None:
        # No kernel writes the weights, so they are fetched while the previous kernel still runs.
        for index in T.serial(stages, unroll=False):
            fetch_weights(index, index)
        T.ptx.griddepcontrol.wait()
        for index in T.serial(iterations, unroll=False):
            if index >= stages:
                ring.acquire()
                fetch_weights(ring.stage, index)
            stage.fetch_activations(*slot(ring.stage), index, first_token)
            if index >= launch_next_at:
                T.ptx.griddepcontrol.launch_dependents()
            ring.advance()

    def multiply_step(
        sums: WarpSums, offsets: LaneOffsets, memory: T.Buffer, step: int, is_fast: bool
    ) -> None:
        b, weights = offsets.activations(memory, step, tiling.tokens), offsets.weights(memory, step)
        if is_fast:
            sums.add_fast_step(weights, b, offsets.fast_scales(memory, step))
        else:
            sums.add_step(weights, b, partial(offsets.table_word, memory, step))

    def multiply_all(sums: WarpSums, offsets: LaneOffsets, is_fast: bool) -> None:
        def multiply_stage(position: Index) -> None:
            memory, _ = slot(position)
            for step in tuple(range(tiling.steps)):
                multiply_step(sums, offsets, memory, step, is_fast)
            T.cuda.warp_sync()
            ring.release(position, T.lane_id() == 0)

        ring.drain(iterations, multiply_stage)

    def sync_consumers() -> None:
        T.ptx.bar.sync(1, 32 * consumers)

    def consume() -> None:
        column, row = warp >> T.ctz(partition.rows), warp & partition.rows - 1
        own_tiles = (first_tile + column * WARP_TILES, first_tile + tiles)
        sums = WarpSums(problem, own_tiles, WARP_TILES, tiling.tokens)
        offsets = LaneOffsets(stage, tiling, row, column * WARP_TILES, first_tile, tiles)
        T.ptx.griddepcontrol.wait()
        if problem.parts == 1 and problem.is_fast:
            multiply_all(sums, offsets, True)
            sums.undo_shrinkage()
        else:
            multiply_all(sums, offsets, False)
        sync_consumers()  # The reduction reuses the ring's memory.
        start = shared.view("float32").ptr_to([column * partition.rows * sums_words])
        reduction = T.decl_buffer((partition.rows, sums_words), data=start)
        tokens = T.int32(T.min(problem.tokens - first_token, tiling.tokens))
        sums.reduce_and_store(reduction, row, first_token, tokens, sync_consumers)

    if warp == consumers:
        stage.prefetch_maps()
    ring.initialize(consumers)
    T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cta_sync()
    if warp < consumers:
        consume()
    elif T.cuda.elect_sync():
        produce()
