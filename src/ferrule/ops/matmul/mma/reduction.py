"""The pipelined kernel's sums over K: first over a CTA's slices, then over the splits.

Both have a fixed order, so results repeat. A thread takes a *quad*: four channels of one token.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.epilogue import DTYPES, Epilogue
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.mma.tiles import SHARED_BYTES, Partition, Place, Tiling
from ferrule.ops.matmul.mma.warp_sums import WarpSums

_THREADS = 128


def scratch_shape(problem: GpuProblem, tiling: Tiling) -> tuple[int, int, int]:
    """Warps, tokens at a time, and channels with a padding that avoids bank conflicts."""
    width = tiling.tiles * TILE_N + 4
    fits = tiling.warps * tiling.tokens * width * 4 <= SHARED_BYTES
    return tiling.warps, tiling.tokens if fits else tiling.tokens // 2, width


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
    channel, epilogue = place.first_channel + column * width + at, problem.epilogue
    own_row, apart = place.thread >> T.ctz(quads), warps * 32 >> T.ctz(quads)

    def quad_of(row: T.Value, slice: Index) -> T.Value:
        own = scratch[slice * partition.columns + column, :]
        parts = range(problem.parts)
        return reduce(add, [own.vload([row * problem.parts + i, at], "float32x4") for i in parts])

    def store_rows(start: T.Value, store: Callable[[T.Value, T.Value], None], unroll: int) -> None:
        """Several rows at a time hide each other's latency. Those past the last repeat it."""
        first, count = place.first_token // problem.parts + start, T.min(tokens - start, rows)
        row = own_row
        while row < count:
            some = [T.min(row + i * apart, count - 1) for i in range(unroll)]
            totals = T.alloc_local((unroll,), "float32x4")
            for i, one in enumerate(some):
                totals[i] = quad_of(one, 0)
            for slice in T.serial(1, partition.slices, unroll=False):
                for i, one in enumerate(some):
                    totals[i] += quad_of(one, slice)
            for i, one in enumerate(some):
                store(first + one, totals[i])
            row += unroll * apart

    def store_partial(token: T.Value, quad: T.Value) -> None:
        assert partials is not None
        partials.vstore([place.split, token, channel - partition.unsplit], quad)

    def store_plainly(start: T.Value) -> None:
        dtype = problem.x.dtype
        bias = T.vector(*[epilogue.finish(0, channel + i, 0.0) for i in range(4)])

        def store(token: T.Value, quad: T.Value) -> None:
            results = T.cast(quad * epilogue.alpha + bias, f"{dtype}x4")
            epilogue.y.view(dtype).vstore([token * epilogue.channels + channel], results)

        store_rows(start, store, unroll)

    unroll = T.meta_var(4 if sums.tokens > 32 else 1)
    for start in T.serial(0, tokens, rows, unroll=False):
        T.cuda.cta_sync()
        for first in tuple(range(0, sums.tokens, rows)):
            if start == first:
                sums.write(scratch[place.warp, :], first)
        T.cuda.cta_sync()
        if channel >= place.end_channel:
            continue
        if partials is not None and place.is_split:
            store_rows(start, store_partial, unroll)
        elif partials is not None and _is_plain(epilogue, problem.x.dtype):
            store_plainly(start)
        else:
            store_rows(start, lambda token, quad: epilogue.store_four(token, channel, quad), 1)


def _is_plain(epilogue: Epilogue, dtype: str) -> Condition:
    """Whether y has this type and aligned quads, and c is at most a bias."""
    has_quads = (epilogue.channels % 4 == 0) & T.is_aligned(epilogue.y.raw, 16)
    has_type = epilogue.y.dtype_index == DTYPES.index(dtype)
    return has_quads & has_type & ((epilogue.beta == 0) | (epilogue.c_rows == 1))


@T.inline
def reduce_splits(partials: T.Buffer, epilogue: Epilogue, unsplit: Index) -> None:
    """`partials` is [split, token, channel - unsplit]. Without tokens, nothing is launched."""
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
        epilogue.store_four(T.int64(token), T.int32(unsplit + column * 4), quad)
