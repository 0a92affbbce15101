"""What both `mma.sync` kernels do in a warp: multiply blocks of weights, and add up the warps."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.float32_parts import SHRINKAGE
from ferrule.ops.matmul.gpu.fragments import STEP, TILE
from ferrule.ops.matmul.gpu.problem import GpuProblem

_MMA = {
    dtype: f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
    for dtype, name in (("float16", "f16"), ("bfloat16", "bf16"))
}


def partial_words(tiles: int, tokens: int) -> int:
    """The shared memory through which a warp's sums pass. The padding avoids bank conflicts."""
    return tokens * (tiles * TILE + 4)


@T.inline
def load_activations(halves: list[Any]) -> Any:
    """Operand B for 8 tokens and a step of K, from the lane's two addresses for `ldmatrix`."""
    b = T.alloc_local((8,), "uint32")
    for half, address in enumerate(halves):
        registers = [b[half * 4 + i].as_reference() for i in range(4)]
        T.ptx.ldmatrix.sync.aligned.m8n8.x4.shared.b16(*registers, address)
    return b


@T.inline
def _zeros(shape: Any) -> Any:
    sums = T.alloc_local(shape, "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0
    return sums


@T.meta_class
class WarpSums:
    """A warp's sums for a few tiles of channels and groups of 8 tokens.

    `own_tiles` is its first tile, and the tile from which on nothing is stored.
    In the methods, `words` has the lane's words of a block for each tile, `b` has operand B for
    each group, and `table(tile, k, kind)` reads the lane's word of the tables.
    """

    def __init__(self, problem: GpuProblem, own_tiles: Any, tiles: int, tokens: int) -> None:
        self._problem, (self._first_tile, self._end_tile) = problem, own_tiles
        self._bits, self._dtype = problem.bits, problem.x.dtype
        self._sums = _zeros((tiles, tokens // 8, 4))
        self._scales = self._read_scales()

    @T.inline
    def _read_scales(self) -> Any:
        """Long before they are needed."""
        scales = T.alloc_local((self._sums.shape[0], 2), "float32")
        for i, half in itertools.product(*map(range, scales.shape)):
            channel = (self._first_tile + i) * TILE + T.lane_id() // 4 + half * 8
            channel = T.min(channel, T.int32(self._problem.channels) - 1)
            is_split = T.meta_var(self._problem.parts > 1)
            scales[i, half] = SHRINKAGE if is_split else self._problem.channel_factors[channel]
        return scales

    @T.inline
    def _accumulate(self, totals: Any, a: Any, b: Any, part: Any) -> None:
        for group, operand in enumerate(b):
            d = [totals[group, j].as_reference() for j in range(4)]
            T.ptx[_MMA[self._dtype]](*d, *a, operand[2 * part], operand[2 * part + 1], *d)

    @T.inline
    def add_usual_step(self, words: Any, b: Any, scales: Any) -> None:
        """For `GpuProblem.is_usual`, with a word of scales for each tile. End with `end_usual`."""
        factors = [fragments.symmetric_factors(word, self._bits, self._dtype) for word in scales]
        for part, i in itertools.product(range(4), range(len(words))):
            a = fragments.symmetric_fragment(words[i], part, self._bits, self._dtype, *factors[i])
            self._accumulate(self._sums[i], a, b, part)

    @T.inline
    def end_usual(self) -> None:
        for j in T.unroll(self._sums.size):
            self._sums.view(-1)[j] *= fragments.shrinkage(self._dtype)

    @T.inline
    def add_step(self, words: Any, b: Any, table: Callable[..., Any], span: int) -> None:
        """For any format whose scales hold for `span` of K."""
        problem = self._problem
        bits, dtype, is_split = T.meta_var((self._bits, self._dtype, problem.parts > 1))
        for k, i in itertools.product(range(0, STEP, span), range(len(words))):
            symmetric = fragments.symmetric_offsets(bits, dtype)
            offsets = table(i, k, problem.scale_kinds) if problem.has_offsets else symmetric
            small = fragments.pair(1 / SHRINKAGE, 1 / SHRINKAGE, dtype)
            scales = small if is_split else table(i, k, 0)
            factors = [fragments.both_halves(word) for word in (scales, offsets)]
            totals = _zeros(self._sums.shape[1:]) if is_split else self._sums[i]
            for part in tuple(range(k // 16, (k + span) // 16)):
                a = fragments.to_fragment(words[i], part, bits, dtype, *factors)
                self._accumulate(totals, a, b, part)
            if is_split:
                exact = [T.reinterpret("float32", table(i, k, half)) for half in range(2)]
                for group, j in itertools.product(*map(range, totals.shape)):
                    earlier = self._sums[i, group, j]
                    self._sums[i, group, j] = T.fma(totals[group, j], exact[j // 2], earlier)

    @T.inline
    def add_and_store(self, partial: Any, warp: Any, first_token: Any, meet: Any) -> None:
        """Adds in a fixed order, so that every run gives the same result.

        `partial` has a row for each of the warps that share these tiles, and `warp` is this one's.
        `meet` is a barrier for at least those warps.
        """
        problem, sums, lane = self._problem, self._sums, T.lane_id()
        warps, columns = T.int32(partial.shape[0]), sums.shape[0] * TILE
        for i, group, j in itertools.product(*map(range, sums.shape)):
            row, column = group * 8 + lane % 4 * 2 + j % 2, i * TILE + lane // 4 + j // 2 * 8
            scaled = sums[i, group, j] * self._scales[i, j // 2]
            partial[warp, row * (columns + 4) + column] = scaled
        meet()
        tokens = T.int32(T.min(problem.tokens - first_token, sums.shape[1] * 8))
        end = T.min(self._end_tile * TILE, T.int32(problem.channels))
        result = warp * 32 + lane
        while result < tokens // problem.parts * columns:
            row, column = divmod(result, columns)
            channel = self._first_tile * TILE + column
            if channel < end:
                total = 0.0
                for other in T.serial(warps, unroll=8):
                    for part in T.unroll(problem.parts):
                        at = (row * problem.parts + part) * (columns + 4) + column
                        total += partial[other, at]
                problem.epilogue.store(first_token // problem.parts + row, channel, total)
            result += warps * 32
