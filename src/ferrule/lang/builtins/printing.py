"""Printing from a kernel."""

from __future__ import annotations

import re
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Expr, For, Var
from ferrule.ir.types import FLOAT64, INT32, INT64, UINT64, DType, integer_type
from ferrule.lang.builtins import operations
from ferrule.lang.builtins.allocation import decl_buffer
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, as_sequence
from ferrule.lang.core.context import current, error
from ferrule.lang.core.effects import perform
from ferrule.lang.core.values import Value

_CONVERSION = re.compile(r"%(?P<flags>[-+ #0]*\d{0,3}(?:\.\d{0,3})?)[hlz]*(?P<letter>.?)", re.S)
MAX_ARGUMENTS = 32


def printf(format: str, *arguments: Any) -> None:
    """Print with C's format. `%d` takes any integer and `%f` any float, whatever its width."""
    if not isinstance(format, str) or "\0" in format:
        raise error(f"the format must be a string without NUL, but is {values.describe(format)}")
    wanted = sum(match[0] != "%%" for match in _CONVERSION.finditer(format))
    if wanted != len(arguments) or wanted > MAX_ARGUMENTS:
        raise error(
            f"the format has {wanted} conversions, and {len(arguments)} values are given",
            f"give one value for each, and at most {MAX_ARGUMENTS}; `%%` prints a percent sign",
        )
    passed: list[Expr] = []

    def widen(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return match[0]
        passed.append(_argument(match["letter"], arguments[len(passed)]))
        is_long = passed[-1].type in (INT64, UINT64)
        letter = "u" if passed[-1].type == UINT64 and match["letter"] in "di" else match["letter"]
        return f"%{match['flags']}{'ll' * is_long}{letter.replace('p', 'x')}"

    text = _CONVERSION.sub(widen, format)
    perform(threads.PRINT, build.text(text), *passed)


def _argument(letter: str, value: Any) -> Expr:
    if letter == "s" and isinstance(value, str):
        return build.text(value)
    if letter == "p":
        values.as_pointer(value, "the value for %p")
        return values.as_expr(operations.reinterpret("uint64", value))
    if not letter or letter not in "diuxXocfFeEgGaA":
        raise error(f"`%{letter}` cannot print {values.describe(value)}", "use %d, %f, %g or %x")
    dtype = values.as_expr(value).type
    if not isinstance(dtype, DType) or dtype.lanes > 1:
        raise error(f"`%{letter}` prints one number, not {dtype}", "print each lane, or use %p")
    if letter in "fFeEgGaA":
        return values.convert(value, FLOAT64)
    number = values.as_integer(value, f"the value for %{letter}")
    if letter == "c":
        return build.cast(number, INT32)
    if letter in "di" and dtype != UINT64:
        return build.cast(number, INT64)
    return build.cast(build.cast(number, integer_type(dtype.bits, signed=False)), UINT64)


def print_buffer(
    buffer: Any,
    dtype: str | None = None,
    is_string: bool = False,
    is_scalar: bool = False,
    ndim: int | None = None,
    *shape: Any,
) -> None:
    """Print a buffer's elements, a row on each line. Every thread that gets here prints.

    The other parameters are TIRx's way to describe the memory at a pointer.
    """
    if is_string:
        raise error("T.print_buffer prints numbers", "print text with T.cuda.printf")
    if not isinstance(buffer, BufferView):
        extents = () if is_scalar else as_sequence(shape[0]) if len(shape) == 1 else shape
        buffer = decl_buffer(extents, dtype or "float32", data=buffer)
    _print_rows(buffer.view(buffer.dtype.type.element_name), ())
    if buffer.ndim == 0:
        printf("\n")


def _print_rows(buffer: BufferView, indices: tuple[Value, ...]) -> None:
    if len(indices) == buffer.ndim:
        printf("%g " if buffer.ir.dtype.is_float else "%d ", buffer[indices])
        return
    builder, extent = current(), buffer.ir.shape[len(indices)]
    index = Var("index", extent.type)
    with builder.nested("loop") as frame:
        _print_rows(buffer, (*indices, Value(index)))
    start, step = (build.const(number, build.dtype_of(index)) for number in (0, 1))
    builder.emit(For(index, start, extent, step, False, frame.body, builder.span))
    if len(indices) == buffer.ndim - 1:
        printf("\n")
