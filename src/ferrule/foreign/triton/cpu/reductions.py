"""Operations that combine many elements: reductions, scans, histograms and `dot`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ferrule.foreign.triton.cpu.arithmetic import like, same, unsigned
from ferrule.foreign.triton.cpu.tensors import (
    Coordinate,
    Position,
    Storage,
    Tensor,
    fixed,
    here,
    mapped,
    positions,
    uniform,
)
from ferrule.foreign.triton.cpu.ttir import Operation
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Expr
from ferrule.ir.types import FLOAT32, INT64, UINT64, DType
from ferrule.lang.core import targets
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value
from ferrule.tile.cpu_products import add_product
from ferrule.tile.emit import loop, unchecked_arrays, when

# Emits the user's function, on the elements of the left side and then those of the right.
Combine: TypeAlias = Callable[[Sequence[Expr]], list[Expr]]


def _with(position: Position, axis: int, coordinate: Coordinate) -> Position:
    return (*position[:axis], coordinate, *position[axis + 1 :])


def _set(arrays: Sequence[Storage], position: Position, elements: Sequence[Expr]) -> None:
    for array, element in zip(arrays, elements, strict=True):
        array.set(position, element)


def reduce(operation: Operation, combine: Combine, *sources: Tensor) -> list[Tensor]:
    """Folds the upper half onto the lower until one is left, so sums are pairwise, as on a GPU."""
    axis, shape = operation.integer("axis"), sources[0].shape
    before, half, after = shape[:axis], shape[axis] // 2, shape[axis + 1 :]

    def fold(read: Callable[[Position], list[Expr]], count: Expr) -> None:
        with (
            positions(before) as outer,
            loop("i", 0, Value(count), dtype=INT64, unroll=False) as index,
        ):
            low, high = here(index.expr), here(same(ops.ADD, index.expr, count))
            with positions(after) as inner:
                pair = [*read((*outer, low, *inner)), *read((*outer, high, *inner))]
                _set(partial, (*outer, low, *inner), combine(pair))

    if half:
        partial = [Storage("partial", (*before, half, *after), x.dtype) for x in sources]
        fold(lambda at: [source.at(at) for source in sources], build.const(half, INT64))
        if half > 1:
            with loop("level", 1, half.bit_length(), dtype=INT64) as level:
                count = current().share(same(ops.SHIFT_RIGHT, build.const(half, INT64), level.expr))
                fold(lambda at: [array.place(at) for array in partial], count)
        sources = tuple(array.read() for array in partial)
    return [
        source.rearranged((*before, *after), lambda at: (*at[:axis], fixed(0), *at[axis:]))
        for source in sources
    ]


def scan(operation: Operation, combine: Combine, *sources: Tensor) -> list[Tensor]:
    axis, shape = operation.integer("axis"), sources[0].shape
    is_reversed = operation.attributes["reverse"] == "true"
    first, stop, step = (shape[axis] - 1, -1, -1) if is_reversed else (0, shape[axis], 1)
    totals = [Storage(x.name, shape, x.type.dtype) for x in operation.results]
    with positions(shape[:axis]) as outer:
        with positions(shape[axis + 1 :]) as inner:
            position = (*outer, fixed(first), *inner)
            _set(totals, position, [source.at(position) for source in sources])
        with loop("i", first + step, stop, step, dtype=INT64) as index:
            at, last = here(index.expr), here(same(ops.SUB, index.expr, like(step, index.expr)))
            with positions(shape[axis + 1 :]) as inner:
                position = (*outer, at, *inner)
                earlier = [total.place(_with(position, axis, last)) for total in totals]
                _set(totals, position, combine([*earlier, *(x.at(position) for x in sources)]))
    return [total.read() for total in totals]


def map_elements(operation: Operation, function: Combine, *sources: Tensor) -> list[Tensor]:
    """`tl.map_elementwise`, whose function takes `pack` adjacent elements of each source."""
    pack, (*rows, width) = operation.integer("pack"), sources[0].shape
    results = [Storage(x.name, x.type.shape, x.type.dtype) for x in operation.results]
    with positions(rows) as row, loop("i", 0, width, pack, dtype=INT64) as first:
        group = [(*row, here((first + offset).expr)) for offset in range(pack)]
        elements = iter(function([source.at(at) for source in sources for at in group]))
        for result in results:
            for position in group:
                result.set(position, next(elements))
    return [result.read() for result in results]


def histogram(operation: Operation, values: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    shape, dtype, _ = operation.results[0].type
    counts = Storage(operation.results[0].name, shape, dtype)
    counts.assign(uniform(shape, build.const(0, dtype)))
    with positions(values.shape) as position:
        index = build.cast(unsigned(values.at(position)), UINT64)
        is_counted = build.binary(ops.LESS, index, like(shape[0], index))
        with when(Value(same(ops.AND, is_counted, mask.at(position) if mask else build.TRUE))):
            bucket = (here(build.cast(index, INT64)),)
            counts.set(bucket, same(ops.ADD, counts.place(bucket), build.const(1, dtype)))
    return [counts.read()]


def _converted(tensor: Tensor, dtype: DType) -> Tensor:
    return (
        tensor if tensor.dtype == dtype else mapped(dtype, lambda x: build.cast(x, dtype), tensor)
    )


def dot(operation: Operation, a: Tensor, b: Tensor, addend: Tensor) -> list[Tensor]:
    """Products are in full precision, whatever `input_precision` allows a GPU."""
    dtype = FLOAT32 if addend.dtype.is_narrow_float else addend.dtype
    name, batches = operation.results[0].name, addend.shape[:-2]

    def matrix(tensor: Tensor, batch: Position) -> Tensor:
        if batches:
            tensor = tensor.rearranged(tensor.shape[-2:], lambda at: (*batch, *at))
        return _converted(tensor, dtype)

    def array(tensor: Tensor) -> BufferView:
        stored = tensor.stored("factor").array
        assert stored is not None
        return stored

    result = Storage(name, addend.shape, dtype)
    with positions(batches) as batch:
        sums = Storage(name, addend.shape[-2:], dtype) if batches else result
        sums.assign(matrix(addend, batch))
        factors = array(matrix(a, batch)), array(matrix(b, batch))
        with unchecked_arrays():
            add_product(array(sums.read()), *factors, targets.target().vector_bytes)
        if batches:
            with positions(sums.shape) as position:
                result.set((*batch, *position), sums.place(position))
    return [_converted(result.read(), addend.dtype)]
