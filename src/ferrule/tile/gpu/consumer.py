"""Lowers each operation of a tile program for the warps that compute."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

from ferrule import lang as T
from ferrule.ir.nodes import Assign
from ferrule.ir.target import Target
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.cpu import COMBINE
from ferrule.tile.emit import let, unrolled, when
from ferrule.tile.gpu import copies, products
from ferrule.tile.gpu.in_flight import InFlight
from ferrule.tile.gpu.layouts import Axis, Layout, Team, project, register_counts
from ferrule.tile.gpu.placement import Placement
from ferrule.tile.gpu.products import Multiplication, SharedFactor
from ferrule.tile.gpu.promotion import Promotion
from ferrule.tile.gpu.registers import Elements, Registers, gather_run
from ferrule.tile.gpu.schedule import Group, Ring, Schedule, warp_digits
from ferrule.tile.gpu.shared import SharedTile, SwizzledTile
from ferrule.tile.gpu.stages import staged_tile
from ferrule.tile.program import formulas
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.formulas import Formula, Position, Read, Shape, Variable
from ferrule.tile.program.operations import (
    Compute,
    Definition,
    Extract,
    Load,
    Operation,
    Product,
    Reduce,
    Store,
)
from ferrule.tile.program.tree import Node, Program
from ferrule.tile.program.windows import at_position

_FULL_WARP = 0xFFFFFFFF
_Operands: TypeAlias = dict[tuple[Variable, Layout | None], Registers]


@dataclass(frozen=True)
class Plan:
    """All that is decided before any code is written."""

    program: Program
    facts: Facts
    placement: Placement
    promotions: dict[Operation, Promotion]
    schedule: Schedule
    target: Target
    memory: T.Buffer  # The CTA's shared memory, as bytes.

    def stage_tiles(self, ring: Ring, group: Group, stage: Index) -> dict[Variable, SwizzledTile]:
        start = self.schedule.offsets[ring]
        return {
            x.target: staged_tile(x, self.memory, start + ring.offset(group, x, stage))
            for x in group.loads
        }


class Consumer(ABC):
    """A subclass brings the staged loads into shared memory, around the statements using them."""

    def __init__(self, plan: Plan, team: Team) -> None:
        self.plan, self.team, self.in_flight = plan, team, InFlight()
        self.staged: dict[Variable, SwizzledTile] = {}
        # What a subclass does while a promoted product's piece of some number runs.
        self.meanwhile: dict[Product, Callable[[int], None]] = {}
        self._placement, self._target = plan.placement, plan.target
        self._registers: dict[tuple[Variable, Layout], Registers] = {}
        self._pieces: dict[Product, Multiplication] = {}

    @abstractmethod
    def statement(self, node: Node) -> None:
        """Calls `lower`."""

    def block(self, nodes: list[Node]) -> None:
        with self.in_flight.set_aside():
            self.statements(nodes)

    def statements(self, nodes: list[Node]) -> None:
        for node in nodes:
            current().span = node.statement.span
            inner = node.operations()
            waits_inside = any(
                isinstance(x, Product) or self._writes_shared_memory(x) for x in inner
            )
            if node.may_escape or (waits_inside and not node.operation):
                self.in_flight.finish_all()
            self.in_flight.finish_for(inner)
            self.statement(node)

    def _writes_shared_memory(self, operation: Operation) -> bool:
        is_staged = isinstance(operation, Load) and operation.target in self._placement.staged
        return is_staged or (operation, "exchange") in self.plan.schedule.offsets

    def claim_shared_memory(self) -> None:
        """Before writing to a region that others may still be reading, as this or as another."""
        self.in_flight.finish_all()
        self.team.sync()

    def publish(self) -> None:
        """Show the other threads and the tensor cores what this one has put in shared memory."""
        if self._placement.uses_wgmma:
            T.ptx["fence.proxy.async.shared::cta"]()
        self.team.sync()

    def lower(self, node: Node) -> None:
        operation, builder = node.operation, current()
        if operation is None:
            if self.plan.facts.is_done_once(node):
                self._do_once(node)
            else:
                node.emit(self.block)
            return
        if isinstance(operation, Load) and operation not in self._placement.layouts:
            self._load_each_layout(operation)
            return
        if promotion := self.plan.promotions.get(operation):
            (self._start_pieces if operation is promotion.product else self._add_pieces)(promotion)
            return
        layout, operands = self._placement.layouts[operation], self._operands(operation)
        element = partial(self._element, layout, operands)
        if isinstance(operation, Store):
            self._store(node, operation, element)
        elif isinstance(operation, Extract):
            value = element(operation.value, [0] * len(layout))
            builder.emit(Assign(operation.scalar, value.expr, builder.span))
        elif isinstance(operation, Definition):
            home, result = self._result_registers(operation)
            if isinstance(operation, Reduce):
                self._reduce(node, operation, result, partial(element, operation.value))
            elif isinstance(operation, Compute):
                result.fill(partial(element, operation.value), self._target)
            elif isinstance(operation, Load):
                self._load(operation, result, element)
            elif isinstance(operation, Product):
                self._multiply(operation, result, operands, element)
            if result is not home:
                self._exchange(operation, result, home)

    def _operands(self, operation: Operation, but: Variable | None = None) -> _Operands:
        return {
            (variable, wanted): self._in_layout(operation, variable, wanted)
            for variable, wanted in self._placement.needs(operation)
            if variable is not but
        }

    def _element(
        self,
        layout: Layout,
        operands: Mapping[tuple[Variable, Layout | None], Elements],
        formula: Formula,
        index: Sequence[Index],
    ) -> Value:
        def leaf(part: Read | Position) -> Value:
            if isinstance(part, Position):
                return self.team.position(layout[part.axis], index[part.axis])
            registers = operands[part.variable, project(layout, part.axes)]
            return registers([0 if axis is None else index[axis] for axis in part.axes])

        return formulas.evaluate(formula, leaf)

    def _do_once(self, node: Node) -> None:
        facts, builder = self.plan.facts, current()
        needs_barriers, result = facts.needs_barriers(node), facts.shared_result(node)
        if result:
            slot = self._scratch((node, "result"), (1,), str(result.type))
        self._sync_if(needs_barriers)
        with when(self.team.thread == 0):
            node.emit(self.block)
            if result:
                slot[0] = Value(result)
        self._sync_if(needs_barriers)
        if result:
            builder.emit(Assign(result, slot[0].expr, builder.span))

    def _scratch(self, owner: Hashable, shape: Shape, dtype: str) -> T.Buffer:
        offset = self.plan.schedule.offsets[owner]
        return T.decl_buffer(shape, dtype, self.plan.memory.data, byte_offset=offset)

    def _result_registers(self, operation: Definition) -> tuple[Registers, Registers]:
        """Where the target is kept, and where the operation can put it."""
        target, layout = operation.target, self._placement.result_layout(operation)
        key = target, self._placement.homes[target]
        if key not in self._registers:
            self._registers[key] = Registers(target.name, target.dtype, key[1])
        home = self._registers[key]
        return home, home if layout == home.layout else Registers(target.name, target.dtype, layout)

    def _in_layout(self, user: Operation, variable: Variable, layout: Layout | None) -> Registers:
        if layout is None or (variable, layout) in self._registers:
            return self._registers[variable, layout or self._placement.any_layout(variable)]
        moved = Registers(variable.name, variable.dtype, layout)
        self._exchange(user, self._registers[variable, self._placement.homes[variable]], moved)
        return moved

    def _exchange(self, user: Operation, source: Registers, result: Registers) -> None:
        shape = tuple(math.prod(digit.extent for digit in axis) for axis in source.layout)
        offset = self.plan.schedule.offsets[user, "exchange"]
        scratch = SharedTile(self.plan.memory, offset, shape, source.dtype)
        self.claim_shared_memory()
        scratch.write(self.team, source.layout, source, self._target)
        self.team.sync()
        scratch.read(self.team, result)

    def _load_each_layout(self, load: Load) -> None:
        def row_index(layout: Layout, formula: Formula, index: Sequence[Index]) -> Value:
            return at_position(formula, self.team.positions(layout, index))

        for layout in self._placement.loaded[load.target]:
            registers = Registers(load.target.name, load.target.dtype, layout)
            self._registers[load.target, layout] = registers
            if load.target in self._placement.staged:
                self.staged[load.target].read(self.team, registers)
            else:
                self._load(load, registers, partial(row_index, layout))

    def _load(self, load: Load, registers: Registers, element: copies.Evaluator) -> None:
        facts = self.plan.facts
        self._sync_if(facts.is_contended(load))
        copies.load_registers(load, registers, self.team, facts, element, self._target)
        self._sync_if(facts.is_contended(load))

    def _sync_if(self, condition: bool) -> None:
        if condition:
            self.team.sync()

    def _store(self, node: Node, store: Store, element: copies.Evaluator) -> None:
        facts, layout = self.plan.facts, self._placement.layouts[store]
        is_contended = facts.is_contended(store)
        is_repeated = node.is_in_loop and not store.adds
        self._sync_if(is_contended or is_repeated or self._may_overtake_load(node, store))
        if not self.store_by_tma(store, partial(element, store.value)):
            copies.store_registers(store, layout, self.team, facts, element, self._target)
        self._sync_if(is_contended)

    def _may_overtake_load(self, node: Node, store: Store) -> bool:
        """Whether, in a call that works in place, it may overwrite what another thread reads."""
        placement, layout = self._placement, self._placement.layouts[store]
        holders = math.prod(x.extent for axis in layout for x in axis if x.kind != "register")
        for earlier, load in self.plan.program.steps:
            if not isinstance(load, Load) or earlier.start > node.start:
                continue
            is_alike = load.target.dtype == store.window.buffer.dtype
            is_alike &= math.prod(load.shape) == math.prod(store.shape)
            if not is_alike or load.target in placement.staged:
                continue
            layouts = placement.loaded[load.target] or [placement.layouts[load]]
            is_same_place = load.window.corner == store.window.corner
            if layouts != [layout] or holders < self.team.size or not is_same_place:
                return True
        return False

    def store_by_tma(self, store: Store, elements: Elements) -> bool:
        return False

    def _reduce(self, node: Node, operation: Reduce, result: Registers, elements: Elements) -> None:
        self._reduce_within_warps(operation, result, elements)
        if digits := warp_digits(self._placement.layouts[operation], operation):
            # The threads may still be reading the partial results of the last time round.
            self._sync_if(node.is_in_loop or self.plan.schedule.producer is not None)
            self._reduce_across_warps(operation, result, tuple(digits))

    def _reduce_within_warps(
        self, operation: Reduce, result: Registers, elements: Elements
    ) -> None:
        layout, combine = self._placement.layouts[operation], COMBINE[operation.kind]
        is_reduced = [kept == 1 for kept in operation.target.shape]
        counts = [
            n if gone else 1 for n, gone in zip(register_counts(layout), is_reduced, strict=True)
        ]
        # Several chains, so that an instruction need not wait for the one before.
        chains = math.gcd(math.prod(counts), max(4 // math.prod(result.counts), 1))
        with unrolled(result.counts) as kept:
            partials = T.alloc_local((chains,), str(result.dtype))

            def term(number: Index) -> Value:
                places = (number // math.prod(counts[i + 1 :]) % n for i, n in enumerate(counts))
                return elements([a + b for a, b in zip(kept, places, strict=True)])

            with unrolled([chains]) as (chain,):
                partials[chain] = term(chain)
            if (rounds := math.prod(counts) // chains - 1) > 0:
                with unrolled([rounds, chains]) as (turn, chain):
                    partials[chain] = combine(partials[chain], term((turn + 1) * chains + chain))
            total = let("total", reduce(combine, partials))
            for axis, gone in zip(layout, is_reduced, strict=True):
                for digit in (x for x in axis if gone and x.kind == "lane"):
                    for bit in range(digit.extent.bit_length() - 1):
                        other = T.tvm_warp_shuffle_xor(_FULL_WARP, total, digit.stride << bit)
                        total = let("total", combine(total, other))
            result.words[tuple(kept)] = total

    def _reduce_across_warps(self, operation: Reduce, result: Registers, digits: Axis) -> None:
        team, combine = self.team, COMBINE[operation.kind]
        ways = math.prod(digit.extent for digit in digits)
        shape = (*operation.target.shape, ways)
        scratch = self._scratch((operation, "partials"), shape, str(result.dtype))
        with when(team.is_owner((*result.layout, digits))), unrolled(result.counts) as kept:
            place = (*team.positions(result.layout, kept), team.position(digits, 0))
            scratch[place] = result(kept)
        team.sync()
        with unrolled(result.counts) as kept:
            place = tuple(let("at", x) for x in team.positions(result.layout, kept))
            result.words[tuple(kept)] = reduce(combine, (scratch[(*place, i)] for i in range(ways)))

    def _multiplication(
        self, product: Product, sums: Registers, operands: _Operands
    ) -> Multiplication:
        placement, a, b = self._placement, product.a, product.b
        left: SharedFactor | Registers
        if placement.reads_in_place(product, a):
            left = SharedFactor(self.staged[a.variable], placement.has_depth_last(product, a))
        else:
            layout = placement.left_layout(product)
            left = operands[a.variable, project(layout, a.axes)]
            if left.layout != layout:  # It is transposed, so its words are packed the other way.
                turned, left = left, Registers(a.variable.name, left.dtype, layout)
                left.fill(lambda index: turned(index[::-1]), self._target)
        if placement.reads_in_place(product, b):
            tile = self.staged[b.variable]
        else:
            tile = self._share_factor(product, operands[b.variable, None])
        right = SharedFactor(tile, placement.has_depth_last(product, b))
        grid = placement.grid(product.shape)
        return Multiplication(sums, left, right, product.depth, grid, self.team)

    def _multiply(
        self, product: Product, sums: Registers, operands: _Operands, element: copies.Evaluator
    ) -> None:
        work = self._multiplication(product, sums, operands)
        if product.addend and not product.accumulates:
            sums.fill(partial(element, product.addend), self._target)
        elif not product.addend:
            sums.fill(lambda _: T.cast(0, str(sums.dtype)), self._target)
        if self._placement.uses_wgmma:
            products.multiply_with_wgmma(work, accumulates=product.addend is not None)
            self.in_flight.add(product, sums)
        else:
            products.multiply_with_mma(work, self._target)

    def _start_pieces(self, promotion: Promotion) -> None:
        product = promotion.product
        piece = Registers("piece", product.target.dtype, promotion.piece.sums)
        piece.fill(lambda _: T.cast(0, str(piece.dtype)), self._target)
        self._pieces[product] = work = self._multiplication(product, piece, self._operands(product))
        self._start_piece(promotion, work, 0)

    def _start_piece(self, promotion: Promotion, work: Multiplication, number: int) -> None:
        products.multiply_with_wgmma(work, accumulates=False)
        self.in_flight.add(promotion.product, work.sums)
        if action := self.meanwhile.get(promotion.product):
            action(number)

    def _add_pieces(self, promotion: Promotion) -> None:
        """While one warpgroup adds a piece to its sums, the tensor cores work for another."""
        product, addition = promotion.product, promotion.addition
        work, layout = self._pieces[product], self._placement.layouts[product]
        sums, piece = self._result_registers(addition)[0], work.sums
        operands = self._operands(addition, but=product.target)

        def from_piece(at: Sequence[Index]) -> Value:
            return piece([index % count for index, count in zip(at, piece.counts, strict=True)])

        known: dict[tuple[Variable, Layout | None], Elements] = dict(operands)
        known[product.target, layout] = from_piece
        added = partial(self._element, layout, known, addition.value)
        for number, (row, column) in enumerate(promotion.corners):
            if number:
                later = replace(work, first_band=row // 2, first_column=column * 4)
                self._start_piece(promotion, later, number)
                self.in_flight.finish_all()
            with unrolled(piece.counts, sums.packing) as (i, j):
                at = [row + i, column + j]
                sums.set_run(at, gather_run(added, at, sums.packing, self._target))

    def _share_factor(self, product: Product, source: Registers) -> SwizzledTile:
        """B is always read from shared memory."""
        shape, is_turned = self._placement.copied_shape(product)
        offset = self.plan.schedule.offsets[product, "factor"]
        tile = SwizzledTile(self.plan.memory, offset, shape, source.dtype)
        self.claim_shared_memory()
        if is_turned:
            tile.write(self.team, source.layout[::-1], lambda x: source(x[::-1]), self._target)
        else:
            tile.write(self.team, source.layout, source, self._target)
        self.publish()
        return tile
