"""How the `wgmma` kernel divides the product: among a CTA's warps, and among the CTAs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host

WARPGROUP_N = 4 * TILE_N  # The channels of one wgmma, and so of one consumer.
_SHARED_BYTES = 228 * 1024  # Of an SM, which reserves 1 KiB for each CTA.
_BAND = 1024  # The tokens whose activations stay in L2 while all the weights pass by.
# A tile's first token, its first channel, and how many tokens it has at most.
Place: TypeAlias = tuple[T.Value, T.Value, T.Value]


@dataclass(frozen=True)
class Tiling:
    """What is fixed when a kernel is compiled."""

    tokens: int  # The most in a tile.
    consumers: int = 2  # Warpgroups.
    steps: int = 1  # Weight tiles along K in a stage.
    batches: int = 2  # Commit groups in a stage. One runs while the next one's weights dequantize.
    ctas_per_sm: int = 1  # How many must fit at once.
    narrower: tuple[int, ...] = ()  # The fast path also has main loops for so many tokens.
    # Or each path has one loop, which chooses a width for each batch. Every loop takes registers.
    shares_loop: bool = False
    streams_k: bool = False  # Whether the kernel has the code for stream-K.

    @property
    def widths(self) -> tuple[int, ...]:
        """The N of each main loop's instruction, in rising order."""
        return (*self.narrower, self.tokens)

    @property
    def channels(self) -> int:
        return self.consumers * WARPGROUP_N

    @property
    def depth(self) -> int:
        return self.steps * TILE_K

    @property
    def can_split_k(self) -> bool:
        """Split-K needs room in the stages' memory for a CTA's sums and for those it receives."""
        return self.tokens <= 128

    @property
    def fragments_by_batch(self) -> list[list[tuple[int, int]]]:
        """Each wgmma of a stage, as its step and which 16 of that step's K it takes."""
        places = [(step, part) for step in range(self.steps) for part in range(4)]
        size = len(places) // self.batches
        return [places[first : first + size] for first in range(0, len(places), size)]

    @property
    def registers(self) -> tuple[int, int]:
        """For a producer's thread and a consumer's, out of those that the CTA is launched with."""
        groups = self.consumers + 1
        total = 512 // (self.ctas_per_sm * groups) // 8 * 8 * groups
        producer = 40 if self.ctas_per_sm == 1 else 24
        return producer, (total - producer) // self.consumers // 8 * 8

    @property
    def subtile_tokens(self) -> int:
        """The epilogue stores subtiles of one warpgroup's channels by this many tokens."""
        return math.gcd(self.tokens, 64)

    @property
    def subtile_buffers(self) -> int:
        return 2 if self.tokens > 128 else 1

    @property
    def table_words(self) -> int:
        """Room for a stage's scales and offsets when the groups are as small as can be."""
        return self.channels // TILE_N * self.depth

    def stages(self, bits: int) -> int:
        subtiles = self.consumers * self.subtile_buffers * self.subtile_tokens * WARPGROUP_N * 2
        stage = (2 * self.tokens + self.channels * bits // 8) * self.depth + 4 * self.table_words
        return min((_SHARED_BYTES // self.ctas_per_sm - 2048 - subtiles) // stage, 16)


def tokens_in_a_tile(problem: GpuProblem, width: Index) -> T.Value:
    """At most `width`, and evenly shared, since TMA is slow to fill what lies outside a tensor."""
    tokens = T.max(problem.tokens, 1)
    return T.ceildiv(tokens, T.ceildiv(tokens, width))


class TilesInTurn:
    """For a scheduler whose clusters take tiles in turn, and never share one."""

    clusters: T.Value

    def first_tile(self, cluster: T.Value) -> T.Value:
        return cluster

    def next_tile(self, tile: T.Value) -> T.Value:
        return tile + self.clusters

    def completes(self, sums: T.Buffer, tile: T.Value, warp: T.Value) -> Condition:
        return True


@T.meta_class
class TileScheduler(TilesInTurn):
    """The tiles of y in a range of channels. Made in host code, and used in the kernel.

    A cluster takes whole tiles in turn, and each of its `splits` CTAs takes a part of K (split-K).
    An *iteration* of the main loop covers one stage of K.
    """

    def __init__(
        self,
        problem: GpuProblem,
        tiling: Tiling,
        channels: tuple[Index, Index],
        tokens: T.Value,
        splits: Index,
        is_persistent: T.Value,
    ) -> None:
        self.tiling, self.splits = tiling, on_host(splits) if tiling.can_split_k else 1
        self.iterations = on_host(T.ceildiv(problem.depth, tiling.depth))
        self._first_channel = on_host(channels[0])
        self._columns = on_host(T.ceildiv(channels[1] - channels[0], tiling.channels))
        self._tokens, self.heights = tokens, [tokens]
        self._rows = on_host(T.ceildiv(problem.tokens, tokens))
        self.tiles = on_host(self._rows * self._columns)
        room = T.multiprocessors() * tiling.ctas_per_sm
        self.clusters = on_host(T.Select(is_persistent, T.min(self.tiles, room), self.tiles))

    def count_tiles(self, cluster: T.Value) -> T.Value:
        return self.tiles

    @T.inline
    def locate(self, tile: T.Value) -> Place:
        band_rows = _BAND // self.tiling.tokens
        band, within = divmod(T.uint32(tile), T.uint32(band_rows * self._columns))
        first_row = T.int32(band) * band_rows
        column, row = divmod(within, T.uint32(T.min(self._rows - first_row, band_rows)))
        return (
            (first_row + T.int32(row)) * self._tokens,
            self._first_channel + T.int32(column) * self.tiling.channels,
            self._tokens,
        )

    @T.inline
    def span(self, tile: T.Value, split: T.Value) -> tuple[T.Value, T.Value]:
        first, end = (
            T.uint32(i * self.iterations) // T.uint32(self.splits) for i in (split, split + 1)
        )
        return T.int32(first), T.int32(end)
