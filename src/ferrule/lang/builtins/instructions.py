"""`T.ptx`: naming an instruction, and checking its operands."""

from __future__ import annotations

import difflib
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import ptx
from ferrule.ir.nodes import Assign, Effect, Expr, If, Let, Place, Stmt, Var
from ferrule.ir.types import BOOL, UINT8, DType
from ferrule.lang.builtins import operations
from ferrule.lang.builtins.tensor_maps import TensorMap
from ferrule.lang.core import values
from ferrule.lang.core.buffers import advance, retype
from ferrule.lang.core.context import current, error, require_device
from ferrule.lang.core.values import Value, computed


class Instruction:
    """A PTX instruction, named by attributes or by a string.

    `T.ptx.ld.global_.b32(result, pointer)` is `T.ptx["ld.global.b32"](result, pointer)`. A
    trailing `_` is dropped and `__` stands for `::`. Results are written to the leading operands.
    """

    def __init__(self, parts: tuple[str, ...] = ()) -> None:
        self._parts = parts

    def __getattr__(self, name: str) -> Instruction:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name.removesuffix("_").replace("__", "::")]

    def __getitem__(self, text: str) -> Instruction:
        return Instruction((*self._parts, str(text).strip()))

    def __call__(self, *operands: Any, pred: Any = True) -> None:
        text = ".".join(self._parts)
        builder, found = require_device(f"`{text}`"), ptx.find_instruction(text)
        if found is None:
            close = difflib.get_close_matches(text, list(ptx.example_instructions()), 1, 0.4)
            hint = f"the closest supported one is `{close[0]}`" if close else ""
            raise error(f"the PTX instruction `{text}` is not supported", hint)
        known = [_known_integer(operand) for operand in operands]
        found = (found.form_for and found.form_for(known)) or found
        _check_barrier(text, known)
        kinds = (*found.outputs, *found.inputs)
        if len(operands) != len(kinds):
            raise error(
                f"`{text}` takes {len(kinds)} operands, but {len(operands)} are given",
                f"results ({', '.join(map(str, found.outputs))}) come first, "
                f"then ({', '.join(map(str, found.inputs))})",
            )
        _check_rank(text, operands)
        count, condition = len(found.outputs), values.as_condition(pred)
        # PTX lets a load's register be wider than the memory, and a store's too.
        opcode = text.partition(".")[0]
        if opcode == "st":
            operands = tuple(
                x.astype(str(kind)) if _is_other_width(x, kind, text) else x
                for x, kind in zip(operands, kinds, strict=True)
            )
        args = tuple(
            _input(operands[position], kind, f"operand {position + 1} of `{text}`")
            for position, kind in enumerate(found.inputs, count)
        )
        before: list[Stmt] = []
        after: list[Stmt] = []
        outputs: list[Place] = []
        for position, dtype in enumerate(found.outputs):
            is_extended = opcode == "ld" and _is_other_width(operands[position], dtype, text)
            wanted = operands[position].type if is_extended else dtype
            place = _output(operands[position], wanted, f"operand {position + 1} of `{text}`")
            if place.type != dtype:
                register = Var("register", dtype)
                start = None
                if found.op.updates_outputs:
                    start = operations.reinterpret(str(dtype), Value(place)).expr
                before.append(Let(register, start, builder.span))
                convert = operations.Cast if is_extended else operations.reinterpret
                bits = convert(str(place.type), Value(register)).expr
                after.append(Assign(place, bits, builder.span))
            outputs.append(register if place.type != dtype else place)
        with builder.nested("branch") as guarded:
            for stmt in (*before, Effect(found.op, tuple(outputs), args, builder.span), *after):
                builder.emit(stmt)
        always = condition == build.TRUE
        for stmt in guarded.body if always else (If(condition, guarded.body, (), builder.span),):
            builder.emit(stmt)


class Instructions(Instruction):
    """The root of every instruction's name."""

    def addr(self, pointer: Any, bytes: Any) -> Value:
        """The address `bytes` after a pointer."""
        base = values.as_pointer(pointer, "the first argument")
        moved = advance(retype(base, UINT8), values.as_integer(bytes, "an offset"))
        return computed(retype(moved, build.pointer_of(base).pointee))

    def pred(self, value: Any) -> Value:
        """Whether a value is not zero, as a predicate operand."""
        return computed(values.as_condition(value))


def _known_integer(value: object) -> int | None:
    if not isinstance(value, Value):
        return value if isinstance(value, int) else None
    return current().peek(value.expr)


def _is_small_constant(value: Value, dtype: DType) -> bool:
    known = build.known_int(value.expr)
    return known is not None and dtype.is_integer and dtype.lowest <= known <= dtype.highest


def _check_barrier(text: str, known: list[int | None]) -> None:
    if text.startswith("bar") and known:
        if known[0] not in (None, *range(16)):
            raise error(f"the named barriers are 0 to 15, not {known[0]}")
        if known[1:] and known[1] not in (None, *range(32, 1025, 32)):
            raise error(f"a barrier counts whole warps of up to 1024 threads, not {known[1]}")


def _check_rank(text: str, operands: tuple[Any, ...]) -> None:
    for operand in operands:
        is_copied = isinstance(operand, TensorMap) and ".tensor." in text
        if is_copied and f".{len(operand.box)}d." not in text:
            raise error(f"`{text}` does not fit a tensor map of {len(operand.box)} axes")


def _holds_same_bits(given: object, wanted: DType) -> bool:
    """An integer register also stands for PTX's untyped bits."""
    if not isinstance(given, DType) or given.is_bool != wanted.is_bool:
        return False
    return given == wanted or (given.bytes == wanted.bytes and not wanted.is_float)


def _is_other_width(value: object, register: ptx.Operand, text: str) -> bool:
    """Whether it is an integer that holds all that is moved, but is not the usual register."""
    held = value.type if isinstance(value, Value) else None
    if not isinstance(held, DType) or not isinstance(register, DType):
        return False
    moved = int(text.rpartition(".")[2][1:])
    is_integer = held.is_integer and register.is_integer and held.lanes == 1
    return is_integer and moved <= held.bits != register.bits


def _output(value: object, dtype: DType, what: str) -> Place:
    if not isinstance(value, Value) or value.place is None:
        raise error(f"{what} receives a result, so it must be a variable or a buffer's element")
    if not _holds_same_bits(value.type, dtype):
        raise error(f"{what} receives {dtype}, but it is {value.type}")
    return value.place


def _input(value: object, kind: ptx.Operand, what: str) -> Expr:
    if isinstance(kind, ptx.Immediate):
        number, allowed = values.as_constant(value, what), kind.allowed
        if number not in allowed:
            listed = " or ".join(map(str, allowed))
            wanted = listed if len(allowed) < 4 else f"from {allowed[0]} to {allowed[-1]}"
            raise error(f"{what} must be {wanted}, not {number}")
        return build.integer(number)
    if kind == "tensormap":
        if not isinstance(value, TensorMap):
            raise error(f"{what} must be a tensor map", "make one in host code with T.tensor_map")
        return value.var
    if kind == BOOL:
        return values.as_condition(value)
    if isinstance(kind, str):
        pointer = values.as_pointer(value, what)
        scope = build.pointer_of(pointer).scope
        spaces = ("global", "shared") if kind == "generic" else (kind,)
        if not scope.startswith(spaces):
            wanted = " or ".join(spaces)
            raise error(f"{what} must point to {wanted} memory, but points to {scope} memory")
        return pointer
    if not isinstance(value, Value):
        if isinstance(values.operand(value), float) and not kind.is_float:
            raise error(f"{what} must be {kind}, but it is a float")
        return values.as_expr(values.cast(value, str(kind)))
    if not _holds_same_bits(value.type, kind) and not _is_small_constant(value, kind):
        raise error(f"{what} must be {kind}, but it is {value.type}", f"convert it: T.{kind}(...)")
    if build.dtype_of(value.expr).is_integer and build.dtype_of(value.expr).lanes == 1:
        return build.cast(value.expr, kind)
    return values.as_expr(value if value.type == kind else operations.reinterpret(kind, value))
