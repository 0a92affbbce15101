"""The scope ids. Each declares a part of the launch, and gives a position in it.

Several extents give a tuple of ids. Types cannot count a list's items, so to a type checker that
too is a Value, which unpacks into Values.
"""

from __future__ import annotations

from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import INT32, INT64, UINT32
from ferrule.lang.builtins.launch import (
    CLUSTER_SIZE,
    Kernel,
    check_thread_count,
    current_kernel,
    device_entry,
)
from ferrule.lang.core.buffers import as_sequence
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import TypeLike, Value, as_dtype, as_integer, computed

WARP_SIZE = 32
_MAX_CLUSTER = 8
_BLOCK_X = Call(threads.BLOCK_INDEX[0], (), INT32)
_FLAT_INDEX = Call(threads.FLAT_THREAD_INDEX, (), INT32)


def _index_as(index: Expr, dtype: TypeLike | None, extent: Expr | None = None) -> Value:
    is_wide = extent is not None and build.dtype_of(extent).bits == 64
    wanted = as_dtype(dtype) if dtype else INT64 if is_wide else INT32
    if not wanted.is_integer or wanted.lanes > 1 or wanted.bits < 32:
        raise error(f"an id is a 32-bit or 64-bit integer, not {wanted}")
    return computed(build.cast(index, wanted))


def _axis_id(
    kernel: Kernel, of_thread: bool, axis: int, extent: Any, dtype: TypeLike | None
) -> Value:
    """Declare one axis of the block or the grid, and give the position along it."""
    if kernel.is_parallel_loop:
        raise error("a T.parallel loop has no thread or block ids", "use the loop's index")
    kernel.declare(kernel.block if of_thread else kernel.grid, axis, extent)
    index = Call((threads.THREAD_INDEX if of_thread else threads.BLOCK_INDEX)[axis], (), INT32)
    return _index_as(index, dtype, None if of_thread else as_integer(extent, "an extent"))


def _parse_axis(tag: object) -> tuple[bool, int]:
    """Whether a name like "threadIdx.y" is an axis of the block, and which axis it is."""
    index, _, axis = str(tag).partition(".")
    if index not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
        raise error(f"{tag!r} is not an axis", 'write one like "threadIdx.x" or "blockIdx.y"')
    return index == "threadIdx", "xyz".index(axis)


def launch_thread(thread: str, extent: Any) -> Value:
    """The older spelling of an id: `tx = T.launch_thread("threadIdx.x", 256)`."""
    if current().kernel_frame is None:
        device_entry()
    if thread == "clusterCtaIdx.x":
        return cta_id_in_cluster([extent])
    return _axis_id(current_kernel("T.launch_thread"), *_parse_axis(thread), extent, None)


def _axis_ids(name: str, of_thread: bool, extents: Any, dtype: TypeLike | None) -> Value:
    kernel, given = current_kernel(name), as_sequence(extents)
    if not 1 <= len(given) <= 3:
        raise error(f"{name} takes one to three extents, not {len(given)}")
    ids = [_axis_id(kernel, of_thread, axis, extent, dtype) for axis, extent in enumerate(given)]
    for axis in range(len(given), 3):
        kernel.declare(kernel.block if of_thread else kernel.grid, axis, 1)
    return ids[0] if len(ids) == 1 else tuple(ids)  # type: ignore[return-value]


def cta_id(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """Declare the grid as [x, y, z] blocks, and give this block's position along each axis.

    An id is an int64 when its extent is one, and otherwise an int32.
    """
    if extents is None:
        extent = current_kernel("T.cta_id").grid.get(0)
        return _index_as(_BLOCK_X, dtype, extent)
    return _axis_ids("T.cta_id", False, extents, dtype)


def thread_id(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """Declare a block as [x, y, z] threads, and give this thread's position; x varies fastest.

    Without extents it gives the flat position in the block that other ids declare.
    """
    if extents is None:
        current_kernel("T.thread_id")
        return _index_as(_FLAT_INDEX, dtype)
    return _axis_ids("T.thread_id", True, extents, dtype)


def _group_id(
    name: str, extents: Any, dtype: TypeLike | None, size: int, within: int | None
) -> Value:
    """The position of a group of `size` threads in the block, or in a group of `within`."""
    kernel = current_kernel(name)
    index = build.binary(ops.FLOORDIV, _FLAT_INDEX, build.integer(size))
    if within is not None:
        index = build.binary(ops.FLOORMOD, index, build.integer(within // size))
    if extents is None:
        return _index_as(index, dtype)
    given = [kernel.on_host(as_integer(x, "an extent"), "an extent") for x in as_sequence(extents)]
    total = build.product((*given, build.integer(size)))
    if within is None:
        check_thread_count(total)
        kernel.totals.append((total, current().span))
    elif build.known_int(total) != within:
        raise error(f"the extent of {name} is always {within // size}")
    else:
        kernel.least_threads = max(kernel.least_threads, within)
    ids = []
    for extent in (build.cast(extent, INT32) for extent in given[:-1]):
        ids.append(_index_as(build.binary(ops.FLOORMOD, index, extent), dtype))
        index = build.binary(ops.FLOORDIV, index, extent)
    return (*ids, _index_as(index, dtype)) if ids else _index_as(index, dtype)  # type: ignore[return-value]


def warp_id(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """Declare a block as [n] warps, and give this warp's position in it."""
    return _group_id("T.warp_id", extents, dtype, WARP_SIZE, None)


def lane_id(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """This thread's position among the [32] of its warp."""
    return _group_id("T.lane_id", extents, dtype, 1, WARP_SIZE)


def warpgroup_id(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """Declare a block as [n] groups of 128 threads, and give this group's position in it."""
    return _group_id("T.warpgroup_id", extents, dtype, 4 * WARP_SIZE, None)


def warp_id_in_wg(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """This warp's position among the [4] of its warpgroup."""
    return _group_id("T.warp_id_in_wg", extents, dtype, WARP_SIZE, 4 * WARP_SIZE)


def thread_id_in_wg(extents: Any = None, *, dtype: TypeLike | None = None) -> Value:
    """This thread's position among the [128] of its warpgroup."""
    return _group_id("T.thread_id_in_wg", extents, dtype, 1, 4 * WARP_SIZE)


def cluster_id(extents: Any, *, dtype: TypeLike | None = None) -> Value:
    """Declare the grid as [n] clusters of adjacent blocks along x, and give this one's position."""
    kernel = current_kernel("T.cluster_id")
    kernel.clusters = kernel.on_host(as_integer(_only(extents), "an extent"), "an extent")
    return _index_as(_unsigned(ops.FLOORDIV, _BLOCK_X, CLUSTER_SIZE), dtype)


def cta_id_in_cluster(
    extents: Any, *, preferred: Any = None, dtype: TypeLike | None = None
) -> Value:
    """Declare a cluster as [n] adjacent blocks along x, and give this block's position in it."""
    kernel = current_kernel("T.cta_id_in_cluster")
    size = build.cast(kernel.on_host(as_integer(_only(extents), "an extent"), "an extent"), INT32)
    known = build.known_int(size)
    if known not in (None, *range(1, _MAX_CLUSTER + 1)) or kernel.cluster_size not in (None, size):
        found = "several" if known is None else known
        raise error(f"a kernel's clusters have one size, from 1 to {_MAX_CLUSTER}, not {found}")
    kernel.cluster_size = size
    return _index_as(_unsigned(ops.FLOORMOD, _BLOCK_X, size), dtype)


def cta_id_in_pair(*, dtype: TypeLike | None = None) -> Value:
    """This block's position among two adjacent ones."""
    current_kernel("T.cta_id_in_pair")
    return _index_as(build.binary(ops.FLOORMOD, _BLOCK_X, build.integer(2)), dtype)


def _unsigned(op: Intrinsic, left: Expr, right: Expr) -> Expr:
    """Dividing by a run-time value takes less code when nothing can be negative."""
    return build.binary(op, build.cast(left, UINT32), build.cast(right, UINT32))


def _only(extents: Any) -> Any:
    if len(given := as_sequence(extents)) != 1:
        raise error(f"clusters have one axis, not {len(given)}")
    return given[0]
