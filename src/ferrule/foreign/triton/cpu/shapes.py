"""Operations that only say where elements come from, and so copy nothing."""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule.foreign.triton.cpu.arithmetic import like, same, select
from ferrule.foreign.triton.cpu.tensors import (
    Coordinate,
    Position,
    Tensor,
    combined,
    coordinate,
    fixed,
    here,
    uniform,
)
from ferrule.foreign.triton.cpu.ttir import Operation, Shape
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Expr
from ferrule.ir.types import INT32, INT64
from ferrule.lang.core.context import current


def _shape(operation: Operation) -> Shape:
    return operation.results[0].type.shape


def _range(operation: Operation) -> list[Tensor]:
    start = build.const(operation.integer("start"), INT32)

    def element(position: Position) -> Expr:
        return same(ops.ADD, build.cast(position[0].expr, INT32), start)

    return [Tensor(_shape(operation), INT32, element)]


def _splat(operation: Operation, value: Tensor) -> list[Tensor]:
    return [uniform(_shape(operation), value.scalar)]


def _broadcast(operation: Operation, value: Tensor) -> list[Tensor]:
    def source(position: Position) -> Position:
        return tuple(x if n > 1 else fixed(0) for x, n in zip(position, value.shape, strict=True))

    return [value.rearranged(_shape(operation), source)]


def _transpose(operation: Operation, value: Tensor) -> list[Tensor]:
    order = operation.integers("order")

    def source(position: Position) -> Position:
        return tuple(position[order.index(axis)] for axis in range(len(order)))

    return [value.rearranged(_shape(operation), source)]


def _reshaped(value: Tensor, shape: Shape) -> Tensor:
    def source(position: Position, axis: int) -> Coordinate:
        extent, step = value.shape[axis], math.prod(value.shape[axis + 1 :])
        if extent == 1:
            return fixed(0)
        flat: Expr = build.const(0, INT64)
        for new_axis, at in enumerate(position):
            new_step = math.prod(shape[new_axis + 1 :])
            if (shape[new_axis], new_step) == (extent, step):
                return at
            flat = same(ops.ADD, flat, same(ops.MUL, at.expr, like(new_step, flat)))
        return coordinate(flat, value.shape, axis)

    axes = range(len(value.shape))
    return value.rearranged(shape, lambda position: tuple(source(position, x) for x in axes))


def _reshape(operation: Operation, value: Tensor) -> list[Tensor]:
    return [value if value.shape == _shape(operation) else _reshaped(value, _shape(operation))]


def _joined(first: Tensor, second: Tensor) -> Tensor:
    def element(position: Position) -> Expr:
        is_second = build.binary(ops.NOT_EQUAL, position[-1].expr, build.const(0, INT64))
        return select(is_second, second.at(position[:-1]), first.at(position[:-1]))

    return combined((*first.shape, 2), first.dtype, [first, second], element)


def _concatenate(operation: Operation, first: Tensor, second: Tensor) -> list[Tensor]:
    pair = _joined(first, second).rearranged((2, *first.shape), lambda at: (*at[1:], at[0]))
    return [_reshaped(pair, _shape(operation))]


def _split(operation: Operation, pairs: Tensor) -> list[Tensor]:
    return [
        pairs.rearranged(_shape(operation), lambda position: (*position, fixed(0))),
        pairs.rearranged(_shape(operation), lambda position: (*position, fixed(1))),
    ]


def _gather(operation: Operation, table: Tensor, indices: Tensor) -> list[Tensor]:
    axis = operation.integer("axis")

    def element(position: Position) -> Expr:
        # A GPU gives any value for an index out of range, which a mask may well discard.
        index = build.cast(indices.at(position), INT64)
        inside = current().let("i", same(ops.FLOORMOD, index, like(table.shape[axis], index)))
        return table.at((*position[:axis], here(inside), *position[axis + 1 :]))

    return [combined(indices.shape, table.dtype, [table, indices], element)]


OPERATIONS: dict[str, Callable[..., list[Tensor]]] = {
    "tt.make_range": _range,
    "tt.splat": _splat,
    "tt.broadcast": _broadcast,
    "tt.trans": _transpose,
    **dict.fromkeys(("tt.reshape", "tt.expand_dims", "tt.unsplat"), _reshape),
    "tt.join": lambda _, first, second: [_joined(first, second)],
    "tt.cat": _concatenate,
    "tt.split": _split,
    "tt.gather": _gather,
}
# These read an element of their operand more than once.
REPEATING = ("tt.broadcast", "tt.gather", "tt.join", "tt.cat")
