"""The reasons, common to every rewrite, for which a node stays as it is."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ferrule.ir.types import MAX_RANK
from ferrule.onnx_files.editing import EditedModel, rank_of
from ferrule.onnx_files.models import nodes_of


class Unconvertible(Exception):
    """A node that stays as it is. The message says why."""


def known_opset(model: EditedModel, node: ir.Node) -> int:
    """The node's opset. Call this before reading its attributes, whose types it checks."""
    proto = model.proto_of(node)
    if doubt := model.opsets.doubt(proto):
        raise Unconvertible(doubt)
    return model.opsets.version(proto)


def check_rank(value: ir.Value | None) -> None:
    """An unknown rank passes, because a plugin reports too many axes when it meets them."""
    if (rank_of(value) or 0) > MAX_RANK:
        raise Unconvertible(f"its input has more than {MAX_RANK} axes")


def nodes_in_functions(model: EditedModel) -> Iterator[tuple[str, onnx.NodeProto, str]]:
    """Each with its name, and why it stays: its types and constants can differ between calls."""
    for function in model.proto.functions:
        for name, node in nodes_of(function):
            yield name, node, f"it is inside the function {function.name!r}"
