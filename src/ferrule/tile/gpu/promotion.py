"""Products that are added to their sums apart from the tensor cores.

That is how FP8 products are *promoted* to float32, and how products in blocks get their scales. One
that is too large to be held beside its sums is made in pieces, each added before the next begins.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ferrule.tile.gpu.layouts import WarpGrid, register_counts
from ferrule.tile.gpu.placement import Placement
from ferrule.tile.program.formulas import whole
from ferrule.tile.program.operations import Compute, Operation, Product
from ferrule.tile.program.tree import Node, Program

_MOST_REGISTERS = 192  # For the sums and one piece together.
_LEAST_COLUMNS = 64  # Narrower pieces would spend their time on reading the left factor again.


@dataclass(frozen=True)
class Promotion:
    """The product's statement starts the first piece, and the addition's does the rest."""

    product: Product
    addition: Compute
    grid: WarpGrid
    piece: WarpGrid

    @property
    def corners(self) -> list[tuple[int, int]]:
        """Each piece's first register, along the rows and the columns."""
        (rows, columns), (high, wide) = (register_counts(x.sums) for x in (self.grid, self.piece))
        return [(i, j) for i in range(0, rows, high) for j in range(0, columns, wide)]


def find_promotions(program: Program, placement: Placement) -> dict[Operation, Promotion]:
    """Each one under both of its operations."""
    found: dict[Operation, Promotion] = {}
    for node, product in program.steps if placement.uses_wgmma else ():
        if not isinstance(product, Product) or not (addition := _addition(program, node, product)):
            continue
        grid = placement.grid(product.shape)
        piece = _piece(placement, product) or (grid if _is_alone_in_a_loop(node) else None)
        if piece and addition not in found and _moves_nothing(placement, product, addition):
            found[product] = found[addition] = Promotion(product, addition, grid, piece)
    return found


def _is_alone_in_a_loop(node: Node) -> bool:
    operations = node.parent.operations() if node.parent and node.parent.is_loop else []
    return sum(isinstance(x, Product) for x in operations) == 1


def _piece(placement: Placement, product: Product) -> WarpGrid | None:
    """The largest that fits, unless the whole product does."""
    grid = placement.grid(product.shape)
    held = grid.bands * grid.warp_columns // 2
    if 2 * held <= _MOST_REGISTERS:
        return None
    step = 16 if placement.has_depth_last(product, product.b) else 64  # A panel, if it is turned.
    widths = range(_LEAST_COLUMNS, 2 * (_MOST_REGISTERS - held) + 1, step)
    width = max((x for x in widths if grid.warp_columns % x == 0), default=0)
    return replace(grid, rows=16 * grid.down, columns=width * grid.across) if width else None


def _addition(program: Program, node: Node, product: Product) -> Compute | None:
    """The product's only reader, if that updates a variable element by element."""
    reader, *others = program.readers[product.target]
    addition = reader.operation
    if others or type(addition) is not Compute or reader.siblings is not node.siblings:
        return None
    is_fresh = not product.addend and program.only_writer(product.target) is node
    writers = (x for factor in (product.a, product.b) for x in program.writers[factor.variable])
    are_factors_kept = not any(node.start < x.start <= reader.start for x in writers)
    both = product.target, addition.target
    is_update = {x for x in addition.reads() if x.variable in both} == set(map(whole, both))
    return addition if is_fresh and are_factors_kept and is_update else None


def _moves_nothing(placement: Placement, product: Product, addition: Compute) -> bool:
    """Whether neither needs shared memory of its own, which lasts for only one statement."""
    needs = (need for x in (product, addition) for need in placement.needs(x))
    return (
        placement.reads_in_place(product, product.b)
        and placement.layouts[addition] == placement.layouts[product]
        and all(placement.homes.get(x, wanted) == wanted for x, wanted in needs)
    )
