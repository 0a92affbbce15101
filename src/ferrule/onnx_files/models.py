"""Reading an ONNX model, and what its graphs declare."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import onnx

from ferrule.errors import ArgumentError, FileError
from ferrule.files import open_input
from ferrule.onnx_files.tensors import parse, text, type_name
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Dimension

_Value = TypeVar("_Value")
STANDARD_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    open_input(path).close()
    try:
        model = parse(path, onnx.ModelProto())
        if not model.graph.output:
            raise FileError("it has no graph with outputs")
        limits.check("the number of nodes", len(model.graph.node), limits.LAYERS)
    except (ArgumentError, FileError) as error:
        raise FileError(f"{path} cannot be read as an ONNX model: {error}") from None
    return model


def node_name(node: onnx.NodeProto, position: int) -> str:
    return text(node.name) or f"{text(node.op_type)}_{position}"


def is_standard(node: onnx.NodeProto, op_type: str) -> bool:
    return node.domain in STANDARD_DOMAINS and node.op_type == op_type


def attribute(node: onnx.NodeProto, name: str, default: _Value) -> _Value:
    for each in node.attribute:
        if each.name == name:
            kinds = {int: each.INT, float: each.FLOAT, list: each.INTS, bytes: each.STRING}
            if each.type != kinds[type(default)]:
                raise FileError(f"the attribute {name!r} must be of type {type(default).__name__}")
            value: _Value = onnx.helper.get_attribute_value(each)
            return value
    return default


def needs_no_layer(node: onnx.NodeProto) -> bool:
    """Whether a node only gives a name to a constant, or to another tensor."""
    if len(node.output) != 1:
        return False
    if is_standard(node, "Constant"):
        return [attribute.name for attribute in node.attribute] == ["value"]
    return is_standard(node, "Identity") and len(node.input) == 1


def inner_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for each in node.attribute:
        yield from (each.g,) if each.HasField("g") else each.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from all_graphs(inner)


def all_nodes(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """The nodes of every graph and function, each with a name to show."""
    for body in (*all_graphs(model.graph), *model.functions):
        for position, node in enumerate(body.node):
            yield node_name(node, position), node


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that no initializer gives a value."""
    constants = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def may_hold_numbers(value: onnx.ValueInfoProto) -> bool:
    return (
        value.type.WhichOneof("value") in (None, "tensor_type")
        and value.type.tensor_type.elem_type != onnx.TensorProto.STRING
    )


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return int(dimension.dim_value) if dimension.dim_value >= 0 else None
    return name if (name := text(dimension.dim_param)) not in ("", "?") else None


def declaration(value: onnx.ValueInfoProto) -> tuple[str | None, tuple[Dimension, ...] | None]:
    """A graph input's or output's type and shape, as far as the model states them."""
    tensor = value.type.tensor_type
    dtype = type_name(tensor.elem_type, repr(value.name)) if tensor.elem_type else None
    return dtype, tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
