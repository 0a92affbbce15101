"""The companions of sm_90's asynchronous instructions, which are under `T.cuda`."""

from __future__ import annotations

from typing import Any, overload

from ferrule.ir import build
from ferrule.ir.intrinsics.ptx import barriers
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import UINT32
from ferrule.lang.builtins.instructions import Instructions
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, make_view
from ferrule.lang.core.context import error, require_device
from ferrule.lang.core.effects import perform
from ferrule.lang.core.values import Index, Value, as_constant, as_integer, computed


def shared_pointer(value: Any, what: str) -> Expr:
    pointer = values.as_pointer(value.data if isinstance(value, BufferView) else value, what)
    if not (scope := build.pointer_of(pointer).scope).startswith("shared"):
        raise error(f"{what} must be in shared memory, but is in {scope} memory")
    return pointer


def mbarrier_wait(barrier: Any, parity: Any) -> None:
    """Wait until the phase of this parity, 0 or 1, has ended at the mbarrier behind a pointer.

    A new barrier is in a phase of parity 0, so a wait for parity 1 passes at once.
    """
    phase = build.cast(as_integer(parity, "a parity"), UINT32)
    perform(barriers.WAIT_FOR_PHASE, shared_pointer(barrier, "an mbarrier"), phase)


def cluster_sync() -> None:
    """Wait for every thread of the cluster that has not ended, and see what they wrote."""
    Instructions()["barrier.cluster.arrive"]()
    Instructions()["barrier.cluster.wait"]()


@overload
def map_shared_rank(shared: BufferView, rank: Index) -> BufferView: ...
@overload
def map_shared_rank(shared: Value, rank: Index) -> Value: ...
def map_shared_rank(shared: BufferView | Value, rank: Index) -> BufferView | Value:
    """A shared buffer, or a pointer into one, as block `rank` of this cluster has it.

    That block must have started and must not end meanwhile, which takes a `cluster_sync` each.
    """
    require_device("T.cuda.map_shared_rank")
    pointer = shared_pointer(shared, "the first argument")
    arguments = (pointer, build.cast(as_integer(rank, "a rank"), UINT32))
    mapped = Call(barriers.IN_BLOCK, arguments, pointer.type)
    if not isinstance(shared, BufferView):
        return computed(mapped)
    buffer = shared.ir
    return make_view(buffer.name, mapped, buffer.dtype, buffer.shape, buffer.strides)


def swizzle(byte_offset: Index, row_bytes: int) -> Index:
    """Where a byte of a tile lies when its rows of 32, 64 or 128 bytes are swizzled.

    The tile must be aligned to eight rows.
    """
    if (width := as_constant(row_bytes, "row_bytes")) not in (32, 64, 128):
        raise error(f"a swizzled row has 32, 64 or 128 bytes, not {width}")
    return byte_offset ^ (byte_offset >> 3 & width - 16)
