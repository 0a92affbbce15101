"""The narrow kernel's tiles, and the layout of a stage, which is that of the matmul's."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.portable import problem_of
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import TMA_LOAD, GpuProblem, on_host
from ferrule.ops.matmul.hopper.narrow_tiles import WARP_TILES, LaneOffsets, Stage, Tiling


@dataclass(frozen=True)
class _Grid:
    """A team's consumer warps: columns split the channels, and rows split K."""

    rows: int = WARP_TILES  # So that each warp of a column finishes one of its weight tiles.
    columns: int = 2
    most_tiles: int = 2 * WARP_TILES


GRID = _Grid()
TOKENS, CHANNELS = 16, GRID.most_tiles * TILE_N  # Of a tile.
_LOWER_BOXES = (2, 4, 8)


@T.meta_class
class RowStage(Stage):
    """With boxes of several *heights* for x, which would be as many bytes as 4-bit weights."""

    def __init__(self, problem: GpuProblem, height: Index) -> None:
        self.tiling = Tiling(TOKENS, steps=8 // problem.bits)
        super().__init__(problem, self.tiling, GRID, height)
        x = problem.x.view(problem.tokens, problem.packed.shape[1], TILE_K).permute(1, 0, 2)
        self._lower = [on_host(T.min(rows, height)) for rows in _LOWER_BOXES]
        self._lower_x = [
            T.tensor_map(x, (self.steps, rows, TILE_K), swizzle=128) for rows in self._lower
        ]

    @T.inline
    def prefetch_maps(self) -> None:
        for source in (self._weights, self._tables, self._x, *self._lower_x):
            T.ptx.prefetch.tensormap(source)

    def height_for(self, rows: T.Value) -> T.Value:
        height = self.tokens
        for lower in reversed(self._lower):
            height = T.Select(rows <= lower, lower, height)
        return height

    def bytes_for(self, height: T.Value) -> T.Value:
        return self.bytes(GRID.most_tiles) - (self.tokens - height) * self.steps * TILE_K * 2

    def with_height(self, height: T.Value) -> RowStage:
        lower = copy.copy(self)
        lower.tokens = height
        return lower

    @T.inline
    def fetch_rows(
        self, memory: T.Buffer, full: T.Value, index: T.Value, first: T.Value, height: T.Value
    ) -> None:
        for source, lower in zip(self._lower_x, self._lower, strict=True):
            if height == lower:
                T.ptx[TMA_LOAD.format(3)](memory.data, source, 0, first, index * self.steps, full)
                return
        self.fetch_activations(memory, full, index, first)


@T.meta_class
class Product:
    """One projection of the rows `x`. Made in host code."""

    def __init__(
        self, x: T.Buffer, projection: Projection, routing: Routing, results: T.Buffer
    ) -> None:
        self.projection = projection
        self.problem = problem = problem_of(x, projection, routing, results)
        self.stage = RowStage(problem, routing.height)
        # An expert's last column may reach into the next one's weights. Those sums are not stored.
        self.columns = on_host(T.ceildiv(projection.channels, CHANNELS))
        self.iterations = on_host(T.ceildiv(problem.packed.shape[1], self.stage.steps))
        # 1 if the last stage has nothing for the second row of warps.
        second_rows = self.iterations * self.stage.steps - self.stage.tiling.steps
        self.is_ragged = on_host(second_rows >= problem.packed.shape[1])
        spans = [k >> problem.span_shift for k in range(0, self.stage.tiling.steps * TILE_K, 16)]
        self.table_bytes = [on_host(span * problem.span_words * 4) for span in spans]


class Offsets(LaneOffsets):
    def pin(self, table_bytes: list[T.Value]) -> None:
        """Keeps the assembler from working the offsets out again in every turn of the main loop.

        It cannot see through a shuffle. `table_bytes` has the host's offset for each 16 of K.
        """

        def kept(at: Index) -> T.Value:
            return T.tvm_warp_shuffle(0xFFFFFFFF, at, T.lane_id())

        self._x = [[[kept(at) for at in both] for both in groups] for groups in self._x]
        self._weights, self._tables = (
            [kept(at) for at in x] for x in (self._weights, self._tables)
        )
        self._table_bytes = table_bytes

    def table_word(self, memory: T.Buffer, step: int, tile: int, k: int, plane: int) -> T.Value:
        later = self._table_bytes[(step * TILE_K + k) // 16]
        start = T.ptx.addr(memory.ptr_to([self._tables[tile]]), later)
        return T.decl_buffer((16,), "uint32", data=start)[plane * 8]
