"""Barriers in shared memory, and the blocks of a cluster."""

from __future__ import annotations

from dataclasses import replace
from re import Match

from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.intrinsics.ptx.table import Instruction, family, instruction
from ferrule.ir.types import UINT32, UINT64

_SCOPE = r"(?:\.(?:cta|cluster))?"
_BARRIER = (Access(0, "atomic", 8, is_reported=True),)

# The same place in the shared memory of another block of the cluster.
IN_BLOCK = Intrinsic("map_shared_rank", "fr::in_block($*)", "thread.in_block($*)", where="device")
SHARED_OFFSET = Intrinsic("shared_offset", *("fr::shared_offset($0)",) * 2, where="device")


def _on_barrier(text: str, count: int, cpu: str, syntax: str) -> Instruction:
    """An instruction that takes a barrier and `count` numbers."""
    inputs = (UINT32,) * count
    return instruction(
        text,
        (),
        ("shared", *inputs),
        cpu,
        syntax=syntax,
        accesses=_BARRIER,
        waits=True,
        min_arch=90,
    )


_wait = instruction(
    "mbarrier.try_wait.parity.shared.b64",
    (),
    ("shared", UINT32),
    "fr::wait_for_phase(thread, $*)",
    syntax="done, [%0], %1",
    within="{ .reg .pred done; again: @ @!done bra again; }",
    accesses=_BARRIER,
    waits=True,
    min_arch=90,
)
WAIT_FOR_PHASE = replace(_wait.op, name="mbarrier_wait")


@family("mbarrier.init.shared.b64", r"mbarrier\.init\.shared\.b64")
def _initialise(match: Match[str]) -> Instruction:
    return _on_barrier(match[0], 1, "fr::init_barrier(thread, $*)", "[%0], %1")


@family(
    "mbarrier.arrive.expect_tx.shared.b64",
    rf"mbarrier\.arrive(\.expect_tx)?(?:\.release)?{_SCOPE}\.shared(?:::cluster)?\.b64",
)
def _arrive(match: Match[str]) -> Instruction:
    numbers = "1, $1" if match[1] else "$1, 0"
    counted = _on_barrier(
        match[0], 1, f"fr::arrive_at_barrier(thread, $0, {numbers})", "_, [%0], %1"
    )
    if match[1]:
        return counted
    once = _on_barrier(match[0], 0, "fr::arrive_at_barrier(thread, $0, 1, 0)", "_, [%0]")
    return replace(once, form_for=lambda given: counted if len(given) == 2 else None)


@family(
    "mbarrier.expect_tx.shared.b64",
    r"mbarrier\.expect_tx(?:\.relaxed\.(?:cta|cluster))?\.shared(?:::cluster)?\.b64",
)
def _expect_bytes(match: Match[str]) -> Instruction:
    return _on_barrier(match[0], 1, "fr::arrive_at_barrier(thread, $0, 0, $1)", "[%0], %1")


@family(
    "mbarrier.try_wait.parity.shared.b64",
    rf"mbarrier\.(?:try|test)_wait\.parity(?:\.acquire)?{_SCOPE}\.shared\.b64",
)
def _poll(match: Match[str]) -> Instruction:
    return instruction(
        match[0],
        (UINT32,),
        ("shared", UINT32),
        "$0 = fr::has_phase_ended(thread, $1, $2)",
        syntax="done, [%1], %2",
        within="{ .reg .pred done; @ selp.u32 %0, 1, 0, done; }",
        accesses=_BARRIER,
        waits=True,
        min_arch=90,
    )


@family(
    "barrier.cluster.arrive",
    r"barrier\.cluster\.(?:arrive(?:\.release|(\.relaxed))?|(wait)(?:\.acquire)?)(?:\.aligned)?",
)
def _cluster_barrier(match: Match[str]) -> Instruction:
    cpu = (
        "thread.wait_for_cluster()"
        if match[2]
        else f"thread.arrive_in_cluster({int(not match[1])})"
    )
    return instruction(match[0], (), (), cpu, waits=True, min_arch=90, orders_memory=True)


@family("fence.mbarrier_init.release.cluster", r"fence\.mbarrier_init\.release\.cluster")
@family(
    "fence.proxy.async.shared::cta", r"fence\.proxy\.async(?:\.global|\.shared::(?:cta|cluster))?"
)
def _fence(match: Match[str]) -> Instruction:
    cpu = "thread.note({fr::Event::fences_proxy})" if "proxy" in match[0] else "(void)0"
    return instruction(match[0], (), (), cpu, waits=True, min_arch=90, orders_memory=True)


@family("mapa.u64", r"mapa\.u64")
def _peer_address(match: Match[str]) -> Instruction:
    cpu = "$0 = uint64_t(thread.in_block($1, $2))"
    return instruction(match[0], (UINT64,), ("generic", UINT32), cpu, waits=True, min_arch=90)
