"""Which built-in plugin, with which fields, computes what a standard ONNX node does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.ops.calls import built_in
from ferrule.plugins.calling.plugin import Plugin
from ferrule.rewriting import graphs
from ferrule.rewriting.layers import Unconvertible

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@dataclass(frozen=True, slots=True)
class StandardNode:
    proto: onnx.NodeProto
    scope: graphs.Scope
    folder: Path  # Where the model's external data is.
    rank: int | None  # Of the first input.

    def number(self, name: str, default: int) -> int:
        return graphs.attribute(self.proto, name, default)

    def word(self, name: str, default: str) -> str:
        return text(graphs.attribute(self.proto, name, default.encode()))

    def scalar_input(self, position: int, what: str, default: Any) -> Any:
        """An optional input that must be a constant, because the plugin has it as a field."""
        if not (name := graphs.input_at(self.proto, position)):
            return default
        source = self.scope.source(name)
        if isinstance(source, onnx.NodeProto) and source.op_type == "Constant":
            source = next(map(_as_tensor, source.attribute), None)
        if not isinstance(source, onnx.TensorProto):
            raise Unconvertible(f"its {what} is not a constant")
        values = read_tensor(source, self.folder, repr(name))
        if values.size > 1 or (values.dtype.kind == "f") != isinstance(default, float):
            raise Unconvertible(f"its {what} is not one {type(default).__name__}")
        return values.item() if values.size else default


def _as_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto | None:
    if integers := [attribute.i] if attribute.HasField("i") else attribute.ints:
        return onnx.helper.make_tensor("", onnx.TensorProto.INT64, [len(integers)], integers)
    floats = [attribute.f] if attribute.HasField("f") else attribute.floats
    return (
        onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [len(floats)], floats)
        if floats
        else None
    )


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
