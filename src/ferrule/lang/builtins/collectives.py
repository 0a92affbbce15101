"""Barriers, votes, shuffles and reductions over a warp or a block."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Expr, If
from ferrule.ir.types import BOOL, INT32, UINT32, DType
from ferrule.lang.builtins import ids, operations
from ferrule.lang.builtins.allocation import decl_buffer
from ferrule.lang.builtins.ids import WARP_SIZE
from ferrule.lang.builtins.instructions import Instructions
from ferrule.lang.core import promotion, values
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.effects import perform
from ferrule.lang.core.values import Value, as_condition, as_constant, as_integer

FULL_MASK = 0xFFFFFFFF
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": operations.max,
    "min": operations.min,
}


def _mask(mask: Any) -> Expr:
    return build.cast(as_integer(mask, "a mask of lanes"), UINT32)


def _width(width: Any) -> int:
    known = as_constant(width, "the width of a warp operation")
    if known not in (1, 2, 4, 8, 16, 32):
        raise error(f"a width is a power of two up to 32, not {known}")
    return known


def cta_sync() -> None:
    """Wait for every thread of the block. Their earlier writes are visible afterwards."""
    perform(threads.BLOCK_BARRIER)


def tvm_storage_sync(scope: str = "shared") -> None:
    """`T.cuda.cta_sync()` for "shared", and `T.cuda.warp_sync()` for "warp"."""
    if scope not in ("shared", "shared.dyn", "warp"):
        raise error(f'expected the scope "shared" or "warp", found {scope!r}')
    warp_sync() if scope == "warp" else cta_sync()


def warp_sync(mask: Any = FULL_MASK) -> None:
    """Wait for the lanes in `mask`. Their earlier writes are visible afterwards."""
    perform(threads.WARP_BARRIER, _mask(mask))


def warpgroup_sync(barrier: Any) -> None:
    """Wait at the named barrier, from 0 to 15, until 128 threads have arrived."""
    Instructions()["bar.sync"](barrier, 4 * WARP_SIZE)


def tvm_warp_activemask() -> Value:
    """A uint32 with a bit for each lane that happens to run this together with this one."""
    return perform(threads.ACTIVE_MASK, result=UINT32)


def syncthreads_or(condition: Any) -> Value:
    """A block barrier that tells whether the condition holds in any thread."""
    return perform(threads.BLOCK_ANY, as_condition(condition), result=BOOL)


def syncthreads_and(condition: Any) -> Value:
    """A block barrier that tells whether the condition holds in every thread."""
    return perform(threads.BLOCK_ALL, as_condition(condition), result=BOOL)


def thread_fence() -> None:
    """Make this thread's earlier writes visible to the whole device before its later ones."""
    perform(threads.FENCE)


def ballot_sync(mask: Any, condition: Any) -> Value:
    """A uint32 with a bit set for each lane in `mask` whose condition holds."""
    return perform(threads.BALLOT, _mask(mask), as_condition(condition), result=UINT32)


def any_sync(mask: Any, condition: Any) -> Value:
    """Whether the condition holds in any lane of `mask`."""
    return ballot_sync(mask, condition) != 0


def all_sync(mask: Any, condition: Any) -> Value:
    """Whether the condition holds in every lane of `mask`."""
    return ballot_sync(mask, Value(build.negation(as_condition(condition)))) == 0


def elect_sync(mask: Any = FULL_MASK) -> Value:
    """True in exactly one lane of `mask`: the lowest that has not ended."""
    return perform(threads.ELECT, _mask(mask), ids.lane_id().expr, result=UINT32) != 0


def _shuffle(mode: str, mask: Any, value: Any, lane: Any, width: Any) -> Value:
    builder, expr = current(), values.as_expr(value)
    if not isinstance(expr.type, DType):
        raise error("a pointer cannot be shuffled", "shuffle the index instead")
    rest = (build.cast(as_integer(lane, "a lane"), INT32), build.integer(_width(width)))
    members, op = _mask(mask), threads.SHUFFLES[mode]
    if expr.type.lanes == 1 or expr.type.bytes <= 4:
        return perform(op, members, expr, *rest, result=expr.type)
    members, source = builder.share(members, "mask"), builder.share(rest[0], "lane")
    lanes = promotion.lanes_of(builder.share(expr))
    return operations.vector(
        *(perform(op, members, x, source, rest[1], result=expr.type.element) for x in lanes)
    )


def tvm_warp_shuffle(
    mask: Any, value: Any, lane: Any, width: int = 32, warp_size: int = 32
) -> Value:
    """The value that lane `lane` of this group of `width` lanes holds."""
    return _shuffle("index", mask, value, lane, width)


def tvm_warp_shuffle_up(
    mask: Any, value: Any, delta: Any, width: int = 32, warp_size: int = 32
) -> Value:
    """The value of the lane `delta` below, or this lane's own where the group has none."""
    return _shuffle("up", mask, value, delta, width)


def tvm_warp_shuffle_down(
    mask: Any, value: Any, delta: Any, width: int = 32, warp_size: int = 32
) -> Value:
    """The value of the lane `delta` above, or this lane's own where the group has none."""
    return _shuffle("down", mask, value, delta, width)


def tvm_warp_shuffle_xor(
    mask: Any, value: Any, lane_mask: Any, width: int = 32, warp_size: int = 32
) -> Value:
    """The value of the lane whose number is this one's XOR `lane_mask`."""
    return _shuffle("butterfly", mask, value, lane_mask, width)


def _reduction(op: Any) -> Callable[[Any, Any], Any]:
    if callable(op):
        return lambda a, b: op(a, b)
    if op not in _REDUCTIONS:
        raise error(f'expected "sum", "max", "min" or a function of two values, found {op!r}')
    return _REDUCTIONS[op]


def warp_reduce(value: Value, op: Any, width: int = 32) -> Value:
    """Combine the values in each group of `width` lanes; every lane gets its group's result.

    `op` is "sum", "max", "min" or a commutative function. The whole warp must take part.
    """
    builder, combine, distance = current(), _reduction(op), _width(width) // 2
    while distance:
        value = Value(builder.share(values.as_expr(value), "partial"))
        value = combine(value, tvm_warp_shuffle_xor(FULL_MASK, value, distance))
        distance //= 2
    return value


def warp_sum(value: Any, width: int = 32) -> Value:
    """The sum over each group of `width` lanes, in all of them."""
    return warp_reduce(value, "sum", width)


def warp_max(value: Any, width: int = 32) -> Value:
    """The maximum over each group of `width` lanes, in all of them."""
    return warp_reduce(value, "max", width)


def warp_min(value: Any, width: int = 32) -> Value:
    """The minimum over each group of `width` lanes, in all of them."""
    return warp_reduce(value, "min", width)


def cta_reduce(value: Any, op: Any, num_warps: int, scratch: Any) -> Value:
    """Combine the values of a block of `num_warps` whole warps; every thread gets the result.

    `scratch` is shared memory with `num_warps` elements of the value's type. It is free for any
    other use as soon as this returns.
    """
    builder, combine = current(), _reduction(op)
    warps = as_constant(num_warps, "the number of warps")
    if isinstance(scratch, BufferView):
        if isinstance(scratch.size, int) and scratch.size < warps:
            raise error(f"the scratch buffer needs {warps} elements, but has {scratch.size}")
        scratch = scratch.data
    memory = build.pointer_of(values.as_pointer(scratch, "the scratch memory"))
    ids.warp_id([warps])
    partial = Value(builder.share(values.as_expr(warp_reduce(value, combine)), "partial"))
    if memory.pointee != partial.type or not memory.scope.startswith("shared"):
        raise error(
            f"the scratch memory must be shared {partial.type}, "
            f"but is {memory.scope} {memory.pointee}"
        )
    partials = decl_buffer((warps,), partial.dtype, data=scratch)
    is_leader = (ids.lane_id() == 0).expr
    with builder.nested("branch") as leader:
        partials[ids.warp_id()] = partial
    builder.emit(If(is_leader, leader.body, (), builder.span))
    cta_sync()
    # Each warp combines all the partial results, which saves passing the total on.
    lane, width = ids.lane_id(), 1 << (warps - 1).bit_length()
    total = Value(builder.share(partials[operations.min(lane, warps - 1)].expr, "total"))
    cta_sync()
    while width := width // 2:
        other = tvm_warp_shuffle_down(FULL_MASK, total, width)
        is_present = (lane < width) & (lane + width < warps)
        merged = values.choose(is_present, combine(total, other), total)
        total = Value(builder.share(merged.expr, "total"))
    return tvm_warp_shuffle(FULL_MASK, total, 0, WARP_SIZE)


def cta_sum(value: Any, num_warps: int, scratch: Any) -> Value:
    """The sum over the block, in every thread. See `cta_reduce`."""
    return cta_reduce(value, "sum", num_warps, scratch)


def cta_max(value: Any, num_warps: int, scratch: Any) -> Value:
    """The maximum over the block, in every thread. See `cta_reduce`."""
    return cta_reduce(value, "max", num_warps, scratch)


def cta_min(value: Any, num_warps: int, scratch: Any) -> Value:
    """The minimum over the block, in every thread. See `cta_reduce`."""
    return cta_reduce(value, "min", num_warps, scratch)
