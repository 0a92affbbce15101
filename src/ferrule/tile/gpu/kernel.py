"""Plans a tile program for a GPU, and picks the kind of kernel."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ir.target import Target
from ferrule.tile.gpu.consumer import Plan
from ferrule.tile.gpu.cooperative import launch_cooperative
from ferrule.tile.gpu.placement import Placement, check_products
from ferrule.tile.gpu.promotion import find_promotions
from ferrule.tile.gpu.schedule import Schedule
from ferrule.tile.gpu.specialised import launch_specialised
from ferrule.tile.gpu.stages import staged_loads
from ferrule.tile.grid import Grid
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.tree import Program


def lower_for_gpu(
    program: Program, facts: Facts, grid: Grid, target: Target, warps: int, stages: int | None
) -> None:
    check_products(program, target)
    placement = Placement(program, target, warps, staged_loads(program, facts, target))
    promotions = find_promotions(program, placement)
    schedule = Schedule(program, facts, placement, promotions, target, warps, stages)
    if schedule.bytes:
        memory = T.alloc_buffer((schedule.bytes,), "uint8", scope="shared.dyn", align=1024)
    else:  # This is dropped again, and thread-level code can have dynamic shared memory.
        memory = T.alloc_local((1,), "uint8")
    plan = Plan(program, facts, placement, promotions, schedule, target, memory)
    (launch_specialised if schedule.producer else launch_cooperative)(plan, grid, warps)
