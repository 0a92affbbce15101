"""From a consumer's sums to y. A lane has two channels, and y wants rows of tokens."""

from __future__ import annotations

from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.epilogue import DTYPES
from ferrule.ops.matmul.gpu.fragments import TILE
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host
from ferrule.ops.matmul.hopper.wgmma_tiles import SLAB, Tiling

_ALL_CONSUMERS = 1  # A named barrier. Each warpgroup has one of those that follow.
_ROWS_AT_ONCE = 4
_SEND = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


@T.meta_class
class Results:
    """Made in host code, and used in the kernel.

    The copy engine takes the results if they are complete, of the activations' type, and have at
    most a bias added. Otherwise they pass through the stages' memory, so a block has only one tile.
    """

    def __init__(self, problem: GpuProblem, tiling: Tiling, splits: Any) -> None:
        self._problem, self._tiling = problem, tiling
        self._splits = on_host(splits) if tiling.can_split else 1
        self._epilogue = epilogue = problem.epilogue
        dtype, y, c = problem.x.dtype, epilogue.y, epilogue.c
        is_aligned = T.is_aligned(y.raw, 16)
        are_copied = (
            (self._splits == 1) & (y.which == DTYPES.index(dtype)) & (problem.channels % 8 == 0)
        )
        has_quads = problem.channels % 4 == 0
        if c is not None:
            are_copied &= (epilogue.beta == 0) | (epilogue.c_rows == 1)
            is_regular = (epilogue.c_columns > 1) & (epilogue.is_mapped == 0)
            has_quads &= (epilogue.beta == 0) | (is_regular & T.is_aligned(c.raw, 16))
        self.are_copied = on_host(are_copied & is_aligned) != 0
        self._has_quads = on_host(has_quads & is_aligned) != 0
        shape = (problem.tokens * self.are_copied, problem.channels)
        rows = T.decl_buffer(shape, dtype, data=y.view(dtype).data)
        self._map = T.tensor_map(rows, (tiling.piece_tokens, SLAB), swizzle=128)

    def allocate(self, pool: Any, stages: Any) -> None:
        tiling = self._tiling
        # A block's own sums, then the rows that it receives. Padding avoids bank conflicts.
        shape = (tiling.tokens + tiling.can_split * (tiling.tokens + 2), tiling.channels + 4)
        self._partial = stages.view("float32")[: shape[0] * shape[1]].view(*shape)
        self._all_have_room, self._received = (pool.alloc((1,), "uint64").data for _ in range(2))
        pieces = (tiling.consumers, tiling.piece_buffers, tiling.piece_tokens * SLAB * 2)
        self._pieces = pool.alloc(pieces, "uint8", align=1024)

    @T.inline
    def start(self) -> None:
        if T.thread_id() == 32:
            T.ptx.mbarrier.init.shared.b64(self._all_have_room, self._splits)
            T.ptx.mbarrier.init.shared.b64(self._received, 1)

    @T.inline
    def read_factors(self, first_channel: Any, warp: Any) -> Any:
        """The scale and the bias of each of the lane's channels, long before they are needed."""
        factors = T.alloc_local((2, 2), "float32")
        for half in T.unroll(2):
            channel = first_channel + warp * TILE + half * 8 + T.lane_id() // 4
            channel = T.min(channel, T.int32(self._problem.channels) - 1)
            factors[half, 0] = self._problem.channel_factors[channel]
            factors[half, 1] = self._epilogue.finish(0, channel, 0.0)
        return factors

    @T.inline
    def copy_out(self, sums: Any, factors: Any, token: Any, channel: Any, warp: Any) -> None:
        tiling, lane, group = self._tiling, T.lane_id(), warp // 4
        kind = "f16x2" if self._problem.x.dtype == "float16" else "bf16x2"
        is_leader, words = T.thread_id_in_wg() == 0, T.alloc_local((4,), "uint32")
        place = (lane // 16 * 8 + lane % 8) * 128 + warp % 4 * 32 + (lane & 8) * 2
        for number, first_row in enumerate(range(0, tiling.tokens, tiling.piece_tokens)):
            piece = self._pieces[group, number % tiling.piece_buffers]
            if number == 0 or number >= tiling.piece_buffers:
                if is_leader:
                    T.ptx.cp.async_.bulk.wait_group.read(number and tiling.piece_buffers - 1)
                T.cuda.warpgroup_sync(_ALL_CONSUMERS + 1 + group)
            for row in T.serial(0, tiling.piece_tokens, 16, unroll=True):
                for i in T.serial(4, unroll=True):
                    scale, bias = factors[i % 2]
                    pair = [sums[(first_row + row) // 2 + 2 * i + j] for j in (1, 0)]
                    finished = [T.fma(x * scale, self._epilogue.alpha, bias) for x in pair]
                    T.ptx.cvt.rn[kind].f32(words[i], *finished)
                target = piece.ptr_to([T.cuda.swizzle(place, 128) + row * 128])
                T.ptx.stmatrix.sync.aligned.m8n8.x4.trans.shared.b16(target, *words)
            T.ptx.fence.proxy.async_.shared__cta()
            T.cuda.warpgroup_sync(_ALL_CONSUMERS + 1 + group)
            if is_leader:
                T.ptx[_STORE](self._map, channel + group * SLAB, token + first_row, piece.data)
                T.ptx.cp.async_.bulk.commit_group()

    @T.inline
    def finish(self) -> None:
        """A block must outlast the copies out of its shared memory."""
        if T.thread_id_in_wg() == 0:
            T.ptx.cp.async_.bulk.wait_group.read(0)
        if self._splits > 1:
            T.ptx.barrier.cluster.wait()

    @T.inline
    def add_and_store(
        self, sums: Any, factors: Any, token: Any, channel: Any, warp: Any, split: Any
    ) -> None:
        """Each block adds some rows of all the blocks' sums, in the same order on every run."""
        tiling, splits, thread = self._tiling, self._splits, T.thread_id()
        T.ptx.bar.sync(_ALL_CONSUMERS, 128 * tiling.consumers)
        if splits > 1 and thread < splits:
            theirs = T.cuda.map_shared_rank(self._all_have_room, thread)
            T.ptx.mbarrier.arrive.shared__cluster.b64(theirs)
        for i in T.serial(sums.size, unroll=True):
            row, half = i // 4 * 8 + thread % 4 * 2 + i % 2, i // 2 % 2
            own_channel = warp * TILE + half * 8 + thread % 32 // 4
            self._partial[row, own_channel] = sums[i] * factors[half, 0]
        T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.bar.sync(_ALL_CONSUMERS, 128 * tiling.consumers)
        rows = T.int32(T.min(self._problem.tokens - token, tiling.tokens))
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

    def _inbox(self, sender: Any, receiver: Any, share: Any) -> Any:
        return self._tiling.tokens + (sender - (sender > receiver)) * share

    @T.inline
    def _exchange(self, rows: Any, share: Any, split: Any) -> None:
        """Sending takes no fence, where reading a peer's memory would take a slow one."""
        other, row_bytes = T.thread_id(), self._partial.shape[1] * 4
        if other < self._splits:
            size = T.max(T.min(rows - other * share, share), 0) * row_bytes
            if other == split:
                expected = size * (self._splits - 1)
                T.ptx.mbarrier.arrive.expect_tx.shared.b64(self._received, expected)
            elif size > 0:
                T.cuda.mbarrier_wait(self._all_have_room, 0)
                target = T.cuda.map_shared_rank(self._partial, other)[
                    self._inbox(split, other, share)
                ]
                received = T.cuda.map_shared_rank(self._received, other)
                T.ptx[_SEND](target.data, self._partial[other * share].data, size, received)
        T.cuda.mbarrier_wait(self._received, 0)
        T.ptx.barrier.cluster.arrive.relaxed()

    @T.inline
    def _store_quads(self, totals: Any, first: Any, apart: Any, end: Any, column: Any) -> None:
        epilogue, channels = self._epilogue, self._problem.channels
        tokens = [first + i * apart for i in range(_ROWS_AT_ONCE)]
        if not self._has_quads:
            for i, token in enumerate(tokens):
                for j in T.serial(T.min(channels - column, 4) if token < end else 0, unroll=False):
                    quad = totals[i]
                    total = (
                        quad[0] if j == 0 else quad[1] if j == 1 else quad[2] if j == 2 else quad[3]
                    )
                    epilogue.store(token, column + j, total)
            return
        for i in T.unroll(_ROWS_AT_ONCE):
            totals[i] *= epilogue.alpha
        for which, dtype in enumerate(DTYPES):
            if epilogue.c is not None and epilogue.beta != 0 and epilogue.c.which == which:
                for i, token in enumerate(tokens):
                    at = T.min(T.int64(token), epilogue.c_rows - 1) * channels + column
                    addend = epilogue.c.view(dtype).vload([at], f"{dtype}x4")
                    totals[i] += epilogue.beta * T.cast(addend, "float32x4")
        for which, dtype in enumerate(DTYPES):
            if epilogue.y.which == which:
                for i, token in enumerate(tokens):
                    if token < end:
                        at = T.int64(token) * channels + column
                        epilogue.y.view(dtype).vstore([at], T.cast(totals[i], f"{dtype}x4"))
