"""`T.cuda`: synchronisation, collectives and atomics. They run on the CPU too."""

from __future__ import annotations

from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import math, threads
from ferrule.ir.types import INT64, UINT32
from ferrule.lang.builtins import operations, wgmma
from ferrule.lang.builtins.allocation import decl_buffer
from ferrule.lang.builtins.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exch,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
)
from ferrule.lang.builtins.collectives import (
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
    warpgroup_sync,
)
from ferrule.lang.builtins.hopper import cluster_sync, map_shared_rank, mbarrier_wait, swizzle
from ferrule.lang.builtins.printing import printf
from ferrule.lang.builtins.raw import func_call, kernel
from ferrule.lang.core import values
from ferrule.lang.core.context import current, error
from ferrule.lang.core.effects import perform

__all__ = [
    "all_sync",
    "any_sync",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exch",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "ballot_sync",
    "clock64",
    "cluster_sync",
    "cta_max",
    "cta_min",
    "cta_reduce",
    "cta_sum",
    "cta_sync",
    "elect_sync",
    "fast_exp2",
    "fdividef",
    "float_as_uint",
    "func_call",
    "kernel",
    "ldg",
    "map_shared_rank",
    "mbarrier_wait",
    "nano_sleep",
    "printf",
    "swizzle",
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
    "warpgroup_sync",
    "wgmma",
]


def float_as_uint(value: Any) -> values.Value:
    """The bits of a float32."""
    return operations.reinterpret("uint32", values.cast(value, "float32"))


def uint_as_float(bits: Any) -> values.Value:
    """The float32 with these bits."""
    return operations.reinterpret("float32", values.cast(bits, "uint32"))


def trap_when_assert_failed(condition: Any) -> None:
    """TIRx's spelling of `assert condition`."""
    current().require(values.as_condition(condition), "assert", "the condition is false")


def fdividef(x: Any, y: Any) -> values.Value:
    """x / y in float32, faster and to within 2 ulp while |y| is below 2**126."""
    return values.apply(math.FAST_DIVIDE, x, y)


def fast_exp2(x: values.Numeric) -> values.Value:
    """2**x in float32, to within 2 ulp and 0 below 2**-126. It is one instruction on a GPU."""
    return values.apply(math.FAST_EXP2, x)


def ldg(pointer: Any, dtype: str | None = None) -> values.Value:
    """Read global memory that the kernel does not write.

    It is an ordinary load: the compiler picks the read-only cache wherever that is safe.
    """
    memory = build.pointer_of(values.as_pointer(pointer, "the first argument"))
    if memory.scope != "global":
        raise error(f"T.cuda.ldg reads global memory, not {memory.scope} memory")
    return decl_buffer((1,), dtype or str(memory.pointee), data=pointer)[0]


def clock64() -> values.Value:
    """An int64 that counts cycles on a GPU, and nanoseconds on the CPU."""
    return perform(threads.CLOCK, result=INT64)


def nano_sleep(nanoseconds: Any) -> None:
    """Let other threads run for about this long."""
    perform(threads.SLEEP, values.convert(nanoseconds, UINT32))
