"""A CTA for each tile, whose threads copy their own stages by `cp.async`. For any GPU."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ir import clone
from ferrule.ir.nodes import For
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import assign, let
from ferrule.tile.gpu.consumer import Consumer, Plan
from ferrule.tile.gpu.copies import copy_to_shared
from ferrule.tile.gpu.layouts import WARP, Team
from ferrule.tile.gpu.schedule import Ring
from ferrule.tile.gpu.shared import SwizzledTile
from ferrule.tile.gpu.stages import staged_window
from ferrule.tile.grid import Grid
from ferrule.tile.program.operations import Load
from ferrule.tile.program.tree import Node
from ferrule.tile.rings import CopyRing


def launch_cooperative(plan: Plan, grid: Grid, warps: int) -> None:
    T.warp_id([warps])
    thread = let("thread", T.thread_id())
    warp = thread // WARP
    if plan.placement.uses_wgmma and plan.placement.products:
        # So that descriptors are known to be uniform.
        warp = T.tvm_warp_shuffle(0xFFFFFFFF, warp, 0)
    if plan.target.compute_capability >= 90:  # Its launch overlaps the end of the kernel before.
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()
    grid.enter(T.cta_id([grid.tiles]))
    team = Team(warps, thread, let("warp", warp), let("lane", thread % WARP))
    _Cooperative(plan, team).block(plan.program.body)


class _Cooperative(Consumer):
    def statement(self, node: Node) -> None:
        for ring in self.plan.schedule.rings:
            group = ring.groups[0]
            if ring.loop is node and ring.stages > 1:
                self._pipelined(node, ring)
                return
            if ring.loop and ring.stages > 1:
                continue
            if node in group.nodes:
                self._copy_now(node, ring, is_first=node is group.nodes[0])
            if (node in group.nodes) if ring.loop else (node is group.first_use):
                T.ptx.cp.async_.wait_all()
                self.publish()
            elif not ring.loop and node in group.awaiting and node.may_escape:
                T.ptx.cp.async_.wait_all()  # Or the copy could land on what comes there next.
        self.lower(node)

    def _copy(self, load: Load, tile: SwizzledTile) -> None:
        # Attention has no registers to spare.
        batch = 4 if self.plan.program.reduces else 16
        window = staged_window(load)
        copy_to_shared(window, tile, self.team, self.plan.facts, is_unrolled=True, batch=batch)

    def _copy_now(self, node: Node, ring: Ring, *, is_first: bool) -> None:
        load, tiles = node.operation, self.plan.stage_tiles(ring, ring.groups[0], 0)
        assert isinstance(load, Load)
        is_contended = self.plan.facts.is_contended(load)
        if is_first or is_contended:
            self.claim_shared_memory()
        self._copy(load, tiles[load.target])
        if is_contended:
            T.ptx.cp.async_.wait_all()
            self.team.sync()
        self.staged |= tiles

    def _pipelined(self, loop: Node, ring: Ring) -> None:
        header, builder, group = loop.statement, current(), ring.groups[0]
        assert isinstance(header, For)
        start, stride = let("start", Value(header.start)), let("stride", Value(header.step))
        steps = let("steps", loop.count_turns())

        def fetch(step: Value, stage: Index) -> None:
            tiles = self.plan.stage_tiles(ring, group, let("stage", stage))

            def emit(nodes: list[Node]) -> None:
                for node in (node for node in nodes if node in ring.fetching):
                    builder.span = node.statement.span
                    if isinstance(load := node.operation, Load):
                        self._copy(load, tiles[load.target])
                    else:
                        node.emit(emit)

            index = T.cast(start + T.cast(step, start.dtype) * stride, start.dtype)
            later = builder.let(header.var.name, index.expr)
            with builder.nested("branch") as frame:
                emit(loop.blocks[0])
            builder.frame.statements += clone.fragment(frame.body, {header.var: later})[0]

        self.claim_shared_memory()
        copies, step = CopyRing(ring.stages, ring.stages - 1, steps, fetch), T.local_scalar("int32")
        assign(step, 0)
        copies.start()

        def turn(nodes: list[Node]) -> None:
            copies.wait()
            self.publish()
            copies.refill(step)
            self.staged |= self.plan.stage_tiles(ring, group, let("stage", copies.stage))
            copies.advance()
            assign(step, step + 1)
            self.block(nodes)

        loop.emit(turn)
