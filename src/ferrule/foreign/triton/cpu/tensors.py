"""Triton's tensors in one CPU thread: formulas of a position, and arrays that keep them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from ferrule.foreign.triton.cpu.ttir import Shape
from ferrule.ir import build
from ferrule.ir.nodes import Allocate, Assign, Expr, Let, Load, Place, Var
from ferrule.ir.types import INT64, DType, Pointer
from ferrule.lang.core.buffers import BufferView, make_view
from ferrule.lang.core.context import Frame, current
from ferrule.lang.core.values import Value
from ferrule.tile.emit import loop

# A formula that costs more than this many integer operations is not computed twice.
CHEAP = 48
_DEEPEST = 40
# `tl.sort` makes many tensors of shape [2] * n, and C++ compilers are slow on deep nests of loops.
_DEEPEST_NEST = 3


class Coordinate(NamedTuple):
    expr: Expr
    depth: int  # How many of the builder's frames must be open to use it. 0 for a constant.


Position: TypeAlias = tuple[Coordinate, ...]


def fixed(index: int) -> Coordinate:
    return Coordinate(build.const(index, INT64), 0)


def here(index: Expr) -> Coordinate:
    builder = current()
    return Coordinate(builder.share(index, "i"), len(builder.frames))


def coordinate(flat: Expr, shape: Sequence[int], axis: int) -> Coordinate:
    """Where an element lies along one axis, given its place among all in row-major order."""
    step = math.prod(shape[axis + 1 :])
    return here((Value(flat) // step % shape[axis]).expr) if shape[axis] > 1 else fixed(0)


@dataclass(eq=False)
class Tensor:
    """A value of any rank, which never changes. A chain of formulas becomes one loop."""

    shape: Shape
    dtype: DType
    formula: Callable[[Position], Expr]
    cost: int = 0
    depth: int = 0
    array: BufferView | None = None  # Holds exactly these elements.
    # The arrays that the formula reads, and those of them that it reads at another position.
    reads: frozenset[Var] = frozenset()
    moves: frozenset[Var] = frozenset()
    _known: dict[Position, tuple[Frame, Expr]] = field(default_factory=dict)

    def at(self, position: Position) -> Expr:
        """One element. It is computed outside the loops that it does not depend on."""
        builder = current()
        frames = builder.frames
        if position not in self._known or self._known[position][0] not in frames:
            builder.frames = frames[: max((x.depth for x in position), default=0) or None]
            try:
                self._known[position] = builder.frame, builder.share(self.formula(position), "v")
            finally:
                builder.frames = frames
        return self._known[position][1]

    @property
    def scalar(self) -> Expr:
        return self.at(())

    def rearranged(self, shape: Shape, source: Callable[[Position], Position]) -> Tensor:
        return combined(shape, self.dtype, [self], lambda position: self.at(source(position)))

    def stored(self, name: str) -> Tensor:
        if self.array is not None:
            return self
        storage = Storage(name, self.shape, self.dtype)
        storage.assign(self)
        return storage.read()


def uniform(shape: Shape, value: Expr, name: str = "value") -> Tensor:
    shared = current().share(value, name)
    return Tensor(shape, build.dtype_of(value), lambda _: shared)


def combined(
    shape: Shape, dtype: DType, sources: Sequence[Tensor], formula: Callable[[Position], Expr]
) -> Tensor:
    """A formula that reads its sources anywhere."""
    reads = frozenset[Var]().union(*(source.reads for source in sources))
    cost, depth = sum(x.cost for x in sources), max((x.depth for x in sources), default=0) + 1
    return Tensor(shape, dtype, formula, cost, depth, None, reads, reads)


def mapped(dtype: DType, function: Callable[..., Expr], *sources: Tensor, cost: int = 1) -> Tensor:
    """A function of one element of each source. A scalar source stands for every element."""

    def formula(position: Position) -> Expr:
        return function(*(source.at(position if source.shape else ()) for source in sources))

    result = combined(max((x.shape for x in sources), default=()), dtype, sources, formula)
    result.cost += cost
    result.moves = frozenset[Var]().union(*(source.moves for source in sources))
    return result


def settled(tensor: Tensor, name: str, *, is_reused: bool) -> Tensor:
    """The tensor in the form in which later operations should find it."""
    if not tensor.shape:
        return uniform((), tensor.scalar, name)
    is_kept = (is_reused and tensor.cost > CHEAP) or tensor.depth > _DEEPEST
    return tensor.stored(name) if is_kept else tensor


@contextmanager
def positions(shape: Sequence[int]) -> Iterator[Position]:
    if sum(extent > 1 for extent in shape) > _DEEPEST_NEST:
        with positions([math.prod(shape)]) as (flat,):
            yield tuple(coordinate(flat.expr, shape, axis) for axis in range(len(shape)))
        return
    with ExitStack() as loops:
        yield tuple(
            here(loops.enter_context(loop("i", 0, extent, dtype=INT64, unroll=False)).expr)
            if extent > 1
            else fixed(0)
            for extent in shape
        )


class Storage:
    """An array, or a variable for a scalar."""

    def __init__(self, name: str, shape: Shape, dtype: DType, *, is_checked: bool = False) -> None:
        builder = current()
        self.shape, self.dtype = shape, dtype
        self.var = Var(name, Pointer(dtype, "local") if shape else dtype)
        self.array: BufferView | None = None
        if shape:
            self.array = make_view(name, self.var, dtype, [*map(build.integer, shape)])
            count = build.product(self.array.ir.shape)
            builder.emit(Allocate(self.var, count, 64, builder.span, is_checked))
        else:
            builder.emit(Let(self.var, build.const(0, dtype), builder.span))
            builder.mutable.add(self.var)

    def place(self, position: Position) -> Place:
        if self.array is None:
            return self.var
        return Load(self.array.ir, tuple(x.expr for x in position), self.dtype, current().span)

    def set(self, position: Position, value: Expr) -> None:
        """A vector goes to the adjacent elements from there on."""
        place = self.place(position)
        if isinstance(place, Load):
            place = replace(place, type=build.dtype_of(value))
        current().emit(Assign(place, value, current().span))

    def assign(self, tensor: Tensor) -> None:
        if self.array is None or tensor.array is not self.array:
            with positions(self.shape) as position:
                self.set(position, tensor.at(position))

    def read(self) -> Tensor:
        """What it holds now. An array must not change while the result is still in use."""
        if self.array is None:
            return uniform((), self.var, self.var.name)
        return Tensor(self.shape, self.dtype, self.place, 1, 0, self.array, frozenset([self.var]))


def assign_together(targets: Sequence[Storage], tensors: Sequence[Tensor]) -> None:
    """Like Python's `a, b = b, a`: each tensor may read the targets."""
    changing = {target.var for target in targets}
    safe = []
    for target, tensor in zip(targets, tensors, strict=True):
        if (tensor.reads & changing) - {target.var} or target.var in tensor.moves:
            copy = Storage(target.var.name, target.shape, target.dtype)
            copy.assign(tensor)
            safe.append(copy.read())
        else:
            safe.append(tensor)
    for target, tensor in zip(targets, safe, strict=True):
        target.assign(tensor)
