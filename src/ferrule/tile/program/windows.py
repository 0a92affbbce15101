"""Where the elements of a window lie, and which of them are inside its buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule import lang as T
from ferrule.ir import build
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import BOOL
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import every, let
from ferrule.tile.program import formulas
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.formulas import Apply, Formula, Position, Read
from ferrule.tile.program.operations import Compute, Load, Window
from ferrule.tile.program.simplify import is_timeless, remove_unused
from ferrule.tile.program.tree import Program


def is_aligned(data: Expr, counts: Sequence[Expr], size: int, width: int) -> Value:
    """Whether a pointer and some numbers of elements of `size` bytes suit accesses of `width`."""
    start = Call(host.ADAPTS_TO_ALIGNMENT, (data, build.integer(width * size)), BOOL)
    return every(Value(start), *(Value(count) % width == 0 for count in counts))


def _is_below(index: Value, extent: Expr) -> Value:
    return T.uint64(T.int64(index)) < T.uint64(Value(extent))


class Bounds:
    """A window's edges. The work that is the same for all its elements is done once, here."""

    def __init__(self, window: Window) -> None:
        self.window, self.buffer = window, BufferView(window.buffer)
        self._leading = len(window.corner) - len(window.shape)
        # Along each axis of the tile: the first position inside, and how many are.
        self.firsts: list[Index] = [0] * len(window.shape)
        self.counts: list[Index] = list(window.shape)
        self._starts: dict[int, Value] = {}
        tests = []
        for axis, (start, extent) in enumerate(
            zip(window.corner, window.buffer.shape, strict=True)
        ):
            if isinstance(start, Read | Position | Apply):
                continue
            self._starts[axis] = wide = let("start", T.int64(Value(start)))
            if (own := axis - self._leading) < 0:
                tests.append(_is_below(wide, extent))
                continue
            size = window.shape[own]
            first = let("first", T.int32(T.min(T.max(-wide, 0), size)))
            end = T.int32(T.min(T.max(Value(extent) - wide, 0), size))
            self.firsts[own], self.counts[own] = first, let("count", T.max(end - first, 0))
        self.exists = let("exists", every(*tests))

    @property
    def is_interior(self) -> Value:
        """Whether only gathered rows can lie outside."""
        # Not from the counts, which only the other paths should have to compute.
        tests = [
            T.uint64(start) < T.uint64(T.max(T.int64(Value(extent)) - size + 1, 0))
            for axis, (extent, size) in enumerate(
                zip(self.window.buffer.shape[self._leading :], self.window.shape, strict=True),
                self._leading,
            )
            if (start := self._starts.get(axis)) is not None
        ]
        return every(self.exists, *tests)

    def locate(
        self, position: Sequence[Index], element: Callable[[Formula], Value]
    ) -> tuple[list[Value], Value]:
        """An element's indices in the buffer, and whether its row, if it is gathered, is there."""
        indices, tests = [], []
        for axis, start in enumerate(self.window.corner):
            if isinstance(start, Read | Position | Apply):
                indices.append(let("row", T.int64(element(start))))
                tests.append(_is_below(indices[-1], self.window.buffer.shape[axis]))
            else:
                own = axis - self._leading
                indices.append(self._starts[axis] + (position[own] if own >= 0 else 0))
        return indices, every(*tests)

    def holds(self, position: Sequence[Index]) -> Value:
        """Whether a position along the tile's first axes is inside, gathered rows apart."""
        tests = [
            T.uint32(at - first) < T.uint32(count)
            for at, first, count in zip(position, self.firsts, self.counts, strict=False)
            if not isinstance(count, int)
        ]
        return every(self.exists, *tests)

    def allows_vectors(self, width: int, facts: Facts) -> Value:
        """Whether each run of `width` columns is aligned, and wholly inside or outside."""
        buffer, start = self.window.buffer, self.window.corner[-1]
        if isinstance(start, Read | Position | Apply) or buffer.strides[-1] != build.integer(1):
            return every(False)
        if self.window.gathers and len(self.window.shape) == 1:  # Each is in a row of its own.
            return every(False)
        counts = (start, buffer.shape[-1], *buffer.strides[:-1])
        unknown = [count for count in counts if facts.divisor(count) % width]
        return is_aligned(buffer.data, unknown, buffer.dtype.bytes, width)


def at_position(formula: Formula, position: Sequence[Index]) -> Value:
    """An element of a formula that reads no variable."""

    def leaf(part: Read | Position) -> Value:
        assert isinstance(part, Position)
        return T.int32(position[part.axis])

    return formulas.evaluate(formula, leaf)


def read_indices_from_memory(program: Program, facts: Facts) -> None:
    """Where it can, make a gather's index a formula that any thread can evaluate by itself."""

    def expand(leaf: Read | Position) -> Formula:
        writer = program.only_writer(leaf.variable) if isinstance(leaf, Read) else None
        source = writer and writer.operation
        if not isinstance(leaf, Read) or source is None:
            return leaf
        if type(source) is Compute and is_timeless(source.value):
            return formulas.along(formulas.replace_leaves(source.value, expand), leaf.axes)
        if isinstance(source, Load) and not source.reads() and not facts.is_contended(source):
            return formulas.along(_loading(source), leaf.axes)
        return leaf

    def change(formula: Formula) -> Formula:
        expanded = formulas.replace_leaves(formula, expand)
        return formula if formulas.reads(expanded) else expanded

    for _, operation in program.steps:
        if isinstance(operation, Load):
            operation.change_formulas(change)
    program.index()
    remove_unused(program)


def _loading(load: Load) -> Formula:
    def element(*position: Value) -> Value:
        bounds = Bounds(load.window)
        indices, has_row = bounds.locate(position, lambda row: at_position(row, position))
        is_inside = every(bounds.holds(position), has_row)
        return T.Select(is_inside, bounds.buffer[tuple(indices)], Value(load.fill))

    zero = build.integer(0)
    axes = formulas.own_axes(load.shape)
    operands = [formulas.constant(zero) if axis is None else Position(axis) for axis in axes]
    return formulas.trace(element, operands, [zero.type] * len(axes))
