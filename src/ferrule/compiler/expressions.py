"""Prints types and expressions as C++, for either kind of device."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import assert_never

from ferrule.compiler.names import Names, string_literal
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic, render
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Address, Call, Const, Expr, Load, Text, Var
from ferrule.ir.types import FLOAT32, FLOAT64, DType, PartTableType, Pointer, TensorMapType, Type

_PREFIX, _ATOM = 15, 16
_TYPE_NAMES = {"float32": "float", "float64": "double", "int32": "int"}
_INTEGER_SUFFIXES = {"int32": "", "uint32": "u", "int64": "L", "uint64": "UL"}
# C++ gives these a precedence that surprises readers, so their operands get brackets anyway.
_BITWISE = (ops.BIT_AND, ops.BIT_OR, ops.BIT_XOR, ops.C_SHIFT_LEFT, ops.C_SHIFT_RIGHT)


class ExpressionPrinter:
    def __init__(self, *, for_cuda: bool, names: Names, vector_types: dict[str, str]) -> None:
        self.for_cuda = for_cuda
        self.names = names
        self._vector_types = vector_types
        self._variables: dict[Var, str] = {}
        self._references: dict[tuple[Var, float], str] = {}

    def declare(self, var: Var) -> str:
        self._variables[var] = self.names.fresh(var.name)
        return self._variables[var]

    def declare_reference(self, array: Var, index: Const) -> str:
        """The name by which an element is read and written from now on."""
        name = self.names.fresh(f"{self(array)}_at_{index.value}")
        self._references[array, index.value] = name
        return name

    def in_declaration_order(self, variables: Sequence[Var]) -> list[Var]:
        wanted = set(variables)
        return [var for var in self._variables if var in wanted]

    def type(self, value_type: Type) -> str:
        if isinstance(value_type, TensorMapType):
            return "fr::TensorMap"
        if isinstance(value_type, PartTableType):
            return "fr::PartTable"
        if isinstance(value_type, Pointer):
            return f"{self.type(value_type.pointee)}*"
        name = str(value_type)
        if value_type.lanes > 1:
            element = self.type(value_type.element)
            self._vector_types[name] = f"fr::vec<{element}, {value_type.lanes}>"
            return name
        return _TYPE_NAMES.get(name, f"{name}_t" if value_type.is_integer else name)

    def __call__(self, expr: Expr, at_least: int = 0) -> str:
        """The text of `expr`, in brackets unless it binds `at_least` that tightly."""
        text, precedence = self._print(expr)
        return text if precedence >= at_least else f"({text})"

    def apply(self, op: Intrinsic, operands: Sequence[Expr], result: Type | None) -> str:
        template = op.cuda if self.for_cuda else op.cpu
        if op.vector and isinstance(result, DType) and result.lanes > 1:
            template = op.vector
        texts = list(map(self, operands, _operand_precedences(op, template, len(operands))))
        suffix = "f" if operands and operands[0].type == FLOAT32 else ""
        return render(template, texts, self.type(result) if result else "", suffix)

    def _print(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const():
                text = self._constant(expr)
                return text, _PREFIX if text.startswith("-") else _ATOM
            case Var():
                return self._variables[expr], _ATOM
            case Text():
                return string_literal(expr.value), _ATOM
            case Call():
                return self.apply(expr.op, expr.args, expr.type), expr.op.precedence or _ATOM
            case Load() if expr.type != expr.buffer.dtype:
                return f"*({self.type(expr.type)}*)&{self._element(expr)}", _PREFIX
            case Load():
                return self._element(expr), _ATOM
            case Address() if expr.type.pointee != expr.buffer.dtype:
                return f"({self.type(expr.type)})&{self._element(expr)}", _PREFIX
            case Address():
                return f"&{self._element(expr)}", _PREFIX
            case _:
                assert_never(expr)

    def _element(self, access: Load | Address) -> str:
        buffer, (offset,) = access.buffer, access.indices
        pointer = self(buffer.data)
        if build.pointer_of(buffer.data).pointee != buffer.dtype:
            pointer = f"(({self.type(buffer.dtype)}*){pointer})"
        elif type(access) is Load and access.type is buffer.dtype and isinstance(offset, Const):
            return self._references.get((buffer.data, offset.value)) or f"{pointer}[{self(offset)}]"
        return f"{pointer}[{self(offset)}]"

    def _constant(self, constant: Const) -> str:
        dtype, value = constant.type, constant.value
        if dtype.is_bool:
            return "true" if value else "false"
        if dtype.is_narrow_float:
            return f"fr::cast<{dtype}>({_float32_literal(value)})"
        if dtype == FLOAT64:
            return (
                repr(float(value)) if math.isfinite(value) else f"double({_float32_literal(value)})"
            )
        if dtype.is_float:
            return _float32_literal(value)
        if dtype.bits < 32:
            return f"{self.type(dtype)}({value})"
        if value == dtype.lowest < 0:
            # C++ reads a minus sign and then a number, which would be too large for the type.
            return f"fr::lowest<{self.type(dtype)}>"
        is_mask = dtype.kind == "uint" and value > 0xFFF
        return f"{int(value):{'#x' if is_mask else 'd'}}{_INTEGER_SUFFIXES[str(dtype)]}"


def _float32_literal(value: float) -> str:
    if math.isnan(value):
        return "fr::nan()"
    if math.isinf(value):
        return "fr::infinity()" if value > 0 else "-fr::infinity()"
    # The fewest digits that still give this value.
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return f"{next(short for short in shortened if FLOAT32.convert(short) == value)!r}f"


@cache
def _operand_precedences(op: Intrinsic, template: str, count: int) -> tuple[int, ...]:
    return tuple(_operand_precedence(op, template, position) for position in range(count))


def _operand_precedence(op: Intrinsic, template: str, position: int) -> int:
    if op in _BITWISE:
        return _PREFIX
    if op.precedence == _PREFIX:
        return _ATOM
    if op.precedence is not None:
        return op.precedence + (position > 0 or op is ops.SELECT)
    # Only a whole argument or the right side of an assignment is safe without brackets.
    uses = re.findall(rf"(\S?) ?\${position}(?!\d) ?(\S?)", template)
    return 0 if all(before in "(,=[{" and after in "),]};" for before, after in uses) else _ATOM
