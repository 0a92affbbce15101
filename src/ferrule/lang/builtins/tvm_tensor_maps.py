"""TIRx's way to make a tensor map: reserve one, and fill it with the CUDA driver's arguments."""

from __future__ import annotations

from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.types import BOOL
from ferrule.lang.builtins.allocation import decl_buffer
from ferrule.lang.builtins.tensor_maps import TensorMap, tensor_map
from ferrule.lang.core.context import error, require_host
from ferrule.lang.core.values import Index, TypeLike, Value, as_constant, as_dtype, as_integer

_ENCODE = "runtime.cuTensorMapEncodeTiled"
# The bytes that the driver's enumerations stand for.
_SWIZZLES, _L2_PROMOTIONS = (0, 32, 64, 128), (0, 64, 128, 256)


class UnfilledMap:
    """The place for a tensor map."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.filled: TensorMap | None = None

    def as_operand(self) -> TensorMap:
        if self.filled is None:
            raise error(
                f"the tensor map `{self.name}` is empty",
                "fill it with T.tensormap_encode_tiled before T.device_entry()",
            )
        return self.filled


def tvm_stack_alloca(kind: str, count: int) -> UnfilledMap:
    """Reserve a tensor map, as `T.tvm_stack_alloca("tensormap", 1)`."""
    builder = require_host("T.tvm_stack_alloca")
    if kind != "tensormap" or as_constant(count, "the count") != 1:
        raise error("T.tvm_stack_alloca reserves one 'tensormap'", "use T.alloc_local for an array")
    return UnfilledMap(builder.name_hint or "map")


def tensormap_encode_tiled(
    map: UnfilledMap,
    data: Value,
    *axes: Index,
    descriptor_dtype: TypeLike,
    rank: int,
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    oob_fill: int = 0,
) -> None:
    """Fill a tensor map. The options are the CUDA driver's codes.

    `axes` are the extents, the strides in bytes of all axes but the first, the box, and the strides
    within the box. Each list starts with the innermost axis.
    """
    builder, dtype = require_host("making a tensor map"), as_dtype(descriptor_dtype)
    if not isinstance(map, UnfilledMap) or map.filled is not None:
        raise error("expected an empty tensor map", "make one with T.tvm_stack_alloca")
    rank = as_constant(rank, "the rank")
    if len(axes) != 4 * rank - 1:
        raise error(f"a tensor map of rank {rank} takes {4 * rank - 1} numbers, not {len(axes)}")
    shape, byte_strides = axes[:rank], axes[rank : 2 * rank - 1]
    box, steps = axes[2 * rank - 1 : -rank], axes[-rank:]
    _decode(interleave, (0,), "interleave")
    _decode(oob_fill, (0,), "oob_fill")
    if any(as_constant(step, "a stride within the box") != 1 for step in steps):
        raise error("the strides within a box must be 1")
    strides, size = [Value(build.integer(1))], build.integer(dtype.bytes)
    for stride in (as_integer(stride, "a stride") for stride in byte_strides):
        is_whole = build.negation(build.cast(build.binary(ops.FLOORMOD, stride, size), BOOL))
        message = f"a stride of the tensor map `{map.name}` is not a whole number of {dtype}: "
        builder.require(is_whole, "argument", message, stride)
        strides.append(Value(build.binary(ops.FLOORDIV, stride, size)))
    builder.name_hint = map.name
    map.filled = tensor_map(
        decl_buffer(shape[::-1], str(dtype), data, strides[::-1]),
        box[::-1],
        swizzle=_decode(swizzle, _SWIZZLES, "swizzle"),
        l2_promotion=_decode(l2_promotion, _L2_PROMOTIONS, "l2_promotion"),
    )


def _decode(code: object, meanings: tuple[int, ...], name: str) -> int:
    if (number := as_constant(code, name)) not in range(len(meanings)):
        supported = ", ".join(map(str, range(len(meanings))))
        raise error(f"{name}={number} is not supported in a tensor map", f"use {supported}")
    return meanings[number]


def call_packed(name: str, *args: Any) -> None:
    """The older spelling of `tensormap_encode_tiled`, as "runtime.cuTensorMapEncodeTiled"."""
    if name != _ENCODE:
        raise error(f"the only packed function is {_ENCODE!r}, not {name!r}")
    if len(args) < 8:
        raise error(f"{_ENCODE} takes a map, a dtype, a rank, a pointer, the axes and four options")
    target, dtype, rank, data, *axes, interleave, swizzle, l2_promotion, oob_fill = args
    tensormap_encode_tiled(
        target,
        data,
        *axes,
        descriptor_dtype=dtype,
        rank=rank,
        interleave=interleave,
        swizzle=swizzle,
        l2_promotion=l2_promotion,
        oob_fill=oob_fill,
    )
