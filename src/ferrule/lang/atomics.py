"""Atomic updates of one element of global or shared memory. Each gives the old value."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import threads
from ferrule.lang import values
from ferrule.lang.context import error
from ferrule.lang.effects import perform

_INTEGERS = ("int32", "uint32", "int64", "uint64")
_NUMBERS = (*_INTEGERS, "float32", "float64")


def _atomic(op: Intrinsic, dtypes: Collection[str], pointer: Any, *operands: Any) -> Any:
    address = values.as_pointer(pointer, f"the first argument of {op.name}")
    memory = build.pointer_of(address)
    if memory.scope == "local":
        raise error("atomics work on global and shared memory", "use plain arithmetic on locals")
    if str(memory.pointee) not in dtypes:
        raise error(f"{op.name} takes {', '.join(dtypes)}, not {memory.pointee}")
    if memory.pointee.is_integer and values.common_type([*map(values.operand, operands)]).is_float:
        raise error(f"the memory holds {memory.pointee}, but the value is a float")
    converted = (values.convert(operand, memory.pointee) for operand in operands)
    return perform(op, address, *converted, result=memory.pointee)


def atomic_add(pointer: Any, value: Any) -> Any:
    """Add to the element at `pointer`, and give its old value."""
    return _atomic(threads.ATOMIC_ADD, _NUMBERS, pointer, value)


def atomic_cas(pointer: Any, expected: Any, value: Any) -> Any:
    """Store `value` if the element at `pointer` equals `expected`, and give its old value."""
    return _atomic(threads.ATOMIC_CAS, _INTEGERS, pointer, expected, value)
