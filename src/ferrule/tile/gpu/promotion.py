"""Products that are added to their sums apart, and are too large to be held beside them.

That is how FP8 products are *promoted* to float32, and how products in blocks get their scales.
Such a product is made in pieces, each of which is added before the next one takes its registers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ferrule.tile.gpu.layouts import WarpGrid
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
    piece: WarpGrid


def find_promotions(program: Program, placement: Placement) -> dict[Operation, Promotion]:
    """Each one under both of its operations."""
    found: dict[Operation, Promotion] = {}
    for node, product in program.steps if placement.uses_wgmma else ():
        if not isinstance(product, Product) or not (piece := _piece(placement, product)):
            continue
        addition = _addition(program, node, product)
        if addition and addition not in found and _moves_nothing(placement, product, addition):
            found[product] = found[addition] = Promotion(product, addition, piece)
    return found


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
