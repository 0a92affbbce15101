"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from re import Match
from typing import get_args

from ferrule.ir.intrinsic import Access, Order, Sync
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
from ferrule.ir.types import UINT32, UINT64

_SCOPE = r"\.(?:cta|gpu|sys)"
_SPACE = r"(?:\.(?P<space>global|shared))?"
_EVICTION = r"\.L1::(?:no_allocate|evict_(?:normal|unchanged|first|last))"
_POLICY = r"(?P<policy>\.L2::cache_hint)?"
_PREFETCH = r"(?P<prefetch>\.L2::(?:64|128|256)B)?"
_DATA = r"(?:\.v(?P<count>[24]))?\.(?P<type>[bus](?:8|16|32|64)|f32|f64)"


def _address(match: Match[str]) -> Operand:
    return "shared" if match["space"] == "shared" else "global" if match["space"] else "generic"


def _ordered(access: Access, text: str) -> Access:
    """The access with the ordering and the scope that an instruction names."""
    modifiers = text.split(".")
    order: Order = next((order for order in get_args(Order) if order in modifiers), "relaxed")
    return replace(access, order=order, is_block_scoped="cta" in modifiers)


def _transfer(match: Match[str], *, is_load: bool) -> Instruction | None:
    """A load or a store. One with an ordering is atomic for each register."""
    parts = match.groupdict()
    count, bits = int(match["count"] or 1), int(match["type"][1:])
    hints = [parts[key] for key in ("cache", "nc", "policy", "prefetch") if parts.get(key)]
    has_cache_operator = bool(match["cache"]) and "L1" not in match["cache"]
    if (
        count * bits > 128
        or (hints and match["space"] != "global")
        or (match["order"] and (has_cache_operator or parts.get("nc")))
        or (match["order"] == ".volatile" and (match["cache"] or match["policy"]))
    ):
        return None
    data, policy = (REGISTERS[match["type"]],) * count, (UINT64,) * bool(match["policy"])
    element = f"{'u' * (match['type'][0] != 's')}int{bits}_t"
    template = f"<{element}, {int(bool(match['order']))}>"
    access = Access(0, "read" if is_load else "write", count * bits // 8)
    if is_load:
        cpu = f"fr::load{template}(${count}, {placeholders(0, count)})"
        syntax = f"{registers(0, count)}, [%{count}]"
    else:
        cpu = f"fr::store{template}({placeholders(0, count + 1)})"
        syntax = f"[%0], {registers(1, count)}"
    return instruction(
        match[0],
        data if is_load else (),
        (_address(match), *(() if is_load else data), *policy),
        cpu,
        syntax=syntax + f", %{count + 1}" * len(policy),
        accesses=(_ordered(access, match[0]) if match["order"] else access,),
        min_arch=80 if policy or parts.get("prefetch") == ".L2::256B" else 0,
    )


@family(
    "ld.global.nc.L1::no_allocate.v4.b32",
    rf"ld(?P<order>)\.(?P<space>global)(?=.*\.nc)(?:\.(?:ca|cg|cs)(?!.*L1))?(?P<nc>\.nc)"
    rf"(?P<cache>{_EVICTION})?{_POLICY}{_PREFETCH}{_DATA}",
)
@family(
    "ld.acquire.gpu.global.b32",
    rf"ld(?:\.weak|(?P<order>\.volatile|\.(?:relaxed|acquire){_SCOPE}))?{_SPACE}"
    rf"(?P<cache>\.(?:ca|cg|cs|lu|cv)|{_EVICTION})?{_POLICY}{_PREFETCH}{_DATA}",
)
def _load(match: Match[str]) -> Instruction | None:
    return _transfer(match, is_load=True)


@family(
    "st.release.gpu.global.b32",
    rf"st(?:\.weak|(?P<order>\.volatile|\.(?:relaxed|release){_SCOPE}))?{_SPACE}"
    rf"(?P<cache>\.(?:wb|cg|cs|wt)|{_EVICTION})?{_POLICY}{_DATA}",
)
def _store(match: Match[str]) -> Instruction | None:
    return _transfer(match, is_load=False)


_ATOMIC_TYPES = {
    **dict.fromkeys(("and", "or", "xor", "exch", "cas"), ("b32", "b64")),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    "add": ("u32", "s32", "u64", "f32", "f64"),
    "add.noftz": ("f16", "f16x2", "bf16", "bf16x2"),
}
_UPDATE = rf"(?:{_SCOPE})?{_SPACE}\.(?P<op>[a-z]+(?:\.noftz)?)\.(?P<type>\w+)"


@family(
    "atom.acq_rel.gpu.global.add.u32", rf"atom(?:\.(?:relaxed|acquire|release|acq_rel))?{_UPDATE}"
)
@family("red.release.gpu.global.add.f32", rf"red(?:\.(?:relaxed|release))?{_UPDATE}")
def _atomic(match: Match[str]) -> Instruction | None:
    op, kind, results = match["op"], match["type"], int(match[0].startswith("atom"))
    if kind not in _ATOMIC_TYPES.get(op, ()) or (not results and op in ("cas", "exch")):
        return None
    word, count = REGISTERS[kind], 1 + (op == "cas")
    function = f"atomic_{op}"
    if op == "add.noftz":
        function = f"atomic_add_halves<{FLOAT_NAMES[kind.removesuffix('x2')]}>"
    address = f"fr::as_pointer_to(${results + 1}, ${results})"
    operands = [f"%{position}" for position in range(results + 1 + count)]
    operands[results] = f"[{operands[results]}]"
    return instruction(
        match[0],
        (word,) * results,
        (_address(match), *(word,) * count),
        f"{'$0 = ' * results}fr::{function}({address}, {placeholders(results + 1, count)})",
        syntax=", ".join(operands),
        accesses=(_ordered(Access(0, "atomic", word.bytes), match[0]),),
        min_arch=90 if kind.startswith("bf16") else 0,
    )


@family(
    "red.global.add.v4.f32",
    rf"red(?:\.(?:relaxed|release))?(?:{_SCOPE})?\.global\.add\.v(?P<count>[24])\.f32",
)
def _vector_sum(match: Match[str]) -> Instruction:
    """Each element is updated atomically, but not the vector as a whole."""
    count = int(match["count"])
    updates = (f"fr::atomic_add(fr::as_pointer_to($1, $0) + {i}, ${1 + i})" for i in range(count))
    return instruction(
        match[0],
        (),
        ("global", *(REGISTERS["f32"],) * count),
        f"({', '.join(updates)})",
        syntax=f"[%0], {registers(1, count)}",
        accesses=(_ordered(Access(0, "atomic", 4 * count), match[0]),),
        min_arch=90,
    )


@family("prefetch.global.L2", r"prefetch\.global\.L[12]")
def _prefetch(match: Match[str]) -> Instruction:
    # The level matters on a CPU too: a stream of prefetches into L1 can read a fifth slower.
    locality = 3 if match[0].endswith("L1") else 2
    on_cpu = f"__builtin_prefetch($0, 0, {locality})"
    return instruction(match[0], (), ("global",), on_cpu, syntax="[%0]")


@family(
    "createpolicy.fractional.L2::evict_first.b64",
    r"createpolicy\.fractional\.L2::evict_(?:first|last|normal|unchanged)\.b64",
)
def _cache_policy(match: Match[str]) -> Instruction:
    return instruction(match[0], (UINT64,), (), "$0 = 0", min_arch=80)


@family("cp.async.cg.shared.global", rf"cp\.async\.(ca|cg)\.shared\.global{_POLICY}{_PREFETCH}")
def _asynchronous_copy(match: Match[str]) -> Instruction:
    """The CPU copies at once, which is one of the times at which a GPU may."""
    sizes = Immediate((16,) if match[1] == "cg" else (4, 8, 16))
    policy = (UINT64,) * bool(match["policy"])

    @cache
    def form(size: int, *, is_partial: bool) -> Instruction:
        inputs: tuple[Operand, ...] = ("shared", "global", sizes, *(UINT32,) * is_partial, *policy)
        source = Access(1, "read", size, limit_operand=3 if is_partial else None)
        return instruction(
            match[0],
            (),
            inputs,
            f"fr::copy_or_zero($0, $1, $2, ${2 + is_partial})",
            syntax=", ".join(("[%0]", "[%1]", *(f"%{i}" for i in range(2, len(inputs))))),
            accesses=(Access(0, "write", size, is_asynchronous=True), source),
            min_arch=80,
        )

    def form_for(operands: Sequence[int | None]) -> Instruction | None:
        if len(operands) - len(policy) not in (3, 4):
            return None
        return form(operands[2] or 16, is_partial=len(operands) - len(policy) == 4)

    return replace(form(16, is_partial=False), form_for=form_for)


@family("cp.async.wait_group", r"cp\.async\.(commit_group|wait_group|wait_all)")
def _copy_group(match: Match[str]) -> Instruction:
    pending = (Immediate(range(64)),) * (match[1] == "wait_group")
    sync: Sync = "commit_copies" if match[1] == "commit_group" else "wait_copies"
    return instruction(match[0], (), pending, "(void)0", min_arch=80, orders_memory=True, sync=sync)
