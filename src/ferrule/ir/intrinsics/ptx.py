"""The PTX instructions that kernels can name, each with its emulation on the CPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.types import FLOAT32, UINT32, DType

# A register of a type, an address in global memory, or an integer known while compiling.
Operand: TypeAlias = DType | Literal["global", "immediate"]
_CONSTRAINTS: dict[Operand, str] = {UINT32: "r", FLOAT32: "f", "global": "l", "immediate": "n"}


@dataclass(frozen=True, slots=True)
class Instruction:
    op: Intrinsic
    outputs: tuple[DType, ...]
    inputs: tuple[Operand, ...]


_Family: TypeAlias = Callable[[re.Match[str]], Instruction]
_FAMILIES: dict[str, tuple[re.Pattern[str], _Family]] = {}


def _family(example: str, pattern: str) -> Callable[[_Family], _Family]:
    def register(define: _Family) -> _Family:
        _FAMILIES[example] = (re.compile(pattern), define)
        return define

    return register


@cache
def find_instruction(text: str) -> Instruction | None:
    """The instruction with this opcode and these modifiers, if it is supported."""
    for pattern, define in _FAMILIES.values():
        if match := pattern.fullmatch(text):
            return define(match)
    return None


def example_instructions() -> Iterable[str]:
    return _FAMILIES.keys()


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"%{first + offset}" for offset in range(count))
    return f"{{{names}}}" if count > 1 else names


def _instruction(
    text: str,
    syntax: str,
    outputs: tuple[DType, ...],
    inputs: tuple[Operand, ...],
    cpu: str,
    *,
    accesses: tuple[Access, ...] = (),
    waits: bool = False,
    min_arch: int = 0,
    ordered: bool = True,
) -> Instruction:
    written = ", ".join(f'"={_CONSTRAINTS[kind]}"(${i})' for i, kind in enumerate(outputs))
    read = ", ".join(f'"{_CONSTRAINTS[kind]}"(${i})' for i, kind in enumerate(inputs, len(outputs)))
    clobbers = ' : "memory"' if accesses and ordered else ""
    cuda = f'asm{" volatile" * ordered}("{text} {syntax};" : {written} : {read}{clobbers})'
    op = Intrinsic(
        text, cuda, cpu, accesses=accesses, waits=waits, where="device", min_arch=min_arch
    )
    return Instruction(op, outputs, inputs)


@_family(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(f16|bf16)\.\1\.f32",
)
def _matrix_multiply(match: re.Match[str]) -> Instruction:
    element = {"f16": "float16", "bf16": "bfloat16"}[match[1]]
    syntax = ", ".join(_registers(*group) for group in ((0, 4), (4, 4), (8, 2), (10, 4)))
    inputs = (UINT32,) * 6 + (FLOAT32,) * 4
    cpu = f"fr::mma_m16n8k16<{element}>(thread, $*)"
    return _instruction(match[0], syntax, (FLOAT32,) * 4, inputs, cpu, waits=True, min_arch=80)


@_family(
    "ld.global.nc.L1::no_allocate.v4.b32",
    r"ld\.global\.nc(?:\.L1::(?:no_allocate|evict_first|evict_last))?(?:\.L2::(?:64|128|256)B)?"
    r"(?:\.v([24]))?\.([bu]32|f32)",
)
def _read_only_load(match: re.Match[str]) -> Instruction:
    count = int(match[1] or 1)
    outputs = (FLOAT32 if match[2] == "f32" else UINT32,) * count
    cpu = f"fr::load_registers(${count}, {', '.join(f'${i}' for i in range(count))})"
    syntax = f"{_registers(0, count)}, [%{count}]"
    accesses = (Access(0, "read", 4 * count),)
    return _instruction(match[0], syntax, outputs, ("global",), cpu, accesses=accesses)


@_family("lop3.b32", r"lop3\.b32")
def _three_input_logic(match: re.Match[str]) -> Instruction:
    inputs: tuple[Operand, ...] = (UINT32, UINT32, UINT32, "immediate")
    cpu = "$0 = fr::lop3($1, $2, $3, $4)"
    return _instruction(match[0], "%0, %1, %2, %3, %4", (UINT32,), inputs, cpu, ordered=False)
