"""Which loads pass through shared memory, and in what form."""

from __future__ import annotations

from dataclasses import replace

from ferrule import lang as T
from ferrule.ir import build
from ferrule.ir.target import Target
from ferrule.lang.core.values import Index
from ferrule.tile.gpu import tma
from ferrule.tile.gpu.shared import CHUNK, RowTile, SwizzledTile, can_swizzle
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.formulas import Variable
from ferrule.tile.program.operations import Load, Product, Window
from ferrule.tile.program.tree import Node, Program

_LONGEST_ROW = 256  # That TMA moves as one box.


def staged_loads(program: Program, facts: Facts, target: Target) -> set[Variable]:
    """The factors, the other loads of a loop that multiplies, and the rows of its epilogue."""
    products = [(node, x) for node, x in program.steps if isinstance(x, Product)]
    factors = {factor.variable for _, x in products for factor in (x.a, x.b)}
    staged: dict[Node, Variable] = {}
    for node, load in reversed(program.steps):
        if not isinstance(load, Load) or not program.only_writer(load.target) or load.reads():
            continue
        buffer, dtype = load.window.buffer, load.target.dtype
        is_global = build.pointer_of(buffer.data).scope == "global"
        if not is_global or dtype.is_bool or load.fill != build.const(0, dtype):
            continue
        loop = next((outer for outer in node.ancestors() if outer.is_loop), None)
        is_beside = any(loop and other in loop for other, _ in products)
        if not is_row(load):
            is_staged = (is_beside or load.target in factors) and can_swizzle(load.shape, dtype)
        elif loop:
            is_staged = is_beside and next_operation(node) in staged and _suits_tma(node, facts)
        else:  # Only a producer would be there before it is needed.
            is_after = any(x.is_in_loop and x.start < node.start for x, _ in products)
            is_staged = is_after and target.arch == "sm_90a" and _suits_tma(node, facts)
        if is_staged:
            staged[node] = load.target
    return set(staged.values())


def next_operation(node: Node) -> Node | None:
    """The one that follows in the same block, if only scalar code lies between."""
    later = node.siblings[node.siblings.index(node) + 1 :]
    return next((x for x in later if x.operations() or x.may_escape), None)


def _suits_tma(node: Node, facts: Facts) -> bool:
    """Whether a row plainly does, since otherwise threads would have to copy the factors too."""
    load = node.operation
    assert isinstance(load, Load)
    buffer = load.window.buffer
    if load.shape[0] > _LONGEST_ROW or len(buffer.shape) < 2:
        return False
    counts = (buffer.shape[-1], *buffer.strides[:-1])
    return (
        all(facts.divisor(x) * buffer.dtype.bytes % CHUNK == 0 for x in counts)
        and tma.host_form(staged_window(load), facts) is not None
        and not facts.is_contended(load)
        and all(facts.slice([node], within) for within in (None, node.parent))
    )


def is_row(load: Load) -> bool:
    return len(load.shape) == 1


def staged_window(load: Load) -> Window:
    """What is copied. A row becomes a matrix, of whole chunks."""
    if not is_row(load):
        return load.window
    run = CHUNK // load.target.dtype.bytes
    return replace(load.window, shape=(1, -(-load.shape[0] // run) * run))


def staged_tile(load: Load, memory: T.Buffer, offset: Index) -> SwizzledTile:
    form = RowTile if is_row(load) else SwizzledTile
    return form(memory, offset, staged_window(load).shape, load.target.dtype)


def staged_bytes(load: Load) -> int:
    form = RowTile if is_row(load) else SwizzledTile
    return form.bytes_for(staged_window(load).shape, load.target.dtype)
