"""Turns every access into one offset from a pointer, wide enough that it cannot wrap."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, reduce

from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Address, Buffer, Expr, Function, Load
from ferrule.ir.target import Target
from ferrule.ir.types import INT32, INT64


def flatten_buffers(function: Function, target: Target) -> Function:
    @cache
    def flat(buffer: Buffer) -> Buffer:
        return replace(buffer, shape=(build.product(buffer.shape),), strides=(build.integer(1),))

    def flatten(expr: Expr) -> Expr:
        if type(expr) is Load:
            offset = _offset(expr.buffer, expr.indices, target)
            return Load(flat(expr.buffer), (offset,), expr.type, expr.span)
        if type(expr) is Address:
            offset = _offset(expr.buffer, expr.indices, target)
            return Address(flat(expr.buffer), (offset,), expr.type)
        return expr

    return replace(function, body=visit.rewrite_expressions(function.body, flatten))


def _offset(buffer: Buffer, indices: tuple[Expr, ...], target: Target) -> Expr:
    """The position of an element, counted in elements from the buffer's pointer."""
    if len(indices) == 1 and indices[0].type is INT32 and _is_plain_row(buffer):
        return indices[0]
    # Once a counter is narrowed, a CPU's compiler cannot see that a loop's accesses are adjacent.
    stays_wide = target.device == "cpu" and any(index.type == INT64 for index in indices)
    dtype = INT32 if _is_small(buffer) and not stays_wide else INT64
    terms = []
    for position, stride in zip(positions(buffer, indices), buffer.strides, strict=True):
        terms.append(build.binary(ops.MUL, build.cast(position, dtype), build.cast(stride, dtype)))
    start: Expr = build.const(0, dtype)
    return reduce(lambda total, term: build.binary(ops.ADD, total, term), terms, start)


def positions(buffer: Buffer, indices: tuple[Expr, ...]) -> list[Expr]:
    """The indices as they are computed: in 64 bits along an axis that may need them."""
    return [
        build.widened(index) if extent.type == INT64 and not _is_small(buffer) else index
        for index, extent in zip(indices, buffer.shape, strict=True)
    ]


def _is_plain_row(buffer: Buffer) -> bool:
    """Most accesses are to one, an array of registers, where an index is its own offset."""
    return build.known_int(buffer.strides[0]) == 1 and _is_small(buffer)


def _is_small(buffer: Buffer) -> bool:
    """Whether every offset is known to fit in an int32."""
    if build.pointer_of(buffer.data).scope != "global":
        return True
    is_flat = len(buffer.shape) == 1 and build.known_int(buffer.strides[0]) == 1
    if is_flat and buffer.shape[0].type == INT32:
        return True
    reach = 0
    for extent, stride in zip(buffer.shape, buffer.strides, strict=True):
        count, step = build.known_int(extent), build.known_int(stride)
        if count is None or step is None:
            return False
        reach += count * abs(step)
    return reach <= INT32.highest
