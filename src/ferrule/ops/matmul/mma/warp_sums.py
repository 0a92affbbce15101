"""What both `mma.sync` kernels do in a warp: multiply weight tiles, and reduce over warps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.float32_parts import SHRINKAGE
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem

_MMA = {
    dtype: f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
    for dtype, name in (("float16", "f16"), ("bfloat16", "bf16"))
}


def partial_words(tiles: int, tokens: int) -> int:
    """The shared memory through which a warp's sums pass. The padding avoids bank conflicts."""
    return tokens * (tiles * TILE_N + 4)


@T.inline
def load_activations(b: T.Buffer, halves: list[T.Value]) -> None:
    """Operand B for 8 tokens, from the lane's address for `ldmatrix` in each half of a step."""
    for half, address in enumerate(halves):
        registers = T.meta_var([b[half * 4 + i] for i in range(4)])
        T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(*registers, address)


@T.inline
def zeros(shape: tuple[Index, ...], dtype: str = "float32") -> T.Buffer:
    registers = T.alloc_local(shape, dtype)
    for j in T.serial(registers.size, unroll=True):
        registers.view(-1)[j] = 0
    return registers


@T.meta_class
class WarpSums:
    """A warp's accumulators, for a few tiles of channels and groups of 8 tokens.

    `own_tiles` holds the warp's first tile and the end of the CTA's; no result past that is stored.
    In the methods, `words` has the lane's words of each weight tile, `b` has operand B for each
    group of tokens, and `table(tile, k, plane)` reads the lane's word of the tables. `parts` are
    the sixteens of K to multiply: the whole step, or the half that `b` holds.
    """

    def __init__(
        self, problem: GpuProblem, own_tiles: tuple[T.Value, T.Value], tiles: int, tokens: int
    ) -> None:
        self.tokens = tokens
        self._problem, (self._first_tile, self._end_tile) = problem, own_tiles
        self._dtype = problem.x.dtype
        self._sums = zeros((tiles, tokens // 8, 4))
        self._scales = T.alloc_local((tiles, 2), "float32")
        self.read_scales()  # Before the main loop, so that it hides their latency.

    @T.inline
    def read_scales(self) -> None:
        """The epilogue's factors."""
        scales = self._scales
        for i, half in itertools.product(*map(range, scales.shape)):
            channel = (self._first_tile + i) * TILE_N + T.lane_id() // 4 + half * 8
            channel = T.min(channel, T.int32(self._problem.channels) - 1)
            has_parts = T.meta_var(self._problem.parts > 1)
            scales[i, half] = SHRINKAGE if has_parts else self._problem.channel_factors[channel]

    @T.inline
    def _accumulate(self, totals: T.Buffer, a: list[T.Value], b: T.Buffer, part: int) -> None:
        for group in T.serial(b.shape[0], unroll=True):
            d = T.meta_var([totals[group, j] for j in range(4)])
            pair = T.meta_var([b[group, (2 * part + j) % b.shape[1]] for j in range(2)])
            T.ptx[_MMA[self._dtype]](*d, *a, *pair, *d)

    @T.inline
    def add_fast_step(
        self,
        words: list[list[T.Value]],
        b: T.Buffer,
        scales: list[list[T.Value]],
        parts: Sequence[int] = (0, 1, 2, 3),
    ) -> None:
        """For a problem that `is_fast`. Call `undo_shrinkage` after the last step.

        `scales` has a list for each of the fast decoder's spans, with a word for each tile.
        """
        decoder = self._problem.fast
        factors = [[decoder.factors(word) for word in span] for span in scales]
        for part, i in itertools.product(parts, range(len(words))):
            a = decoder.fragment(words[i], part, factors[part * 16 // decoder.span][i])
            self._accumulate(self._sums[i, :], a, b, part)

    @T.inline
    def undo_shrinkage(self) -> None:
        for j in T.serial(self._sums.size, unroll=True):
            self._sums.view(-1)[j] *= self._problem.fast.shrinkage

    @T.inline
    def add_step(
        self,
        words: list[list[T.Value]],
        b: T.Buffer,
        table: Callable[[int, int, int], T.Value],
        parts: Sequence[int] = (0, 1, 2, 3),
    ) -> None:
        """The general path, for any scales and zero points."""
        problem, decoder = self._problem, self._problem.general
        has_parts, unit = T.meta_var((problem.parts > 1, decoder.table_factor / SHRINKAGE))
        for part, i in itertools.product(parts, range(len(words))):
            k = T.meta_var(part * 16)
            symmetric = decoder.symmetric_offsets()
            offsets = table(i, k, problem.scale_planes) if problem.has_offsets else symmetric
            scales = decoder.pair(unit, unit) if has_parts else table(i, k, 0)
            factors = decoder.factors(scales, offsets)
            totals = zeros((b.shape[0], 4)) if has_parts else self._sums[i, :]
            self._accumulate(totals, decoder.fragment(words[i], part, factors), b, part)
            if has_parts:
                exact = [T.reinterpret("float32", table(i, k, half)) for half in range(2)]
                for group in T.serial(totals.shape[0], unroll=True):
                    for j in T.unroll(4):
                        earlier = self._sums[i, group, j]
                        self._sums[i, group, j] = T.fma(totals[group, j], exact[j // 2], earlier)

    @T.inline
    def write(self, target: T.Buffer, first: int = 0) -> None:
        """The scaled sums of the tokens from `first` on, as many as `target` has rows."""
        lane = T.lane_id()
        for group in T.serial(target.shape[0] // 8, unroll=True):
            for i, j in itertools.product(range(self._sums.shape[0]), range(4)):
                row, column = group * 8 + lane % 4 * 2 + j % 2, i * TILE_N + lane // 4 + j // 2 * 8
                target[row, column] = self._sums[i, first // 8 + group, j] * self._scales[i, j // 2]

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
        self.write(partial[warp, :].view(-1, columns + 4))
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
