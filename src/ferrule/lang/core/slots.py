"""A call's tensors as host code sees them: a fixed dtype, and a shape that is read from a slot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ferrule.errors import FerruleError
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr, Var
from ferrule.ir.types import BOOL, INT32, INT64, MAX_RANK, DType, Pointer, Type
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, make_view
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Index, TypeName, Value, as_constant, computed


class SlotTensor:
    """An input, output or array field of a plugin. Its rank may be known only at run time."""

    def __init__(self, name: str, slot: int, dtype: DType, ndim: int | None = None) -> None:
        self.name = name
        self.slot = slot
        self.element = dtype
        self.rank = ndim

    def ask(self, op: Intrinsic, *args: int | Expr, result: Type = INT64) -> Expr:
        exprs = (build.integer(arg) if isinstance(arg, int) else arg for arg in (self.slot, *args))
        return Call(op, tuple(exprs), result)

    def pointer(self, dtype: DType | None = None) -> Expr:
        return self.ask(host.SLOT_DATA, result=Pointer(dtype or self.element, "global"))

    def variable(self, name: str, fact: Expr) -> Var:
        return current().let_on_entry(name, fact)

    def extents(self, rank: int) -> list[Expr]:
        """The shape with `rank` axes: further leading ones are folded, and missing ones are 1."""
        if rank in (0, self.rank):
            return [self.ask(host.SLOT_EXTENT, axis) for axis in range(rank)]
        first = self.ask(host.SLOT_PRODUCT, 0, 1 - rank or MAX_RANK)
        return [first, *(self.ask(host.SLOT_EXTENT, axis) for axis in range(1 - rank, 0))]

    def buffer(self, rank: int | None = None) -> BufferView:
        """The tensor as a buffer, which is flat when the rank is only known at run time."""
        if rank is None:
            rank = 1 if self.rank is None else self.rank
        shape = [self.variable(f"{self.name}_extent", x) for x in self.extents(rank)]
        return make_view(self.name, self.data.expr, self.element, shape)

    @property
    def dtype(self) -> Any:
        return TypeName(self.element)

    @property
    def ndim(self) -> Any:
        return Value(self.ask(host.SLOT_RANK, result=INT32)) if self.rank is None else self.rank

    @property
    def size(self) -> Any:
        """The number of elements."""
        return Value(self.ask(host.SLOT_PRODUCT, 0, MAX_RANK))

    @property
    def shape(self) -> Any:
        return SlotShape(self) if self.rank is None else tuple(map(Value, self.extents(self.rank)))

    def stride(self, axis: int | None = None) -> Index | tuple[Index, ...]:
        """The distance in elements between neighbours along an axis, or along each."""
        if axis is None:
            return tuple(prod(self.shape[i + 1 :]) for i in range(self._indexable().ndim))
        if self.rank is not None:
            axis = range(self.rank)[axis]
        return 1 if axis == -1 else prod(self.shape[axis + 1 :])

    @property
    def data(self) -> Any:
        return Value(self.variable(self.name, self.pointer()))

    def view(self, *shape: Any) -> Any:
        """The tensor as a buffer of another shape (one extent may be -1), or of another dtype."""
        return self.buffer().view(*shape)

    def misuse_as_value(self) -> FerruleError:
        return error(f"expected a number, found the tensor `{self.name}`", "index it in a kernel")

    def _indexable(self) -> BufferView:
        if self.rank is None:
            raise error(
                f"the rank of `{self.name}` is only known at run time, so it cannot be indexed",
                f"give it a shape first, as in `{self.name}.view(-1)`",
            )
        return self.buffer()

    def __getitem__(self, key: Any) -> Any:
        return self._indexable()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._indexable()[key] = value

    def __bool__(self) -> bool:
        raise error(f"the tensor `{self.name}` is not a condition", "test it with `is not None`")

    def __iter__(self) -> Iterator[Any]:
        raise error(f"the tensor `{self.name}` cannot be unpacked", "loop over range(len(x))")

    def vload(self, indices: Any, dtype: str | None = None) -> Any:
        return self._indexable().vload(indices, dtype)

    def vstore(self, indices: Any, value: Any) -> None:
        self._indexable().vstore(indices, value)

    def ptr_to(self, indices: Any) -> Any:
        return self._indexable().ptr_to(indices)


class SlotShape:
    """Some axes of a tensor whose rank is only known at run time."""

    def __init__(self, tensor: SlotTensor, axes: tuple[Expr, Expr] | None = None) -> None:
        self._tensor = tensor
        self._axes = axes

    def __getitem__(self, key: Any) -> Any:
        if self._axes is not None or (isinstance(key, slice) and key.step is not None):
            raise error("a slice of a shape of unknown rank can only be passed to T.prod")
        if not isinstance(key, slice):
            return computed(self._tensor.ask(host.SLOT_EXTENT, _axis(key)))
        stop = MAX_RANK if key.stop is None else key.stop
        start = 0 if key.start is None else key.start
        return SlotShape(
            self._tensor, (current().share(_axis(start)), current().share(_axis(stop)))
        )

    def product(self) -> Value:
        return Value(self._tensor.ask(host.SLOT_PRODUCT, *(self._axes or (0, MAX_RANK))))

    def __iter__(self) -> Iterator[Any]:
        name = self._tensor.name
        raise error(
            f"the rank of `{name}` is only known at run time, so its shape cannot be unpacked",
            f"use {name}.shape[-1], T.prod({name}.shape[:-1]) or {name}.ndim",
        )


def _axis(axis: object) -> Expr:
    return build.cast(values.as_integer(axis, "an axis"), INT32)


def prod(extents: Any) -> Index:
    """The product of some extents, such as `x.shape[:-1]`. At run time it is an int64."""
    if isinstance(extents, SlotShape):
        return extents.product()
    factors = list(extents)
    if not any(isinstance(factor, Value) for factor in factors):
        return math.prod(factors)
    exprs = tuple(values.as_integer(factor, "an extent") for factor in factors)
    return computed(build.cast(build.product(exprs), INT64))


def is_aligned(tensor: Any, bytes: int) -> Value:
    """Whether the address of a tensor, a buffer or a pointer is a multiple of `bytes`."""
    pointer = tensor.data if isinstance(tensor, SlotTensor | BufferView) else tensor
    multiple = as_constant(bytes, "an alignment")
    if multiple < 1 or multiple & multiple - 1:
        raise error(f"an alignment is a power of two, not {multiple}")
    args = (values.as_pointer(pointer, "the first argument"), build.integer(multiple))
    return computed(Call(host.IS_ALIGNED, args, BOOL))


def multiprocessors() -> Value:
    """How many multiprocessors the GPU has, or how many threads the CPU runs blocks on."""
    return computed(Call(host.MULTIPROCESSORS, (), INT32))
