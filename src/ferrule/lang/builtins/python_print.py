"""Python's `print`, at run time."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ferrule.ir import build
from ferrule.ir.intrinsic import op_of
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math, threads
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import FLOAT64, INT64, UINT64, DType, Pointer
from ferrule.lang.builtins import operations
from ferrule.lang.builtins.printing import MAX_ARGUMENTS
from ferrule.lang.core import values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.effects import perform
from ferrule.lang.core.extensions import Aggregate
from ferrule.lang.core.values import Value, apply, choose

_SPEC = re.compile(
    r"(?P<align>[<>]?)(?P<sign>[-+ ]?)(?P<prefix>#?)(?P<zeros>0?)(?P<width>\d{0,3})"
    r"(?P<precision>(?:\.\d{1,3})?)(?P<letter>[dxXoeEfFgG]?)"
)
# The numbers of decimal digits to try for a float of so many bits. The last always identifies it.
_DIGITS = {8: (1, 2, 3), 16: (2, 3, 4, 5), 32: (6, 7, 8, 9)}


@dataclass(frozen=True)
class Field:
    """A value in an f-string, with its format."""

    value: object
    spec: str = ""


@dataclass(frozen=True)
class FormattedString:
    """An f-string that waits for run time."""

    parts: tuple[Field, ...]


# A piece of C's format, and the operands that it takes.
_Piece = tuple[str, tuple[Expr, ...]]


def is_run_time(item: object) -> bool:
    if isinstance(item, FormattedString):
        return any(is_run_time(part.value) for part in item.parts)
    if isinstance(item, tuple | list | dict):
        return any(map(is_run_time, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Value | Aggregate) or hasattr(type(item), "misuse_as_value")


def print_(
    *items: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: object = None,
    flush: bool = False,
) -> None:
    """Print at run time, unless this is host code that is sure to run and all is known now."""
    builder = current()
    if not (builder.kernel_frame or builder.is_conditional or is_run_time(items)):
        print(*map(_now, items), sep=sep, end=end, file=file, flush=flush)  # type: ignore[call-overload]
        return
    if file not in (None, sys.stdout):
        raise error("a kernel can only print to the standard output")
    if not isinstance(sep, str | None) or not isinstance(end, str | None):
        raise error("`sep` and `end` must be strings")
    pieces = [*_joined(items, " " if sep is None else sep), _text("\n" if end is None else end)]
    # One call, where the operands allow it, keeps other threads' output out of the line.
    text, operands = "", tuple[Expr, ...]()
    for more, needed in pieces:
        if len(operands) + len(needed) > MAX_ARGUMENTS:
            perform(threads.PRINT, build.text(text), *operands)
            text, operands = "", ()
        text, operands = text + more, operands + needed
    perform(threads.PRINT, build.text(text), *operands)


def _now(item: object) -> object:
    if isinstance(item, FormattedString):
        return "".join(format(part.value, part.spec) for part in item.parts)
    return item


def _text(text: str) -> _Piece:
    if "\0" in text:
        raise error("a kernel cannot print a NUL character")
    return text.replace("%", "%%"), ()


def _joined(items: Sequence[object], sep: str, *, nested: bool = False) -> Iterator[_Piece]:
    for position, item in enumerate(items):
        yield _text(sep if position else "")
        yield from (
            _pieces(item) if is_run_time(item) else [_text((repr if nested else str)(_now(item)))]
        )


def _pieces(item: object, spec: str = "") -> Iterator[_Piece]:
    if isinstance(item, FormattedString):
        for part in item.parts:
            is_later = is_run_time(part.value)
            yield from (
                _pieces(part.value, part.spec)
                if is_later
                else [_text(format(part.value, part.spec))]
            )
    elif isinstance(item, tuple | list) and not spec:
        brackets = "[]" if isinstance(item, list) else ("(", ",)" if len(item) == 1 else ")")
        yield from (_text(brackets[0]), *_joined(item, ", ", nested=True), _text(brackets[1]))
    elif isinstance(item, Aggregate):
        for piece in item._printed():
            yield from [_text(piece)] if isinstance(piece, str) else _pieces(piece, spec)
    elif not isinstance(item, Value):
        raise error(
            f"`print` cannot show {values.describe(item)}",
            "print numbers and vectors, or use T.print_buffer",
        )
    elif isinstance(item.type, Pointer):
        yield _number(operations.reinterpret("uint64", item), UINT64, spec or "#x")
    elif item.type.lanes == 1:
        yield _number(item, item.type, spec)
    else:
        for position, lane in enumerate(item):
            yield from (_text(", " if position else "["), _number(lane, item.type.element, spec))
        yield _text("]")


def _number(value: Value, dtype: DType, spec: str) -> _Piece:
    if dtype.is_bool and not spec:
        return "%s", (_text_if(value, "True", "False"),)
    match = _SPEC.fullmatch(spec)
    if match is None or not _is_supported(match, dtype):
        raise error(
            f"the format `{spec}` cannot print {dtype} at run time",
            "use < or >, a sign, 0, a width, a precision, and one of d, x, o, e, f and g",
        )
    letter, width = match["letter"], match["width"]
    flags = "-" * (match["align"] == "<") + match["sign"].strip("-") + match["zeros"]
    if dtype.is_float or letter.lower() in ("e", "f", "g"):
        number = Value(current().share(values.convert(value, FLOAT64)))
        if not letter and not match["precision"]:
            number = _shortest(number, dtype)
        number = choose(number != number, abs(number), number)  # C would show a NaN's sign.
        form = f"%{flags}{width}{match['precision'] or '.15' * (not letter)}{letter or 'g'}"
        if letter or width:
            return form, (number.expr,)
        is_whole = (apply(op_of(math.floor), number) == number) & (abs(number) < 1e15)
        return f"{form}%s", (number.expr, _text_if(is_whole, ".0", ""))
    if letter in ("", "d"):
        wide = UINT64 if dtype == UINT64 else INT64
        return f"%{flags}{width}ll{'u' if wide == UINT64 else 'd'}", (values.convert(value, wide),)
    # C has no signed form of these.
    prefix = f"0{letter}" * bool(match["prefix"])
    digits = max(int(width or 0) - len(prefix), 0) or ""
    bits = values.convert(value.astype(f"uint{max(dtype.bits, 8)}"), UINT64)
    return f"{prefix}%{flags}{digits}ll{letter}", (bits,)


def _is_supported(spec: re.Match[str], dtype: DType) -> bool:
    """Whether Python accepts the format, and C has one that means the same."""
    letter = spec["letter"]
    if spec["zeros"] and spec["align"]:
        return False
    if letter in ("x", "X", "o"):
        has_padded_prefix = spec["prefix"] and spec["width"] and not spec["zeros"]
        return not (dtype.is_float or spec["precision"] or spec["sign"] or has_padded_prefix)
    if letter in ("", "d") and not dtype.is_float:
        return not (spec["prefix"] or spec["precision"])
    return not spec["prefix"] and letter != "d" and bool(letter or not spec["precision"])


def _text_if(condition: Value, if_true: str, if_false: str) -> Expr:
    texts = (build.text(if_true), build.text(if_false))
    return Call(ops.SELECT, (values.as_condition(condition), *texts), texts[0].type)


def _shortest(number: Value, dtype: DType) -> Value:
    """The decimal with the fewest digits that is still this float, so that 0.1 shows as 0.1."""
    builder = current()

    def kept(value: Value) -> Value:
        return Value(builder.share(value.expr))

    exponent = kept(apply(op_of(math.floor), apply(op_of(math.log10), abs(number))))
    shortest = number
    for digits in reversed(_DIGITS.get(dtype.bits, ())):
        scale = kept(10.0 ** (digits - 1 - exponent))
        decimal = kept(apply(op_of(math.round), number * scale) / scale)
        is_same = decimal.astype(str(dtype)).astype("float64") == number
        shortest = kept(choose(is_same, decimal, shortest))
    return shortest
