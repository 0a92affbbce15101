"""Arithmetic on packed 16-bit floats, conversions, and the fast approximate functions."""

from __future__ import annotations

from re import Match

from ferrule.ir.intrinsics.ptx.table import (
    FLOAT_NAMES,
    REGISTERS,
    Instruction,
    computation,
    family,
    instruction,
)
from ferrule.ir.types import FLOAT32, UINT16, UINT32

_HALVES = r"(?P<type>(?P<lane>b?f16)(?:x2)?)"


def _on_halves(match: Match[str], text: str, count: int, min_arch: int) -> Instruction:
    word = REGISTERS[match["type"]]
    function = f"fr::on_halves<{FLOAT_NAMES[match['lane']]}, fr::HalfOp::{match[1]}>"
    return computation(text, word, (word,) * count, function, min_arch=min_arch)


@family("sub.f16x2", rf"(add|sub|mul)(?:\.rn)?\.{_HALVES}")
def _half_arithmetic(match: Match[str]) -> Instruction:
    # Without a rounding mode the assembler may fuse two of these, which the CPU could not follow.
    text = f"{match[1]}.rn.{match['type']}"
    return _on_halves(match, text, 2, 90 if match["lane"] == "bf16" else 0)


@family("fma.rn.f16x2", rf"(fma)\.rn\.{_HALVES}")
def _half_multiply_add(match: Match[str]) -> Instruction:
    return _on_halves(match, match[0], 3, 80 if match["lane"] == "bf16" else 0)


@family("max.f16x2", rf"(min|max)\.{_HALVES}")
def _half_extreme(match: Match[str]) -> Instruction:
    return _on_halves(match, match[0], 2, 80)


@family("neg.f16x2", rf"(neg|abs)\.{_HALVES}")
def _half_sign(match: Match[str]) -> Instruction:
    return _on_halves(match, match[0], 1, 80 if match["lane"] == "bf16" else 0)


@family("cvt.rn.f16x2.f32", r"cvt\.rn\.(?:(b?f16)|satfinite\.(e4m3|e5m2))x2\.f32")
def _pack_pair(match: Match[str]) -> Instruction:
    function = f"fr::pack_pair<{FLOAT_NAMES[match[1] or match[2]]}>"
    word, min_arch = (UINT32, 80) if match[1] else (UINT16, 89)
    return computation(match[0], word, (FLOAT32, FLOAT32), function, min_arch=min_arch)


@family("cvt.rn.f16x2.e4m3x2", r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_pair(match: Match[str]) -> Instruction:
    function = f"fr::widen_pair<{FLOAT_NAMES[match[1]]}>"
    return computation(match[0], UINT32, (UINT16,), function, min_arch=89)


@family("cvt.rn.f16.f32", r"cvt\.rn\.(b?f16)\.f32")
def _narrow(match: Match[str]) -> Instruction:
    cpu = f"$0 = fr::narrow<{FLOAT_NAMES[match[1]]}>($1).bits"
    return instruction(match[0], (UINT16,), (FLOAT32,), cpu, min_arch=80 * (match[1] == "bf16"))


@family("cvt.f32.f16", r"cvt\.f32\.(b?f16)")
def _widen(match: Match[str]) -> Instruction:
    cpu = f"$0 = fr::widen({FLOAT_NAMES[match[1]]}{{$1}})"
    return instruction(match[0], (FLOAT32,), (UINT16,), cpu, min_arch=90 * (match[1] == "bf16"))


@family("cvt.rna.tf32.f32", r"cvt\.rna\.tf32\.f32")
def _to_tf32(match: Match[str]) -> Instruction:
    return computation(match[0], UINT32, (FLOAT32,), "fr::round_to_tf32", min_arch=80)


@family("cvt.rni.sat.s8.f32", r"cvt\.r([nzmp])i(?:\.sat)?\.([us])(8|16|32)\.f32")
def _to_integer(match: Match[str]) -> Instruction:
    rounding = {"n": "rint", "z": "trunc", "m": "floor", "p": "ceil"}[match[1]]
    cpu = f"$0 = fr::cast<{'u' * (match[2] == 'u')}int{match[3]}_t>(__builtin_{rounding}f($1))"
    return instruction(match[0], (REGISTERS[match[2] + match[3]],), (FLOAT32,), cpu)


@family("cvt.rn.f32.s32", r"cvt\.rn\.f32\.([us]32)")
def _from_integer(match: Match[str]) -> Instruction:
    return computation(match[0], FLOAT32, (REGISTERS[match[1]],), "float")


_APPROXIMATIONS = {
    "ex2": "__builtin_exp2f(X)",
    "lg2": "__builtin_log2f(X)",
    "rcp": "1 / (X)",
    "sqrt": "__builtin_sqrtf(X)",
    "rsqrt": "1 / __builtin_sqrtf(X)",
    "sin": "__builtin_sinf(X)",
    "cos": "__builtin_cosf(X)",
    "tanh": "__builtin_tanhf(X)",
}


@family("ex2.approx.ftz.f32", rf"({'|'.join(_APPROXIMATIONS)})\.approx(\.ftz)?\.f32")
def _approximation(match: Match[str]) -> Instruction | None:
    if match[1] == "tanh" and match[2]:
        return None
    flush = "fr::flush_subnormal" if match[2] else ""
    cpu = f"$0 = {flush}({_APPROXIMATIONS[match[1]].replace('X', f'{flush}($1)')})"
    return instruction(match[0], (FLOAT32,), (FLOAT32,), cpu)
