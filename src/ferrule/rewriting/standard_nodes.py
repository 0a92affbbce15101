"""Which built-in plugin, with which fields, computes what a standard ONNX node does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from ferrule.onnx_files.editing import EditedModel, input_at, rank_of
from ferrule.onnx_files.models import attribute
from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.ops.calls import built_in
from ferrule.plugins.calling.plugin import Plugin
from ferrule.rewriting.keeping import Unconvertible
from ferrule.runtime.host_arrays import Array

_Number = TypeVar("_Number", int, float)
# The plugin's name for each reduction, and the opset that introduced it.
_REDUCTIONS = {
    "none": ("replace", 11),
    "add": ("sum", 16),
    "mul": ("prod", 16),
    "max": ("amax", 18),
    "min": ("amin", 18),
    "mean": ("mean", 29),
}


class Replacement(NamedTuple):
    """The plugin's first outputs are the node's. An array among its inputs is a new constant."""

    plugin: Plugin
    inputs: list[ir.Value | Array | None]


@dataclass(frozen=True, slots=True)
class StandardNode:
    """A node that fits its operator's schema."""

    model: EditedModel
    node: ir.Node
    opset: int

    @property
    def proto(self) -> onnx.NodeProto:
        return self.model.proto_of(self.node)

    @property
    def rank(self) -> int | None:
        """Of the first input."""
        return rank_of(input_at(self.node, 0))

    def flag(self, name: str, default: bool) -> bool:
        if (value := attribute(self.proto, name, int(default))) not in (0, 1):
            raise Unconvertible(f"its {name} is {value}, not 0 or 1")
        return bool(value)

    def axis(self) -> int:
        axis = attribute(self.proto, "axis", 0)
        if self.rank is not None and not -self.rank <= axis < self.rank:
            raise Unconvertible(f"its input has no axis {axis}")
        return axis

    def word(self, name: str, default: str) -> str:
        return text(attribute(self.proto, name, default.encode()))

    def replaced_by(self, name: str, **fields: object) -> Replacement:
        """A plugin that takes the node's first inputs, in their order."""
        plugin = built_in(name, **fields)
        positions = range(len(plugin.creator.inputs))
        return Replacement(plugin, [input_at(self.node, position) for position in positions])

    def scalar_input(self, position: int, what: str, default: _Number) -> _Number | None:
        """The value of an optional input, or None if that is not a constant."""
        if not (value := input_at(self.node, position)):
            return default
        if (tensor := self.model.constant(value)) is None:
            return None
        values = read_tensor(tensor, self.model.source, repr(value.name))
        if values.size > 1 or (values.dtype.kind == "f") != isinstance(default, float):
            raise Unconvertible(f"its {what} is not one {type(default).__name__}")
        return type(default)(values.item()) if values.size else default


def _non_zero(node: StandardNode) -> Replacement:
    if not node.rank:
        verb = "may be" if node.rank is None else "is"
        raise Unconvertible(f"its input {verb} a scalar, on which hosts disagree")
    return node.replaced_by("NonZeroPlugin", rowOrder=False, index_dtype="int64")


def _non_max_suppression(node: StandardNode) -> Replacement:
    if any(rank_of(value) not in (3, None) for value in node.node.inputs[:2]):
        raise Unconvertible("its boxes and scores do not have 3 axes")
    box_format = "center" if node.flag("center_point_box", False) else "any_corners"
    most = node.scalar_input(2, "max_output_boxes_per_class", 0)
    overlap = node.scalar_input(3, "iou_threshold", 0.0)
    least = node.scalar_input(4, "score_threshold", -math.inf)
    # As a field, -inf means no threshold. To ONNX it is one, which a score of -inf fails.
    is_lowest = node.scalar_input(4, "score_threshold", 0.0) == -math.inf
    if most is None or overlap is None or least is None or is_lowest:
        plugin, inputs = node.replaced_by("DynamicNmsPlugin", box_format=box_format)
        for position, dtype in ((2, np.int64), (3, np.float32)):
            inputs[position] = input_at(node.node, position) or np.zeros(1, dtype)
        return Replacement(plugin, inputs)
    return node.replaced_by(
        "NmsPlugin",
        # TensorRT's parser cuts integers to 32 bits.
        max_per_class=max(most, 0) if most < 2**31 else -1,
        iou_threshold=overlap,
        score_threshold=least,
        box_format=box_format,
    )


def _grid_sample(node: StandardNode) -> Replacement:
    prefix = "" if node.opset >= 20 else "bi"
    modes = f"{prefix}linear", "nearest", f"{prefix}cubic"
    if (mode := node.word("mode", modes[0])) not in modes:
        raise Unconvertible(f"its mode is {mode!r}, not {' or '.join(map(repr, modes))}")
    mode = mode.removeprefix(prefix)
    ranks = (4, 5) if node.opset >= 20 and mode != "cubic" else (4,)
    if node.rank not in ranks:
        raise Unconvertible(f"its input is not known to have {' or '.join(map(str, ranks))} axes")
    padding, aligns_corners = node.word("padding_mode", "zeros"), node.flag("align_corners", False)
    # ONNX rounds a tie to even and then reflects; the plugin, like PyTorch, reflects first. The
    # order is immaterial only when the mirror is on a pixel's centre, which keeps even ones even.
    if mode == "nearest" and padding == "reflection" and not aligns_corners:
        raise Unconvertible("the plugin breaks the ties of reflected positions the other way")
    # ONNX's reference clamps the position. ONNX Runtime and the plugin clamp each tap.
    if mode == "cubic" and padding == "border":
        raise Unconvertible("it is cubic with border padding, on which hosts disagree")
    return node.replaced_by(
        "GridSamplePlugin",
        mode=mode,
        padding_mode=padding,
        align_corners=aligns_corners,
    )


def _deform_conv(node: StandardNode) -> Replacement:
    x, weight, offset = (input_at(node.node, position) for position in range(3))
    if {rank_of(value) for value in (x, weight, offset)} - {None} != {4}:
        raise Unconvertible("its inputs are not known to have 4 axes")
    fields: dict[str, int] = {}
    for name, default, names in (
        ("strides", 1, ("stride_h", "stride_w")),
        ("pads", 0, ("pad_top", "pad_left", "pad_bottom", "pad_right")),
        ("dilations", 1, ("dilation_h", "dilation_w")),
    ):
        if len(values := attribute(node.proto, name, [default] * len(names))) != len(names):
            raise Unconvertible(f"its {name} are {values}, not {len(names)} numbers")
        fields.update(zip(names, values, strict=True))
    # The shapes imply kernel_shape, group and offset_group, and the plugin goes by those.
    return node.replaced_by("DeformConv2dPlugin", **fields)


def _roi_align(node: StandardNode) -> Replacement:
    # In `max` mode ONNX's reference takes the largest weighted pixel, which is no bilinear sample.
    if (mode := node.word("mode", "avg")) != "avg":
        raise Unconvertible(f"its mode is {mode!r}, not 'avg'")
    x, boxes, images = (input_at(node.node, position) for position in range(3))
    if any(rank_of(each) not in (rank, None) for each, rank in ((x, 4), (boxes, 2), (images, 1))):
        raise Unconvertible("its inputs do not have 4, 2 and 1 axes")
    # Opset 16 brought the attribute, with a default that is not what opset 10 does.
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    coordinates = node.word("coordinate_transformation_mode", default)
    if coordinates not in ("half_pixel", "output_half_pixel"):
        raise Unconvertible(f"its coordinate_transformation_mode is {coordinates!r}")
    if not 0 < (scale := attribute(node.proto, "spatial_scale", 1.0)) < math.inf:
        raise Unconvertible(f"its spatial_scale is {scale}")
    plugin = built_in(
        "RoiAlignPlugin",
        scales=[scale],
        output_height=attribute(node.proto, "output_height", 1),
        output_width=attribute(node.proto, "output_width", 1),
        sampling_ratio=max(attribute(node.proto, "sampling_ratio", 0), 0),
        aligned=coordinates == "half_pixel",
    )
    return Replacement(plugin, [boxes, images, x])


def _scatter_elements(node: StandardNode) -> Replacement:
    if (reduction := node.word("reduction", "none")) not in _REDUCTIONS:
        raise Unconvertible(f"its reduction is {reduction!r}")
    name, since = _REDUCTIONS[reduction]
    if node.opset < since:
        raise Unconvertible(f"its reduction is {reduction!r}, which opset {node.opset} lacks")
    return node.replaced_by("ScatterReducePlugin", dim=node.axis(), reduce=name)


def _unique(node: StandardNode) -> Replacement:
    if not node.flag("sorted", True):
        raise Unconvertible("it does not sort")
    if any(each.name == "axis" for each in node.proto.attribute):
        if node.rank != 1:
            raise Unconvertible("it compares slices along an axis")
        node.axis()  # Either name of the only axis will do.
    return node.replaced_by(
        "UniquePlugin",
        with_indices=any(node.proto.output[1:3]),
        with_counts=any(node.proto.output[3:]),
    )


PLUGINS: dict[str, Callable[[StandardNode], Replacement]] = {
    "DeformConv": _deform_conv,
    "GridSample": _grid_sample,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "RoiAlign": _roi_align,
    "ScatterElements": _scatter_elements,
    "Unique": _unique,
}
