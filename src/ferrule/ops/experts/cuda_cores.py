"""The matmul's kernel for CUDA cores, in place of those for tensor cores or after them."""

from __future__ import annotations

from typing import cast

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.portable import ListedTiles, Sums
from ferrule.ops.experts.projections import Interleaved, Projection, uses_wgmma
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.cuda_cores import TOKENS, multiply_in_float32
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import on_host


@T.meta_class
class _TileParts(ListedTiles):
    """The listed tiles may be as high as tensor cores want them, and are then cut."""

    def __init__(self, projection: Projection, routing: Routing) -> None:
        super().__init__(projection, routing)
        self._parts = on_host(T.ceildiv(routing.height, TOKENS))

    def count(self, height: Index) -> Index:
        return super().count(height) * self._parts

    @T.inline
    def locate(self, index: T.Value, height: Index) -> tuple[T.Value, T.Value, Index]:
        first, rows, base = ListedTiles.locate(self, index // self._parts, height)
        skipped = T.int32(index % self._parts) * TOKENS
        if skipped >= rows:
            T.thread_return()
        return first + skipped, T.min(rows - skipped, TOKENS), base


@T.meta_class
class _Activated:
    """Stores what Hopper's kernels do. Half a warp has a token's results for a weight tile."""

    def __init__(
        self, projection: Projection, stack: Interleaved, activation: Activation, results: T.Buffer
    ) -> None:
        self._projection, self._stack = projection, stack
        self._activation, self._results = activation, results

    @T.inline
    def store(self, row: Index, channel: Index, product: T.Value) -> None:
        total = product + self._projection.bias(self._stack.row(channel))
        column = channel % self._projection.channels
        up = T.tvm_warp_shuffle_xor(T.uint32(0xFFFF) << (T.lane_id() & 16), total, 8)
        if self._projection.is_down:
            self._results[row, column] = total
        elif column % TILE_N < 8:
            self._results[row, column // TILE_N * 8 + column % 8] = self._activation(total, up)


def multiply(
    x: T.Buffer,
    projection: Projection,
    routing: Routing,
    results: T.Buffer,
    activation: Activation,
    marks: T.Buffer | None = None,
) -> None:
    """If there are `marks`, only the weight tiles that have one set."""
    stack, epilogue = projection.stored(), cast(Epilogue, Sums(projection, results))
    if uses_wgmma(x.dtype):
        stack = Interleaved(stack, projection.channels // 2, projection.is_down)
        epilogue = cast(Epilogue, _Activated(projection, stack, activation, results))
    tiles = _TileParts(projection, routing)
    multiply_in_float32(x, projection.prepared[0], stack, epilogue, tiles, marks)
