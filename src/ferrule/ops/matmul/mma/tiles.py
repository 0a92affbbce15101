"""How the pipelined kernel cuts a product into CTAs and warps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host


@dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for."""

    widths: tuple[int, ...]  # The tokens that it has a main loop for, rising to a power of two.
    warps: int
    most_slices: int
    most_stages: int
    tiles: int = 2  # Of 16 channels, in a warp.
    is_fast: bool = False  # Only for problems that are.

    @property
    def tokens(self) -> int:
        return self.widths[-1]


class Plan(NamedTuple):
    """What is chosen for each launch."""

    slices: Index  # A CTA's warps form so many *slices*, which take K's steps in turn: 1, 2 or 4.
    splits: Index  # K is first cut into so many ranges, each with CTAs of its own.


@T.meta_class
class Partition:
    """The host's side. Each of a slice's warps has a *column* of channels."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, plan: Plan) -> None:
        self.slices, self.splits = on_host(plan.slices), on_host(plan.splits)
        self.columns = on_host(tiling.warps // plan.slices)
        self.tiles = on_host(self.columns * tiling.tiles)
        self.tokens = tiling.tokens // problem.parts * problem.parts
        self.channel_ctas = on_host(T.ceildiv(problem.token_tiles.weight_tiles, self.tiles))
        self.ctas = self.channel_ctas * problem.token_tiles.count(self.tokens)
        self.turns = on_host(T.ceildiv(problem.packed.shape[1], plan.slices * plan.splits))


@T.meta_class
class Place:
    """The kernel's side: the share of the product that falls to this CTA and this warp."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, partition: Partition) -> None:
        cta, split = T.cta_id([partition.ctas, partition.splits], dtype="uint32")
        token_cta, channel_cta = divmod(cta, T.uint32(T.max(partition.channel_ctas, 1)))
        self.thread = T.thread_id([32 * tiling.warps])
        self.warp, self.lane = divmod(self.thread, 32)
        self.first_token, self.tokens, base = problem.token_tiles.locate(
            token_cta, partition.tokens
        )
        self.split, self.slice = T.int32(split), self.warp >> T.ctz(partition.columns)
        cta_tile = base + T.int32(channel_cta) * partition.tiles
        self.first_tile = cta_tile + (self.warp & partition.columns - 1) * tiling.tiles
        self.end_tile = base + T.int32(problem.token_tiles.weight_tiles)
        self.first_channel = cta_tile * TILE_N
        self.end_channel = T.min(self.end_tile * TILE_N, T.int32(problem.channels))
