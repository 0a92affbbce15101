"""Tensor parameters: giving each its shape, strides and dtype."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from typing import Any

from ferrule.ir import analysis, build, nodes, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Const, Expr, Let, TensorParam, Var
from ferrule.ir.types import INT64, MAX_RANK, Pointer
from ferrule.lang.builtins import operations
from ferrule.lang.builtins.allocation import check_layout
from ferrule.lang.core import values
from ferrule.lang.core.annotations import BufferType
from ferrule.lang.core.buffers import BufferView, advance, as_sequence, make_view
from ferrule.lang.core.context import current, error, require_host
from ferrule.lang.core.values import Size, TypeName, Value, as_integer, storable
from ferrule.lang.parser.inlining import Interpreter


@dataclass(eq=False)
class Handle:
    """A tensor parameter before it has a shape."""

    name: str
    arrival: BufferType | None
    interpreter: Interpreter
    param: TensorParam | None = None

    @property
    def dtype(self) -> Any:
        """The dtype of the argument, in a `@T.jit` function."""
        return TypeName(self._arrived("dtype").dtype or "")

    def _arrived(self, what: str) -> BufferType:
        if self.arrival is None:
            raise error(
                f"`{self.name}` takes its {what} from an argument, but there is none",
                "give it one, or launch this @T.jit function from host code, "
                f"or call .specialize({self.name}=T.Buffer(shape, dtype))",
            )
        return self.arrival

    def match(self, wanted: BufferType, name: str) -> BufferView:
        builder = current()
        dtype = wanted.dtype or self._arrived("dtype").dtype
        shape = self._arrived("shape").shape if wanted.shape is None else wanted.shape
        if dtype is None or shape is None:
            raise error(f"`{self.name}` must be specialized with both a shape and a dtype")
        if len(shape) + (dtype.lanes > 1) > MAX_RANK:
            raise error(f"a tensor has at most {MAX_RANK} axes, but `{name}` has {len(shape)}")
        if wanted.align > 0 and wanted.align & wanted.align - 1:
            raise error(f"an alignment is a power of two, not {wanted.align}")
        extents = tuple(map(self._extent, shape))
        data = Var(name, Pointer(storable(dtype), "global"))
        buffer = nodes.Buffer(name, data, dtype, extents, build.dense_strides(extents))
        self.param = TensorParam(buffer, wanted.align if wanted.align > 0 else None, builder.span)
        return BufferView(buffer)

    def match_strided(
        self, wanted: BufferType, name: str, strides: object, offset: object
    ) -> BufferView:
        """Arguments are contiguous, so any other layout is a view of an argument's elements."""
        builder, known = current(), self._sizes_with_values()
        dense = self.match(wanted, name).ir
        steps = dense.strides if strides is None else tuple(map(self._term, as_sequence(strides)))
        start = build.integer(0) if offset is None else self._term(offset)
        if len(steps) != len(dense.shape):
            raise error(f"expected {len(dense.shape)} strides, one for each axis, not {len(steps)}")
        differences, defined = [], self._sizes_with_values()
        for given, actual in zip((*steps, start), (*dense.strides, build.integer(0)), strict=True):
            if isinstance(given, Var) and given not in defined:
                builder.emit(Let(given, build.cast(actual, build.dtype_of(given)), builder.span))
                defined.add(given)
            if build.cast(given, INT64) != build.cast(actual, INT64):
                differences.append((given, actual))
        is_sized_by_argument = any(isinstance(x, Var) and x not in known for x in dense.shape)
        if is_sized_by_argument or all(
            isinstance(x, Var) and x not in known for x, _ in differences
        ):
            for given, actual in differences:
                message = (f"`{name}` has a stride or offset of ", actual, ", not ", given)
                builder.require(build.binary(ops.EQUAL, given, actual), "argument", *message)
            return BufferView(dense)
        elements = Size(INT64, None)
        flat = self.match(BufferType((elements,), dense.dtype, align=wanted.align), name).ir
        assert self.param is not None
        self.param = replace(self.param, is_flat=True)
        first = last = Value(start).astype("int64")
        for extent, step in zip(dense.shape, steps, strict=True):
            reach = (Value(extent).astype("int64") - 1) * Value(step)
            first, last = first + operations.min(reach, 0), last + operations.max(reach, 0)
        is_empty = Value(build.product(dense.shape)) == 0
        builder.require((is_empty | (first >= 0)).expr, "argument", f"`{name}` starts too early")
        too_short = (f"`{name}` needs ", (last + 1).expr, " elements, but the tensor has ")
        builder.require((is_empty | (last < elements)).expr, "argument", *too_short, elements.expr)
        return make_view(name, advance(flat.data, start), dense.dtype, dense.shape, steps)

    def _term(self, number: object) -> Expr:
        return (
            self._extent(number)
            if isinstance(number, str | Size)
            else as_integer(number, "a stride")
        )

    def _sizes_with_values(self) -> set[Var | None]:
        """Every variable that has a value so far: parameters, the sizes in their shapes, locals."""
        known = {analysis.declared(stmt) for stmt in current().frame.statements}
        for binding in self.interpreter.scope.names.values():
            value = binding.value
            if isinstance(value, Handle) and value.param:
                value = BufferView(value.param.buffer)
            if isinstance(value, BufferView):
                known.update(size for size in value.ir.shape if isinstance(size, Var))
            elif binding.kind == "parameter" and isinstance(value, Value):
                known.add(value.expr if isinstance(value.expr, Var) else None)
        return known

    def _extent(self, extent: Any) -> Expr:
        builder, scope = current(), self.interpreter.scope
        if isinstance(extent, values.Size) and extent.name is not None:
            if scope.binding(extent.name) is None:
                scope.bind(extent.name, Value(Var(extent.name, extent.type)), "size")
            extent = extent.name
        if isinstance(extent, str):
            if extent.isidentifier() and scope.binding(extent) is None:
                scope.bind(extent, TypeName("int32")(extent).read(), "size")
            formula = ast.parse(extent.strip(), mode="eval").body
            for part in ast.walk(formula):
                part.__dict__.update(lineno=builder.span.line, end_lineno=0, col_offset=0)
            extent = self.interpreter.evaluate(formula)
        declared = {analysis.declared(stmt) for stmt in builder.frame.statements}
        found = builder.expand(
            values.as_integer(extent, "an extent"),
            lambda expr: declared.isdisjoint(visit.subexpressions(expr)),
        )
        if found is None:
            raise error("a parameter's extent must follow from sizes and scalar parameters")
        if isinstance(found, Const) and found.value < 0:
            raise error(f"an extent cannot be {found.value}", 'name a size instead, as in ("n",)')
        return found


def match_buffer(
    param: Any,
    shape: Any = None,
    dtype: str | None = "float32",
    *,
    strides: Any = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
    layout: Any = "default",
) -> Any:
    """Give a `T.handle` parameter its shape and dtype. Sizes in the shape come from each call."""
    builder = require_host("T.match_buffer")
    check_layout(layout)
    if not isinstance(param, Handle):
        raise error(f"expected a T.handle parameter, found {values.describe(param)}")
    if param.param is not None:
        raise error(f"`{param.name}` already has a buffer", "use .view() for another shape")
    if len(builder.frames) > 1 or scope != "global":
        raise error("a parameter is matched outside any run-time block, in global memory")
    wanted, name = BufferType(shape, dtype, align=align), builder.name_hint or param.name
    if elem_offset is None and (strides is None or not as_sequence(strides)):
        return param.match(wanted, name)
    return param.match_strided(wanted, name, strides, elem_offset)
