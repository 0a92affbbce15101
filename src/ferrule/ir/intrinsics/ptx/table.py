"""How families of instructions are defined and found."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from ferrule.ir.intrinsic import Access, Intrinsic, Sync
from ferrule.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    UINT16,
    UINT32,
    UINT64,
    DType,
)


@dataclass(frozen=True, slots=True)
class Immediate:
    """An integer that is a part of the instruction."""

    allowed: Sequence[int]

    def __str__(self) -> str:
        return "constant"


# A register of a type, an address in one kind of memory or in either, a map, or a constant.
Operand: TypeAlias = DType | Literal["global", "shared", "generic", "tensormap"] | Immediate

# The register that holds each of PTX's types. Untyped bits and narrow floats are unsigned.
REGISTERS = {
    **dict.fromkeys(("b16", "u16", "f16", "bf16", "e4m3x2", "e5m2x2"), UINT16),
    **dict.fromkeys(("b8", "u8", "b32", "u32", "f16x2", "bf16x2", "tf32"), UINT32),
    **dict.fromkeys(("b64", "u64"), UINT64),
    "s8": INT32,
    "s16": INT16,
    "s32": INT32,
    "s64": INT64,
    "f32": FLOAT32,
    "f64": FLOAT64,
}
# The C++ types of the lanes of PTX's narrow floats.
FLOAT_NAMES = {"f16": "float16", "bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclass(frozen=True, slots=True)
class Instruction:
    op: Intrinsic
    outputs: tuple[DType, ...]
    inputs: tuple[Operand, ...]
    # Chooses the form of an instruction by its operands, where those that are not constants are
    # None. It gives None if no form takes them.
    form_for: Callable[[Sequence[int | None]], Instruction | None] | None = None


_Family: TypeAlias = Callable[[re.Match[str]], Instruction | None]
_FAMILIES: dict[str, tuple[re.Pattern[str], _Family]] = {}
# PTX takes these modifiers in any order, and the patterns have them in this one.
_LEADING_MODIFIERS = (
    ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"),
    ("cta", "gpu", "sys"),
    ("global", "shared"),
)


def family(example: str, pattern: str) -> Callable[[_Family], _Family]:
    """Define the instructions that match a pattern. The definition may still refuse with None."""

    def register(define: _Family) -> _Family:
        _FAMILIES[example] = (re.compile(pattern), define)
        return define

    return register


def _canonical(text: str) -> str:
    opcode, *modifiers = ("shared" if x == "shared::cta" else x for x in text.split("."))
    if opcode in ("ld", "st", "atom", "red", "fence"):
        modifiers.sort(key=lambda x: [x not in group for group in _LEADING_MODIFIERS])
    return ".".join((opcode, *modifiers))


@cache
def find_instruction(text: str) -> Instruction | None:
    """The instruction with this opcode and these modifiers, if it is supported."""
    for spelling in (text, _canonical(text)):
        for pattern, define in _FAMILIES.values():
            if match := pattern.fullmatch(spelling):
                return define(match)
    return None


def example_instructions() -> Iterable[str]:
    return _FAMILIES.keys()


def registers(first: int, count: int, *, braced: bool = False) -> str:
    """A group of operands in PTX's syntax."""
    names = ", ".join(f"%{first + offset}" for offset in range(count))
    return f"{{{names}}}" if count > 1 or braced else names


def placeholders(first: int, count: int) -> str:
    """The same operands in a template."""
    return ", ".join(f"${first + offset}" for offset in range(count))


def _binding(kind: Operand, position: int, *, mode: str) -> str:
    if kind == "tensormap":
        return f'"l"(&${position})'
    if kind == BOOL:
        return f'"r"(int(${position}))'
    if kind == "shared":
        return f'"r"(uint32_t(__cvta_generic_to_shared(${position})))'
    if isinstance(kind, DType):
        letter = {4: "f", 8: "d"} if kind.is_float else {2: "h", 4: "r", 8: "l"}
        return f'"{mode}{letter[kind.bytes]}"(${position})'
    return f'"{"n" if isinstance(kind, Immediate) else "l"}"(${position})'


def instruction(
    text: str,
    outputs: tuple[DType, ...],
    inputs: tuple[Operand, ...],
    cpu: str,
    *,
    syntax: str | None = None,
    accesses: tuple[Access, ...] = (),
    waits: bool = False,
    min_arch: int = 0,
    orders_memory: bool = False,
    updates_outputs: bool = False,
    within: str = "@",
    sync: Sync | None = None,
) -> Instruction:
    """`syntax` is the operands as PTX writes them; by default a plain list.

    `within` is the PTX around the instruction, whose place its first `@` marks.
    """
    kinds, count = (*outputs, *inputs), len(outputs)
    if syntax is None:
        syntax = ", ".join(f"%{position}" for position in range(len(kinds)))
    mode = "+" if updates_outputs else "="
    bound = [_binding(kind, i, mode=mode * (i < count)) for i, kind in enumerate(kinds)]
    if text.startswith("cp.async.c") and "cache_hint" in text:
        # ptxas 13 emits an illegal instruction when it can fold a sum into this shared address.
        bound[0] = bound[0].removesuffix(")") + " & 0x7fffffffu)"
    # An instruction that only computes may be moved or dropped like any arithmetic.
    volatile = " volatile" * bool(accesses or waits or orders_memory or not outputs)
    clobbers = ' : "memory"' * bool(accesses or orders_memory)
    operands = f"{', '.join(bound[:count])} : {', '.join(bound[count:])}{clobbers}"
    code = within.replace("@", f"{text} {syntax}".strip() + ";", 1)
    cuda = f'asm{volatile}("{code}" : {operands})'
    op = Intrinsic(
        text,
        cuda,
        cpu,
        accesses=accesses,
        waits=waits,
        where="device",
        updates_outputs=updates_outputs,
        min_arch=min_arch,
        sync=sync,
    )
    return Instruction(op, outputs, inputs)


def computation(
    text: str, output: DType, inputs: tuple[Operand, ...], function: str, *, min_arch: int = 0
) -> Instruction:
    """An instruction with one result, which a C++ function of its inputs gives on the CPU."""
    cpu = f"$0 = {function}({placeholders(1, len(inputs))})"
    return instruction(text, (output,), inputs, cpu, min_arch=min_arch)
