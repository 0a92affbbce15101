"""Tensor descriptors that are made on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.tools import tensor_descriptor

from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.intrinsics.ptx.bulk_copies import MAKE_TYPED_TENSOR_MAP
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import BOOL, FLOAT32, INT32, INT64, TensorMapType
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.slots import SlotTensor
from ferrule.lang.core.values import Index, as_integer, describe

_HAS_TF32_FLAG = hasattr(tensor_descriptor.TensorDescriptor, "round_f32_to_tf32")
# The driver numbers bfloat16, float64 and flushed float32 in another order than PTX does.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_TF32 = 11
_SWIZZLE_BYTES = (0, 32, 64, 128)
_L2_PROMOTION_BYTES = 128


@dataclass(eq=False)
class TensorDescriptor:
    """Stands in for Triton's class, whose checks need the address and the sizes at once."""

    base: BufferView
    shape: Sequence[Index]
    strides: Sequence[Index]
    block_shape: Sequence[Index]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.base, SlotTensor):
            self.base = self.base.buffer()
        if not isinstance(self.base, BufferView):
            raise error(f"a descriptor's base is a tensor, not {describe(self.base)}")
        self.shape, self.strides = list(self.shape), list(self.strides)
        self.block_shape = list(self.block_shape)
        if not 1 <= len(self.shape) == len(self.strides) == len(self.block_shape) <= 5:
            raise error("a descriptor has 1 to 5 axes, in its shape, strides and block alike")
        element = self.base.ir.dtype
        if self.padding not in ("zero", "nan" if element.is_float else "zero"):
            raise error(f"a descriptor of {element} cannot be padded with {self.padding!r}")
        if self.round_f32_to_tf32 and not (_HAS_TF32_FLAG and element == FLOAT32):
            raise error("round_f32_to_tf32 needs float32, and a Triton that has the option")

    @staticmethod
    def from_tensor(
        tensor: BufferView | SlotTensor,
        block_shape: Sequence[Index],
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
    ) -> TensorDescriptor:
        base = tensor.buffer(len(block_shape)) if isinstance(tensor, SlotTensor) else tensor
        if not isinstance(base, BufferView):
            raise error(f"a descriptor's base is a tensor, not {describe(base)}")
        return TensorDescriptor(
            base, base.shape, base.strides, block_shape, padding, round_f32_to_tf32
        )

    def _extents(self) -> list[Expr]:
        return [build.cast(as_integer(x, "an extent"), INT64) for x in self.shape]

    def _steps(self) -> list[Expr]:
        return [build.cast(as_integer(x, "a stride"), INT64) for x in self.strides]

    def require_valid(self, name: str) -> None:
        """Triton's own conditions, on every device, so that what passes on one does on all."""
        builder, size = current(), build.integer(self.base.ir.dtype.bytes)
        what = f"{builder.span}: the descriptor `{name}`"
        *outer, last = self._steps()
        is_aligned = Call(host.IS_ALIGNED, (self.base.ir.data, build.integer(16)), BOOL)
        builder.require(is_aligned, "argument", f"{what} must start at a multiple of 16 bytes")
        is_unit = build.binary(ops.EQUAL, last, build.integer(1))
        builder.require(is_unit, "argument", f"{what} needs a last stride of 1, not ", last)
        for step in (build.binary(ops.MUL, x, size) for x in outer):
            message = f"{what} needs strides that are multiples of 16 bytes, not "
            builder.require(is_multiple_of_16(step), "argument", message, step)
        for extent in self._extents():
            fits = build.binary(ops.LESS_EQUAL, extent, build.integer(INT32.highest))
            builder.require(fits, "argument", f"{what} needs extents below 2**31, not ", extent)

    def parameters(self, layout: Mapping[str, Any] | None) -> list[Expr]:
        """What the kernel takes for it. `layout` is from Triton's compiler, if that uses TMA."""
        extents, steps = self._extents(), self._steps()
        fills_with_nan = build.const(self.padding == "nan", BOOL)
        sizes = [*(build.cast(extent, INT32) for extent in extents), *steps]
        if layout is None:
            flags = [fills_with_nan, *[build.const(self.round_f32_to_tf32, BOOL)] * _HAS_TF32_FLAG]
            return [self.base.ir.data, *extents, *steps, *flags, *sizes]
        if layout["fp4_padded"] or layout.get("is_im2col"):
            raise error("descriptors of padded FP4, or for im2col, are not supported")
        kind = _DRIVER_TYPES.get(layout["elem_type"], layout["elem_type"])
        boxes = (build.const(extent, INT64) for extent in layout["block_size"])
        axes = reversed(list(zip(extents, steps, boxes, strict=True)))
        arguments = (
            self.base.ir.data,
            build.text(f"{current().span}: the descriptor of `{self.base.ir.name}`"),
            build.integer(_TF32 if self.round_f32_to_tf32 else kind),
            fills_with_nan,
            build.integer(layout["elem_size"]),
            build.integer(_SWIZZLE_BYTES[layout["swizzle"]]),
            build.integer(_L2_PROMOTION_BYTES),
            *(number for axis in axes for number in axis),
        )
        made = Call(MAKE_TYPED_TENSOR_MAP, arguments, TensorMapType(self.base.ir.dtype, "global"))
        return [made, *sizes]


def is_multiple_of_16(number: Expr) -> Expr:
    rest = build.binary(ops.FLOORMOD, number, build.integer(16))
    return build.binary(ops.EQUAL, rest, build.integer(0))
