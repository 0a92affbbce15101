"""Running sums over a warp and over a block."""

from __future__ import annotations

from typing import Any

from ferrule import lang as T

ALL_LANES = 0xFFFFFFFF


@T.inline
def warp_inclusive_sum(value: Any) -> Any:
    """The sum of `value` over this lane and the lanes before it. The whole warp must call it."""
    lane = T.thread_id() % 32
    total = value
    for distance in (1, 2, 4, 8, 16):
        earlier = T.tvm_warp_shuffle_up(ALL_LANES, total, distance)
        if lane >= distance:
            total += earlier
    return total


@T.inline
def block_exclusive_sum(value: Any, warps: int) -> tuple[Any, Any]:
    """The sum of `value` over the threads before this one, and over all of the block's `warps`."""
    warp, lane = divmod(T.thread_id(), 32)
    warp_totals = T.alloc_shared((warps,), value.dtype)
    inclusive = warp_inclusive_sum(value)
    if lane == 31:
        warp_totals[warp] = inclusive
    T.cuda.cta_sync()
    mine = warp_totals[lane] if lane < warps else T.cast(0, value.dtype)
    T.cuda.cta_sync()  # So that a loop can call this again.
    through = warp_inclusive_sum(mine)
    before = T.tvm_warp_shuffle(ALL_LANES, through - mine, warp)
    return before + inclusive - value, T.tvm_warp_shuffle(ALL_LANES, through, 31)
