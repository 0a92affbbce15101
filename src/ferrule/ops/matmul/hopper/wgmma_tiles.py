"""How the `wgmma` kernel shares out the product: among a block's warps, and among the blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.gpu.fragments import STEP, TILE
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host

SLAB = 4 * TILE  # The channels of one wgmma, and so of one consumer.
_SHARED_BYTES = 228 * 1024  # Of a multiprocessor, which keeps 1 KiB for each block.
_BAND = 1024  # The tokens whose activations stay in L2 while all the weights pass by.


@dataclass(frozen=True)
class Tiling:
    """What is fixed when a kernel is compiled."""

    tokens: int
    consumers: int = 2  # Warpgroups.
    steps: int = 1  # In a stage.
    batches: int = 2  # The groups of wgmmas in a stage. One runs while the next is converted.
    residents: int = 1  # The blocks that fit on a multiprocessor.

    @property
    def channels(self) -> int:
        return self.consumers * SLAB

    @property
    def depth(self) -> int:
        return self.steps * STEP

    @property
    def can_split(self) -> bool:
        """Whether the stages' memory holds both a block's own sums and those that it receives."""
        return self.tokens <= 128

    @property
    def fragments_by_batch(self) -> list[list[tuple[int, int]]]:
        """Each wgmma of a stage, as its step and its part of that."""
        places = [(step, part) for step in range(self.steps) for part in range(4)]
        size = len(places) // self.batches
        return [places[first : first + size] for first in range(0, len(places), size)]

    @property
    def registers(self) -> tuple[int, int]:
        """For a producer's thread and a consumer's, which share what the block starts with."""
        groups = self.consumers + 1
        total = 512 // (self.residents * groups) // 8 * 8 * groups
        producer = 40 if self.residents == 1 else 24
        return producer, (total - producer) // self.consumers // 8 * 8

    @property
    def piece_tokens(self) -> int:
        """The results leave in pieces of one slab by this many tokens."""
        return math.gcd(self.tokens, 64)

    @property
    def piece_buffers(self) -> int:
        return 2 if self.tokens > 128 else 1

    @property
    def table_words(self) -> int:
        """Room for a stage's scales and offsets when the groups are as small as can be."""
        return self.channels // TILE * self.depth

    def stages(self, bits: int) -> int:
        pieces = self.consumers * self.piece_buffers * self.piece_tokens * SLAB * 2
        stage = (2 * self.tokens + self.channels * bits // 8) * self.depth + 4 * self.table_words
        return min((_SHARED_BYTES // self.residents - 2048 - pieces) // stage, 16)


@T.meta_class
class Schedule:
    """The tiles of y in a range of channels. Made in host code, and used in the kernel.

    A cluster takes whole tiles in turn, and each of its `splits` blocks takes a part of K.
    """

    def __init__(
        self, problem: GpuProblem, tiling: Tiling, channels: Any, splits: Any, is_persistent: Any
    ) -> None:
        self.tiling, self.splits = tiling, on_host(splits) if tiling.can_split else 1
        self.slices = on_host(T.ceildiv(problem.depth, tiling.depth))
        self._first_channel = on_host(channels[0])
        self._columns = on_host(T.ceildiv(channels[1] - channels[0], tiling.channels))
        self._rows = on_host(T.ceildiv(problem.tokens, tiling.tokens))
        self.tiles = on_host(self._rows * self._columns)
        room = T.multiprocessors() * tiling.residents
        self.clusters = on_host(T.Select(is_persistent, T.min(self.tiles, room), self.tiles))

    @T.inline
    def corner(self, tile: Any) -> Any:
        """A tile's first token and first channel."""
        band_rows = _BAND // self.tiling.tokens
        band, within = divmod(T.uint32(tile), T.uint32(band_rows * self._columns))
        first_row = T.int32(band) * band_rows
        column, row = divmod(within, T.uint32(T.min(self._rows - first_row, band_rows)))
        return (
            (first_row + T.int32(row)) * self.tiling.tokens,
            self._first_channel + T.int32(column) * self.tiling.channels,
        )

    @T.inline
    def first_slice(self, split: Any) -> Any:
        return T.int32(T.uint32(split * self.slices) // T.uint32(self.splits))
