"""`T.cuda.wgmma`: the operands of `wgmma.mma_async`."""

from __future__ import annotations

from typing import Any

from ferrule.ir.intrinsics.ptx import barriers, warpgroups
from ferrule.ir.nodes import Call, Effect
from ferrule.ir.types import FLOAT32, INT32, UINT32
from ferrule.lang.builtins.allocation import decl_buffer
from ferrule.lang.builtins.hopper import shared_pointer
from ferrule.lang.core import values
from ferrule.lang.core.context import error, require_device
from ferrule.lang.core.values import Value, as_constant, computed

__all__ = ["descriptor", "encode_matrix_descriptor", "noop_barrier"]

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def descriptor(
    start: Any, *, swizzle: int, leading_bytes: int = 16, stride_bytes: int | None = None
) -> Value:
    """The uint64 that names a matrix in shared memory. Adding 1 moves it by 16 bytes.

    The defaults fit a tile whose rows lie along K, as a tensor map with this `swizzle` loads it.
    """
    require_device("a matrix descriptor")
    if (width := as_constant(swizzle, "swizzle")) not in _SWIZZLE_CODES:
        raise error(f"swizzle is 0, 32, 64 or 128 bytes, not {width}")
    if stride_bytes is None and not width:
        raise error("a matrix that is not swizzled needs leading_bytes and stride_bytes")
    fixed = _SWIZZLE_CODES[width] << 62
    for bit, given in (
        (16, leading_bytes),
        (32, 8 * width if stride_bytes is None else stride_bytes),
    ):
        if (offset := as_constant(given, "an offset")) not in range(0, 1 << 18, 16):
            raise error(f"a descriptor's offsets are multiples of 16 below 2**18, not {offset}")
        fixed |= offset >> 4 << bit
    address = computed(Call(barriers.SHARED_OFFSET, (shared_pointer(start, "a matrix"),), UINT32))
    return values.cast(address >> 4 & 0x3FFF, "uint64") | values.cast(fixed, "uint64")


def encode_matrix_descriptor(result: Any, start: Any, ldo: int, sdo: int, swizzle: int) -> None:
    """TIRx's spelling. Offsets count 16 bytes, and `swizzle` is 0 to 3 for none to 128 bytes."""
    if (mode := as_constant(swizzle, "swizzle")) not in range(4):
        raise error(f"swizzle is from 0 to 3, not {mode}")
    decl_buffer((1,), "uint64", data=result)[0] = descriptor(
        start, swizzle=mode and 16 << mode, leading_bytes=ldo * 16, stride_bytes=sdo * 16
    )


def noop_barrier(*registers: Any) -> None:
    """Keep the compiler from moving uses of these accumulators past a wgmma's fence or wait."""
    builder = require_device("T.cuda.wgmma.noop_barrier")
    for register in registers:
        place = register.place if isinstance(register, Value) else None
        if place is None or place.type not in (FLOAT32, INT32, UINT32):
            raise error("an accumulator is a variable or an element of float32, int32 or uint32")
        op = warpgroups.PIN_REGISTER["f" if place.type == FLOAT32 else "r"]
        builder.emit(Effect(op, (place,), (), builder.span))
