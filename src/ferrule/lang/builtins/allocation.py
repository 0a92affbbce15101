"""New memory, and buffers over existing memory."""

from __future__ import annotations

import math
from typing import Any, cast, get_args

from ferrule.errors import did_you_mean
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Allocate, Let, Var
from ferrule.ir.types import UINT8, DType, Pointer, Scope
from ferrule.lang.core import values
from ferrule.lang.core.buffers import (
    BufferView,
    advance,
    as_sequence,
    extent_value,
    make_view,
    retype,
)
from ferrule.lang.core.context import current, error, require_device, require_host
from ferrule.lang.core.values import TypeLike, Value, as_constant, as_dtype, as_integer

_DEFAULT_ALIGNMENT = 64
_MAX_ALIGNMENT = 1024
_WORKSPACE_ALIGNMENT = 256


def as_scope(scope: str) -> Scope:
    if scope not in get_args(Scope):
        known = did_you_mean(str(scope), get_args(Scope)) or f"use {', '.join(get_args(Scope))}"
        raise error(f"{scope!r} is not a supported kind of memory", known)
    return cast(Scope, scope)


def check_layout(layout: object) -> None:
    if layout is not None and layout != "default":
        raise error("tile layouts are not supported", "pass strides= to T.decl_buffer")


def _alignment(align: int, default: int, dtype: DType, most: int = _MAX_ALIGNMENT) -> int:
    align = as_constant(align, "an alignment")
    if align > 0 and (align & align - 1 or align > most):
        raise error(f"an alignment here is a power of two up to {most}, not {align}")
    return max(align if align > 0 else default, dtype.bytes)


def alloc_buffer(
    shape: Any,
    dtype: TypeLike = "float32",
    *,
    scope: str = "global",
    align: int = -1,
    layout: Any = "default",
) -> BufferView:
    """New, uninitialised memory: "local", "shared", "shared.dyn", or "global" in host code."""
    check_layout(layout)
    builder, kind, element = current(), as_scope(scope), as_dtype(dtype)
    if kind == "global" and builder.kernel_frame is not None:
        raise error("a kernel cannot allocate global memory", "use T.alloc_shared or T.alloc_local")
    if kind in ("shared", "shared.dyn"):
        require_device("allocating shared memory")
    name, given = builder.name_hint or "buffer", as_sequence(shape)
    if kind in ("shared", "local"):
        given = tuple(as_constant(extent, f"the size of {kind} memory") for extent in given)
        if math.prod(given) == 0:
            raise error(f"{kind} memory cannot be empty")
    data = Var(name, Pointer(element, kind))
    view = make_view(name, data, element, [as_integer(extent, "an extent") for extent in given])
    if kind == "global":
        align = _alignment(align, _WORKSPACE_ALIGNMENT, element, most=_WORKSPACE_ALIGNMENT)
        for extent in view.ir.shape:
            valid = build.binary(ops.GREATER_EQUAL, extent, build.integer(0))
            builder.require(valid, "argument", f"an extent of `{name}` is negative: ", extent)
    builder.emit(
        Allocate(
            data,
            build.product(view.ir.shape),
            _alignment(align, _DEFAULT_ALIGNMENT, element),
            builder.span,
        )
    )
    return view


def alloc_shared(
    shape: Any, dtype: TypeLike = "float32", *, align: int = -1, layout: Any = None
) -> BufferView:
    """Uninitialised memory of a constant size that the threads of a block share."""
    return alloc_buffer(shape, dtype, scope="shared", align=align, layout=layout)


def alloc_local(
    shape: Any, dtype: TypeLike = "float32", *, align: int = -1, layout: Any = None
) -> BufferView:
    """An uninitialised array of a constant size that belongs to one thread."""
    return alloc_buffer(shape, dtype, scope="local", align=align, layout=layout)


def workspace(shape: Any, dtype: TypeLike = "float32") -> BufferView:
    """Scratch memory on the device for this call. It holds whatever the last user left."""
    require_host("asking for workspace")
    return alloc_buffer(shape, dtype)


def alloc_scalar(dtype: TypeLike = "float32", scope: str = "local") -> Value:
    """An uninitialised scalar that is read and written by name."""
    builder = current()
    if scope == "local":
        var = Var(builder.name_hint or "scalar", as_dtype(dtype))
        builder.emit(Let(var, None, builder.span))
        builder.mutable.add(var)
        scalar = Value(var, var)
    else:
        scalar = alloc_buffer((1,), dtype, scope=scope, align=1)[0].as_reference()
    builder.aliases.append(scalar)
    return scalar


def local_scalar(dtype: TypeLike = "float32") -> Value:
    """An uninitialised variable that belongs to one thread."""
    return alloc_scalar(dtype, "local")


def shared_scalar(dtype: TypeLike = "float32") -> Value:
    """An uninitialised variable that the threads of a block share."""
    return alloc_scalar(dtype, "shared")


def decl_buffer(
    shape: Any,
    dtype: TypeLike = "float32",
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    byte_offset: Any = None,
    *,
    scope: str | None = None,
    align: int = -1,
    layout: Any = "default",
) -> BufferView:
    """A view of the memory at the pointer `data`, or new memory without one."""
    check_layout(layout)
    if data is None:
        if any(option is not None for option in (strides, elem_offset, byte_offset)):
            raise error("strides and offsets describe existing memory", "pass data=pointer")
        return alloc_buffer(shape, dtype, scope=scope or "global", align=align)
    pointer, element = values.as_pointer(data, "data"), as_dtype(dtype)
    actual = build.pointer_of(pointer).scope
    if scope is not None and as_scope(scope).split(".")[0] != actual.split(".")[0]:
        raise error(f"data points to {actual} memory, not {scope}", "leave scope= out")
    if byte_offset is not None:
        pointer = advance(retype(pointer, UINT8), as_integer(byte_offset, "an offset"))
    if elem_offset is not None:
        pointer = advance(retype(pointer, element), as_integer(elem_offset, "an offset"))
    extents = [as_integer(extent, "an extent") for extent in as_sequence(shape)]
    steps = None
    if strides is not None:
        steps = [current().share(as_integer(s, "a stride"), "stride") for s in as_sequence(strides)]
        if len(steps) != len(extents):
            raise error(f"expected {len(extents)} strides, one for each axis, found {len(steps)}")
    return make_view(current().name_hint or "view", pointer, element, extents, steps)


class SMEMPool:
    """Carves buffers out of a kernel's dynamic shared memory. Call `commit` after the last."""

    def __init__(self) -> None:
        builder = require_device("T.SMEMPool")
        self._data = Var(builder.name_hint or "pool", Pointer(UINT8, "shared.dyn"))
        self._frame, self._position = builder.frame, len(builder.frame.statements)
        self._committed = False
        self.offset: Any = 0
        self.max_offset: Any = 0
        self._inserted: Allocate | None = None
        self._reserve()

    def _reserve(self) -> None:
        """Keep the allocation, which precedes every view, as large as all of them."""
        builder, before = current(), self._frame.inserted[self._position]
        size = Allocate(self._data, values.as_expr(self.max_offset), _MAX_ALIGNMENT, builder.span)
        before[:] = [stmt for stmt in before if stmt is not self._inserted] + [size]
        self._inserted = size

    def alloc(self, shape: Any, dtype: TypeLike = "float32", *, align: int = 0) -> BufferView:
        """The next free part of the pool, aligned to 16 bytes unless `align` says otherwise."""
        if self._committed:
            raise error("the pool has been committed", "call commit() after the last alloc()")
        element = as_dtype(dtype)
        step = _alignment(align, 16, element)
        start = (self.offset + step - 1) // step * step
        view = decl_buffer(shape, dtype, Value(self._data), byte_offset=start)
        count = math.prod(extent_value(as_integer(x, "an extent")) for x in as_sequence(shape))
        self.move_base_to(start + count * element.bytes)
        return view

    def move_base_to(self, offset: Any) -> None:
        """Make the next buffer start at this byte offset, so that buffers can overlap."""
        self.offset = extent_value(as_integer(offset, "an offset"))
        self.max_offset = extent_value(values.apply(ops.MAXIMUM, self.max_offset, self.offset).expr)
        self._reserve()

    def commit(self) -> None:
        """End the pool. Its size is passed at launch."""
        self._committed = True
