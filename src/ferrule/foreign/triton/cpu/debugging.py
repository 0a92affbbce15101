"""`tl.device_assert`, `tl.assume` and `tl.device_print`."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.foreign.triton.cpu.arithmetic import reinterpret, unsigned
from ferrule.foreign.triton.cpu.tensors import Tensor, positions
from ferrule.foreign.triton.cpu.ttir import Operation
from ferrule.ir.nodes import Expr
from ferrule.ir.types import integer_type
from ferrule.lang.builtins.printing import printf
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value


def require(operation: Operation, condition: Tensor) -> list[Tensor]:
    """A GPU's compiler believes `tl.assume`, so a false one is a fault as well."""
    is_assertion = operation.name == "tt.assert"
    message = operation.text("message") if is_assertion else "the condition of tl.assume is false"
    with positions(condition.shape) as position:
        current().require(condition.at(position), "assert", message or "tl.device_assert failed")
    return []


def print_(program: Sequence[Expr], operation: Operation, *tensors: Tensor) -> list[Tensor]:
    prefix, ids = operation.text("prefix"), [*map(Value, program)]
    if not tensors:
        printf("pid (%d, %d, %d)%s\n", *ids, prefix)
    for tensor, is_signed in zip(tensors, operation.integers("isSigned"), strict=True):
        with positions(tensor.shape) as position:
            element, form = tensor.at(position), "%f" if tensor.dtype.is_float else "%d"
            if operation.attributes["hex"] == "true":
                element = reinterpret(element, integer_type(tensor.dtype.bits, signed=False))
                form = f"0x%0{tensor.dtype.bits // 4}x"
            elif not is_signed and not tensor.dtype.is_float:
                element = unsigned(element)
            index, places = [Value(x.expr) for x in position], ", ".join(["%d"] * len(position))
            text = f"pid (%d, %d, %d) idx ({places})%s{form}\n"
            printf(text, *ids, *index, prefix, Value(element))
    return []
