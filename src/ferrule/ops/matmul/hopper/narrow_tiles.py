"""How the narrow kernel divides the product among CTAs and warps, and the layout of a stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import TILE_K
from ferrule.ops.matmul.gpu.problem import TMA_LOAD, GpuProblem, on_host
from ferrule.ops.matmul.mma.warp_sums import load_activations

WARPS, WARP_TILES = 8, 2  # The consumer warps, and the tiles of each.
_HINTED_LOAD = TMA_LOAD + ".L2::cache_hint"
_PIECE_SPANS = 8  # The tables come in pieces, because a row of a TMA box has at most 256 words.


@dataclass(frozen=True)
class Tiling:
    """What is fixed when a kernel is compiled."""

    tokens: int  # A multiple of 8.
    steps: int  # For each warp in a stage: 1 or 2.


class WarpGrid(Protocol):
    """A CTA's consumer warps, as a `Partition` has them."""

    @property
    def rows(self) -> Index: ...
    @property
    def columns(self) -> Index: ...
    @property
    def most_tiles(self) -> Index: ...


@T.meta_class
class Partition:
    """Gives the CTAs equal numbers of tiles, give or take one. Made in host code.

    Nearly every SM gets a CTA. An SM that stood empty could get two CTAs of the next layer, which
    would then take twice as long. But a few are left free if that adds no tile to the fullest
    CTA, since the same happens when a small kernel, such as a norm, still holds an SM.
    """

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        tiles, token_ctas = problem.packed.shape[0], T.ceildiv(problem.tokens, tiling.tokens)
        down = T.max(token_ctas, 1)  # With no tokens nothing runs, but the boxes must be valid.
        fewest = T.ceildiv(tiles, WARPS * WARP_TILES) * down
        if problem.bits == 8 and tiling.tokens == 8:
            # With over half of its tiles, a CTA's small ring cannot keep up with memory.
            fewest = T.max(fewest, T.min(T.ceildiv(tiles, WARPS), 2 * T.multiprocessors()))
        wanted = T.ceildiv(fewest, T.multiprocessors()) * T.multiprocessors() // down
        wanted = T.max(T.min(wanted, tiles), 1)
        needed = T.ceildiv(tiles, T.max(T.ceildiv(tiles, wanted), 1))
        self._across = on_host(T.Select(needed * 32 >= wanted * 31, needed, wanted))
        self.ctas = on_host(T.min(self._across, tiles) * token_ctas)
        self.most_tiles = on_host(T.max(T.ceildiv(tiles, self._across), 1))
        self._full_ctas = on_host(tiles - (self.most_tiles - 1) * self._across)
        # A CTA's warps form a grid, whose columns split the tiles and whose rows split K.
        self.columns = on_host(T.ceildiv(self.most_tiles, WARP_TILES))
        self.rows = on_host(1 << 31 - T.clz(WARPS // self.columns))
        self._tokens = tiling.tokens

    @T.inline
    def of_cta(self, cta: T.Value) -> tuple[T.Value, T.Value, T.Value]:
        """Its first token, its first tile and its number of tiles."""
        down, across = map(T.int32, divmod(cta, T.uint32(self._across)))
        first_tile = across * (self.most_tiles - 1) + T.min(across, self._full_ctas)
        return down * self._tokens, first_tile, self.most_tiles - (across >= self._full_ctas)


@T.meta_class
class Stage:
    """A stage holds activations, then weights, then tables. Made in host code.

    Offsets are in 32-bit words. TMA fills whatever lies outside a tensor with zeros.
    """

    def __init__(
        self, problem: GpuProblem, tiling: Tiling, partition: WarpGrid, tokens: Index
    ) -> None:
        self.problem, self._most_tiles = problem, partition.most_tiles
        all_tiles, all_steps, loads = problem.packed.shape[:3]
        self.steps = on_host(partition.rows * tiling.steps)
        self.tokens = on_host(tokens)
        x = problem.x.view(problem.tokens, all_steps, TILE_K).permute(1, 0, 2)
        self._x = T.tensor_map(x, (self.steps, self.tokens, TILE_K), swizzle=128)
        packed = problem.packed.view(all_tiles, all_steps, loads * 128)
        self._weights, self._fewer_weights = (
            T.tensor_map(packed, (tiles, self.steps, problem.bits * 32), l2_promotion=256)
            for tiles in (partition.most_tiles, T.max(partition.most_tiles - 1, 1))
        )
        spans = T.max(self.steps * TILE_K >> problem.span_shift, 1)
        self._pieces = on_host(problem.has_tables * T.ceildiv(spans, _PIECE_SPANS))
        self.row_words = on_host(T.min(spans, _PIECE_SPANS) * problem.span_words)
        tables = problem.tables.view(all_tiles, problem.tables.shape[1] * problem.span_words)
        self._tables = T.tensor_map(tables, (partition.columns * WARP_TILES, self.row_words))
        self.piece_words = on_host(self._tables.box_bytes // 4)
        self.tile_words = on_host(self.steps * problem.bits * 32)
        self.weights_at = on_host(self._x.box_bytes // 4)
        self.tables_at = on_host(self.weights_at + partition.most_tiles * self.tile_words)
        self._used_words = on_host(self.tables_at + self._pieces * self.piece_words)
        self.words = on_host(T.ceildiv(self._used_words, 256) * 256)  # The swizzle's period.

    @T.inline
    def prefetch_maps(self) -> None:
        for source in (self._weights, self._fewer_weights, self._tables, self._x):
            T.ptx.prefetch.tensormap(source)

    def bytes(self, tiles: Index) -> T.Value:
        """What TMA copies into a stage of a CTA that has so many tiles."""
        return 4 * (self._used_words - (self._most_tiles - tiles) * self.tile_words)

    @T.inline
    def fetch_weights(
        self, memory: T.Buffer, full: T.Value, index: T.Value, first: T.Value, tiles: Index
    ) -> None:
        target, step = memory.ptr_to([self.weights_at]), index * self.steps
        policy = T.alloc_local((1,), "uint64")  # Weights pass once, so L2 should drop them first.
        T.ptx["createpolicy.fractional.L2::evict_first.b64"](policy[0])
        if tiles == self._most_tiles:
            T.ptx[_HINTED_LOAD.format(3)](target, self._weights, 0, step, first, full, policy[0])
        else:
            T.ptx[_HINTED_LOAD.format(3)](
                target, self._fewer_weights, 0, step, first, full, policy[0]
            )
        word = (step * TILE_K >> self.problem.span_shift) * self.problem.span_words
        for piece in T.serial(self._pieces, unroll=False):
            place = memory.ptr_to([self.tables_at + piece * self.piece_words])
            T.ptx[_HINTED_LOAD.format(2)](place, self._tables, word, first, full, policy[0])
            word += self.row_words

    @T.inline
    def fetch_activations(
        self, memory: T.Buffer, full: T.Value, index: T.Value, first_token: T.Value
    ) -> None:
        T.ptx[TMA_LOAD.format(3)](memory.data, self._x, 0, first_token, index * self.steps, full)


@T.meta_class
class LaneOffsets:
    """Where a lane finds its operands, which is the same in every stage."""

    def __init__(
        self,
        stage: Stage,
        tiling: Tiling,
        row: T.Value,
        first_tile: T.Value,
        cta_start: T.Value,
        tiles: Index,
    ) -> None:
        """`first_tile` counts from the CTA's first, which is `cta_start`."""
        self._stage, self._problem = stage, stage.problem
        self._x, self._weights, self._tables = self._find(tiling, row, first_tile, tiles)
        own_tiles = (cta_start + first_tile + i for i in range(WARP_TILES))
        self._per_channel_scales = [self._problem.per_channel_scales(tile) for tile in own_tiles]

    @T.inline
    def _find(
        self, tiling: Tiling, row: T.Value, first_tile: T.Value, tiles: Index
    ) -> tuple[list[list[list[Index]]], list[T.Value], list[T.Value]]:
        stage, problem, lane, first_step = (
            self._stage,
            self._problem,
            T.lane_id(),
            row * tiling.steps,
        )

        def in_x(step: int, first_token: int) -> list[Index]:
            # Tokens and tiles that do not exist repeat the last one; their sums are never stored.
            token = T.min(first_token + lane % 8, stage.tokens - 1)
            byte = ((first_step + step) * stage.tokens + token) * 128 + lane // 8 * 16
            return [T.cuda.swizzle(byte + half * 64, 128) // 4 for half in range(2)]

        groups = tuple(range(0, tiling.tokens, 8))
        x = [[in_x(step, token) for token in groups] for step in range(tiling.steps)]
        start = stage.weights_at + first_step * problem.bits * 32 + lane * 4
        own_tiles = [T.min(first_tile + i, tiles - 1) for i in range(WARP_TILES)]
        piece, span = divmod(first_step * TILE_K >> problem.span_shift, _PIECE_SPANS)
        table = stage.tables_at + piece * stage.piece_words + span * problem.span_words + lane // 4
        return (
            x,
            [start + tile * stage.tile_words for tile in own_tiles],
            [table + tile * stage.row_words for tile in own_tiles],
        )

    def activations(self, memory: T.Buffer, step: int, tokens: int) -> T.Buffer:
        b = T.alloc_local((tokens // 8, 8), "uint32")
        for group, both in enumerate(self._x[step][: tokens // 8]):
            load_activations(b[group, :], [memory.ptr_to([at]) for at in both])
        return b

    def weights(self, memory: T.Buffer, step: int) -> list[list[T.Value]]:
        bits = self._problem.bits
        return [
            fragments.load_weight_tile(memory[at + step * bits * 32 :], bits)
            for at in self._weights
        ]

    @T.inline
    def fast_scales(self, memory: T.Buffer, step: int) -> list[list[T.Value]]:
        return [
            [
                self.table_word(memory, step, tile, k, 0) if self._problem.has_tables else constant
                for tile, constant in enumerate(self._per_channel_scales)
            ]
            for k in range(0, TILE_K, self._problem.fast.span)
        ]

    def table_word(self, memory: T.Buffer, step: int, tile: int, k: int, plane: int) -> T.Value:
        later = (step * TILE_K + k >> self._problem.span_shift) * self._problem.span_words
        return memory[self._tables[tile] + later + plane * 8]
