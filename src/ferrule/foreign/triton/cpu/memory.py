"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from ferrule.foreign.triton.cpu.arithmetic import reinterpret
from ferrule.foreign.triton.cpu.pointers import Pointers
from ferrule.foreign.triton.cpu.tensors import Position, Storage, Tensor, positions, uniform
from ferrule.foreign.triton.cpu.ttir import Operation
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Address, Assign, Load
from ferrule.ir.types import DType, Pointer, integer_type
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


class Memory:
    def __init__(self, pointers: Pointers) -> None:
        self._pointers = pointers

    def _for_each(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None,
        use: Callable[[Position, Load], None],
    ) -> None:
        access = self._pointers.accessor(operation.operands[0])
        with (
            positions(pointer.shape) as position,
            when(Value(mask.at(position))) if mask else nullcontext(),
        ):
            access(pointer.at(position), lambda element: use(position, element))

    def _fetch(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None,
        use: Callable[[Position, Load], Value],
        other: Tensor | None = None,
    ) -> list[Tensor]:
        (result,) = operation.results
        fetched = Storage(result.name, pointer.shape, result.type.dtype)
        if mask:
            fetched.assign(other or uniform(pointer.shape, build.const(0, fetched.dtype)))
        self._for_each(operation, pointer, mask, lambda at, x: fetched.set(at, use(at, x).expr))
        return [fetched.read()]

    def load(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None = None,
        other: Tensor | None = None,
    ) -> list[Tensor]:
        return self._fetch(operation, pointer, mask, lambda _, element: Value(element), other)

    def store(
        self, operation: Operation, pointer: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        def write(position: Position, element: Load) -> None:
            current().emit(Assign(element, value.at(position), operation.span))

        self._for_each(operation, pointer, mask, write)
        return []

    def update(
        self, operation: Operation, pointer: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        op, is_unsigned = _UPDATES[operation.integer("atomic_rmw_op")]
        dtype = integer_type(value.dtype.bits, signed=False) if is_unsigned else value.dtype
        return self._atomic(operation, op, dtype, pointer, mask, value)

    def compare_and_swap(
        self, operation: Operation, pointer: Tensor, expected: Tensor, value: Tensor
    ) -> list[Tensor]:
        op = threads.ATOMIC_CAS
        return self._atomic(operation, op, value.dtype, pointer, None, expected, value)

    def _atomic(
        self,
        operation: Operation,
        op: Intrinsic,
        dtype: DType,
        pointer: Tensor,
        mask: Tensor | None,
        *operands: Tensor,
    ) -> list[Tensor]:
        def update(position: Position, element: Load) -> Value:
            address = Address(element.buffer, element.indices, Pointer(element.type, "global"))
            args = (reinterpret(operand.at(position), dtype) for operand in operands)
            old = perform(op, retype(address, dtype), *args, result=dtype)
            return Value(reinterpret(old.expr, element.type))

        def update_only(position: Position, element: Load) -> None:
            update(position, element)

        with _ordered(operation):
            if any(result.users for result in operation.results):
                return self._fetch(operation, pointer, mask, update)
            # The checker treats an atomic whose result is not used as a GPU's reduction.
            self._for_each(operation, pointer, mask, update_only)
            return [operands[0]] * len(operation.results)


@contextmanager
def _ordered(operation: Operation) -> Iterator[None]:
    """Our atomics are relaxed, and Triton's by default both release and acquire."""
    if operation.integer("sem") in _RELEASING:
        perform(threads.FENCE)
    yield
    if operation.integer("sem") in _ACQUIRING:
        perform(threads.FENCE)
