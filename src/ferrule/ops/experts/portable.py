"""Everywhere but on Hopper's tensor cores: the matmul's other kernels, which leave float32 sums."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.experts.activation import Activation
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.cpu import kernel as cpu
from ferrule.ops.matmul.cpu.activations import Activations
from ferrule.ops.matmul.cpu.panels import Spans, panel_shape
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem, TokenTiles
from ferrule.ops.matmul.mma import tiles as mma
from ferrule.ops.matmul.mma.pipelined import multiply_pipelined


@T.meta_class
class ListedTiles(TokenTiles):
    def __init__(self, projection: Projection, routing: Routing) -> None:
        self._routing, self.weight_tiles = routing, projection.channels // TILE_N

    def count(self, height: Index) -> Index:
        return self._routing.tiles.shape[0]

    @T.inline
    def locate(self, index: T.Value, height: Index) -> tuple[T.Value, T.Value, Index]:
        """Ends a CTA whose tile is a spare one."""
        T.ptx.griddepcontrol.wait()
        expert, first, rows, _ = self._routing.tile(index)
        if rows == 0:
            T.thread_return()
        return T.int64(first), rows, expert * self.weight_tiles


@T.meta_class
class Sums:
    """Stands in for the matmul's epilogue."""

    def __init__(self, projection: Projection, sums: T.Buffer) -> None:
        self._projection, self._sums = projection, sums

    @T.inline
    def store(self, row: Index, channel: Index, product: T.Value) -> None:
        column = T.uint32(channel) % T.uint32(self._projection.channels)
        self._sums[row, column] = product + self._projection.bias(channel)

    @T.inline
    def store_four(self, row: Index, channel: Index, products: T.Value) -> None:
        for i in T.unroll(4):
            self.store(row, channel + i, products[i])


def problem_of(x: T.Buffer, projection: Projection, routing: Routing, sums: T.Buffer) -> GpuProblem:
    """For any of the tensor-core kernels. Hopper's have their own schedule and epilogue."""
    problem = GpuProblem(projection, x, cast(Epilogue, Sums(projection, sums)), row_multiple=1)
    problem.token_tiles = ListedTiles(projection, routing)
    return problem


class Tiling(mma.Tiling):
    def multiply(self, problem: GpuProblem, *others: object) -> None:
        plan = mma.Plan(self.most_slices, splits=1)
        multiply_pipelined(problem, replace(self, is_fast=problem.is_always_fast), plan)


@T.inline
def multiply_on_cpu(x: T.Buffer, projection: Projection, routing: Routing, sums: T.Buffer) -> None:
    """The panels run through the whole stack, so one may hold the channels of several experts."""
    (vectors, lanes), stored, channels = panel_shape(), projection.stored(), projection.channels
    width = vectors * lanes
    activations = Activations(x, Spans(stored), False)
    most_panels = T.ceildiv(channels, width) + (channels % width != 0)
    for task in T.parallel(routing.tiles.shape[0] * most_panels):
        tile, number = divmod(task, most_panels)
        expert, first, count, _ = routing.tile(tile)
        base = expert * channels
        panel = base // width + number
        start, stop = T.max(panel * width, base), T.min((panel + 1) * width, base + channels)

        def store(products: T.Buffer, first_row: Index) -> None:
            for channel in T.serial(start, stop, unroll=False):  # noqa: B023
                bias = projection.bias(channel)
                for row in T.serial(products.shape[0], unroll=False):
                    product = products[row, channel - panel * width]  # noqa: B023
                    sums[first_row + row, channel - base] = product + bias  # noqa: B023

        if count > 0 and start < stop:
            panels = projection.prepared
            cpu.multiply_panel(panels, panel, stored, activations, first, count, False, store)


@T.inline
def activate(activation: Activation, sums: T.Buffer, results: T.Buffer) -> None:
    inner = results.shape[1]
    for i in T.parallel(results.size):
        row, column = divmod(i, inner)
        results[row, column] = activation(sums[row, column], sums[row, inner + column])
