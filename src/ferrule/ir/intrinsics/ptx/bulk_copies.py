"""The Tensor Memory Accelerator (TMA): runs of bytes, and boxes of a tensor map."""

from __future__ import annotations

from re import Match

from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.intrinsics.ptx.table import (
    Immediate,
    Instruction,
    Operand,
    family,
    instruction,
    placeholders,
    registers,
)
from ferrule.ir.types import INT32, UINT16, UINT32, UINT64

_POLICY = r"(?P<policy>\.L2::cache_hint)?"
_SIGNALLED = rf"\.mbarrier::complete_tx::bytes(?P<multicast>\.multicast::cluster)?{_POLICY}"
_TENSOR = r"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d"

# Its operands are a pointer, a text that says where, three numbers, and three for each axis.
MAKE_TENSOR_MAP = Intrinsic("tensor_map", *("frame.tensor_map($*)",) * 2, where="host")
# For a GPU only. After the text come a CUtensorMapDataType, and whether to fill with NaN.
MAKE_TYPED_TENSOR_MAP = Intrinsic(
    "typed_tensor_map", "frame.typed_tensor_map($*)", "frame.typed_tensor_map($*)", where="host"
)


def _copy(
    match: Match[str],
    inputs: tuple[Operand, ...],
    syntax: str,
    cpu: str,
    *,
    reads: int,
    writes: int | None,
) -> Instruction:
    """Adds the optional operands. In `cpu`, MASK stands for the blocks that receive the copy."""
    is_multicast = bool(match.groupdict().get("multicast"))
    extra = (UINT16,) * is_multicast + (UINT64,) * bool(match["policy"])
    accesses = (Access(reads, "read", 16, is_reported=True),)
    written = () if writes is None else (Access(writes, "write", 16, is_reported=True),)
    return instruction(
        match[0].replace(".shared.", ".shared::cta."),
        (),
        (*inputs, *extra),
        cpu.replace("MASK", f"${len(inputs)}" if is_multicast else "-1"),
        syntax=syntax + "".join(f", %{len(inputs) + i}" for i in range(len(extra))),
        accesses=accesses + written,
        waits=True,
        min_arch=90,
    )


@family(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
    rf"cp\.async\.bulk\.shared::cluster\.(?P<source>global|shared){_SIGNALLED}",
)
def _load_run(match: Match[str]) -> Instruction | None:
    source: Operand = "global" if match["source"] == "global" else "shared"
    if source == "shared" and (match["multicast"] or match["policy"]):
        return None
    cpu = "fr::load_bulk(thread, $0, $1, $2, $3, MASK)"
    inputs: tuple[Operand, ...] = ("shared", source, UINT32, "shared")
    return _copy(match, inputs, "[%0], [%1], %2, [%3]", cpu, reads=1, writes=0)


@family(
    "cp.async.bulk.global.shared::cta.bulk_group",
    rf"cp\.async\.bulk\.global\.shared\.bulk_group{_POLICY}",
)
def _store_run(match: Match[str]) -> Instruction:
    cpu = "fr::store_bulk(thread, $0, $1, $2)"
    return _copy(match, ("global", "shared", UINT32), "[%0], [%1], %2", cpu, reads=1, writes=0)


@family("cp.async.bulk.prefetch.L2.global", rf"cp\.async\.bulk\.prefetch\.L2\.global{_POLICY}")
def _prefetch_run(match: Match[str]) -> Instruction:
    return _copy(match, ("global", UINT32), "[%0], %1", "(void)0", reads=0, writes=None)


@family(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
    rf"{_TENSOR}\.shared::cluster\.global(?:\.tile)?{_SIGNALLED}",
)
def _load_box(match: Match[str]) -> Instruction:
    rank = int(match["rank"])
    return _copy(
        match,
        ("shared", "tensormap", *(INT32,) * rank, "shared"),
        f"[%0], [%1, {registers(2, rank, braced=True)}], [%{rank + 2}]",
        f"fr::load_box(thread, $0, $1, {{{{{placeholders(2, rank)}}}}}, ${rank + 2}, MASK)",
        reads=1,
        writes=0,
    )


@family(
    "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group",
    rf"{_TENSOR}\.global\.shared(?:\.tile)?\.bulk_group{_POLICY}",
)
def _store_box(match: Match[str]) -> Instruction:
    rank = int(match["rank"])
    return _copy(
        match,
        ("tensormap", *(INT32,) * rank, "shared"),
        f"[%0, {registers(1, rank, braced=True)}], [%{rank + 1}]",
        f"fr::store_box(thread, $0, {{{{{placeholders(1, rank)}}}}}, ${rank + 1})",
        reads=rank + 1,
        writes=0,
    )


@family("prefetch.tensormap", r"prefetch\.tensormap")
def _prefetch_map(match: Match[str]) -> Instruction:
    return instruction(match[0], (), ("tensormap",), "(void)0", syntax="[%0]", min_arch=90)


@family("cp.async.bulk.wait_group", r"cp\.async\.bulk\.(?:commit_group|(wait_group)(\.read)?)")
def _group(match: Match[str]) -> Instruction:
    event = "commits_copies"
    if match[1]:
        event = f"{'awaits_copy_reads' if match[2] else 'awaits_copies'}, nullptr, $0"
    pending = (Immediate(range(64)),) * bool(match[1])
    cpu = f"thread.note({{fr::Event::{event}}})"
    return instruction(match[0], (), pending, cpu, waits=True, min_arch=90, orders_memory=True)
