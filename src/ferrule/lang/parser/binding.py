"""Binding a kernel's parameters to arguments, with the checks that a call must pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.ir import analysis, build, clone, printer, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import (
    Body,
    Call,
    Const,
    Expr,
    Fail,
    Function,
    Jump,
    Label,
    Launch,
    Let,
    Stmt,
    TensorParam,
    Var,
)
from ferrule.ir.types import BOOL, INT32, INT64, MAX_ELEMENTS, DType
from ferrule.lang.core import promotion, values
from ferrule.lang.core.annotations import BufferType
from ferrule.lang.core.buffers import BufferView, retype
from ferrule.lang.core.context import current, error
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.core.values import Size, Value


@dataclass(frozen=True)
class _Arrival:
    """A tensor argument, with as many extents as its parameter."""

    pointer: Expr
    extents: Sequence[Expr]
    shown: Sequence[str | Expr]


def _wanted_shape(param: TensorParam, element: DType) -> tuple[Expr, ...]:
    """A buffer of vectors takes a tensor of their elements, with one more axis."""
    dtype = param.buffer.dtype
    lanes = () if element == dtype else (build.integer(dtype.lanes),)
    return (*param.buffer.shape, *lanes)


def _listed(items: Sequence[str | Expr]) -> list[str | Expr]:
    parts = [part for item in items for part in (", ", item)][1:]
    return ["(", *parts, ",)" if len(items) == 1 else ")"]


class _Binder:
    def __init__(self, kernel: Function) -> None:
        self._kernel = kernel
        self._builder = current()
        self._bound: set[Var] = set()
        self._alignments = analysis.Origins(kernel.body).alignments()

    def _require(self, condition: Expr, name: str, *message: str | Expr) -> None:
        subject = f"{self._kernel.name}: `{name}` "
        if condition == build.FALSE and all(isinstance(x, str | Const) for x in message):
            text = "".join(str(x.value) if isinstance(x, Const) else str(x) for x in message)
            raise error(subject + text)
        self._builder.require(condition, "argument", subject, *message)

    def define(self, var: Var, value: Expr) -> None:
        self._builder.emit(Let(var, value, self._builder.span))
        self._bound.add(var)

    def scalar(self, param: Var, argument: object) -> None:
        wanted = build.dtype_of(param)
        if not values.is_numeric(argument):
            raise error(
                f"`{param.name}` of `{self._kernel.name}` takes {wanted}, "
                f"but this is {values.describe(argument)}"
            )
        if isinstance(argument, Value) and wanted.is_integer:
            given = promotion.common_type([argument.expr])
            if given.is_integer and given.lanes == 1:
                argument = Value(self._builder.share(argument.expr, param.name))
                fits: Expr = build.TRUE
                if given.lowest < wanted.lowest:
                    fits = (argument >= wanted.lowest).expr
                if given.highest > wanted.highest:
                    fits = build.binary(ops.AND, fits, (argument <= wanted.highest).expr)
                message = (f"is {wanted}, which cannot hold ", argument.expr, "; make it T.int64")
                self._require(fits, param.name, *message)
        self.define(param, values.convert(argument, wanted))

    def arrival(self, param: TensorParam, argument: object, *, exact_rank: bool) -> _Arrival:
        name, dtype = param.buffer.name, param.buffer.dtype
        subject = f"`{name}` of `{self._kernel.name}`"
        if not isinstance(argument, SlotTensor | BufferView):
            raise error(f"{subject} takes a tensor, but this is {values.describe(argument)}")
        element = argument.dtype.type
        if element not in (dtype, dtype.element):
            raise error(
                f"{subject} takes {dtype}, but this tensor holds {element}",
                "in a @T.jit function, a parameter annotated with a bare T.Buffer takes any dtype",
            )
        wanted = _wanted_shape(param, element)
        if isinstance(argument, SlotTensor):
            shown: list[str | Expr] = [argument.ask(host.SLOT_SHAPE)]
            pointer = argument.pointer(dtype)
            if exact_rank:
                rank = argument.ask(host.SLOT_RANK, result=INT32)
                is_right = build.binary(ops.EQUAL, rank, build.integer(len(wanted)))
                self._require(is_right, name, _expected(wanted), *shown)
                argument = SlotTensor(name, argument.slot, element, len(wanted))
            extents = argument.extents(len(wanted))
        else:
            if argument.scope() != "global" or argument.as_dense() is None:
                raise error(f"{subject} takes contiguous global memory, which this view is not")
            for index, extent in argument.ir.fixed_axes:
                holds = (Value(index) >= 0) & (Value(index) < Value(extent))
                message = ("is at index ", index, " of an axis whose extent is ", extent)
                self._require(holds.expr, name, *message)
            shape, pointer = argument.ir.shape, retype(argument.ir.data, dtype)
            shown = _listed(shape)
            padded = (build.integer(1),) * (len(wanted) - len(shape)) + shape
            folded = len(padded) - len(wanted) + 1
            extents = [build.product(padded[:folded]), *padded[folded:]] if wanted else []
        if not wanted and not exact_rank:
            is_single = build.binary(ops.EQUAL, values.as_expr(argument.size), build.integer(1))
            self._require(is_single, name, "must have one element, but has shape ", *shown)
        return _Arrival(pointer, extents, shown)

    def bind_sizes(self, param: TensorParam, arrival: _Arrival) -> list[int]:
        """Give new sizes their values. The axes that remain have to be compared."""
        remaining = []
        for axis, extent in enumerate(arrival.extents):
            size = param.buffer.shape[axis] if axis < len(param.buffer.shape) else None
            if not isinstance(size, Var) or size in self._bound:
                remaining.append(axis)
                continue
            dtype = build.dtype_of(size)
            if dtype.highest < min(MAX_ELEMENTS, build.dtype_of(extent).highest):
                self._require(
                    build.binary(ops.LESS_EQUAL, extent, build.integer(dtype.highest)),
                    param.buffer.name,
                    *("has shape ", *arrival.shown, f", but the size `{size.name}` is {dtype}"),
                    f", which ends at {dtype.highest}; declare it with T.int64()",
                )
            is_plain = isinstance(extent, Const) or extent.type == dtype
            checked = Call(host.CHECKED_EXTENT, (extent,), dtype)
            self.define(size, build.cast(extent, dtype) if is_plain else checked)
        return remaining

    def check(self, param: TensorParam, arrival: _Arrival, axes: Sequence[int]) -> None:
        buffer = param.buffer
        wanted = (*buffer.shape, build.integer(buffer.dtype.lanes))[: len(arrival.extents)]
        matches: Expr = build.TRUE
        for axis in axes:
            sides = (build.cast(x[axis], INT64) for x in (arrival.extents, wanted))
            matches = build.binary(ops.AND, matches, build.binary(ops.EQUAL, *sides))
        sizes = (x for axis in axes for x in visit.subexpressions(wanted[axis]))
        named = dict.fromkeys(size for size in sizes if isinstance(size, Var))
        where = [part for size in named for part in (f", and {size.name} is ", size)]
        self._require(matches, buffer.name, _expected(wanted), *arrival.shown, *where)
        self.define(buffer.data, arrival.pointer)
        align = param.align or self._alignments.get(buffer.data, 1)
        if align > 1:
            self._require(
                Call(host.IS_ALIGNED, (buffer.data, build.integer(align)), BOOL),
                buffer.name,
                f"must start at a multiple of {align} bytes, but does not; pass a fresh copy",
            )

    def tensors(self, pairs: Sequence[tuple[Any, Any]], *, exact_rank: bool) -> None:
        arrivals = [
            (param, self.arrival(param, argument, exact_rank=exact_rank and not param.is_flat))
            for param, argument in pairs
            if isinstance(param, TensorParam)
        ]
        remaining = [self.bind_sizes(*pair) for pair in arrivals]
        for (param, arrival), axes in zip(arrivals, remaining, strict=True):
            self.check(param, arrival, axes)


def _expected(shape: Sequence[Expr]) -> str:
    text = "".join(map(str, _listed([printer.expression(extent) for extent in shape])))
    return f"must have shape {text}, but has shape "


def bind_slots(kernel: Function) -> None:
    """Bind parameter i to slot i, whose dtype the caller has checked."""
    binder, pairs = _Binder(kernel), []
    for slot, param in enumerate(kernel.params):
        if isinstance(param, TensorParam):
            pairs.append((param, SlotTensor(param.buffer.name, slot, param.buffer.dtype.element)))
            continue
        dtype = build.dtype_of(param)
        if dtype.lanes > 1:
            raise error(
                f"`{param.name}` is a {dtype}, which only host code can pass",
                "pass a tensor, or one scalar for each lane",
            )
        binder.define(param, Call(host.SLOT_ELEMENT, (*map(build.integer, (slot, 0)),), dtype))
    binder.tensors(pairs, exact_rank=True)


def launch(kernel: Function, arguments: Sequence[object]) -> None:
    """Put a copy of the kernel's host and device code here."""
    builder, copy = current(), clone.function(kernel)
    binder, pairs = _Binder(copy), list(zip(copy.params, arguments, strict=True))
    for param, argument in pairs:
        if isinstance(param, Var):
            binder.scalar(param, argument)
    binder.tensors(pairs, exact_rank=False)
    with builder.leavable(end := Label(kernel.name)):
        for stmt in returning_to(end, copy.body):
            builder.emit(stmt)


def returning_to(end: Label, body: Body) -> Body:
    """A `return` in a kernel's host part ends only that kernel, unless it follows a failure."""
    changed: list[Stmt] = []
    for stmt in body:
        has_failed = bool(changed) and isinstance(changed[-1], Fail)
        if isinstance(stmt, Jump) and stmt.to == "return" and not has_failed:
            stmt = Jump(end, stmt.span)
        elif not isinstance(stmt, Launch):
            stmt = visit.map_bodies(stmt, lambda inner: returning_to(end, inner))
        changed.append(stmt)
    return tuple(changed)


def type_of_tensor(name: str, argument: object) -> BufferType | None:
    """What a parameter learns from its argument when its annotation leaves it open."""
    shape: list[object]
    if isinstance(argument, SlotTensor):
        shape = [None] * (1 if argument.rank is None else argument.rank)
    elif isinstance(argument, BufferView):
        # A template sees `x[i : i + 4]` as 4 elements, and the launch checks that it has them.
        uncut = current().uncut_lengths
        shape = [build.known_int(uncut.get(extent, extent)) for extent in argument.ir.shape]
    else:
        return None
    extents = [
        extent if isinstance(extent, int) else Size(INT64, f"{name}_extent{axis}")
        for axis, extent in enumerate(shape)
    ]
    return BufferType(extents, argument.dtype)
