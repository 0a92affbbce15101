"""Which built-in plugin, with which fields, computes what a standard ONNX node does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import onnx
import onnx_ir as ir

from ferrule.onnx_files.editing import EditedModel, input_at, rank_of
from ferrule.onnx_files.models import attribute
from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.ops.calls import built_in
from ferrule.plugins.calling.plugin import Plugin
from ferrule.rewriting.layers import Unconvertible

_Number = TypeVar("_Number", int, float)
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@dataclass(frozen=True, slots=True)
class StandardNode:
    model: EditedModel
    node: ir.Node

    @property
    def proto(self) -> onnx.NodeProto:
        return self.model.proto_of(self.node)

    @property
    def rank(self) -> int | None:
        """Of the first input."""
        return rank_of(input_at(self.node, 0))

    def number(self, name: str, default: int) -> int:
        return attribute(self.proto, name, default)

    def word(self, name: str, default: str) -> str:
        return text(attribute(self.proto, name, default.encode()))

    def scalar_input(self, position: int, what: str, default: _Number) -> _Number:
        """An optional input that must be a constant, because the plugin has it as a field."""
        if not (value := input_at(self.node, position)):
            return default
        if (tensor := self.model.constant(value)) is None:
            raise Unconvertible(f"its {what} is not a constant")
        values = read_tensor(tensor, self.model.source, repr(value.name))
        if values.size > 1 or (values.dtype.kind == "f") != isinstance(default, float):
            raise Unconvertible(f"its {what} is not one {type(default).__name__}")
        return type(default)(values.item()) if values.size else default


def _non_zero(node: StandardNode) -> Plugin:
    if node.rank == 0:
        raise Unconvertible("its input is a scalar, on which hosts disagree")
    return built_in("NonZeroPlugin", rowOrder=False, index_dtype="int64")


def _non_max_suppression(node: StandardNode) -> Plugin:
    most = node.scalar_input(2, "max_output_boxes_per_class", 0)
    return built_in(
        "NmsPlugin",
        # TensorRT's parser cuts integers to 32 bits.
        max_per_class=max(most, 0) if most < 2**31 else -1,
        iou_threshold=node.scalar_input(3, "iou_threshold", 0.0),
        score_threshold=node.scalar_input(4, "score_threshold", -math.inf),
        box_format="center" if node.number("center_point_box", 0) else "any_corners",
    )


def _grid_sample(node: StandardNode) -> Plugin:
    mode = node.word("mode", "linear")
    if mode not in ("linear", "bilinear", "nearest"):
        raise Unconvertible(f"its mode is {mode!r}")
    if node.rank not in (4, 5):
        raise Unconvertible("its input is not known to have 4 or 5 axes")
    return built_in(
        "GridSamplePlugin",
        mode=mode.removeprefix("bi"),
        padding_mode=node.word("padding_mode", "zeros"),
        align_corners=bool(node.number("align_corners", 0)),
    )


def _scatter_elements(node: StandardNode) -> Plugin:
    if (reduction := node.word("reduction", "none")) not in _REDUCTIONS:
        raise Unconvertible(f"its reduction is {reduction!r}")
    return built_in(
        "ScatterReducePlugin", dim=node.number("axis", 0), reduce=_REDUCTIONS[reduction]
    )


def _unique(node: StandardNode) -> Plugin:
    if not node.number("sorted", 1):
        raise Unconvertible("it does not sort")
    if node.rank != 1 and any(each.name == "axis" for each in node.proto.attribute):
        raise Unconvertible("it compares slices along an axis")
    return built_in(
        "UniquePlugin",
        with_indices=any(node.proto.output[1:3]),
        with_counts=any(node.proto.output[3:]),
    )


# A plugin takes the first of the node's inputs, and its first outputs are the node's.
PLUGINS: dict[str, Callable[[StandardNode], Plugin]] = {
    "GridSample": _grid_sample,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "ScatterElements": _scatter_elements,
    "Unique": _unique,
}
