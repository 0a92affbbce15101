"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Before sm_90 and on the CPU kernels never overlap, so these instructions do nothing there.
"""

from __future__ import annotations

from re import Match

from ferrule.ir.intrinsic import Intrinsic, Sync
from ferrule.ir.intrinsics.ptx.table import Instruction, family


def _control(action: str, sync: Sync | None = None) -> Intrinsic:
    name = f"griddepcontrol.{action}"
    return Intrinsic(name, f'FR_FROM_SM_90("{name};")', "(void)0", where="device", sync=sync)


# A kernel that has this instruction is launched with the attribute that lets it start early.
GRID_WAIT = _control("wait", "grid_wait")


@family("griddepcontrol.wait", r"griddepcontrol\.(wait|launch_dependents)")
def _grid_dependency(match: Match[str]) -> Instruction:
    return Instruction(GRID_WAIT if match[1] == "wait" else _control(match[1]), (), ())
