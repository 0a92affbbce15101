"""Buffers as kernels use them: elements, pointers and views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast, overload

from ferrule.errors import FerruleError
from ferrule.ir import build, nodes
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Address, Call, Const, Expr, Load, Stmt, Var
from ferrule.ir.types import INT32, INT64, DType, Pointer, Scope
from ferrule.lang.core import promotion, slicing, values
from ferrule.lang.core.authorship import is_own_file
from ferrule.lang.core.context import CUT_SHORT, current, error
from ferrule.lang.core.expansion import MAX_COPIES
from ferrule.lang.core.values import (
    Index,
    Numeric,
    TypeLike,
    TypeName,
    Value,
    as_constant,
    as_dtype,
    as_integer,
    computed,
)

_ZERO, _ONE = build.integer(0), build.integer(1)


def extent_value(extent: Expr) -> Index:
    """An extent as kernels see it: a Python int when it is a constant."""
    return int(extent.value) if isinstance(extent, Const) else Value(extent)


def as_sequence(items: object) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def _count(number: int, singular: str, plural: str) -> str:
    return f"{number} {singular if number == 1 else plural}"


class BufferView:
    """Typed, shaped memory. Indexing reads or writes an element; slicing gives a view."""

    if TYPE_CHECKING:  # The second form is `T.Buffer(shape, dtype)`, which describes a parameter.

        @overload
        def __init__(
            self, buffer: nodes.Buffer, indexed: tuple[BufferView, int] | None = None
        ) -> None: ...
        @overload
        def __init__(
            self, shape: object = None, dtype: TypeLike | None = "float32", *, align: int = -1
        ) -> None: ...

    def __init__(  # type: ignore[misc]
        self, buffer: nodes.Buffer, indexed: tuple[BufferView, int] | None = None
    ) -> None:
        self.ir = buffer
        self._indexed = indexed

    @property
    def shape(self) -> tuple[Index, ...]:
        """The extents, as Python ints where they are constants."""
        return tuple(map(extent_value, self.ir.shape))

    @property
    def strides(self) -> tuple[Index, ...]:
        """The distance in elements between neighbours along each axis."""
        return tuple(map(extent_value, self.ir.strides))

    def stride(self, axis: int | None = None) -> Index | tuple[Index, ...]:
        """One of `strides`, or all of them, as PyTorch spells it."""
        return self.strides if axis is None else self.strides[axis]

    @property
    def dtype(self) -> TypeName:
        return TypeName(self.ir.dtype)

    @property
    def ndim(self) -> int:
        return len(self.ir.shape)

    @property
    def size(self) -> Index:
        """The number of elements."""
        return extent_value(build.product(self.ir.shape))

    @property
    def data(self) -> Value:
        """The pointer to the first element."""
        return Value(self.ir.data)

    @property
    def sub(self) -> BufferView:
        """TIRx's spelling of a writable slice: `B.sub[2, :]` is `B[2, :]`."""
        return self

    @property
    def is_dense(self) -> bool:
        uncut = current().uncut_lengths
        dense = build.dense_strides(self.ir.shape)
        axes = zip(self.ir.shape, self.ir.strides, dense, strict=True)
        return all(uncut.get(size, size) == _ONE or step == wanted for size, step, wanted in axes)

    def as_dense(self) -> BufferView | None:
        """This view if it is contiguous, which may depend on no slice having been cut short."""
        if self.is_dense:
            return self
        builder = current()
        shape = self.ir.shape[:1] + tuple(
            (builder.needed_constant(size) or size) if size in builder.uncut_lengths else size
            for size in self.ir.shape[1:]
        )
        whole = BufferView(replace(self.ir, shape=shape))
        return whole if whole.is_dense else None

    def scope(self) -> Scope:
        return build.pointer_of(self.ir.data).scope

    def misuse_as_value(self) -> FerruleError:
        whole, given = self._indexed or (self, 0)
        return whole._wrong_index_count(given)

    def _wrong_index_count(self, given: int) -> FerruleError:
        example = ", ".join("ijklmnop"[: self.ndim]) or "()"
        return error(
            f"`{self.ir.name}` has {_count(self.ndim, 'axis', 'axes')}, "
            f"but {_count(given, 'index is', 'indices are')} given",
            f"an element is {self.ir.name}[{example}]",
        )

    def __bool__(self) -> bool:
        raise self.misuse_as_value()

    def __iter__(self) -> Iterator[Value]:
        builder = current()
        if self.ndim and not is_own_file(builder.span.file):
            most = builder.uncut_length(self.ir.shape[0])
            if most is not None and 0 < most.value <= MAX_COPIES:
                return map(SliceReader(self), range(int(most.value)))
        length = builder.needed_constant(self.ir.shape[0]) if self.ndim else None
        if length is None:
            raise error(
                "a buffer needs a constant length to be unpacked", "loop over range(len(B))"
            )
        if length.value > MAX_COPIES:
            raise error(f"cannot unroll more than {MAX_COPIES} elements", "loop over range(len(B))")
        # Each element is read when its turn comes, as in Python.
        return map(self.__getitem__, range(int(length.value)))

    def _index(self, axis: int, index: object, width: int = 1) -> Expr:
        expr = as_integer(index, "an index")
        known, extent = build.known_int(expr), build.known_int(self.ir.shape[axis])
        # An unrolled loop's index may be out of range in a branch that is never taken.
        guarded = isinstance(index, Value) and any(f.kind == "branch" for f in current().frames)
        if known is None or guarded:
            return expr
        if known < 0:
            hint = f"indices do not wrap: write {self.ir.name}.shape[{axis}] - {-known}"
            raise error(f"index {known} of `{self.ir.name}` is negative", hint)
        if extent is not None and known + width > extent:
            what = f"index {known}" if width == 1 else f"a vector of {width} at index {known}"
            raise error(
                f"{what} is out of range for axis {axis} of `{self.ir.name}`",
                f"that axis has {_count(extent, 'element', 'elements')}",
            )
        return expr

    def _element(self, key: object, dtype: DType | None = None) -> Load:
        indices, dtype = as_sequence(key), dtype or self.ir.dtype
        if any(isinstance(index, slice) for index in indices):
            raise error("a slice is not one element", "use a loop, vload and vstore, or tile.store")
        if len(indices) != self.ndim:
            raise self._wrong_index_count(len(indices))
        width, rest = divmod(dtype.lanes, self.ir.dtype.lanes)
        if dtype.element != self.ir.dtype.element or rest:
            raise error(
                f"`{self.ir.name}` holds {self.ir.dtype}, so it cannot be accessed as {dtype}",
                f'convert the value, or reinterpret the memory with .view("{dtype.element}")',
            )
        if width > 1 and self.ir.strides[-1:] != (_ONE,):
            raise error(f"the last axis of `{self.ir.name}` is not contiguous, as a vector needs")
        exprs = tuple(
            self._index(axis, index, width if axis == self.ndim - 1 else 1)
            for axis, index in enumerate(indices)
        )
        return Load(self.ir, exprs, dtype, current().span)

    # Types do not know the rank, so a row is a buffer to a type checker only as `B[i, :]`.
    @overload
    def __getitem__(self, key: Index | tuple[Index, ...]) -> Value: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: slice | tuple[Index | slice, ...]) -> BufferView: ...
    def __getitem__(self, key: Any) -> Any:
        indices = as_sequence(key)
        if len(indices) < self.ndim or any(isinstance(index, slice) for index in indices):
            return self._slice(indices)
        element = self._element(indices)
        return computed(element, element)

    def __setitem__(self, key: Index | tuple[Index, ...], value: Numeric) -> None:
        values.store(self._element(key), value)

    def vload(self, indices: Index | Sequence[Index], dtype: TypeLike | None = None) -> Value:
        """Read adjacent elements as one vector. The address must be aligned to its size."""
        element = self._element(indices, as_dtype(dtype) if dtype else None)
        return computed(element, element)

    def vstore(self, indices: Index | Sequence[Index], value: Numeric) -> None:
        """Write a vector to adjacent elements. The address must be aligned to its size."""
        lanes = promotion.natural_type(values.operand(value)).lanes
        dtype = self.ir.dtype.with_lanes(max(lanes, self.ir.dtype.lanes))
        values.store(self._element(indices, dtype), value)

    def ptr_to(self, indices: Index | Sequence[Index]) -> Value:
        """The address of an element."""
        indices = as_sequence(indices)
        if len(indices) != self.ndim:
            raise self._wrong_index_count(len(indices))
        return computed(self._address([as_integer(index, "an index") for index in indices]))

    def access_ptr(self, access_mask: str = "rw", *, offset: Index = 0) -> Value:
        """The address `offset` elements after the first. The mask is not needed."""
        return computed(advance(self.ir.data, as_integer(offset, "an offset")))

    def _address(self, indices: Sequence[Expr]) -> Expr:
        return Address(self.ir, tuple(indices), Pointer(self.ir.dtype, self.scope()))

    def _slice(self, key: tuple[Any, ...]) -> BufferView:
        if len(key) > self.ndim:
            raise self._wrong_index_count(len(key))
        builder, name, fixed = current(), self._view_name(), []
        starts, shape, strides = [], [], []
        for axis, index in enumerate(key + (slice(None),) * (self.ndim - len(key))):
            whole = self.ir.shape[axis]
            if not isinstance(index, slice):
                starts.append(self._index(axis, index))
                fixed.append((starts[-1], whole))
                continue
            start, extent, step = slicing.select(index, whole, name)
            starts.append(start)
            shape.append(extent)
            strides.append(build.product((self.ir.strides[axis], step)))
            if step == _ONE:
                strides[-1] = self.ir.strides[axis]
        moved = any(start != _ZERO for start in starts)
        view = self._view(self._address(starts) if moved else self.ir.data, shape, strides).ir
        for index, whole in fixed:
            position = builder.share(build.widened(index) if whole.type == INT64 else index)
            view = replace(view, fixed_axes=(*view.fixed_axes, (position, whole)))
        return BufferView(view, (self, len(fixed)))

    def _view(
        self,
        pointer: Expr,
        shape: Sequence[Expr],
        strides: Sequence[Expr] | None = None,
        dtype: DType | None = None,
    ) -> BufferView:
        view = make_view(self._view_name(), pointer, dtype or self.ir.dtype, shape, strides)
        return BufferView(replace(view.ir, fixed_axes=self.ir.fixed_axes))

    def _view_name(self) -> str:
        return current().name_hint or self.ir.name

    def view(self, *shape: Index | Sequence[Index] | TypeLike) -> BufferView:
        """The same memory with another shape (one extent may be -1), or as another dtype."""
        if len(shape) == 1 and isinstance(shape[0], str):
            return self._view_as(as_dtype(shape[0]))
        if self.as_dense() is None:
            raise error(f"`{self.ir.name}` is not contiguous, so it cannot be reshaped")
        given = as_sequence(shape[0]) if len(shape) == 1 else shape
        extents = [as_integer(extent, "an extent") for extent in given]
        size, unknown = build.product(self.ir.shape), build.integer(-1)
        if extents.count(unknown) > 1:
            raise error("only one extent of a view can be -1")
        if unknown in extents:
            others = build.product(tuple(extent for extent in extents if extent != unknown))
            rest = build.binary(ops.FLOORMOD, size, others)
            if build.known_int(rest):
                raise error(f"the {self.size} elements of `{self.ir.name}` do not fill that shape")
            if build.known_int(others) != 1:
                uneven = (
                    f"`{self.ir.name}` has ",
                    size,
                    " elements, but a view needs a multiple of ",
                )
                _require(build.binary(ops.EQUAL, rest, _ZERO), *uneven, others)
            extents[extents.index(unknown)] = build.binary(ops.FLOORDIV, size, others)
        view = self._view(self.ir.data, extents)
        needed = build.product(view.ir.shape)
        fits = build.binary(ops.LESS_EQUAL, needed, size)
        if fits == build.FALSE:
            raise error(f"the view has {view.size} elements, but `{self.ir.name}` has {self.size}")
        if unknown not in map(values.as_expr, given):
            for extent in view.ir.shape:
                fits = build.binary(ops.AND, fits, build.binary(ops.GREATER_EQUAL, extent, _ZERO))
            message = (f"a view of `{self.ir.name}` needs ", needed, " elements, but it has ", size)
            _require(fits, *message)
        return view

    def _view_as(self, dtype: DType) -> BufferView:
        shape, strides = list(self.ir.shape), list(self.ir.strides)
        old, new = self.ir.dtype.bytes, dtype.bytes

        def rescale(count: Expr) -> Expr:
            if (build.known_int(count) or 0) * old % new:
                raise error(f"the rows of `{self.ir.name}` are not a whole number of {dtype}")
            if old > new:
                return build.product((count, build.integer(old // new)))
            return build.binary(ops.FLOORDIV, count, build.integer(new // old))

        if old != new:
            if strides[-1:] != [_ONE]:
                raise error(f"`{self.ir.name}` needs a contiguous last axis to be seen as {dtype}")
            if self.ndim > 1 and new > old:
                rest = build.binary(ops.FLOORMOD, shape[-1], build.integer(new // old))
                message = f"the rows of `{self.ir.name}` are not a whole number of {dtype}: "
                _require(build.binary(ops.EQUAL, rest, _ZERO), message, shape[-1])
            shape[-1] = rescale(shape[-1])
            strides[:-1] = map(rescale, strides[:-1])
        kept = None if self.is_dense else strides
        return self._view(self.ir.data, shape, kept, dtype)

    def permute(self, *axes: Any) -> BufferView:
        """The same memory with its axes in another order."""
        given = as_sequence(axes[0]) if len(axes) == 1 else axes
        order = [as_constant(axis, "an axis") for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise error(f"expected each axis from 0 to {self.ndim - 1} once, found {order}")
        shape, strides = ([items[i] for i in order] for items in (self.ir.shape, self.ir.strides))
        return self._view(self.ir.data, shape, strides)


@dataclass(eq=False)
class SliceReader:
    """Reads in turn the elements of a slice that the end of its axis may have cut short."""

    view: BufferView
    # Each fails if its element is missing. A loop can make it its exit instead.
    checks: list[Stmt] = field(default_factory=list)

    def __call__(self, index: int) -> Value:
        builder = current()
        exists = build.binary(ops.LESS, build.integer(index), self.view.ir.shape[0])
        builder.require(exists, "assert", CUT_SHORT)
        self.checks.append(builder.frame.statements[-1])
        return self.view[index]


def slice_readers(iterator: Any) -> list[SliceReader]:
    """Those whose end is the iterator's end too."""
    if type(iterator) not in (map, zip, enumerate):
        return []
    _, parts, *is_strict = iterator.__reduce__()
    if isinstance(parts[0] if parts else None, SliceReader):
        return [parts[0]]
    return [] if is_strict else [reader for part in parts for reader in slice_readers(part)]


def _require(condition: Expr, *message: str | Expr) -> None:
    """Refuse a view at run time. Only host code can show the numbers."""
    builder = current()
    if builder.kernel_frame is None:
        builder.require(condition, "argument", *message)
    elif not is_own_file(builder.span.file):
        builder.require(condition, "assert", "the elements of this buffer do not fit that view")


def retype(pointer: Expr, dtype: DType) -> Expr:
    wanted = Pointer(values.storable(dtype), build.pointer_of(pointer).scope)
    return pointer if pointer.type == wanted else Call(ops.POINTER_CAST, (pointer,), wanted)


def advance(pointer: Expr, elements: Expr) -> Expr:
    """The address some elements further on."""
    if build.known_int(elements) == 0:
        return pointer
    base, kind = current().share(pointer, "base"), build.pointer_of(pointer)
    assert isinstance(base, Var)
    # Nothing says how far the memory reaches, so the offset may need all 64 bits.
    reach = build.const(1 << 48, INT64) if kind.scope == "global" else build.integer(INT32.highest)
    return Address(
        nodes.Buffer(base.name, base, kind.pointee, (reach,), (_ONE,)), (elements,), kind
    )


def make_view(
    name: str,
    pointer: Expr,
    dtype: DType,
    shape: Sequence[Expr],
    strides: Sequence[Expr] | None = None,
) -> BufferView:
    builder = current()
    data = builder.share(retype(pointer, dtype), name)
    assert isinstance(data, Var)
    for extent in shape:
        if (build.known_int(extent) or 0) < 0:
            raise error(f"an extent cannot be negative, but one is {build.known_int(extent)}")

    def fixed(expr: Expr, role: str) -> Expr:
        known = build.known_int(expr)
        return builder.share(expr, f"{name}_{role}") if known is None else build.integer(known)

    extents = tuple(fixed(extent, "extent") for extent in shape)
    if strides is None:
        steps = build.dense_strides(extents)
    else:
        steps = tuple(fixed(s, "stride") if builder.can_change(s) else s for s in strides)
    return BufferView(nodes.Buffer(name, data, dtype, extents, steps))


def address_of(element: Any) -> Value:
    """The address of a buffer, of one of its elements, or of a variable."""
    if isinstance(element, BufferView):
        return element.data
    if hasattr(element, "as_operand"):  # TIRx names a tensor map by its address.
        return cast(Value, element.as_operand())
    place = element.place if isinstance(element, Value) else None
    if isinstance(place, Load):
        return computed(BufferView(place.buffer)._address(place.indices))
    if place is None or isinstance(place.type, Pointer):
        raise error("only a buffer, an element or a variable has an address")
    current().note_assignment(place)
    return computed(Call(ops.ADDRESS_OF, (place,), Pointer(place.type, "local")))
