"""Which tiles a persistent CTA computes."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.experts.projections import Projection
from ferrule.ops.experts.routing import Routing
from ferrule.ops.matmul.gpu.problem import on_host
from ferrule.ops.matmul.hopper.wgmma_tiles import Place


@T.meta_class
class Schedule:
    """CTAs, or teams of warps, take in turn the *columns* of each token tile.

    A column has `channels`. An expert's last may reach into the next expert's weights, and those
    sums are not stored. `clusters` is the number of takers.
    """

    def __init__(
        self, projection: Projection, routing: Routing, channels: int, per_sm: int
    ) -> None:
        self._projection, self._routing, self._channels = projection, routing, channels
        self._columns = on_host(T.ceildiv(projection.channels, channels))
        room = T.multiprocessors() * per_sm
        self.clusters = on_host(T.min(routing.tiles.shape[0] * self._columns, room))

    def _entry(self, tile: T.Value) -> list[T.Value]:
        return self._routing.tile(T.uint32(tile) // T.uint32(self._columns))

    @T.inline
    def count_tiles(self, cluster: T.Value) -> T.Value:
        """Waits for the kernel before, and ends a warp that has no tile."""
        T.ptx.griddepcontrol.wait()
        # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
        count = (
            T.tvm_warp_shuffle(0xFFFFFFFF, self._entry(T.min(cluster, self.clusters - 1))[3], 0)
            * self._columns
        )
        if cluster >= count:
            T.thread_return()
        return count

    @T.inline
    def locate(self, tile: T.Value) -> Place:
        expert, first, rows, _ = self._entry(tile)
        return first, expert * self._projection.channels + self.first_channel(tile), rows

    def first_channel(self, tile: T.Value) -> T.Value:
        """Among its expert's."""
        return T.int32(T.uint32(tile) % T.uint32(self._columns)) * self._channels
