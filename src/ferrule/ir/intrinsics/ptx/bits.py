"""Instructions on the bits and bytes of integers."""

from __future__ import annotations

from dataclasses import replace
from re import Match

from ferrule.ir.intrinsics.ptx.table import REGISTERS, Immediate, Instruction, computation, family
from ferrule.ir.types import INT32, UINT32


@family("lop3.b32", r"lop3\.b32")
def _three_input_logic(match: Match[str]) -> Instruction:
    inputs = (UINT32, UINT32, UINT32, Immediate(range(256)))
    return computation(match[0], UINT32, inputs, "fr::lop3")


@family("and.b32", r"and\.b32")
def _and(match: Match[str]) -> Instruction:
    return computation(match[0], UINT32, (UINT32, UINT32), "fr::and_bits")


@family("prmt.b32", r"prmt\.b32")
def _permute_bytes(match: Match[str]) -> Instruction:
    general = computation(match[0], UINT32, (UINT32,) * 3, "fr::permute_bytes")

    def repeating(half: str) -> Instruction:
        # Only when it is spelled as a move does ptxas fold this into the arithmetic that follows.
        code = (
            f"{{.reg .b16 low, high; mov.b32 {{low, high}}, %1; mov.b32 %0, {{{half}, {half}}};}}"
        )
        return replace(general, op=replace(general.op, cuda=f'asm("{code}" : "=r"($0) : "r"($1))'))

    forms: dict[int | None, Instruction] = {0x1010: repeating("low"), 0x3232: repeating("high")}
    return replace(general, form_for=lambda given: forms.get(given[3]) if given[3:] else None)


@family("bfe.u32", r"bfe\.([us](?:32|64))")
def _extract_field(match: Match[str]) -> Instruction:
    word = REGISTERS[match[1]]
    return computation(match[0], word, (word, UINT32, UINT32), "fr::extract_field")


@family("bfi.b32", r"bfi\.(b32|b64)")
def _insert_field(match: Match[str]) -> Instruction:
    word = REGISTERS[match[1]]
    return computation(match[0], word, (word, word, UINT32, UINT32), "fr::insert_field")


@family("shf.r.wrap.b32", r"shf\.([lr])\.(clamp|wrap)\.b32")
def _funnel_shift(match: Match[str]) -> Instruction:
    function = f"fr::funnel_shift<{int(match[1] == 'l')}, {int(match[2] == 'clamp')}>"
    return computation(match[0], UINT32, (UINT32,) * 3, function)


@family("brev.b32", r"brev\.(b32|b64)")
def _reverse_bits(match: Match[str]) -> Instruction:
    return computation(match[0], REGISTERS[match[1]], (REGISTERS[match[1]],), "fr::reverse_bits")


@family("popc.b32", r"(popc|clz)\.(b32|b64)")
def _count_bits(match: Match[str]) -> Instruction:
    function = {"popc": "fr::popcount", "clz": "fr::clz"}[match[1]]
    return computation(match[0], UINT32, (REGISTERS[match[2]],), function)


@family("mul.hi.u32", r"mul\.hi\.([us](?:32|64))")
def _high_product(match: Match[str]) -> Instruction:
    word = REGISTERS[match[1]]
    return computation(match[0], word, (word, word), "fr::high_product")


@family("dp4a.s32.s32", r"dp4a\.([us]32)\.([us]32)")
def _byte_dot_product(match: Match[str]) -> Instruction:
    total = INT32 if "s32" in match.groups() else UINT32
    inputs = (REGISTERS[match[1]], REGISTERS[match[2]], total)
    return computation(match[0], total, inputs, "fr::dot_bytes")
