"""The `wgmma` kernel's epilogue, and its split-K reduction.

A lane's accumulators hold two channels of many tokens, but y is stored token by token, so the
results are transposed on their way through shared memory.
"""

from __future__ import annotations

import itertools

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.epilogue import DTYPES
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.wgmma_tiles import WARPGROUP_N, Place, Tiling

ALL_CONSUMERS = 1  # A named barrier. Each warpgroup has one of those that follow.
_ROWS_AT_ONCE = 4
_COPY_TO_PEER = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
_TMA_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


@T.meta_class
class WgmmaEpilogue:
    """Made in host code, and used in the kernel.

    TMA stores the results when there is no split-K, y has the activations' type, and c is at most a
    bias. Otherwise they pass through the stages' memory. The producer then cannot load ahead for
    another tile, so each CTA computes only one.
    """

    def __init__(self, problem: GpuProblem, tiling: Tiling, tokens: T.Value, splits: Index) -> None:
        self._problem, self._tiling, self._tokens = problem, tiling, tokens
        self._splits = on_host(splits) if tiling.can_split_k else 1
        self._epilogue = epilogue = problem.epilogue
        dtype, y, c = problem.x.dtype, epilogue.y, epilogue.c
        is_aligned = T.is_aligned(y.raw, 16)
        uses_tma = (
            (self._splits == 1)
            & (y.dtype_index == DTYPES.index(dtype))
            & (problem.channels % 8 == 0)
        )
        # A quad is four adjacent channels, which can take one vector access if all are aligned.
        has_quads = problem.channels % 4 == 0
        uses_tma &= (epilogue.beta == 0) | (epilogue.c_rows == 1)
        is_regular = (epilogue.c_columns > 1) & (epilogue.is_mapped == 0)
        has_quads &= (epilogue.beta == 0) | (is_regular & T.is_aligned(c.raw, 16))
        self.uses_tma = on_host(uses_tma & is_aligned) != 0
        self._has_quads = on_host(has_quads & is_aligned) != 0
        shape = (problem.tokens * self.uses_tma, problem.channels)
        rows = T.decl_buffer(shape, dtype, data=y.view(dtype).data)
        self._whole_map, self._last_map = (
            T.tensor_map(rows, (height, WARPGROUP_N), swizzle=128)
            for height in (tiling.subtile_tokens, (tokens - 1) % tiling.subtile_tokens + 1)
        )

    def allocate(self, pool: T.SMEMPool, stages: T.Buffer) -> None:
        tiling = self._tiling
        # A CTA's own sums, then the rows that it receives. Padding avoids bank conflicts.
        shape = (tiling.tokens + tiling.can_split_k * (tiling.tokens + 2), tiling.channels + 4)
        self._partial = stages.view("float32")[: shape[0] * shape[1]].view(*shape)
        self._all_have_room, self._received = (pool.alloc((1,), "uint64").data for _ in range(2))
        subtiles = (
            tiling.consumers,
            tiling.subtile_buffers,
            tiling.subtile_tokens * WARPGROUP_N * 2,
        )
        self._subtiles = pool.alloc(subtiles, "uint8", align=1024)

    @T.inline
    def start(self) -> None:
        if T.thread_id() == 32:
            T.ptx.mbarrier.init.shared.b64(self._all_have_room, self._splits)
            T.ptx.mbarrier.init.shared.b64(self._received, 1)
            if self.uses_tma:
                for target in (self._whole_map, self._last_map):
                    T.ptx.prefetch.tensormap(target)

    @T.inline
    def read_factors(self, first_channel: T.Value, warp: T.Value) -> T.Buffer:
        """The scale and the bias of each of the lane's channels, loaded before the main loop."""
        factors = T.alloc_local((2, 2), "float32")
        for half in T.unroll(2):
            channel = first_channel + warp * TILE_N + half * 8 + T.lane_id() // 4
            channel = T.min(channel, T.int32(self._problem.channels) - 1)
            factors[half, 0] = self._problem.channel_factors[channel]
            factors[half, 1] = self._epilogue.finish(0, channel, 0.0)
        return factors

    @T.inline
    def store(
        self, sums: T.Buffer, factors: T.Buffer, place: Place, warp: T.Value, split: T.Value
    ) -> None:
        token, channel, _ = place
        if self.uses_tma:
            self.store_with_tma(sums, factors, token, channel, warp)
        else:
            self.reduce_and_store(sums, factors, token, channel, warp, split)

    @T.inline
    def store_with_tma(
        self, sums: T.Buffer, factors: T.Buffer, token: T.Value, channel: T.Value, warp: T.Value
    ) -> None:
        tiling, lane, group = self._tiling, T.lane_id(), warp // 4
        packed = "f16x2" if self._problem.x.dtype == "float16" else "bf16x2"
        is_leader, words = T.thread_id_in_wg() == 0, T.alloc_local((4,), "uint32")
        place = (lane // 16 * 8 + lane % 8) * 128 + warp % 4 * 32 + (lane & 8) * 2
        for number, first_row in enumerate(range(0, tiling.tokens, tiling.subtile_tokens)):
            if number > 0 and first_row >= self._tokens:
                return
            subtile = self._subtiles[group, number % tiling.subtile_buffers, :]
            if number == 0 or number >= tiling.subtile_buffers:
                if is_leader:
                    T.ptx.cp.async_.bulk.wait_group.read(number and tiling.subtile_buffers - 1)
                T.cuda.warpgroup_sync(ALL_CONSUMERS + 1 + group)
            for row in T.serial(0, tiling.subtile_tokens, 16, unroll=True):
                for i in T.serial(4, unroll=True):
                    scale, bias = factors[i % 2, :]
                    pair = [sums[(first_row + row) // 2 + 2 * i + j] for j in (1, 0)]
                    finished = [T.fma(x * scale, self._epilogue.alpha, bias) for x in pair]
                    T.ptx.cvt.rn[packed].f32(words[i], *finished)
                target = subtile.ptr_to([T.cuda.swizzle(place, 128) + row * 128])
                T.ptx.stmatrix.sync.aligned.m8n8.x4.trans.shared.b16(target, *words)
            T.ptx.fence.proxy.async_.shared__cta()
            T.cuda.warpgroup_sync(ALL_CONSUMERS + 1 + group)
            if is_leader:
                corner = channel + group * WARPGROUP_N, token + first_row
                if first_row + tiling.subtile_tokens < self._tokens:
                    T.ptx[_TMA_STORE](self._whole_map, *corner, subtile.data)
                else:
                    T.ptx[_TMA_STORE](self._last_map, *corner, subtile.data)
                T.ptx.cp.async_.bulk.commit_group()

    @T.inline
    def finish(self) -> None:
        """A CTA must not exit while copies out of its shared memory are in flight."""
        if T.thread_id_in_wg() == 0:
            T.ptx.cp.async_.bulk.wait_group.read(0)
        if self._splits > 1:
            T.ptx.barrier.cluster.wait()

    @T.inline
    def reduce_and_store(
        self,
        sums: T.Buffer,
        factors: T.Buffer,
        token: T.Value,
        channel: T.Value,
        warp: T.Value,
        split: T.Value,
    ) -> None:
        """Each CTA of the cluster reduces a share of the rows, in the same order on every run."""
        tiling, splits, thread = self._tiling, self._splits, T.thread_id()
        T.ptx.bar.sync(ALL_CONSUMERS, 128 * tiling.consumers)
        if splits > 1 and thread < splits:
            theirs = T.cuda.map_shared_rank(self._all_have_room, thread)
            T.ptx.mbarrier.arrive.shared__cluster.b64(theirs)
        for i in T.serial(sums.size, unroll=True):
            row, half = i // 4 * 8 + thread % 4 * 2 + i % 2, i // 2 % 2
            own_channel = warp * TILE_N + half * 8 + thread % 32 // 4
            self._partial[row, own_channel] = sums[i] * factors[half, 0]
        T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.bar.sync(ALL_CONSUMERS, 128 * tiling.consumers)
        rows = T.int32(T.min(self._problem.tokens - token, self._tokens))
        share = T.int32(T.uint32(rows + splits - 1) // T.uint32(splits))
        if splits > 1:
            self._exchange(rows, share, split)
        own_row, quad = divmod(thread, tiling.channels // 4)
        first, column = split * share, channel + quad * 4
        count = T.min(rows - first, share) if column < self._problem.channels else 0
        totals, apart = T.alloc_local((_ROWS_AT_ONCE,), "float32x4"), 8
        for row in T.serial(own_row, count, apart * _ROWS_AT_ONCE, unroll=False):
            for i in T.unroll(_ROWS_AT_ONCE):
                totals[i] = 0.0
            for other in T.serial(splits, unroll=False):
                start = first if other == split else self._inbox(other, split, share)
                for i in T.unroll(_ROWS_AT_ONCE):
                    within = start + T.min(row + i * apart, count - 1)
                    totals[i] += self._partial.vload([within, quad * 4], "float32x4")
            self._store_quads(totals, token + first + row, apart, token + first + count, column)

    def _inbox(self, sender: T.Value, receiver: T.Value, share: T.Value) -> T.Value:
        """The first row at which a CTA keeps what a peer sends it."""
        return self._tiling.tokens + (sender - (sender > receiver)) * share

    @T.inline
    def _exchange(self, rows: T.Value, share: T.Value, split: T.Value) -> None:
        """Sends each peer its rows. Reading them from the peer would need a slow cluster fence."""
        other, row_bytes = T.thread_id(), self._partial.shape[1] * 4
        if other < self._splits:
            size = T.max(T.min(rows - other * share, share), 0) * row_bytes
            if other == split:
                expected = size * (self._splits - 1)
                T.ptx.mbarrier.arrive.expect_tx.shared.b64(self._received, expected)
            elif size > 0:
                T.cuda.mbarrier_wait(self._all_have_room, 0)
                target = T.cuda.map_shared_rank(self._partial, other)[
                    self._inbox(split, other, share), :
                ]
                received = T.cuda.map_shared_rank(self._received, other)
                T.ptx[_COPY_TO_PEER](
                    target.data, self._partial[other * share, :].data, size, received
                )
        T.cuda.mbarrier_wait(self._received, 0)
        T.ptx.barrier.cluster.arrive.relaxed()

    @T.inline
    def _store_quads(
        self, totals: T.Buffer, first: T.Value, apart: int, end: T.Value, column: T.Value
    ) -> None:
        epilogue, channels = self._epilogue, self._problem.channels
        tokens = [first + i * apart for i in range(_ROWS_AT_ONCE)]
        if not self._has_quads:
            for j in T.serial(totals.size * 4, unroll=False):  # Rolled, to be quick to compile.
                total = 0.0
                for i, lane in itertools.product(range(_ROWS_AT_ONCE), range(4)):
                    total = T.Select(j == i * 4 + lane, totals[i][lane], total)
                if first + j // 4 * apart < end and column + j % 4 < channels:
                    epilogue.store(first + j // 4 * apart, column + j % 4, total)
            return
        for i in T.unroll(_ROWS_AT_ONCE):
            totals[i] *= epilogue.alpha
        for dtype_index, dtype in enumerate(DTYPES):
            if epilogue.beta != 0 and epilogue.c.dtype_index == dtype_index:
                for i, token in enumerate(tokens):
                    at = T.min(T.int64(token), epilogue.c_rows - 1) * channels + column
                    addend = epilogue.c.view(dtype).vload([at], f"{dtype}x4")
                    totals[i] += epilogue.beta * T.cast(addend, "float32x4")
        for dtype_index, dtype in enumerate(DTYPES):
            if epilogue.y.dtype_index == dtype_index:
                for i, token in enumerate(tokens):
                    if token < end:
                        at = T.int64(token) * channels + column
                        epilogue.y.view(dtype).vstore([at], T.cast(totals[i], f"{dtype}x4"))
