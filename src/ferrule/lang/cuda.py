"""`T.cuda`: synchronisation, collectives and atomics. They all run on the CPU too."""

from __future__ import annotations

from typing import Any

from ferrule.lang import operations, values
from ferrule.lang.atomics import atomic_add, atomic_cas
from ferrule.lang.collectives import (
    all_sync,
    any_sync,
    ballot_sync,
    cta_max,
    cta_min,
    cta_reduce,
    cta_sum,
    cta_sync,
    elect_sync,
    syncthreads_and,
    syncthreads_or,
    thread_fence,
    warp_max,
    warp_min,
    warp_reduce,
    warp_sum,
    warp_sync,
)
from ferrule.lang.context import current

__all__ = [
    "all_sync",
    "any_sync",
    "atomic_add",
    "atomic_cas",
    "ballot_sync",
    "cta_max",
    "cta_min",
    "cta_reduce",
    "cta_sum",
    "cta_sync",
    "elect_sync",
    "float_as_uint",
    "syncthreads_and",
    "syncthreads_or",
    "thread_fence",
    "trap_when_assert_failed",
    "uint_as_float",
    "warp_max",
    "warp_min",
    "warp_reduce",
    "warp_sum",
    "warp_sync",
]


def float_as_uint(value: Any) -> Any:
    """The bits of a float32."""
    return operations.reinterpret("uint32", values.cast(value, "float32"))


def uint_as_float(bits: Any) -> Any:
    """The float32 with these bits."""
    return operations.reinterpret("float32", values.cast(bits, "uint32"))


def trap_when_assert_failed(condition: Any) -> None:
    """TIRx's spelling of `assert condition`."""
    current().require(values.as_condition(condition), "assert", "the condition is false")
