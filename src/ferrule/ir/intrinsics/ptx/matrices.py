"""Instructions in which a warp holds a matrix between its lanes."""

from __future__ import annotations

from re import Match

from ferrule.ir.intrinsic import Access
from ferrule.ir.intrinsics.ptx.table import (
    FLOAT_NAMES,
    REGISTERS,
    Instruction,
    family,
    instruction,
    placeholders,
    registers,
)
from ferrule.ir.types import UINT32

# For each type of factor: its C++ type, its bits, the depths k, and the types of the sums.
_FACTORS = {
    "f16": (FLOAT_NAMES["f16"], 16, (8, 16), ("f32", "f16")),
    "bf16": (FLOAT_NAMES["bf16"], 16, (8, 16), ("f32",)),
    "tf32": ("float", 32, (4, 8), ("f32",)),
    "e4m3": (FLOAT_NAMES["e4m3"], 8, (32,), ("f32",)),
    "e5m2": (FLOAT_NAMES["e5m2"], 8, (32,), ("f32",)),
    "s8": ("int8_t", 8, (16, 32), ("s32",)),
    "u8": ("uint8_t", 8, (16, 32), ("s32",)),
}
_FACTOR = f"({'|'.join(_FACTORS)})"


@family(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
    rf"mma\.sync\.aligned\.m16n8k(4|8|16|32)\.row\.col\.(f32|f16|s32)\.{_FACTOR}\.{_FACTOR}\.\2",
)
def _matrix_multiply(match: Match[str]) -> Instruction | None:
    depth, total = int(match[1]), match[2]
    (left, bits, depths, totals), (right, *others) = _FACTORS[match[3]], _FACTORS[match[4]]
    if others != [bits, depths, totals] or depth not in depths or total not in totals:
        return None
    sums = (UINT32,) * 2 if total == "f16" else (REGISTERS[total],) * 4
    counts = (len(sums), depth * bits // 64, depth * bits // 128, len(sums))
    groups = [(sum(counts[:i]), count) for i, count in enumerate(counts)]
    results, *operands = (placeholders(*group) for group in groups)
    accumulator = {"f32": "float", "f16": "float16", "s32": "int"}[total]
    fragments = ", ".join(f"{{{group}}}" for group in operands)
    cpu = f"fr::mma<{accumulator}, {left}, {right}, {depth}>(thread, {{{fragments}}}, {results})"
    is_on_turing = match[3] == "f16" and depth == 8
    return instruction(
        match[0],
        sums,
        (UINT32,) * (counts[1] + counts[2]) + sums,
        cpu,
        syntax=", ".join(registers(*group, braced=True) for group in groups),
        waits=True,
        sync="warp_aligned",
        min_arch=0 if is_on_turing else 89 if match[3].startswith("e") else 80,
    )


_TILES = r"\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16"


@family("ldmatrix.sync.aligned.m8n8.x4.shared.b16", f"ldmatrix{_TILES}")
def _load_matrices(match: Match[str]) -> Instruction:
    count = int(match[1])
    return instruction(
        match[0],
        (UINT32,) * count,
        ("shared",),
        f"fr::load_matrices<{int(bool(match[2]))}>(thread, ${count}, {placeholders(0, count)})",
        syntax=f"{registers(0, count, braced=True)}, [%{count}]",
        accesses=(Access(0, "read", 16, lanes=8 * count),),
        sync="warp_aligned",
        waits=True,
    )


@family("stmatrix.sync.aligned.m8n8.x4.shared.b16", f"stmatrix{_TILES}")
def _store_matrices(match: Match[str]) -> Instruction:
    count = int(match[1])
    return instruction(
        match[0],
        (),
        ("shared", *(UINT32,) * count),
        f"fr::store_matrices<{int(bool(match[2]))}>(thread, $*)",
        syntax=f"[%0], {registers(1, count, braced=True)}",
        accesses=(Access(0, "write", 16, lanes=8 * count),),
        sync="warp_aligned",
        waits=True,
        min_arch=90,
    )


@family("movmatrix.sync.aligned.m8n8.trans.b16", r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16")
def _transpose_matrix(match: Match[str]) -> Instruction:
    cpu = "$0 = fr::transpose_matrix(thread, $1)"
    return instruction(match[0], (UINT32,), (UINT32,), cpu, waits=True, sync="warp_aligned")
