"""How the narrow kernel shares out the product, and what a stage of its ring holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.gpu import fragments
from ferrule.ops.matmul.gpu.fragments import STEP
from ferrule.ops.matmul.gpu.problem import LOAD_BOX, GpuProblem, on_host
from ferrule.ops.matmul.mma.warp_sums import load_activations

WARPS, WARP_TILES = 8, 2  # The warps that multiply, and the tiles of each.
_PIECE_SPANS = 8  # The tables come in pieces, because a row of a box has at most 256 words.


@dataclass(frozen=True)
class Tiling:
    """What is fixed when a kernel is compiled."""

    tokens: int  # A multiple of 8.
    steps: int  # For each warp in a stage: 1 or 2.


@T.meta_class
class Shares:
    """The blocks get equal numbers of tiles, give or take one. Made in host code.

    Every multiprocessor gets a block. One that stood empty could get two of the next layer's, and
    that layer would take twice as long.
    """

    def __init__(self, problem: GpuProblem, tiling: Tiling) -> None:
        tiles, token_blocks = problem.blocks.shape[0], T.ceildiv(problem.tokens, tiling.tokens)
        down = T.max(token_blocks, 1)  # With no tokens nothing runs, but the boxes must be valid.
        fewest = T.ceildiv(tiles, WARPS * WARP_TILES) * down
        wanted = T.ceildiv(fewest, T.multiprocessors()) * T.multiprocessors() // down
        self._across = on_host(T.max(T.min(wanted, tiles), 1))
        self.blocks = on_host(T.min(self._across, tiles) * token_blocks)
        self.most_tiles = on_host(T.max(T.ceildiv(tiles, self._across), 1))
        self._full_blocks = on_host(tiles - (self.most_tiles - 1) * self._across)
        # A block's warps form columns, which own tiles, and rows, which share out K.
        self.columns = on_host(T.ceildiv(self.most_tiles, WARP_TILES))
        self.rows = on_host(1 << 31 - T.clz(WARPS // self.columns))
        self._tokens = tiling.tokens

    @T.inline
    def of_block(self, block: Any) -> Any:
        """Its first token, its first tile and its number of tiles."""
        down, across = map(T.int32, divmod(block, T.uint32(self._across)))
        first_tile = across * (self.most_tiles - 1) + T.min(across, self._full_blocks)
        return down * self._tokens, first_tile, self.most_tiles - (across >= self._full_blocks)


@T.meta_class
class Stage:
    """Activations, then weights, then tables. Made in host code; places are in words.

    The tensor maps give zeros beyond every edge.
    """

    def __init__(self, problem: GpuProblem, tiling: Tiling, shares: Shares) -> None:
        self.problem, self._most_tiles = problem, shares.most_tiles
        all_tiles, all_steps, loads = problem.blocks.shape[:3]
        self.steps = on_host(shares.rows * tiling.steps)
        self.tokens = on_host(T.min(problem.tokens, tiling.tokens))
        x = problem.x.view(problem.tokens, all_steps, STEP).permute(1, 0, 2)
        self._x = T.tensor_map(x, (self.steps, self.tokens, STEP), swizzle=128)
        blocks = problem.blocks.view(all_tiles, all_steps, loads * 128)
        self._weights, self._fewer_weights = (
            T.tensor_map(blocks, (tiles, self.steps, problem.bits * 32), l2_promotion=256)
            for tiles in (shares.most_tiles, T.max(shares.most_tiles - 1, 1))
        )
        spans = T.max(self.steps * STEP >> problem.span_shift, 1)
        self._pieces = on_host(problem.has_tables * T.ceildiv(spans, _PIECE_SPANS))
        self.row_words = on_host(T.min(spans, _PIECE_SPANS) * problem.span_words)
        tables = problem.tables.view(all_tiles, problem.tables.shape[1] * problem.span_words)
        self._tables = T.tensor_map(tables, (shares.columns * WARP_TILES, self.row_words))
        self.piece_words = on_host(self._tables.box_bytes // 4)
        self.tile_words = on_host(self.steps * problem.bits * 32)
        self.weights_at = on_host(self._x.box_bytes // 4)
        self.tables_at = on_host(self.weights_at + shares.most_tiles * self.tile_words)
        self._used_words = on_host(self.tables_at + self._pieces * self.piece_words)
        self.words = on_host(T.ceildiv(self._used_words, 256) * 256)  # The swizzle's period.

    @T.inline
    def prefetch_maps(self) -> None:
        for source in (self._weights, self._fewer_weights, self._tables, self._x):
            T.ptx.prefetch.tensormap(source)

    @T.inline
    def fetch_weights(self, memory: Any, filled: Any, index: Any, first: Any, tiles: Any) -> None:
        words = self._used_words - (self._most_tiles - tiles) * self.tile_words
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, 4 * words)
        target, step = memory.ptr_to([self.weights_at]), index * self.steps
        if tiles == self._most_tiles:
            T.ptx[LOAD_BOX.format(3)](target, self._weights, 0, step, first, filled)
        else:
            T.ptx[LOAD_BOX.format(3)](target, self._fewer_weights, 0, step, first, filled)
        word = (step * STEP >> self.problem.span_shift) * self.problem.span_words
        for piece in T.serial(self._pieces, unroll=False):
            place = memory.ptr_to([self.tables_at + piece * self.piece_words])
            T.ptx[LOAD_BOX.format(2)](place, self._tables, word, first, filled)
            word += self.row_words

    @T.inline
    def fetch_activations(self, memory: Any, filled: Any, index: Any, first_token: Any) -> None:
        T.ptx[LOAD_BOX.format(3)](memory.data, self._x, 0, first_token, index * self.steps, filled)


@T.meta_class
class WarpPlaces:
    """Where a lane finds its operands, which is the same in every stage."""

    def __init__(
        self, stage: Stage, tiling: Tiling, row: Any, first_tile: Any, block_start: Any, tiles: Any
    ) -> None:
        """`first_tile` counts from the block's first, which is `block_start`."""
        self._stage, self._problem = stage, stage.problem
        self._x, self._weights, self._tables = self._find(tiling, row, first_tile, tiles)
        own_tiles = (block_start + first_tile + i for i in range(WARP_TILES))
        self._only_scales = [self._problem.only_scales(tile) for tile in own_tiles]

    @T.inline
    def _find(self, tiling: Tiling, row: Any, first_tile: Any, tiles: Any) -> Any:
        stage, problem, lane, first_step = (
            self._stage,
            self._problem,
            T.lane_id(),
            row * tiling.steps,
        )

        def in_x(step: Any, first_token: Any) -> Any:
            # Tokens and tiles that do not exist repeat the last one; their sums are never stored.
            token = T.min(first_token + lane % 8, stage.tokens - 1)
            byte = ((first_step + step) * stage.tokens + token) * 128 + lane // 8 * 16
            return [T.cuda.swizzle(byte + half * 64, 128) // 4 for half in range(2)]

        groups = tuple(range(0, tiling.tokens, 8))
        x = [[in_x(step, token) for token in groups] for step in range(tiling.steps)]
        start = stage.weights_at + first_step * problem.bits * 32 + lane * 4
        own_tiles = [T.min(first_tile + i, tiles - 1) for i in range(WARP_TILES)]
        piece, span = divmod(first_step * STEP >> problem.span_shift, _PIECE_SPANS)
        table = stage.tables_at + piece * stage.piece_words + span * problem.span_words + lane // 4
        return (
            x,
            [start + tile * stage.tile_words for tile in own_tiles],
            [table + tile * stage.row_words for tile in own_tiles],
        )

    def activations(self, memory: Any, step: int) -> list[Any]:
        return [load_activations([memory.ptr_to([at]) for at in both]) for both in self._x[step]]

    def weights(self, memory: Any, step: int) -> list[Any]:
        bits = self._problem.bits
        return [fragments.load_block(memory[at + step * bits * 32 :], bits) for at in self._weights]

    @T.inline
    def usual_scales(self, memory: Any, step: int) -> list[Any]:
        return [
            self.table_word(memory, step, tile, 0, 0) if self._problem.has_tables else only
            for tile, only in enumerate(self._only_scales)
        ]

    def table_word(self, memory: Any, step: int, tile: int, k: int, kind: int) -> Any:
        later = (step * STEP + k >> self._problem.span_shift) * self._problem.span_words
        return memory[self._tables[tile] + later + kind * 8]
