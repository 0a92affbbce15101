"""The pipelined kernel's sums over K: first over a CTA's slices, then over the splits.

Both have a fixed order, so results repeat. A thread takes a *quad*: four channels of one token.
"""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.mma.tiles import Partition, Place, Tiling
from ferrule.ops.matmul.mma.warp_sums import WarpSums

_THREADS = 128


def scratch_shape(problem: GpuProblem, tiling: Tiling) -> tuple[int, int, int]:
    """Warps, tokens at a time, and channels with a padding that avoids bank conflicts."""
    rows = tiling.tokens if problem.parts > 1 else min(tiling.tokens, 128 // tiling.tiles)
    return tiling.warps, rows, tiling.tiles * TILE_N + 4


@T.inline
def reduce_slices(
    problem: GpuProblem,
    partition: Partition,
    place: Place,
    sums: WarpSums,
    scratch: T.Buffer,
    partials: T.Buffer | None,
) -> None:
    warps, rows, width = T.meta_var((scratch.shape[0], scratch.shape[1], scratch.shape[2] - 4))
    tokens, quads = place.tokens // problem.parts, partition.tiles * (TILE_N // 4)
    column, at = divmod((place.thread & quads - 1) * 4, width)
    channel = place.first_channel + column * width + at
    for start in T.serial(0, tokens, rows, unroll=False):
        T.cuda.cta_sync()
        for first in tuple(range(0, sums.tokens, rows)):
            if start == first:
                sums.write(scratch[place.warp, :], first)
        T.cuda.cta_sync()
        row = place.thread >> T.ctz(quads)
        while row < T.min(tokens - start, rows) and channel < place.end_channel:
            quad = T.Broadcast(T.float32(0), 4)
            for slice in T.serial(partition.slices, unroll=False):
                for part in T.unroll(problem.parts):
                    warp = slice * partition.columns + column
                    quad += scratch.vload([warp, row * problem.parts + part, at], "float32x4")
            token = place.first_token // problem.parts + start + row
            if partials is not None and partition.splits > 1:
                partials.vstore([place.split, token, channel], quad)
            else:
                problem.epilogue.store_four(token, channel, quad)
            row += warps * 32 >> T.ctz(quads)


@T.inline
def reduce_splits(partials: T.Buffer, epilogue: Epilogue) -> None:
    """`partials` has the shape [split, token, channel]. Without tokens, nothing is launched."""
    splits, quads = on_host(partials.shape[0]), on_host(partials.shape[2] // 4)
    count = on_host(partials.shape[1] * quads)
    T.device_entry("reduce_splits")
    index = T.cta_id([T.ceildiv(count, _THREADS)]) * _THREADS + T.thread_id([_THREADS])
    token, column = divmod(T.uint32(index), T.uint32(T.max(quads, 1)))
    T.ptx.griddepcontrol.launch_dependents()
    T.ptx.griddepcontrol.wait()
    if index < count:
        quad = T.Broadcast(T.float32(0), 4)
        for split in T.serial(splits, unroll=4):
            quad += partials.vload([split, token, column * 4], "float32x4")
        epilogue.store_four(T.int64(token), T.int32(column * 4), quad)
