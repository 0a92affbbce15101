"""When the loads that go to shared memory are copied, and where everything lies there."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeAlias

from ferrule.errors import KernelError
from ferrule.ir import build
from ferrule.ir.nodes import Allocate, Effect
from ferrule.ir.target import Target
from ferrule.lang.builtins.launch import current_kernel
from ferrule.lang.core.values import Index
from ferrule.tile.gpu import tma
from ferrule.tile.gpu.layouts import Digit, Layout
from ferrule.tile.gpu.placement import Placement
from ferrule.tile.gpu.promotion import Promotion
from ferrule.tile.gpu.shared import SharedTile, SwizzledTile
from ferrule.tile.gpu.stages import is_row, next_operation, staged_bytes, staged_window
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.formulas import Variable
from ferrule.tile.program.operations import Definition, Load, Operation, Product, Reduce, Store
from ferrule.tile.program.tree import Node, Program

# Code for sm_80 also runs on sm_86 and sm_89, and those have the least.
_SHARED_BYTES, _HOPPER_SHARED_BYTES = 99 * 1024, 227 * 1024
_USUAL_STAGES, _USUAL_TMA_STAGES = 4, 8
_Span: TypeAlias = tuple[int, int]  # The first and the last of some statements, in program order.


@dataclass(eq=False)
class Group:
    """Loads of one block that are first needed by the same statement there, and arrive as one."""

    nodes: list[Node]
    first_use: Node
    last_use: Node

    @property
    def loads(self) -> list[Load]:
        return [node.operation for node in self.nodes if isinstance(node.operation, Load)]

    @property
    def sizes(self) -> list[tuple[int, bool]]:
        return [(staged_bytes(x), is_row(x)) for x in self.loads]

    @property
    def is_unbroken(self) -> bool:
        return all(next_operation(a) is b for a, b in pairwise(self.nodes))

    @property
    def span(self) -> _Span:
        return self.nodes[0].start, self.last_use.end

    @property
    def awaiting(self) -> list[Node]:
        """The statements between the first load and the first use."""
        block = self.first_use.siblings
        return block[block.index(self.nodes[0]) + 1 : block.index(self.first_use)]


@dataclass(eq=False)
class Ring:
    """Groups that take turns in the same stages."""

    groups: list[Group]
    is_deep: bool
    stages: int = 1
    # For `cp.async`: the loop that it runs ahead of, and the statements that find a turn's loads.
    loop: Node | None = None
    fetching: set[Node] = field(default_factory=set)

    @property
    def _matrix_bytes(self) -> int:
        return sum(size for size, is_a_row in self.groups[0].sizes if not is_a_row)

    def takes(self, group: Group) -> bool:
        """One that is like its own, or only some rows, which then lie where matrices do."""
        sizes, are_rows = zip(*group.sizes, strict=True)
        fits = all(are_rows) and sum(sizes) <= self._matrix_bytes
        is_free = not any(_overlap(group.span, x.span) for x in self.groups)
        return is_free and (fits or group.sizes == self.groups[0].sizes)

    def offset(self, group: Group, load: Load, stage: Index) -> Index:
        """Rows come after all the stages' matrices, which must start at multiples of 1024."""
        alike = [x for x in group.loads if is_row(x) == is_row(load)]
        sizes = list(map(staged_bytes, alike))
        before = sum(sizes[: alike.index(load)])
        if is_row(load) and group.sizes == self.groups[0].sizes:
            return stage * sum(sizes) + (self.stages * self._matrix_bytes + before)
        return stage * self._matrix_bytes + before

    @property
    def bytes(self) -> int:
        ends = (
            self.offset(group, x, self.stages - 1)
            + math.prod(staged_window(x).shape) * x.target.dtype.bytes
            for group in self.groups
            for x in group.loads
        )
        return int(max(ends))


def warp_digits(layout: Layout, reduce: Reduce) -> list[Digit]:
    """Those along which a reduction has to cross warps."""
    reduced = (axis for axis, kept in zip(layout, reduce.target.shape, strict=True) if kept == 1)
    return [digit for axis in reduced for digit in axis if digit.kind == "warp"]


class Schedule:
    def __init__(
        self,
        program: Program,
        facts: Facts,
        placement: Placement,
        promotions: Mapping[Operation, Promotion],
        target: Target,
        warps: int,
        stages: int | None,
    ) -> None:
        self._program, self._facts, self._placement, self._warps = program, facts, placement, warps
        self._promotions = promotions
        self.offsets: dict[Hashable, int] = {}
        self.bytes = 0
        groups, is_hopper = self._groups(placement.staged), target.arch == "sm_90a"
        limit = (_HOPPER_SHARED_BYTES if is_hopper else _SHARED_BYTES) - self._static_bytes()
        producer = self._producer(groups) if is_hopper else None
        # A producer's rings last for the whole kernel. Without one, they can share memory.
        for choice in (producer, None) if producer else (None,):
            # The statements that a warpgroup of its own runs to fill the rings, if there is one.
            self.producer = choice
            self.rings = self._shared_rings(groups) if choice else self._loop_rings(groups)
            self.piece_bytes = {x: size for x in self._stores() if (size := self._piece_bytes(x))}
            self.pieces = min(2, self._most_pieces())  # That a warp can have on their way out.
            if self._fit(stages or (_USUAL_TMA_STAGES if choice else _USUAL_STAGES), limit):
                return
        first = next((x.groups[0].nodes[0] for x in self.rings), program.nodes[0])
        raise KernelError(
            first.statement.span,
            f"these tiles need {self.bytes} bytes of shared memory even with one stage, "
            f"but {target.arch} leaves them {limit}",
            "use smaller tiles, or a smaller depth for `@`",
        )

    def _groups(self, staged: set[Variable]) -> list[Group]:
        groups: dict[Node, Group] = {}
        for node, load in self._program.steps:
            if isinstance(load, Load) and load.target in staged:
                # Registers are filled at the load itself.
                uses = [node] * bool(self._placement.loaded[load.target])
                uses += (
                    user.beside(node)
                    for user, _ in self._program.steps
                    if self.reads_stage(user, load.target)
                )
                group = groups.setdefault(uses[0], Group([], uses[0], uses[-1]))
                group.nodes.append(node)
                group.last_use = max(group.last_use, uses[-1], key=lambda use: use.start)
        return list(groups.values())

    def reads_stage(self, node: Node, variable: Variable) -> bool:
        product = node.operation
        if product and product in self._promotions:  # Its addition makes the later pieces.
            product = self._promotions[product].product
        return isinstance(product, Product) and any(
            x.variable is variable and self._placement.reads_in_place(product, x)
            for x in (product.a, product.b)
        )

    def _can_run_ahead(self, group: Group) -> bool:
        first, last = group.span
        is_left = any(x.may_escape for x in group.last_use.siblings if first <= x.start <= last)
        return not is_left and not self._is_contended(group)

    def _is_contended(self, group: Group) -> bool:
        return any(map(self._facts.is_contended, group.loads))

    def _producer(self, groups: list[Group]) -> set[Node] | None:
        kernel = current_kernel("tile.blocks")
        effects = (x.statement for x in self._program.nodes if isinstance(x.statement, Effect))
        # Thread-level code that counts on the whole CTA leaves no room for more warps.
        counts_threads = bool(kernel.block or kernel.totals) or any(
            x.op.sync == "block_barrier" or x.op.name.startswith("bar") for x in effects
        )
        if not groups or counts_threads or self._warps % 4 or self._warps > 16:
            return None
        if not all(map(self._can_run_ahead, groups)):
            return None
        return self._facts.slice([node for group in groups for node in group.nodes])

    def _shared_rings(self, groups: list[Group]) -> list[Ring]:
        rings: list[Ring] = []
        for group in sorted(
            _with_rows_joined(groups), key=lambda x: (not x.nodes[0].is_in_loop, x.span)
        ):
            for ring in rings:
                if ring.takes(group):
                    ring.groups.append(group)
                    break
            else:
                rings.append(Ring([group], group.nodes[0].is_in_loop))
        return rings

    def _loop_rings(self, groups: list[Group]) -> list[Ring]:
        """One for each innermost `for` whose loads follow from its index; one for each other."""
        rings, left = list[Ring](), list(groups)
        for loop in (x for x in reversed(self._program.nodes) if x.is_counted):
            own = [x for x in left if x.nodes[0].parent is loop and not self._is_contended(x)]
            nodes = sorted((node for x in own for node in x.nodes), key=lambda node: node.start)
            is_outer = any(ring.loop and ring.loop in loop for ring in rings)
            if own and not is_outer and (fetching := self._facts.slice(nodes, loop)):
                whole = Group(nodes, loop.blocks[0][0], loop.blocks[0][-1])
                rings.append(Ring([whole], True, loop=loop, fetching=fetching))
                left = [x for x in left if x not in own]
        return rings + [Ring([group], False) for group in left]

    def _stores(self) -> Iterator[Store]:
        for node, store in self._program.steps if self.producer else ():
            # A store in a loop may meet its own earlier turns, which TMA would not keep in order.
            if isinstance(store, Store) and not store.adds and not node.is_in_loop:
                yield store

    def _piece_bytes(self, store: Store) -> int:
        """Of the pieces in which TMA writes out the result of a product. 0 if it does not."""
        dtype, placement = store.window.buffer.dtype, self._placement
        if store.shape not in (x.shape for x in placement.products) or dtype.is_bool:
            return 0
        grid = placement.grid(store.shape)
        suits = placement.layouts[store] == grid.sums and grid.down * grid.across == self._warps
        is_mappable = tma.host_form(store.window, self._facts) is not None
        if not suits or not is_mappable or self._facts.is_contended(store):
            return 0
        return 16 * tma.piece_columns(grid, dtype.bytes) * dtype.bytes

    def _most_pieces(self) -> int:
        totals = (
            math.prod(x.shape) * x.window.buffer.dtype.bytes // (size * self._warps)
            for x, size in self.piece_bytes.items()
        )
        return max(totals, default=0)

    def _static_bytes(self) -> int:
        arrays = (x.statement for x in self._program.nodes if isinstance(x.statement, Allocate))
        sizes = (
            (build.known_int(x.count) or 0) * pointer.pointee.bytes + x.align
            for x in arrays
            if (pointer := build.pointer_of(x.var)).scope == "shared"
        )
        return -(-sum(sizes) // 1024) * 1024

    def _fit(self, stages: int, limit: int) -> bool:
        """The loops' rings get as deep as they can. Then the stores get room, then the rest."""

        def fits() -> bool:
            self._lay_out()
            return self.bytes <= limit

        for depth in range(stages, 0, -1):
            for ring in self.rings:
                ring.stages = depth if ring.is_deep else 1
            if fits():
                break
        else:
            self.piece_bytes, self.pieces = {}, 0
            if not fits():
                return False
        while self.pieces < self._most_pieces():
            self.pieces += 1
            if not fits():
                self.pieces -= 1
                break
        for ring in self.rings:
            if self.producer and not ring.is_deep:
                ring.stages = 2
                ring.stages = 1 + fits()
        return fits()

    def _factor_bytes(self, product: Operation) -> int:
        """For a right factor that is in registers."""
        if not isinstance(product, Product) or self._placement.reads_in_place(product, product.b):
            return 0
        return SwizzledTile.bytes_for(product.b.variable.shape, product.b.variable.dtype)

    def _exchange_bytes(self, operation: Operation) -> int:
        """For the variables that it reads or writes in another layout than they are kept in."""
        placement = self._placement
        if operation not in placement.layouts:
            return 0
        used = list(placement.needs(operation))
        if isinstance(operation, Definition):
            used.append((operation.target, placement.result_layout(operation)))
        moved = (x for x, layout in used if layout and placement.homes.get(x, layout) != layout)
        return max((SharedTile.bytes_for(x.shape, x.dtype) for x in moved), default=0)

    def _partials_bytes(self, reduce: Operation) -> int:
        """For each warp's result, in a reduction that crosses warps."""
        if not isinstance(reduce, Reduce):
            return 0
        ways = math.prod(x.extent for x in warp_digits(self._placement.layouts[reduce], reduce))
        return ways * math.prod(reduce.target.shape) * reduce.target.dtype.bytes if ways > 1 else 0

    def _regions(self) -> Iterator[tuple[Hashable, int, int, _Span]]:
        """Each use of shared memory: its owner, bytes and alignment, and when it is needed."""
        always = 0, len(self._program.nodes)
        for ring in self.rings:
            span = (ring.loop.start, ring.loop.end) if ring.loop else ring.groups[0].span
            yield ring, ring.bytes, 1024, always if self.producer else span
        if self.piece_bytes:
            yield "pieces", self._warps * self.pieces * max(self.piece_bytes.values()), 1024, always
        for node in filter(self._facts.shared_result, self._program.nodes):
            yield (node, "result"), 8, 8, always
        for node, operation in self._program.steps:
            now = node.start, node.end
            if size := self._factor_bytes(operation):
                yield (operation, "factor"), size, 1024, now
            if size := self._exchange_bytes(operation):
                yield (operation, "exchange"), size, 16, now
            if size := self._partials_bytes(operation):
                yield (operation, "partials"), size, 16, always
        for ring in self.rings if self.producer else ():
            yield (ring, "barriers"), 16 * ring.stages, 8, always

    def _lay_out(self) -> None:
        """First fit. Regions that are never needed together share memory."""
        placed: list[tuple[int, int, _Span]] = []
        for owner, size, align, span in sorted(self._regions(), key=lambda x: -x[2]):
            start = 0
            for first, end, _ in sorted(x for x in placed if _overlap(x[2], span)):
                if start + size > first:
                    start = max(start, -(-end // align) * align)
            placed.append((start, start + size, span))
            self.offsets[owner] = start
        self.bytes = max((end for _, end, _ in placed), default=0)


def _with_rows_joined(groups: list[Group]) -> list[Group]:
    """A row arrives with the load after it, which saves a barrier of its own."""
    joined: list[Group] = []
    for group in sorted(groups, key=lambda x: -x.nodes[0].start):
        follower = next_operation(group.nodes[0]) if is_row(group.loads[0]) else None
        if host := next((x for x in joined if follower is x.nodes[0] and x.is_unbroken), None):
            host.nodes[:0], host.first_use = group.nodes, group.first_use
        else:
            joined.append(replace(group, nodes=list(group.nodes)))
    return joined[::-1]


def _overlap(first: _Span, second: _Span) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]
