"""Atomic and volatile accesses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ferrule.foreign.triton.cpu.arithmetic import reinterpret
from ferrule.foreign.triton.cpu.pointers import Pointers
from ferrule.foreign.triton.cpu.tensors import Position, Storage, Tensor, positions, uniform
from ferrule.foreign.triton.cpu.ttir import Operation
from ferrule.ir import build
from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Address, Expr, Jump, Load, While
from ferrule.ir.types import BOOL, INT64, DType, Pointer, integer_type
from ferrule.lang.core.buffers import retype
from ferrule.lang.core.context import current
from ferrule.lang.core.effects import perform
from ferrule.lang.core.values import Value
from ferrule.tile.emit import when

# By Triton's RMWOp, with whether the operation is on unsigned integers.
_UPDATES = {
    1: (threads.ATOMIC_AND, False),
    2: (threads.ATOMIC_OR, False),
    3: (threads.ATOMIC_XOR, False),
    4: (threads.ATOMIC_ADD, False),
    5: (threads.ATOMIC_ADD, False),
    6: (threads.ATOMIC_MAX, False),
    7: (threads.ATOMIC_MIN, False),
    8: (threads.ATOMIC_MAX, True),
    9: (threads.ATOMIC_MIN, True),
    10: (threads.ATOMIC_EXCHANGE, False),
}
# By Triton's MemSemantic.
_ACQUIRING, _RELEASING = (2, 4), (3, 4)
_CTA_SCOPE = "2"
_LOAD = Intrinsic(
    "atomic_load",
    "",
    "$0 = __atomic_load_n($1, __ATOMIC_SEQ_CST)",
    accesses=(Access(0, "read", order="relaxed"),),
)
_STORE = Intrinsic(
    "atomic_store",
    "",
    "__atomic_store_n($0, $1, __ATOMIC_SEQ_CST)",
    accesses=(Access(0, "write", order="relaxed"),),
)


@cache
def _within_cta(op: Intrinsic) -> Intrinsic:
    return replace(op, accesses=tuple(replace(x, is_block_scoped=True) for x in op.accesses))


def _access(
    operation: Operation, op: Intrinsic, dtype: DType, element: Load, *operands: Expr
) -> Expr:
    """Treats the element as a `dtype`, and gives its old value, or for a store its new one."""
    is_store = op is _STORE
    op = _within_cta(op) if operation.attributes.get("scope") == _CTA_SCOPE else op
    address = retype(
        Address(element.buffer, element.indices, Pointer(element.type, "global")), dtype
    )
    args = [reinterpret(operand, dtype) for operand in operands]
    if is_store:
        perform(op, address, *args)
        return operands[0]
    return reinterpret(perform(op, address, *args, result=dtype).expr, element.type)


def _bits(dtype: DType) -> DType:
    return integer_type(dtype.bits, signed=False)


class Atomics:
    def __init__(self, pointers: Pointers) -> None:
        self._pointers = pointers

    def _each(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None,
        access: Callable[[Position, Load], Expr],
        other: Tensor | None = None,
    ) -> list[Tensor]:
        results = [Storage(x.name, x.type.shape, x.type.dtype) for x in operation.results]
        for result in results:
            result.assign(other or uniform(result.shape, build.const(0, result.dtype)))

        def use(position: Position, element: Load) -> None:
            found = access(position, element)
            # The checker treats an atomic whose result is not used as a GPU's reduction.
            if results and operation.results[0].users:
                results[0].set(position, found)

        visit = self._pointers.visitor(operation, pointer, mask, use)
        # Our atomics are relaxed, and Triton's by default both release and acquire.
        semantic = int(operation.attributes.get("sem", 0))
        if semantic in _RELEASING:
            perform(threads.FENCE)
        with positions(pointer.shape) as position:
            visit(position)
        if semantic in _ACQUIRING:
            perform(threads.FENCE)
        return [result.read() for result in results]

    def load(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None = None,
        other: Tensor | None = None,
    ) -> list[Tensor]:
        def access(_: Position, element: Load) -> Expr:
            return _access(operation, _LOAD, _bits(element.type), element)

        return self._each(operation, pointer, mask, access, other)

    def store(
        self, operation: Operation, pointer: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        def access(position: Position, element: Load) -> Expr:
            return _access(operation, _STORE, _bits(value.dtype), element, value.at(position))

        return self._each(operation, pointer, mask, access)

    def update(
        self, operation: Operation, pointer: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        op, is_unsigned = _UPDATES[operation.integer("atomic_rmw_op")]
        dtype = _bits(value.dtype) if is_unsigned else value.dtype

        def access(position: Position, element: Load) -> Expr:
            return _access(operation, op, dtype, element, value.at(position))

        return self._each(operation, pointer, mask, access)

    def compare_and_swap(
        self, operation: Operation, pointer: Tensor, expected: Tensor, value: Tensor
    ) -> list[Tensor]:
        def access(position: Position, element: Load) -> Expr:
            operands = expected.at(position), value.at(position)
            return _access(operation, threads.ATOMIC_CAS, value.dtype, element, *operands)

        return self._each(operation, pointer, None, access)

    def poll(
        self, operation: Operation, pointer: Tensor, expected: Tensor, timeout: Tensor | None = None
    ) -> list[Tensor]:
        builder = current()
        start = perform(threads.CLOCK, result=INT64) if timeout else None

        def access(position: Position, element: Load) -> Expr:
            has_arrived = Storage("has_arrived", (), BOOL)
            with builder.nested("loop") as frame:
                found = _access(operation, _LOAD, element.type, element)
                has_arrived.set((), build.binary(ops.EQUAL, found, expected.at(position)))
                stops = Value(has_arrived.var)
                if timeout and start is not None:
                    waited = perform(threads.CLOCK, result=INT64) - start
                    stops |= waited.astype("uint64") >= Value(timeout.scalar).astype("uint64")
                with when(stops):
                    builder.emit(Jump("break", operation.span))
            builder.emit(While(build.TRUE, frame.body, operation.span))
            return has_arrived.var

        return self._each(operation, pointer, None, access)
