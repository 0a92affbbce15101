"""A pointer is held as an offset in elements from the argument that it came from.

Every access thus names a buffer, as the checker, the bounds of outputs and the analysis of writes
need. If some pointer can come from several arguments, the low bits of each say from which.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ferrule.foreign.triton.cpu.arithmetic import like, reinterpret, same, signed
from ferrule.foreign.triton.cpu.tensors import Position, Tensor, mapped, positions
from ferrule.foreign.triton.cpu.ttir import Operation, Region, Ssa, walk
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Buffer, Call, Expr, Load, Var
from ferrule.ir.types import INT64, UINT64, DType, Pointer
from ferrule.lang.core.buffers import make_view, retype
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value
from ferrule.tile.emit import every, when

Use: TypeAlias = Callable[[Position, Load], None]

# The origin of a pointer that was made from a number. Its offset is from address 0.
_NOWHERE = 0


def _exits(region: Region) -> list[list[Ssa]]:
    return [x.operations[-1].operands for x in region if not x.operations[-1].successors]


def _flows(operation: Operation) -> Iterator[tuple[Sequence[Ssa], Sequence[Ssa]]]:
    """Lists of values, each with the list that it may become."""
    operands, results, regions = operation.operands, operation.results, operation.regions
    match operation.name:
        case "scf.for":
            for given in (operands[3:], *_exits(regions[0])):
                yield given, regions[0][0].arguments[1:]
                yield given, results
        case "scf.while":
            for given in (operands, *_exits(regions[1])):
                yield given, regions[0][0].arguments
            for _, *given in _exits(regions[0]):
                yield given, regions[1][0].arguments
                yield given, results
        case "scf.if" | "tt.call":
            yield from ((given, results) for region in regions for given in _exits(region))
            if operation.name == "tt.call":
                yield operands, regions[0][0].arguments
        case "cf.br" | "cf.cond_br":
            yield from ((given, block.arguments) for block, given in operation.jumps)
        case _:
            inner = [x for region in regions for block in region for x in block.arguments]
            yield from (([x], [y]) for x in operands for y in (*results, *inner))


class Pointers:
    def __init__(self, kernel: Region, buffers: Mapping[Ssa, Buffer]) -> None:
        """`buffers` has one axis of memory for each pointer among the kernel's arguments."""
        self._buffers = dict(enumerate(buffers.values(), _NOWHERE + 1))
        self._origins = defaultdict[Ssa, set[int]](set)
        self._origins.update({x: {number} for number, x in enumerate(buffers, _NOWHERE + 1)})
        flows: list[tuple[Ssa, Ssa]] = []
        for operation in walk(kernel):
            if operation.name == "tt.int_to_ptr":
                self._origins[operation.results[0]] = {_NOWHERE}
            for sources, targets in _flows(operation):
                pairs = zip(sources, targets, strict=True)
                flows += ((x, y) for x, y in pairs if x.type.pointee and y.type.pointee)
        is_growing = True
        while is_growing:
            is_growing = False
            for source, target in flows:
                is_growing |= not self._origins[source] <= self._origins[target]
                self._origins[target] |= self._origins[source]
        is_tagged = any(len(origins) > 1 for origins in self._origins.values())
        self._unit = build.const(1 << len(buffers).bit_length() * is_tagged, INT64)

    def argument(self, argument: Ssa) -> Expr:
        return same(ops.FLOORMOD, build.const(min(self._origins[argument]), INT64), self._unit)

    def distance(self, elements: Expr) -> Expr:
        """What to add to a pointer to move it on."""
        return same(ops.MUL, build.cast(signed(elements), INT64), self._unit)

    def _offset(self, pointer: Expr) -> Expr:
        return same(ops.FLOORDIV, pointer, self._unit)

    def _tag(self, pointer: Expr) -> Expr:
        return same(ops.FLOORMOD, pointer, self._unit)

    def only_buffer(self, value: Ssa) -> Buffer | None:
        """The buffer that the value's pointers are plain indices of, if there is one."""
        origin = max(self._origins[value], default=_NOWHERE)
        if origin == _NOWHERE or build.known_int(self._unit) != 1:
            return None
        return _viewed(self._buffers[origin], _pointee(value))

    def visitor(
        self, operation: Operation, pointers: Tensor, mask: Tensor | None, use: Use
    ) -> Callable[[Position], None]:
        """A function that uses the element at one of the pointers, unless that is masked."""
        value = operation.operands[0]
        dtype, origins = _pointee(value), sorted(self._origins[value])
        views = {x: _viewed(self._buffers[x], dtype) for x in origins if x != _NOWHERE}

        def element(origin: int, pointer: Expr) -> Load:
            offset, span = current().share(self._offset(pointer)), current().span
            if origin != _NOWHERE:
                return Load(views[origin], (offset,), dtype, span)
            address = build.cast(same(ops.MUL, offset, like(dtype.bytes, offset)), UINT64)
            data = Call(ops.REINTERPRET, (address,), Pointer(dtype, "global"))
            return Load(make_view("memory", data, dtype, ()).ir, (), dtype, span)

        def visit(position: Position) -> None:
            pointer = pointers.at(position)
            for origin in origins:
                is_from_here = len(origins) == 1 or Value(self._tag(pointer)) == origin
                is_used = every(is_from_here, Value(mask.at(position)) if mask else True)
                with nullcontext() if is_used.expr == build.TRUE else when(is_used):
                    use(position, element(origin, pointer))

        return visit

    def advance(self, _: Operation, pointer: Tensor, elements: Tensor) -> list[Tensor]:
        return [mapped(INT64, lambda p, n: same(ops.ADD, p, self.distance(n)), pointer, elements)]

    def retype(self, operation: Operation, pointer: Tensor) -> list[Tensor]:
        old, new = _pointee(operation.operands[0]).bytes, _pointee(operation.results[0]).bytes
        if old == new:
            return [pointer]
        places = mapped(INT64, lambda p: same(ops.MUL, self._offset(p), like(old, p)), pointer)
        moved = self._from_bytes(places, new)
        return [mapped(INT64, lambda p, q: same(ops.ADD, p, self._tag(q)), moved, pointer)]

    def from_address(self, operation: Operation, address: Tensor) -> list[Tensor]:
        return [self._from_bytes(address, _pointee(operation.results[0]).bytes)]

    def _from_bytes(self, places: Tensor, size: int) -> Tensor:
        with positions(places.shape) as position:
            is_aligned = Value(places.at(position)) % size == 0
            message = f"this pointer is not aligned to the {size} bytes of its elements"
            current().require(is_aligned.expr, "assert", message)
        return mapped(INT64, lambda x: self.distance(same(ops.FLOORDIV, x, like(size, x))), places)

    def to_address(self, operation: Operation, pointer: Tensor) -> list[Tensor]:
        return [mapped(INT64, partial(self._address, operation.operands[0]), pointer)]

    def _address(self, value: Ssa, pointer: Expr) -> Expr:
        address = Value(self._offset(pointer)) * _pointee(value).bytes
        for origin in sorted(self._origins[value] - {_NOWHERE}):
            start = Value(build.cast(reinterpret(self._buffers[origin].data, UINT64), INT64))
            is_from_here = Value(self._tag(pointer)) == Value(self._tag(like(origin, pointer)))
            address += start * is_from_here.astype("int64")
        return address.expr


def _pointee(value: Ssa) -> DType:
    assert value.type.pointee is not None
    return value.type.pointee


def _viewed(buffer: Buffer, dtype: DType) -> Buffer:
    if buffer.dtype == dtype:
        return buffer
    builder, extent = current(), Value(build.cast(buffer.shape[0], INT64))
    data: Var = builder.let(buffer.name, retype(buffer.data, dtype))
    count = builder.share((extent * buffer.dtype.bytes // dtype.bytes).expr)
    return replace(buffer, data=data, dtype=dtype, shape=(count,))
