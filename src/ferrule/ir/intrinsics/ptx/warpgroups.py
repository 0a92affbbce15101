"""Instructions in which four warps work together, which only sm_90a has."""

from __future__ import annotations

from dataclasses import replace
from re import Match

from ferrule.ir.intrinsic import Intrinsic, Sync
from ferrule.ir.intrinsics.ptx.table import (
    FLOAT_NAMES,
    REGISTERS,
    Immediate,
    Instruction,
    Operand,
    family,
    instruction,
    placeholders,
    registers,
)
from ferrule.ir.types import BOOL, UINT32, UINT64

# For each type of factor: its C++ type, the depth k, the types of the sums, and its relatives.
_FACTORS = {
    "f16": (FLOAT_NAMES["f16"], 16, ("f32", "f16"), "f16"),
    "bf16": (FLOAT_NAMES["bf16"], 16, ("f32",), "bf16"),
    "tf32": ("float", 8, ("f32",), "tf32"),
    "e4m3": (FLOAT_NAMES["e4m3"], 32, ("f32", "f16"), "fp8"),
    "e5m2": (FLOAT_NAMES["e5m2"], 32, ("f32", "f16"), "fp8"),
    "s8": ("int8_t", 32, ("s32",), "int8"),
    "u8": ("uint8_t", 32, ("s32",), "int8"),
}
_FACTOR = f"({'|'.join(_FACTORS)})"
_SIGN, _FLAG = Immediate((1, -1)), Immediate((0, 1))

# Keeps the C++ compiler from moving a use of the register past a neighbouring instruction.
PIN_REGISTER = {
    letter: Intrinsic(
        "noop_barrier",
        f'asm volatile("" : "+{letter}"($0) :: "memory")',
        "",
        where="device",
        updates_outputs=True,
    )
    for letter in "fr"
}


def _on_hopper(found: Instruction) -> Instruction:
    return replace(found, op=replace(found.op, only_arch="sm_90a"))


@family(
    "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16",
    rf"wgmma\.mma_async\.sync\.aligned\.m64n([1-9]\d*)k(\d+)\.(f32|f16|s32)\.{_FACTOR}\.{_FACTOR}",
)
def _multiply(match: Match[str]) -> Instruction | None:
    columns, depth, total = int(match[1]), int(match[2]), match[3]
    (left, *kind), (right, *other_kind) = _FACTORS[match[4]], _FACTORS[match[5]]
    _, wanted_depth, totals, _ = _FACTORS[match[4]]
    step = 16 if total == "s32" and columns > 32 else 8
    is_shape = depth == wanted_depth and columns <= 256 and columns % step == 0
    if kind != other_kind or total not in totals or not is_shape:
        return None
    sums = (UINT32,) * (columns // 4) if total == "f16" else (REGISTERS[total],) * (columns // 2)
    accumulator = {"f32": "float", "f16": "float16", "s32": "int"}[total]

    def form(*, has_a_in_registers: bool) -> Instruction:
        a: tuple[Operand, ...] = (UINT32,) * 4 if has_a_in_registers else (UINT64,)
        signs = (_SIGN,) * 2 * (total != "s32")
        flags = (_FLAG,) * (2 - has_a_in_registers) * (depth == 16)
        at_a, at_b = len(sums), len(sums) + len(a)
        last = at_b + 1 + len(signs) + len(flags)
        sign = f"${at_b + 2} * ${at_b + 3}" if signs else "1"
        transposed = [f"${last - 1}", f"${last}"] if flags else ["0", "0"]
        cpu_a = (
            f"true, {{{placeholders(at_a, 4)}}}, {{}}"
            if has_a_in_registers
            else f"false, {{}}, {{${at_a}, {transposed[0]}}}"
        )
        product = f"{columns}, {cpu_a}, {{${at_b}, {transposed[1]}}}, ${at_b + 1}, {sign}"
        types = f"{accumulator}, {left}, {right}"
        groups = (registers(0, at_a, braced=True), registers(at_a, len(a)), f"%{at_b}", "adds")
        return _on_hopper(
            instruction(
                match[0],
                sums,
                (*a, UINT64, BOOL, *signs, *flags),
                f"fr::wgmma<{types}>(thread, {{{product}}}, {placeholders(0, at_a)})",
                syntax=", ".join((*groups, *(f"%{i}" for i in range(at_b + 2, last + 1)))),
                within=f"{{ .reg .pred adds; setp.ne.b32 adds, %{at_b + 1}, 0; @ }}",
                waits=True,
                updates_outputs=True,
                sync="warp_aligned",
            )
        )

    in_registers = form(has_a_in_registers=True)
    count = len(sums) + len(in_registers.inputs)
    return replace(
        form(has_a_in_registers=False),
        form_for=lambda given: in_registers if len(given) == count else None,
    )


@family("wgmma.wait_group.sync.aligned", r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned")
def _ordering(match: Match[str]) -> Instruction:
    cpu = {
        "fence": "(void)0",
        "commit_group": "thread.note({fr::Event::commits_products})",
        "wait_group": "fr::wait_for_products(thread, $0)",
    }[match[1]]
    pending = (Immediate(range(8)),) * (match[1] == "wait_group")
    sync: Sync | None = "warp_barrier" if pending else None
    return _on_hopper(
        instruction(match[0], (), pending, cpu, waits=True, orders_memory=True, sync=sync)
    )


@family("setmaxnreg.inc.sync.aligned.u32", r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32")
def _register_count(match: Match[str]) -> Instruction:
    return _on_hopper(instruction(match[0], (), (Immediate(range(24, 257, 8)),), "(void)0"))
