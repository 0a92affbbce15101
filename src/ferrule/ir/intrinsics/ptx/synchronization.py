"""Named barriers, fences and reductions over a warp."""

from __future__ import annotations

from dataclasses import replace
from re import Match

from ferrule.ir.intrinsic import Sync
from ferrule.ir.intrinsics import threads
from ferrule.ir.intrinsics.ptx.table import REGISTERS, Instruction, family, instruction
from ferrule.ir.types import UINT32


@family(
    "bar.sync", r"(?:bar(?:\.cta)?\.(sync|arrive)|barrier(?:\.cta)?\.(sync|arrive)(?:\.aligned)?)"
)
def _named_barrier(match: Match[str]) -> Instruction:
    waits = "sync" in match.groups()
    sync: Sync | None = "warp_aligned" if match[1] or "aligned" in match[0] else None

    def form(count: int) -> Instruction:
        cpu = f"thread.barrier($0, {'$1' if count == 2 else 0}, {int(waits)})"
        return instruction(
            match[0], (), (UINT32,) * count, cpu, waits=True, orders_memory=True, sync=sync
        )

    counted, whole_block = form(2), form(1)
    return replace(
        counted, form_for=lambda given: whole_block if waits and len(given) == 1 else None
    )


@family("fence.acq_rel.gpu", r"fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)|membar\.(?:cta|gl|sys)")
def _fence(match: Match[str]) -> Instruction:
    sync: Sync = "block_fence" if match[0].endswith(".cta") else "fence"
    return instruction(match[0], (), (), threads.FENCE.cpu, orders_memory=True, sync=sync)


@family("redux.sync.add.s32", r"redux\.sync\.(?:(add|min|max)\.([us]32)|(and|or|xor)\.(b32))")
def _warp_reduction(match: Match[str]) -> Instruction:
    op, word = match[1] or match[3], REGISTERS[match[2] or match[4]]
    symbol = {"and": "&", "or": "|", "xor": "^"}.get(op)
    combine = f"a {symbol} b" if symbol else f"fr::{op}(a, b)"
    cpu = f"$0 = fr::reduce_lanes(thread, $2, $1, []($T a, $T b) {{ return {combine}; }})"
    return instruction(match[0], (word,), (word, UINT32), cpu, waits=True, min_arch=80)
