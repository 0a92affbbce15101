"""Tensor maps, through which TMA moves boxes of a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ferrule.ir import build
from ferrule.ir.intrinsics.ptx.bulk_copies import MAKE_TENSOR_MAP
from ferrule.ir.nodes import Call, Var
from ferrule.ir.types import INT64, TensorMapType
from ferrule.lang.core import values
from ferrule.lang.core.buffers import BufferView, as_sequence
from ferrule.lang.core.context import error, require_host
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.core.values import as_constant, as_integer

_MAX_RANK = 5


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An operand of `cp.async.bulk.tensor`. A copy of one box moves `box_bytes`."""

    var: Var
    box: tuple[values.Value, ...]
    box_bytes: values.Index

    def as_operand(self) -> TensorMap:
        return self


def tensor_map(tensor: Any, box: Any, *, swizzle: int = 0, l2_promotion: int = 128) -> TensorMap:
    """Describe a buffer to TMA, which then moves boxes of the shape `box`.

    `box` has the order of the buffer's axes. `swizzle` is 0, or the bytes in a row of the box: 32,
    64 or 128. A load reads zeros outside the buffer, and a store writes nothing there.
    """
    builder, extents = require_host("making a tensor map"), as_sequence(box)
    buffer = tensor.buffer(len(extents)) if isinstance(tensor, SlotTensor) else tensor
    if not isinstance(buffer, BufferView) or buffer.scope() != "global":
        raise error(f"a tensor map describes global memory, not {values.describe(tensor)}")
    if not 1 <= buffer.ndim <= _MAX_RANK or len(extents) != buffer.ndim:
        raise error(
            f"a tensor map has 1 to {_MAX_RANK} axes and a box with as many, but "
            f"`{buffer.ir.name}` has {buffer.ndim} and the box has {len(extents)}"
        )
    element = buffer.ir.dtype
    if element.bytes > 8:
        raise error(f"a tensor map's elements have up to 8 bytes, not {element}", "use .view")
    options = (
        _one_of(swizzle, (0, 32, 64, 128), "swizzle"),
        _one_of(l2_promotion, (0, 64, 128, 256), "l2_promotion"),
    )
    sizes = [builder.share(as_integer(extent, "an extent"), "box") for extent in extents]
    axes = reversed(list(zip(buffer.ir.shape, buffer.ir.strides, sizes, strict=True)))
    arguments = (
        buffer.ir.data,
        build.text(f"{builder.span}: the tensor map of `{buffer.ir.name}`"),
        *map(build.integer, (element.bytes, *options)),
        *(build.cast(number, INT64) for axis in axes for number in axis),
    )
    made = Call(MAKE_TENSOR_MAP, arguments, TensorMapType(element, "global"))
    fixed = tuple(map(values.computed, sizes))
    var = builder.let(builder.name_hint or f"{buffer.ir.name}_map", made)
    return TensorMap(var, fixed, math.prod(fixed) * element.bytes)


def _one_of(value: object, allowed: tuple[int, ...], name: str) -> int:
    if (number := as_constant(value, name)) not in allowed:
        raise error(f"{name} is one of {allowed} bytes, not {number}")
    return number
