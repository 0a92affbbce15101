"""Atomic updates of one element of global or shared memory. Each gives the old value."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import threads
from ferrule.lang.core import promotion, values
from ferrule.lang.core.context import error
from ferrule.lang.core.effects import perform
from ferrule.lang.core.values import Value

_INTEGERS = ("int32", "uint32", "int64", "uint64")
_NUMBERS = (*_INTEGERS, "float16", "bfloat16", "float32", "float64")


def _atomic(op: Intrinsic, dtypes: Collection[str], pointer: Any, *operands: Any) -> Value:
    address = values.as_pointer(pointer, f"the first argument of {op.name}")
    memory = build.pointer_of(address)
    if memory.scope == "local":
        raise error("atomics work on global and shared memory", "use plain arithmetic on locals")
    if str(memory.pointee) not in dtypes:
        raise error(f"{op.name} takes {', '.join(dtypes)}, not {memory.pointee}")
    if (
        memory.pointee.is_integer
        and promotion.common_type([*map(values.operand, operands)]).is_float
    ):
        raise error(f"the memory holds {memory.pointee}, but the value is a float")
    converted = (values.convert(operand, memory.pointee) for operand in operands)
    return perform(op, address, *converted, result=memory.pointee)


def atomic_add(pointer: Any, value: Any) -> Value:
    """Add to the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_ADD, _NUMBERS, pointer, value)


def atomic_cas(pointer: Any, expected: Any, value: Any) -> Value:
    """Store `value` if the element at `pointer` equals `expected`, and give its old value."""
    return _atomic(threads.ATOMIC_CAS, _INTEGERS, pointer, expected, value)


def atomic_exch(pointer: Any, value: Any) -> Value:
    """Replace the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_EXCHANGE, _NUMBERS, pointer, value)


def atomic_min(pointer: Any, value: Any) -> Value:
    """Keep the smaller of `value` and the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_MIN, _NUMBERS, pointer, value)


def atomic_max(pointer: Any, value: Any) -> Value:
    """Keep the larger of `value` and the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_MAX, _NUMBERS, pointer, value)


def atomic_and(pointer: Any, value: Any) -> Value:
    """Clear the bits of the element at `pointer` that `value` lacks, and give its old value."""
    return _atomic(threads.ATOMIC_AND, _INTEGERS, pointer, value)


def atomic_or(pointer: Any, value: Any) -> Value:
    """Set the bits of `value` in the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_OR, _INTEGERS, pointer, value)


def atomic_xor(pointer: Any, value: Any) -> Value:
    """Flip the bits of `value` in the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_XOR, _INTEGERS, pointer, value)
