"""Making tiles, and moving them to and from memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ferrule.ir import analysis, build, visit
from ferrule.ir.nodes import Assign, Block, Buffer, Effect, Expr, Fail, Jump, Label, Let, Stmt, Var
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, as_sequence
from ferrule.lang.core.context import current, error
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.core.values import Index, Numeric, TypeLike
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Apply, Formula, Shape, Variable
from ferrule.tile.program.operations import (
    Load,
    Store,
    Window,
    operation_of,
    record,
    require_tile_kernel,
)
from ferrule.tile.values import Operand, Tile, elementwise, filled, of_variable, positions

Extents: TypeAlias = "Index | Sequence[Index]"
Corner: TypeAlias = "Index | Tile | Sequence[Index | Tile]"
_MOST_ELEMENTS = 1 << 17
_ONE = build.integer(1)


def _shape(extents: Extents) -> Shape:
    require_tile_kernel()
    shape = tuple(values.as_constant(x, "the extent of a tile") for x in as_sequence(extents))
    if not shape or min(shape) < 1 or math.prod(shape) > _MOST_ELEMENTS:
        raise error(
            f"a tile has an axis or more, and 1 to {_MOST_ELEMENTS} elements, not the shape {shape}"
        )
    return shape


def full(shape: Extents, value: Numeric, dtype: TypeLike = "float32") -> Tile:
    """A tile with `value` in every element."""
    if (element := values.as_dtype(dtype)).lanes > 1:
        raise error(f"the elements of a tile are numbers, not {element}")
    return filled(_shape(shape), value, element)


def zeros(shape: Extents, dtype: TypeLike = "float32") -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def arange(count: Index) -> Tile:
    """The int32 numbers from 0 up to a constant count."""
    return positions(_shape((count,))[0])


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tile:
    """For each element, one of two values."""
    operands = (condition, if_true, if_false)
    if not any(isinstance(x, Tile) for x in operands):
        raise error("tile.where needs a tile among its arguments", "write `a if condition else b`")
    return elementwise(values.choose, operands)


def map(function: Callable[..., Numeric], *operands: Operand) -> Tile:
    """A function of numbers, applied to each element. It may branch, loop and read buffers."""
    if not any(isinstance(x, Tile) for x in operands):
        raise error("tile.map needs a tile among its arguments", "tile.arange gives positions")
    result = elementwise(function, operands)
    code = result._formula
    assert isinstance(code, Apply)
    inner = {analysis.declared(stmt) for stmt in visit.statements(code.body)}
    for stmt in visit.statements(code.body):
        places = [getattr(x, "buffer", None) for x in visit.written_places(stmt)]
        is_writing = any(x and x.data not in inner for x in places)
        if isinstance(stmt, Effect):
            is_writing |= any(access.mode != "read" for access in stmt.op.accesses)
            is_writing |= stmt.op.waits or operation_of(stmt) is not None
        if is_writing or analysis.mutated_variables((stmt,)) - inner:
            raise error(
                "the function of tile.map can only compute a number, since it runs in any order",
                "leave stores, barriers and other tiles out of it",
            )
    if analysis.mutated_variables(code.body) & set(code.parameters):
        raise error("the function of tile.map cannot write to an element", "copy it first")
    # It may read what changes later, so it is evaluated here.
    return Tile(_without_exits(code), result.shape, result._type)._kept("mapped")


def _without_exits(code: Apply) -> Apply:
    """A failed `assert` ends one element, not its thread, for which the others would wait."""
    end, span = Label("element"), current().span
    result = Var("mapped", code.result.type)

    def change(stmt: Stmt) -> Iterator[Stmt]:
        yield Jump(end, stmt.span) if isinstance(stmt, Jump) and stmt.to == "return" else stmt

    if not any(isinstance(stmt, Fail) for stmt in visit.statements(code.body)):
        return code
    steps = (*visit.rewrite_statements(code.body, change), Assign(result, code.result, span))
    start = Let(result, build.const(0, build.dtype_of(result)), span)
    return replace(code, body=(start, Block(end, steps, span)), result=result)


def _window(tensor: BufferView, corner: Corner, shape: Shape) -> Window:
    starts = as_sequence(corner)
    if isinstance(tensor, SlotTensor):
        tensor = tensor.buffer(len(starts) if tensor.rank is None else None)
    if not isinstance(tensor, BufferView) or tensor.scope() == "local" or tensor.dtype.lanes > 1:
        raise error(
            "a tile is moved to or from a buffer of numbers in global or shared memory, not "
            + (f"`{tensor.ir.name}`" if isinstance(tensor, BufferView) else values.describe(tensor))
        )
    if len(starts) != tensor.ndim or len(shape) > tensor.ndim:
        raise error(
            f"`{tensor.ir.name}` has {tensor.ndim} axes, but the corner has {len(starts)} indices "
            f"and the tile has {len(shape)} axes",
            "give an index for each axis of the buffer; the tile lies along the last ones",
        )
    first_column_axis = tensor.ndim - len(shape) + 1
    indices = (_start(x, shape, axis < first_column_axis) for axis, x in enumerate(starts))
    return Window(tensor.ir, tuple(indices), shape)


def _start(index: Index | Tile, shape: Shape, picks_rows: bool) -> Expr | Formula:
    if not isinstance(index, Tile):
        return current().share(values.as_integer(index, "an index"), "corner")
    if not picks_rows or index.shape != shape[:1] or not index._type.is_integer:
        raise error(
            f"{index!r} cannot pick the rows of a tile of the shape {shape}",
            f"it takes {shape[0]} integers along one axis, and columns cannot be picked; "
            "tile.map can read any element",
        )
    return formulas.along(index._formula, (0,))


def _is_column_major(window: Window) -> bool:
    strides = window.buffer.strides
    is_plain = len(window.shape) == 2 and not window.gathers
    return is_plain and strides[-1] != _ONE and strides[-2] == _ONE


def _transposed(window: Window) -> Window:
    old, corner = window.buffer, window.corner
    shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (old.shape, old.strides))
    buffer: Buffer = replace(old, shape=shape, strides=strides)
    return Window(buffer, (*corner[:-2], corner[-1], corner[-2]), window.shape[::-1])


def load(buffer: BufferView, corner: Corner, shape: Extents, fill: Numeric = 0) -> Tile:
    """The tile whose first element is `buffer[corner]`, with `fill` wherever it lies outside.

    A tile of integers in place of an index picks each row, as in `load(x, (rows, 0), (64, 128))`.
    """
    window = _window(buffer, corner, _shape(shape))
    if is_turned := _is_column_major(window):
        window = _transposed(window)
    variable = Variable(window.buffer.name, window.shape, window.buffer.dtype)
    outside = current().share(values.convert(fill, variable.dtype))
    record(Load(window.shape, variable, window, outside))
    return of_variable(variable).T if is_turned else of_variable(variable)


def _write(buffer: BufferView, corner: Corner, value: Tile, *, adds: bool) -> None:
    if not isinstance(value, Tile):
        maker = "tile.load" if isinstance(value, BufferView | SlotTensor) else "tile.full"
        raise error(f"expected a tile, found {values.describe(value)}", f"{maker} makes one")
    window = _window(buffer, corner, value.shape)
    if _is_column_major(window):
        window, value = _transposed(window), value.T
    value = value.astype(str(window.buffer.dtype))
    record(Store(window.shape, window, value._formula, adds))


def store(buffer: BufferView, corner: Corner, value: Tile) -> None:
    """Write a tile from `buffer[corner]` on, in the buffer's type. What lies outside is dropped."""
    _write(buffer, corner, value, adds=False)


def atomic_add(buffer: BufferView, corner: Corner, value: Tile) -> None:
    """Like `store`, but each element is added to what is there, atomically."""
    _write(buffer, corner, value, adds=True)
