"""Hopper's way: a CTA stays on its multiprocessor, and a warpgroup of its own runs ahead with TMA.

That producer runs only the statements which the loads depend on. It is into the next tile while
the other warps still store the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ferrule import lang as T
from ferrule.ir import clone
from ferrule.ir.nodes import For, Jump
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import assign, every, let, loop, on_host, otherwise, when
from ferrule.tile.gpu import tma
from ferrule.tile.gpu.consumer import Consumer, Plan
from ferrule.tile.gpu.copies import copy_to_shared
from ferrule.tile.gpu.layouts import WARP, Team
from ferrule.tile.gpu.promotion import Promotion
from ferrule.tile.gpu.registers import Elements
from ferrule.tile.gpu.schedule import Group, Ring
from ferrule.tile.gpu.shared import SwizzledTile
from ferrule.tile.gpu.stages import is_row, staged_tile, staged_window
from ferrule.tile.grid import Grid
from ferrule.tile.program.facts import decides_control
from ferrule.tile.program.operations import Load, Product, Store
from ferrule.tile.program.tree import Node
from ferrule.tile.rings import TmaRing

_PRODUCER_WARPS = 4
_CONSUMERS_BARRIER, _PRODUCER_BARRIER = 1, 2
# By the number of consumer warps: the registers of a producer thread, and of a consumer thread.
_REGISTERS = {8: (56, 224), 12: (32, 160), 16: (32, 112)}
# And the words that a producer thread can have on their way, where rows are not aligned.
_BATCHES = {4: 32, 8: 4, 12: 2, 16: 2}


@dataclass(frozen=True)
class _Shared:
    """What both roles know."""

    plan: Plan
    batch: int  # Of `_BATCHES`.
    rings: dict[Ring, TmaRing]
    ring_of: dict[Group, Ring]
    maps: tma.TensorMaps
    mapped: dict[Load, tma.Mapped]
    # The loads that are the same for a pair of CTAs, and whether CTAs run in pairs.
    common: set[Load]
    is_paired: Value


def _common_loads(plan: Plan, grid: Grid) -> set[Load]:
    """The loads in loops that adjacent tiles share, if those also take the same turns."""
    producer, index = plan.schedule.producer or set(), list(grid.corner)[grid.fastest_axis]
    differing = plan.facts.dependents(lambda expr: expr is index) & producer
    can_end = any(isinstance(x.statement, Jump) and not x.jump_target for x in plan.program.nodes)
    # With work between the products, waiting for the other CTA costs more than sharing saves.
    works_between = plan.program.reduces or plan.promotions
    if can_end or works_between or any(map(decides_control, differing)):
        return set()
    return {
        load
        for node in producer - differing
        if isinstance(load := node.operation, Load)
        and node.is_in_loop
        and staged_window(load).shape[0] % 16 == 0
    }


def _each_tile(grid: Grid, cta: Value, ctas: Value, emit_body: Callable[[], None]) -> None:
    """A persistent CTA's loop over its tiles."""
    builder = current()
    with (
        builder.nested("branch") as frame,
        loop("turn", 0, T.ceildiv(grid.tiles, T.max(ctas, 1)), unroll=False) as turn,
    ):
        # To and fro, which evens out work that grows or shrinks from tile to tile.
        number = let("tile", turn * ctas + T.Select(turn % 2 == 0, cta, ctas - 1 - cta))
        with when(number < grid.tiles):
            grid.enter(number)
            emit_body()
    body, _ = clone.fragment(frame.body, {})  # Each role has its own variables.
    builder.frame.statements += body


def _initialized_rings(plan: Plan, readers: Value) -> dict[Ring, TmaRing]:
    rings = {}
    for ring in plan.schedule.rings:
        offset = plan.schedule.offsets[ring, "barriers"]
        barriers = T.decl_buffer((2, ring.stages), "uint64", plan.memory.data, byte_offset=offset)
        rings[ring] = TmaRing(barriers, ring.stages)
        rings[ring].initialize(readers)
    return rings


def launch_specialised(plan: Plan, grid: Grid, warps: int) -> None:
    maps = tma.TensorMaps(plan.facts)
    ring_of = {group: ring for ring in plan.schedule.rings for group in ring.groups}
    loads = [load for group in ring_of for load in group.loads]
    direct = [load for load in loads if tma.host_form(staged_window(load), plan.facts)]
    common = _common_loads(plan, grid) if len(direct) == len(loads) else set()
    mapped = {}
    for load in direct:
        rows = 1 if is_row(load) else tma.box_rows(load.shape[0], 1 + (load in common))
        mapped[load] = maps.of(
            staged_window(load), rows, staged_tile(load, plan.memory, 0).panel_columns
        )
    with on_host():
        by_tma = let("by_tma", every(*(x.is_usable for x in mapped.values())))
        is_even = grid.counts[grid.fastest_axis] % 2 == 0
        # A cluster takes longer to start, which a short kernel does not make up for.
        is_long = grid.tiles > 2 * T.multiprocessors()
        is_paired = let(
            "is_paired", every(bool(common), by_tma, is_even, is_long, T.multiprocessors() % 2 == 0)
        )
        ctas = let("ctas", T.min(grid.tiles, T.multiprocessors()))
        cluster = let("cluster", T.Select(is_paired, 2, 1))

    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    cta = let("cta", T.cta_id([ctas]))
    thread = let("thread", T.thread_id([WARP * (warps + _PRODUCER_WARPS)]))
    if common:
        T.cta_id_in_cluster([cluster])
    # Only through a shuffle does the compiler learn that a whole warp takes the same branch.
    warp = let("warp", T.tvm_warp_shuffle(0xFFFFFFFF, thread // WARP, 0))
    lane = let("lane", thread % WARP)
    rings = _initialized_rings(plan, warps * cluster)
    with when(every(by_tma, warp == warps)):
        for each in dict.fromkeys(x.map for x in mapped.values()):
            T.ptx.prefetch.tensormap(each)
    T.ptx.fence.mbarrier_init.release.cluster()
    with when(is_paired):
        T.cuda.cluster_sync()
    with otherwise():
        T.cuda.cta_sync()
    # All that came before overlaps the end of the previous kernel.
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()

    each_tile = partial(_each_tile, grid, cta, ctas)
    shared = _Shared(plan, _BATCHES[warps], rings, ring_of, maps, mapped, common, is_paired)
    registers = _REGISTERS.get(warps)
    with when(warp >= warps):
        if registers:
            T.ptx.setmaxnreg.dec.sync.aligned.u32(registers[0])
        team = Team(
            _PRODUCER_WARPS,
            let("thread", thread - WARP * warps),
            warp - warps,
            lane,
            _PRODUCER_BARRIER,
        )
        with when(by_tma):
            if len(direct) < len(loads):
                each_tile(_Producer(shared, team, cta % 2, uses_tma=True).run)
            else:
                with when(warp == warps), when(T.cuda.elect_sync()):
                    each_tile(_Producer(shared, None, cta % 2, uses_tma=True).run)
        with otherwise():
            if direct:
                each_tile(_Producer(shared, team, cta % 2, uses_tma=False).run)
    with otherwise():
        if registers:
            T.ptx.setmaxnreg.inc.sync.aligned.u32(registers[1])
        consumer = _Specialised(shared, Team(warps, thread, warp, lane, _CONSUMERS_BARRIER))
        each_tile(partial(consumer.block, plan.program.body))
        consumer.finish_stores()
    if common:
        with when(is_paired):  # Until here, the other CTA may arrive at this one's barriers.
            T.cuda.cluster_sync()


class _Producer:
    """One thread if TMA moves every tile, and otherwise a team."""

    def __init__(self, shared: _Shared, team: Team | None, rank: Value, *, uses_tma: bool) -> None:
        self._shared, self._team, self._rank = shared, team, rank
        self._mapped = shared.mapped if uses_tma else {}

    def run(self) -> None:
        self._block(self._shared.plan.program.body)

    def _block(self, nodes: list[Node]) -> None:
        shared = self._shared
        for node in (node for node in nodes if node in (shared.plan.schedule.producer or ())):
            current().span = node.statement.span
            if not node.operation:
                node.emit(self._block)
            for group in (group for group in shared.ring_of if node is group.nodes[-1]):
                self._fill(group)

    def _fill(self, group: Group) -> None:
        shared, team = self._shared, self._team
        ring = shared.rings[shared.ring_of[group]]
        ring.acquire()
        stage = let("stage", ring.stage)
        tiles = shared.plan.stage_tiles(shared.ring_of[group], group, stage)
        direct = [load for load in group.loads if load in self._mapped]
        if team:
            for load in (load for load in group.loads if load not in direct):
                copy_to_shared(
                    staged_window(load),
                    tiles[load.target],
                    team,
                    shared.plan.facts,
                    is_unrolled=False,
                    batch=shared.batch,
                )
            T.ptx.cp.async_.wait_all()
            T.ptx["fence.proxy.async.shared::cta"]()
            team.sync()
        with when(team is None or team.thread == 0):
            copied = (tiles[load.target] for load in direct)
            ring.expect(stage, sum(math.prod(x.shape) * x.dtype.bytes for x in copied))
            for load in direct:
                copy = partial(
                    tma.load_boxes,
                    staged_window(load),
                    tiles[load.target],
                    self._mapped[load],
                    ring.barrier(stage),
                )
                with when(every(load in shared.common, shared.is_paired)):
                    if load in shared.common:
                        copy(self._rank)
                with otherwise():
                    copy(None)
        ring.advance()


class _Specialised(Consumer):
    def __init__(self, shared: _Shared, team: Team) -> None:
        super().__init__(shared.plan, team)
        self._shared = shared
        self._held: dict[Group, Value] = {}
        self._carried: set[Group] = set()
        self._promoted: set[Group] = set()

    def finish_stores(self) -> None:
        if self.plan.schedule.piece_bytes:
            T.ptx.cp.async_.bulk.wait_group.read(0, pred=self.team.lane == 0)

    def statement(self, node: Node) -> None:
        shared = self._shared
        rings = [(x, ring) for x, ring in shared.ring_of.items() if x not in self._promoted]
        for group, ring in rings:
            if node is min(group.nodes[-1], group.first_use, key=lambda x: x.start):
                # The producer is about to need a stage, so this must not keep them all from it.
                self.in_flight.limit(ring, min(ring.stages - 1, 1))
            if node is group.first_use:
                shared.rings[ring].wait()
                self._held[group] = stage = let("stage", shared.rings[ring].stage)
                self.staged |= self.plan.stage_tiles(ring, group, stage)
                shared.rings[ring].advance()
        if isinstance(node.statement, Jump) and not node.jump_target:
            self.finish_stores()
        if carried := self._can_carry(node):
            self._overlap_turns(node, carried)
        elif promoting := self._can_promote(node):
            self._promote_turns(node, *promoting)
        else:
            self.lower(node)
        for group, ring in rings:
            if node is group.last_use and group not in self._carried:
                release = partial(self._release, ring, self._held[group])
                self.in_flight.after([x.target for x in group.loads], ring, release)

    def _release(self, ring: Ring, stage: Index, condition: Value | bool = True) -> None:
        shared, lane = self._shared, self.team.lane
        T.cuda.warp_sync()
        if shared.common:
            with when(every(condition, lane <= shared.is_paired)):
                shared.rings[ring].release(stage, rank=lane)
        else:
            shared.rings[ring].release(stage, every(condition, lane == 0))

    def _can_carry(self, node: Node) -> list[Group]:
        """The groups of a loop that only adds products of staged tiles to sums, as in a GEMM."""
        if not isinstance(node.statement, For) or not self.plan.placement.uses_wgmma:
            return []
        body, placement, ring_of = node.blocks[0], self.plan.placement, self._shared.ring_of
        groups = [
            group for group in ring_of if group.first_use in node and group.first_use is not node
        ]
        rings = {ring_of[group] for group in groups}
        is_plain = all(
            (
                isinstance(x, Load)
                and x.target in placement.staged
                and not placement.loaded[x.target]
            )
            or (
                isinstance(x, Product)
                and x.accumulates
                and all(placement.reads_in_place(x, factor) for factor in (x.a, x.b))
            )
            for x in node.operations()
        )
        is_flat = not any(x.may_escape or (x.operations() and not x.operation) for x in body)
        products = sum(isinstance(x, Product) for x in node.operations())
        has_room = len(rings) == len(groups) and all(ring.stages > 1 for ring in rings)
        return groups if is_plain and is_flat and has_room and products < 8 else []

    def _overlap_turns(self, node: Node, groups: list[Group]) -> None:
        """Each turn starts its products before it waits for those of the turn before."""
        previous = {group: T.local_scalar("int32") for group in groups}
        for stage in previous.values():
            assign(stage, -1)
        self._carried.update(groups)
        running = []

        def release_previous() -> None:
            for group, stage in previous.items():
                self._release(self._shared.ring_of[group], stage, stage >= 0)

        def turn(nodes: list[Node]) -> None:
            self.statements(nodes)
            running.extend(self.in_flight.take())
            T.ptx.wgmma.wait_group.sync.aligned(len(running))
            release_previous()
            for group, stage in previous.items():
                assign(stage, self._held[group])

        node.emit(turn)
        T.ptx.wgmma.wait_group.sync.aligned(0)
        for sums in dict.fromkeys(running):
            sums.pin()
        release_previous()

    def _can_promote(self, node: Node) -> tuple[Group, Promotion] | None:
        """The stage and the product of a loop that has one of each, and promotes the product."""
        ring_of = self._shared.ring_of
        groups = [x for x in ring_of if x.first_use in node and x.first_use is not node]
        products = [x for x in node.operations() if isinstance(x, Product)]
        if not node.is_counted or len(groups) != 1 or len(products) != 1:
            return None
        (group,), promotion = groups, self.plan.promotions.get(products[0])
        if promotion is None or group.last_use.operation is not promotion.addition:
            return None
        has_room = ring_of[group].stages > 1
        return (group, promotion) if has_room and group.last_use.parent is node else None

    def _promote_turns(self, node: Node, group: Group, promotion: Promotion) -> None:
        """Between two pieces a warpgroup only adds. It sees to the stages while a piece runs."""
        ring = self._shared.ring_of[group]
        stages = self._shared.rings[ring]
        previous, left = T.local_scalar("int32"), T.local_scalar("int32")
        assign(previous, -1)
        assign(left, node.count_turns())

        def meanwhile(piece: int) -> None:
            if piece == 0:
                self._release(ring, previous, previous >= 0)
            if piece == len(promotion.corners) - 1:
                assign(previous, stages.stage)
                assign(left, left - 1)
                stages.advance()
                with when(left > 0):
                    stages.wait()

        def turn(nodes: list[Node]) -> None:
            self.staged |= self.plan.stage_tiles(ring, group, let("stage", stages.stage))
            is_whole = len(promotion.corners) == 1  # Then its start is followed by a wait.
            self.block(nodes if is_whole else self._product_first(nodes, promotion.product))

        self.meanwhile[promotion.product] = meanwhile
        self._promoted.add(group)
        with when(left > 0):
            stages.wait()
        node.emit(turn)
        self._release(ring, previous, previous >= 0)

    def _product_first(self, nodes: list[Node], product: Product) -> list[Node]:
        """Tensor cores keep shared memory busy, so scales are slow to read. They go after it."""
        program, staged = self.plan.program, self.plan.placement.staged
        (end,) = (i + 1 for i, node in enumerate(nodes) if node.operation is product)
        later = [
            node
            for node in nodes[:end]
            if isinstance(load := node.operation, Load)
            and load.target in staged
            and all(x.start > nodes[end - 1].start for x in program.readers[load.target])
        ]
        return [*(node for node in nodes[:end] if node not in later), *later, *nodes[end:]]

    def store_by_tma(self, store: Store, elements: Elements) -> bool:
        plan, dtype = self.plan, store.window.buffer.dtype
        schedule, grid = plan.schedule, plan.placement.grid
        if store not in schedule.piece_bytes:
            return False
        size, columns = (
            max(schedule.piece_bytes.values()),
            tma.piece_columns(grid(store.shape), dtype.bytes),
        )
        start = let(
            "pieces", schedule.offsets["pieces"] + self.team.warp * (schedule.pieces * size)
        )
        staging = [
            SwizzledTile(plan.memory, start + i * size, (16, columns), dtype)
            for i in range(schedule.pieces)
        ]
        mapped = self._shared.maps.of(store.window, 16, columns)
        tma.store_pieces(
            store.window, elements, grid(store.shape), self.team, staging, mapped, plan.target
        )
        return True
