"""How the pipelined kernel cuts a product into CTAs and warps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, on_host

SHARED_BYTES = 99 * 1024  # What every GPU from sm_80 gives a CTA.


@dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for."""

    widths: tuple[int, ...]  # The tokens that it has a main loop for, rising.
    warps: int
    most_slices: int
    most_stages: int
    tiles: int = 2  # Of 16 channels, in a warp.
    least_slices: int = 1  # If it is the most too, the main loop copies x without predicates.
    is_fast: bool = False  # Only for problems that are.

    @property
    def tokens(self) -> int:
        return self.widths[-1]

    @property
    def is_large(self) -> bool:
        """Whether the products, and not the reading of the weights, take most of its time."""
        return self.tokens > 32

    @property
    def ctas_per_sm(self) -> int:
        """As many as the registers allow."""
        return 2 if self.warps * self.tokens <= 256 else 1


class Plan(NamedTuple):
    """What is chosen for each launch."""

    slices: Index  # A CTA's warps form so many *slices*, which take K's steps in turn: 1, 2 or 4.
    splits: Index  # K is first cut into so many ranges, each with CTAs of its own.
    unsplit: Index = 0  # So many of the first channels, a multiple of a CTA's, keep K whole.
    height: Index | None = None  # A CTA's tokens, if not all that its tiling has room for.


@T.meta_class
class Partition:
    """The host's side. Each of a slice's warps has a *column* of channels."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, plan: Plan) -> None:
        is_fixed = tiling.least_slices == tiling.most_slices
        self.slices = tiling.most_slices if is_fixed else on_host(plan.slices)
        self.splits = on_host(plan.splits)
        self.columns = on_host(tiling.warps // self.slices)
        self.tiles = on_host(self.columns * tiling.tiles)
        height = tiling.tokens if plan.height is None else plan.height
        self.tokens = on_host(height // problem.parts * problem.parts)
        self.token_ctas = on_host(problem.token_tiles.count(self.tokens))
        # The *early* CTAs take all of K, and the *late* ones a split. These count along N.
        self.unsplit, steps = on_host(plan.unsplit), problem.packed.shape[1]
        self.early = on_host(plan.unsplit // (self.tiles * TILE_N))
        self.late = on_host(T.ceildiv(problem.token_tiles.weight_tiles, self.tiles) - self.early)
        self.early_ctas = on_host(self.early * self.token_ctas)
        self.ctas = self.early_ctas + T.int64(self.late) * self.token_ctas * self.splits
        self.early_turns = on_host(T.ceildiv(steps, self.slices))
        self.late_turns = on_host(T.ceildiv(steps, self.slices * plan.splits))


@T.meta_class
class Place:
    """The kernel's side: the share of the product that falls to this CTA and this warp."""

    def __init__(self, problem: GpuProblem, tiling: Tiling, partition: Partition) -> None:
        cta = T.int32(T.cta_id([partition.ctas], dtype="uint32"))
        is_late = cta >= partition.early_ctas
        index = T.uint32(cta - T.Select(is_late, partition.early_ctas, 0))
        across = T.Select(is_late, partition.late, partition.early)
        row, channel_cta = divmod(index, T.uint32(T.max(across, 1)))
        split, token_cta = divmod(row, T.uint32(T.max(partition.token_ctas, 1)))
        self.split, self.is_split = T.int32(split), is_late & (partition.splits > 1)
        self.turns = T.Select(is_late, partition.late_turns, partition.early_turns)
        self.thread = T.thread_id([32 * tiling.warps])
        self.warp, self.lane = divmod(self.thread, 32)
        self.first_token, self.tokens, base = problem.token_tiles.locate(
            token_cta, partition.tokens
        )
        self.slice = self.warp >> T.ctz(partition.columns)
        before = T.int32(channel_cta) + T.Select(is_late, partition.early, 0)
        cta_tile = base + before * partition.tiles
        self.first_tile = cta_tile + (self.warp & partition.columns - 1) * tiling.tiles
        self.end_tile = base + T.int32(problem.token_tiles.weight_tiles)
        self.first_channel = cta_tile * TILE_N
        self.end_channel = T.min(self.end_tile * TILE_N, T.int32(problem.channels))
