"""The *pipelined* kernel: `mma.sync` behind a ring of `cp.async` stages, for any GPU from sm_80.

A stage holds one step of K for each warp. A warp has weights of its own, which it alone copies and
decodes, and multiplies them by all of the CTA's tokens. The warps of a slice share its activations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.reduction import reduce_slices, scratch_shape
from ferrule.ops.matmul.mma.stages import Layout, Operands, Stages
from ferrule.ops.matmul.mma.tiles import Partition, Place, Plan, Tiling
from ferrule.ops.matmul.mma.warp_sums import WarpSums
from ferrule.tile import CopyRing


def kernels_overlap() -> bool:
    """Whether the target has programmatic dependent launch."""
    return ferrule.target().compute_capability >= 90


@T.inline
def multiply_pipelined(
    problem: GpuProblem,
    tiling: Tiling,
    plan: Plan,
    partials: T.Buffer | None = None,
    widths: Sequence[int] = (),
) -> None:
    """Where K is split, the sums go to `partials` instead of the epilogue.

    `widths` are the main loops to compile, if not all of the tiling's are needed.
    """
    partition, layout = Partition(problem, tiling, plan), T.meta_var(Layout(problem, tiling))
    scratch, ahead = T.meta_var((scratch_shape(problem, tiling), layout.stages - 1))
    size = T.max(layout.stages * layout.size, T.prod(scratch) * 4)
    bites = T.meta_var([range(part, part + layout.bite) for part in range(0, 4, layout.bite)])
    # Copying between products takes enough of them, and registers that the general path lacks.
    copies_first = T.meta_var(tiling.tokens <= 16 or not tiling.is_fast)

    T.device_entry(f"pipelined_{tiling.tokens}")
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": tiling.ctas_per_sm})
    place = Place(problem, tiling, partition)
    shared = T.alloc_buffer((size,), "uint8", scope="shared.dyn", align=128)
    stages = Stages(problem, tiling, partition, place, shared)

    def ring_of(width: int) -> CopyRing:
        return CopyRing(
            layout.stages, ahead, place.turns, partial(stages.fetch, width), layout.size
        )

    def copy_during_bite(ring: CopyRing, turn: T.Value, i: int, width: int) -> None:
        """Unlike `ring.refill` this has no branch, so the copies go between the products."""
        behind = T.Select(ring.stage == 0, ahead * layout.size, ring.stage - layout.size)
        if i == 0:
            stages.fetch_weights(turn + ahead, behind)
        # Reads of shared memory queue behind copies, so a long step takes these in two lots.
        if i == (0 if width <= 64 else 3 if width < 96 else 2):
            stages.fetch_activations(width, turn + ahead, behind)
            T.ptx.cp.async_.commit_group()

    def multiply_bite(i: int, width: int, meanwhile: Callable[[], None] = lambda: None) -> None:
        """`meanwhile` can read the next bite over the weights and tables of this one."""
        weights = [list(tile) for tile in operands.weights]
        tables = [[list(plane) for plane in span] for span in operands.tables]
        meanwhile()
        b = operands.x[i, : width // 8]
        if tiling.is_fast:
            sums.add_fast_step(weights, b, [span[0] for span in tables], bites[i])
        else:
            sums.add_step(weights, b, lambda tile, k, plane: tables[k // 16][plane][tile], bites[i])

    def multiply_all(widths: Sequence[int]) -> None:
        # One loop with predicates on `mma.sync` would be shorter, but is about 15% slower.
        if len(widths) > 1 and place.tokens > widths[0]:
            multiply_all(widths[1:])
            return
        width = T.meta_var(widths[0])
        ring = ring_of(width)

        def read(turn: T.Value, i: int) -> None:
            operands.read(ring.stage, bites[i], width)
            if not copies_first:
                copy_during_bite(ring, turn, i, width)

        # A step's last bite is multiplied in the next turn, to hide the first reads behind the
        # barrier. Within one turn the compiler would undo that order. The first turn has zeros.
        for turn in T.serial(place.turns, unroll=False):
            ring.wait()
            T.cuda.cta_sync()
            if copies_first:
                ring.refill(turn)
            for i in tuple(range(len(bites))):
                multiply_bite((i - 1) % len(bites), width, partial(read, turn, i))
            ring.advance()
        multiply_bite(len(bites) - 1, width)

    # No kernel writes the weights, so they are fetched while the previous kernel still runs.
    # Where kernels cannot overlap, that would only delay the first step.
    if kernels_overlap():
        for turn in T.serial(ahead, unroll=False):
            stages.fetch_weights(turn, turn * layout.size)
    else:
        ring_of(tiling.tokens).start()
    sums = WarpSums(problem, (place.first_tile, place.end_tile), tiling.tiles, tiling.tokens)
    if kernels_overlap():
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()
        ring_of(tiling.tokens).start(partial(stages.fetch_activations, tiling.tokens))
    operands = Operands(problem, tiling, place, stages)
    multiply_all(widths or tiling.widths)
    if tiling.tiles * tiling.tokens >= 256:
        sums.read_scales()  # Again, so that the main loop need not keep them in registers.
    if tiling.is_fast:
        sums.undo_shrinkage()
    T.ptx.cp.async_.wait_all()  # Zeros may still be on their way into the stages.
    reused = T.decl_buffer(scratch, data=shared.view("float32").data)
    reduce_slices(problem, partition, place, sums, reused, partials)
