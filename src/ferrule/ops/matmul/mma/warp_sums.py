"""What both `mma.sync` kernels do in a warp: multiply weight tiles, and reduce over warps."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.float32_parts import SHRINKAGE
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem

_MMA = {
    dtype: f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
    for dtype, name in (("float16", "f16"), ("bfloat16", "bf16"))
}


def partial_words(tiles: int, tokens: int) -> int:
    """The shared memory through which a warp's sums pass. The padding avoids bank conflicts."""
    return tokens * (tiles * TILE_N + 4)


@T.inline
def load_activations(halves: list[T.Value]) -> T.Buffer:
    """Operand B for 8 tokens and a step of K, from the lane's two addresses for `ldmatrix`."""
    b = T.alloc_local((8,), "uint32")
    for half, address in enumerate(halves):
        registers = T.meta_var([b[half * 4 + i] for i in range(4)])
        T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(*registers, address)
    return b


@T.inline
def _zeros(shape: tuple[Index, ...]) -> T.Buffer:
    sums = T.alloc_local(shape, "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0
    return sums


@T.meta_class
class WarpSums:
    """A warp's accumulators, for a few tiles of channels and groups of 8 tokens.

    `own_tiles` holds the warp's first tile and the end of the CTA's; no result past that is stored.
    In the methods, `words` has the lane's words of each weight tile, `b` has operand B for each
    group of tokens, and `table(tile, k, plane)` reads the lane's word of the tables.
    """

    def __init__(
        self, problem: GpuProblem, own_tiles: tuple[T.Value, T.Value], tiles: int, tokens: int
    ) -> None:
        self._problem, (self._first_tile, self._end_tile) = problem, own_tiles
        self._dtype = problem.x.dtype
        self._sums = _zeros((tiles, tokens // 8, 4))
        self._scales = self._read_scales()

    @T.inline
    def _read_scales(self) -> T.Buffer:
        """The epilogue's factors, loaded before the main loop so that it hides their latency."""
        scales = T.alloc_local((self._sums.shape[0], 2), "float32")
        for i, half in itertools.product(*map(range, scales.shape)):
            channel = (self._first_tile + i) * TILE_N + T.lane_id() // 4 + half * 8
            channel = T.min(channel, T.int32(self._problem.channels) - 1)
            has_parts = T.meta_var(self._problem.parts > 1)
            scales[i, half] = SHRINKAGE if has_parts else self._problem.channel_factors[channel]
        return scales

    @T.inline
    def _accumulate(self, totals: T.Buffer, a: list[T.Value], b: list[T.Buffer], part: int) -> None:
        for group, operand in enumerate(b):
            d = T.meta_var([totals[group, j] for j in range(4)])
            T.ptx[_MMA[self._dtype]](*d, *a, operand[2 * part], operand[2 * part + 1], *d)

    @T.inline
    def add_fast_step(
        self, words: list[list[T.Value]], b: list[T.Buffer], scales: list[list[T.Value]]
    ) -> None:
        """For a problem that `is_fast`. Call `undo_shrinkage` after the last step.

        `scales` has a list for each of the fast decoder's spans, with a word for each tile.
        """
        decoder = self._problem.fast
        factors = [[decoder.factors(word) for word in span] for span in scales]
        for part, i in itertools.product(range(4), range(len(words))):
            a = decoder.fragment(words[i], part, factors[part * 16 // decoder.span][i])
            self._accumulate(self._sums[i, :], a, b, part)

    @T.inline
    def undo_shrinkage(self) -> None:
        for j in T.unroll(self._sums.size):
            self._sums.view(-1)[j] *= self._problem.fast.shrinkage

    @T.inline
    def add_step(
        self,
        words: list[list[T.Value]],
        b: list[T.Buffer],
        table: Callable[[int, int, int], T.Value],
        span: int,
    ) -> None:
        """The general path, for any format whose scales are constant over `span` of K."""
        problem, decoder = self._problem, self._problem.general
        has_parts, unit = T.meta_var((problem.parts > 1, decoder.table_factor / SHRINKAGE))
        for k, i in itertools.product(range(0, TILE_K, span), range(len(words))):
            symmetric = decoder.symmetric_offsets()
            offsets = table(i, k, problem.scale_planes) if problem.has_offsets else symmetric
            scales = decoder.pair(unit, unit) if has_parts else table(i, k, 0)
            factors = decoder.factors(scales, offsets)
            totals = _zeros(self._sums.shape[1:]) if has_parts else self._sums[i, :]
            for part in tuple(range(k // 16, (k + span) // 16)):
                self._accumulate(totals, decoder.fragment(words[i], part, factors), b, part)
            if has_parts:
                exact = [T.reinterpret("float32", table(i, k, half)) for half in range(2)]
                for group, j in itertools.product(*map(range, totals.shape)):
                    earlier = self._sums[i, group, j]
                    self._sums[i, group, j] = T.fma(totals[group, j], exact[j // 2], earlier)

    def scaled(self, tile: int, group: int) -> T.Value:
        """The lane's results: two tokens for its first channel, then for its second."""
        return T.vector(
            *(self._sums[tile, group, j] * self._scales[tile, j // 2] for j in range(4))
        )

    @T.inline
    def reduce_and_store(
        self,
        partial: T.Buffer,
        warp: T.Value,
        first_token: T.Value,
        tokens: T.Value,
        sync: Callable[[], None],
    ) -> None:
        """Reduces over the warps that split K, in a fixed order, and runs the epilogue.

        `partial` has a row for each of the warps that share these tiles, and `warp` is this one's.
        `sync` is a barrier for at least those warps.
        """
        problem, sums, lane = self._problem, self._sums, T.lane_id()
        warps, columns = T.int32(partial.shape[0]), sums.shape[0] * TILE_N
        for i, group, j in itertools.product(*map(range, sums.shape)):
            row, column = group * 8 + lane % 4 * 2 + j % 2, i * TILE_N + lane // 4 + j // 2 * 8
            scaled = sums[i, group, j] * self._scales[i, j // 2]
            partial[warp, row * (columns + 4) + column] = scaled
        sync()
        end = T.min(self._end_tile * TILE_N, T.int32(problem.channels))
        result = warp * 32 + lane
        while result < tokens // problem.parts * columns:
            row, column = divmod(result, columns)
            channel = self._first_tile * TILE_N + column
            if channel < end:
                total = 0.0
                for other in T.serial(warps, unroll=8):
                    for part in T.unroll(problem.parts):
                        at = (row * problem.parts + part) * (columns + 4) + column
                        total += partial[other, at]
                problem.epilogue.store(first_token // problem.parts + row, channel, total)
            result += warps * 32
