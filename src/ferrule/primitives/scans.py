"""Scans and reductions over a warp and over a CTA, for device code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

from ferrule import ArgumentError
from ferrule import lang as T
from ferrule.primitives.annotations import (
    Numeric,
)

ALL_LANES = 0xFFFFFFFF
Combine: TypeAlias = Callable[[T.Value, T.Value], T.Value]
# "sum", "min", "max", or an associative function of two values. It need not commute.
Operation: TypeAlias = str | Combine
_NAMED: dict[str, Combine] = {"sum": operator.add, "min": T.min, "max": T.max}


def as_function(op: Operation) -> Combine:
    if callable(op):
        return op
    if op not in _NAMED:
        raise ArgumentError(
            f'expected "sum", "max", "min" or a function of two values, found {op!r}'
        )
    return _NAMED[op]


@T.inline
def warp_scan(value: T.Value, op: Operation = "sum") -> T.Value:
    """`value` combined over the lanes up to and including this one. The whole warp must call it."""
    lane = T.thread_id() % 32
    total = value
    for distance in (1, 2, 4, 8, 16):
        earlier = T.tvm_warp_shuffle_up(ALL_LANES, total, distance)
        if lane >= distance:
            total = as_function(op)(earlier, total)
    return total


@T.inline
def warp_reduce(value: T.Value, op: Operation = "sum") -> T.Value:
    """`value` combined over the warp, in every lane. The whole warp must call it."""
    return T.tvm_warp_shuffle(ALL_LANES, warp_scan(value, op), 31)


@T.inline
def block_scan(
    value: T.Value, warps: int, op: Operation = "sum", identity: Numeric = 0
) -> tuple[T.Value, T.Value]:
    """`value` combined over the threads before this one, and over all of the CTA's `warps`.

    The first thread gets `identity`, which must leave any value unchanged under `op`.
    """
    warp, lane = divmod(T.thread_id(), 32)
    nothing = T.cast(identity, value.dtype)
    warp_totals = T.alloc_shared((warps,), value.dtype)
    inclusive = warp_scan(value, op)
    if lane == 31:
        warp_totals[warp] = inclusive
    T.cuda.cta_sync()
    mine = warp_totals[lane] if lane < warps else nothing
    T.cuda.cta_sync()  # So that a loop can call this again.
    through = warp_scan(mine, op)
    earlier_warps = T.tvm_warp_shuffle(ALL_LANES, through, T.max(warp - 1, 0))
    earlier_lanes = T.tvm_warp_shuffle_up(ALL_LANES, inclusive, 1)
    before = as_function(op)(earlier_warps if warp else nothing, earlier_lanes if lane else nothing)
    return T.cast(before, value.dtype), T.tvm_warp_shuffle(ALL_LANES, through, warps - 1)


@T.inline
def block_reduce(value: T.Value, warps: int, op: Operation = "sum") -> T.Value:
    """`value` combined over all of the CTA's `warps`, in every thread."""
    return block_scan(value, warps, op)[1]  # The total never meets the identity.
