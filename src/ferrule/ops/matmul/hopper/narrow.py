"""Hopper's `mma.sync` kernel for a few tokens, where the time goes into reading the weights.

One thread has the copy engine fill a ring of stages, and eight warps multiply. A block takes under
half of a multiprocessor. The next layer's block moves into the other half, and fills its ring with
weights while this layer finishes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES, Shares, Stage, Tiling, WarpPlaces
from ferrule.ops.matmul.mma.warp_sums import WarpSums, partial_words

_KIB = 256  # In words.
_HALF_ROOM, _MOST_STAGES = 112 * _KIB, 16
# The next kernel may start when this much is left to ask for. Sooner, its reading delays this
# kernel's; later, memory stands idle between the two.
_LEAD = 72 * _KIB


@T.inline
def multiply_narrow(problem: GpuProblem, tiling: Tiling) -> None:
    """The rows of x are whole steps long, because only there can a box of it end."""
    shares = Shares(problem, tiling)
    stage = Stage(problem, tiling, shares)
    slices = on_host(T.ceildiv(problem.blocks.shape[1], stage.steps))
    stages = on_host(T.min(T.min(_HALF_ROOM // stage.words, _MOST_STAGES), slices))
    last_alone = on_host(slices - 1 - _LEAD // stage.words)
    consumers, sums_words = shares.rows * shares.columns, partial_words(WARP_TILES, tiling.tokens)
    words = T.max(stages * stage.words, consumers * sums_words)
    if problem.parts > 1 and shares.blocks <= T.multiprocessors():
        # Behind the kernel that splits x, this starts when only some multiprocessors are free.
        # Taking over half of one keeps a second block from settling there.
        words = _HALF_ROOM + 2 * _KIB

    T.device_entry(f"narrow_{tiling.tokens}")
    T.attr({"tirx.max_registers": 96})  # So that two blocks fit.
    first_token, first_tile, tiles = shares.of_block(T.cta_id([shares.blocks], dtype="uint32"))
    thread = T.thread_id([32 * consumers + 32])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    warp = T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0)
    shared = T.alloc_buffer((words + 4 * _MOST_STAGES,), "uint32", scope="shared.dyn", align=1024)
    filled, emptied = shared[words:][: 4 * _MOST_STAGES].view("uint64").view(2, _MOST_STAGES)

    def slot(position: Any) -> Any:
        return shared[position * stage.words :], filled.ptr_to([position])

    def produce() -> None:
        # No kernel writes the weights, so they are fetched while the one before is still running.
        for index in T.serial(stages, unroll=False):
            stage.fetch_weights(*slot(index), index, first_tile, tiles)
        T.ptx.griddepcontrol.wait()
        position, parity = 0, 1
        for index in T.serial(slices, unroll=False):
            if index >= stages:
                T.cuda.mbarrier_wait(emptied.ptr_to([position]), parity)
                stage.fetch_weights(*slot(position), index, first_tile, tiles)
            stage.fetch_activations(*slot(position), index, first_token)
            if index >= last_alone:
                T.ptx.griddepcontrol.launch_dependents()
            position += 1
            if position == stages:
                position, parity = 0, parity ^ 1

    def multiply_step(sums: Any, places: Any, memory: Any, step: Any, is_usual: Any) -> None:
        b, weights = places.activations(memory, step), places.weights(memory, step)
        if is_usual:
            sums.add_usual_step(weights, b, places.usual_scales(memory, step))
        else:
            sums.add_step(weights, b, partial(places.table_word, memory, step), 16)

    def multiply_all(sums: Any, places: Any, is_usual: Any) -> None:
        parity, left = 0, slices
        while left > 0:
            for position in T.serial(T.min(left, stages), unroll=False):
                memory, is_filled = slot(position)
                T.cuda.mbarrier_wait(is_filled, parity)
                for step in tuple(range(tiling.steps)):
                    multiply_step(sums, places, memory, step, is_usual)
                T.cuda.warp_sync()
                T.ptx.mbarrier.arrive.shared.b64(emptied.ptr_to([position]), pred=T.lane_id() == 0)
            parity, left = parity ^ 1, left - stages

    def meet() -> None:
        T.ptx.bar.sync(1, 32 * consumers)

    def consume() -> None:
        column, row = warp >> T.ctz(shares.rows), warp & shares.rows - 1
        own_tiles = (first_tile + column * WARP_TILES, first_tile + tiles)
        sums = WarpSums(problem, own_tiles, WARP_TILES, tiling.tokens)
        places = WarpPlaces(stage, tiling, row, column * WARP_TILES, first_tile, tiles)
        T.ptx.griddepcontrol.wait()
        if problem.parts == 1 and problem.is_usual:
            multiply_all(sums, places, True)
            sums.end_usual()
        else:
            multiply_all(sums, places, False)
        meet()  # The sums pass through the ring's memory.
        start = shared.view("float32").ptr_to([column * shares.rows * sums_words])
        exchange = T.decl_buffer((shares.rows, sums_words), data=start)
        sums.add_and_store(exchange, row, first_token, meet)

    if warp == consumers:
        stage.prefetch_maps()
    if thread < stages:
        T.ptx.mbarrier.init.shared.b64(filled.ptr_to([thread]), 1)
        T.ptx.mbarrier.init.shared.b64(emptied.ptr_to([thread]), consumers)
    T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cta_sync()
    if warp < consumers:
        consume()
    elif T.cuda.elect_sync():
        produce()
