"""Gives each operation a layout, and each variable the places where it is kept."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ferrule.errors import KernelError
from ferrule.ir.target import Target
from ferrule.tile.gpu import layouts
from ferrule.tile.gpu.layouts import Layout, WarpGrid, project, register_counts
from ferrule.tile.gpu.products import STEP_BYTES, wgmma_columns
from ferrule.tile.gpu.shared import CHUNK, can_swizzle
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Read, Shape, Variable, own_axes, whole
from ferrule.tile.program.operations import (
    Definition,
    Load,
    Operation,
    Product,
    Store,
)
from ferrule.tile.program.tree import Node, Program

_MOST_REGISTERS = 512


def is_transposed(factor: Read) -> bool:
    return factor.axes == (1, 0)


def check_products(program: Program, target: Target) -> None:
    """Refuse the products that tensor cores cannot do."""
    for node, product in program.steps:
        if not isinstance(product, Product):
            continue
        dtype, span = product.a.variable.dtype, node.statement.span
        if target.compute_capability < 80:
            raise KernelError(span, f"`@` needs sm_80 or later, but the target is {target.arch}")
        (rows, columns), step = product.shape, STEP_BYTES // dtype.bytes
        if rows % 16 or columns % 8 or product.depth % step:
            raise KernelError(
                span,
                f"tensor cores cannot multiply {rows} x {product.depth} by "
                f"{product.depth} x {columns}",
                f"for {dtype}, make the three extents multiples of 16, {step} and 8; "
                "loads fill with zeros and stores clip",
            )


class Placement:
    """Products fix the layout of their sums, which spreads to all that meets them.

    The rest is striped. Where two layouts meet, the data passes through shared memory.
    """

    def __init__(self, program: Program, target: Target, warps: int, staged: set[Variable]) -> None:
        """`staged` are the loads that go to shared memory."""
        self._program, self._warps, self.staged = program, warps, staged
        self.products = [x for _, x in program.steps if isinstance(x, Product)]
        # Attention's rows are best kept within a warp. A plain GEMM reads least with square warps.
        self._keeps_rows = program.reduces or any(
            not self.reads_in_place(x, x.a) for x in self.products
        )
        self.uses_wgmma = target.arch == "sm_90a" and warps % 4 == 0
        self.uses_wgmma = self.uses_wgmma and all(map(self._suits_wgmma, self.products))
        self.layouts: dict[Operation, Layout] = {}
        self.homes: dict[Variable, Layout] = {}
        # A load is repeated in each layout that needs it.
        self.loaded: defaultdict[Variable, list[Layout]] = defaultdict(list)
        self._assign()

    def _is_load(self, variable: Variable) -> bool:
        writer = self._program.only_writer(variable)
        return bool(writer and isinstance(writer.operation, Load) and not writer.operation.reads())

    def has_depth_last(self, product: Product, factor: Read) -> bool:
        """Whether a factor's rows in shared memory run along the depth."""
        if not self.reads_in_place(product, factor) and not self._keeps_order(factor):
            return True
        return is_transposed(factor) == (factor is product.b)

    def _keeps_order(self, factor: Read) -> bool:
        variable = factor.variable
        return variable.dtype.bits > 8 and can_swizzle(variable.shape, variable.dtype)

    def reads_in_place(self, product: Product, factor: Read) -> bool:
        """Whether tensor cores read a factor where its load has put it."""
        is_depth_last = is_transposed(factor) == (factor is product.b)
        return factor.variable in self.staged and (is_depth_last or factor.variable.dtype.bits > 8)

    def copied_shape(self, product: Product) -> tuple[Shape, bool]:
        """The shape of B's copy in shared memory, and whether that is B's variable transposed."""
        shape = product.b.variable.shape
        is_turned = not self._keeps_order(product.b) and not is_transposed(product.b)
        return (shape[::-1] if is_turned else shape), is_turned

    def _suits_wgmma(self, product: Product) -> bool:
        if product.shape[0] % 64 or product.a.variable.dtype.bits == 32:
            return False
        grid, b = self.grid(product.shape), product.b.variable
        period = 1 if self.has_depth_last(product, product.b) else math.gcd(b.shape[1], 64)
        is_whole = grid.down * grid.across == self._warps
        return is_whole and wgmma_columns(grid.warp_columns, b.dtype, period) > 0

    def grid(self, shape: Shape) -> WarpGrid:
        (rows, columns), warps = shape, self._warps

        def with_down(down: int) -> WarpGrid:
            return WarpGrid(rows, columns, down, math.gcd(columns // 8, warps // down))

        if self.uses_wgmma:
            return with_down(4 * math.gcd(rows // 64, warps // 4))
        most = math.gcd(rows // 16, warps)
        grids = [with_down(down) for down in range(most, 0, -1) if most % down == 0]
        if self._keeps_rows:
            return max(grids, key=lambda x: x.down * x.across)
        return min(grids, key=lambda x: (-x.down * x.across, 16 * x.bands + x.warp_columns))

    def left_layout(self, product: Product) -> Layout:
        dtype = product.a.variable.dtype
        return self.grid(product.shape).left_factor(product.depth, dtype.bytes)

    def needs(self, operation: Operation) -> Iterator[tuple[Variable, Layout | None]]:
        """Each variable that an operation reads from registers, with the layout if that matters."""
        reads = operation.reads()
        if isinstance(operation, Product):
            reads = formulas.reads(operation.addend) if operation.addend else []
            if not self.reads_in_place(operation, operation.a):
                yield operation.a.variable, project(self.left_layout(operation), operation.a.axes)
            if not self.reads_in_place(operation, operation.b):
                yield operation.b.variable, None
        for read in reads:
            yield read.variable, project(self.layouts[operation], read.axes)

    def any_layout(self, variable: Variable) -> Layout:
        return self.homes.get(variable) or self.loaded[variable][0]

    def result_layout(self, operation: Definition) -> Layout:
        return project(self.layouts[operation], own_axes(operation.target.shape))

    def _assign(self) -> None:
        steps = [x for _, x in self._program.steps if not self._is_plain_load(x)]
        for product in self.products:
            self.layouts[product] = self.homes[product.target] = self.grid(product.shape).sums
        self._spread(steps)
        for operation in (*self.products, *sorted(steps, key=lambda x: -math.prod(x.shape))):
            self._settle(operation, self.layouts.get(operation) or self._striped(operation.shape))
            self._spread(steps)
        for operation in steps:
            for variable, layout in self.needs(operation):
                if self._is_load(variable):
                    layout = layout or self._striped(variable.shape)
                    self.loaded[variable] += [layout] * (layout not in self.loaded[variable])
        for node, operation in self._program.steps:
            own = self.loaded[operation.target] if isinstance(operation, Load) else []
            for layout in own if self._is_plain_load(operation) else [self.layouts[operation]]:
                _require_room(node, operation.shape, layout, self._warps)

    def _is_plain_load(self, operation: Operation) -> bool:
        return isinstance(operation, Load) and self._is_load(operation.target)

    def _settle(self, operation: Operation, layout: Layout) -> None:
        self.layouts[operation] = layout
        if isinstance(operation, Definition):
            self.homes.setdefault(operation.target, self.result_layout(operation))
        for variable, wanted in self.needs(operation):
            if wanted is not None and not self._is_load(variable):
                self.homes.setdefault(variable, wanted)

    def _spread(self, steps: list[Operation]) -> None:
        while any([self._follow(x) for x in steps if x not in self.layouts]):  # noqa: C419
            pass

    def _follow(self, operation: Operation) -> bool:
        """Take the layout of a variable that has all of the operation's axes."""
        own = [whole(operation.target)] if isinstance(operation, Definition) else []
        for read in (*own, *operation.reads()):
            is_full = math.prod(read.variable.shape) == math.prod(operation.shape)
            if is_full and (home := self.homes.get(read.variable)) is not None:
                axes = dict(zip(read.axes, home, strict=True))
                self._settle(operation, tuple(axes.get(i, ()) for i in range(len(operation.shape))))
                return True
        return False

    def _striped(self, shape: Shape) -> Layout:
        moved = [x for _, x in self._program.steps if isinstance(x, Load | Store)]
        sizes = [x.window.buffer.dtype.bytes for x in moved if x.shape[-1] == shape[-1]]
        return layouts.striped(shape, self._warps, CHUNK // min(sizes, default=4))


def _require_room(node: Node, shape: Shape, layout: Layout, warps: int) -> None:
    if (count := math.prod(register_counts(layout))) > _MOST_REGISTERS:
        is_even = count * warps * layouts.WARP == math.prod(shape)
        rounded = "its extents" if warps.bit_count() == 1 else "its extents and `warps`"
        raise KernelError(
            node.statement.span,
            f"each thread would hold {count} elements of this {' x '.join(map(str, shape))} tile",
            "use a smaller tile, or more warps"
            if is_even
            else f"{warps} warps cannot share it evenly: round {rounded} up to powers of two",
        )
