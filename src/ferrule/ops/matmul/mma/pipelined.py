"""The *pipelined* kernel: `mma.sync` behind a ring of `cp.async` stages, for any GPU from sm_80.

A stage holds one step of K for each warp. A warp has weights of its own, which it alone copies and
decodes, and multiplies them by all of the CTA's tokens. The warps of a slice share its activations.
"""

from __future__ import annotations

from functools import partial

from ferrule import lang as T
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.reduction import reduce_slices, scratch_shape
from ferrule.ops.matmul.mma.stages import Layout, Stages
from ferrule.ops.matmul.mma.tiles import Partition, Place, Plan, Tiling
from ferrule.ops.matmul.mma.warp_sums import WarpSums
from ferrule.tile import CopyRing


@T.inline
def multiply_pipelined(
    problem: GpuProblem, tiling: Tiling, plan: Plan, partials: T.Buffer | None = None
) -> None:
    """With more than one split of K, the sums go to `partials` instead of the epilogue."""
    partition, layout = Partition(problem, tiling, plan), T.meta_var(Layout(problem, tiling))
    scratch, ahead = T.meta_var((scratch_shape(problem, tiling), layout.stages - 1))
    words = T.max(layout.stages * layout.words, T.prod(scratch))

    T.device_entry(f"pipelined_{tiling.tokens}")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 2})
    place = Place(problem, tiling, partition)
    shared = T.alloc_buffer((words,), "uint32", scope="shared.dyn", align=128)
    stages = Stages(problem, tiling, partition, place, shared)
    ring = CopyRing(layout.stages, ahead, partition.turns, stages.fetch, layout.words)

    def multiply_stage(sums: WarpSums, width: int) -> None:
        weights, table = stages.weights(ring.stage), partial(stages.table_word, ring.stage)
        spans = tuple(range(0, TILE_K, layout.span))
        scales = [[table(i, k, 0) for i in range(tiling.tiles)] for k in spans]
        for half, parts in enumerate(((0, 1), (2, 3))):
            b = stages.activations(ring.stage, half, width)
            if tiling.is_fast:
                sums.add_fast_step(weights, b, scales, parts)
            else:
                sums.add_step(weights, b, table, parts)

    def multiply_all(sums: WarpSums, widths: tuple[int, ...]) -> None:
        # One loop with predicates on `mma.sync` would be shorter, but is about 15% slower.
        if len(widths) > 1 and place.tokens > widths[0]:
            multiply_all(sums, widths[1:])
            return
        for turn in T.serial(partition.turns, unroll=False):
            ring.wait()
            T.cuda.cta_sync()
            ring.refill(turn)
            multiply_stage(sums, widths[0])
            ring.advance()

    # No kernel writes the weights, so they are fetched while the previous kernel still runs.
    for turn in T.serial(T.min(ahead, partition.turns), unroll=False):
        stages.fetch_weights(turn, turn * layout.words)
    sums = WarpSums(problem, (place.first_tile, place.end_tile), tiling.tiles, tiling.tokens)
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
    ring.start(stages.fetch_activations)
    multiply_all(sums, tiling.widths)
    if tiling.tiles > 2:
        sums.read_scales()  # Again, so that the main loop need not keep them in registers.
    if tiling.is_fast:
        sums.undo_shrinkage()
    reused = T.decl_buffer(scratch, data=shared.view("float32").data)
    reduce_slices(problem, partition, place, sums, reused, partials)
