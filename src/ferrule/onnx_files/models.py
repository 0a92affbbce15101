"""Reading an ONNX model, and what its graphs declare."""

from __future__ import annotations

from collections.abc import Container, Iterator, MutableSequence
from pathlib import Path
from typing import TypeVar

import onnx

from ferrule.errors import ArgumentError, FileError
from ferrule.files import open_input
from ferrule.onnx_files.tensors import parse, text, type_name
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Dimension

_Named = TypeVar("_Named", onnx.ValueInfoProto, onnx.TensorProto)
_Value = TypeVar("_Value")
STANDARD_DOMAINS = ("", "ai.onnx")
MICROSOFT_DOMAIN = "com.microsoft"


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


def is_microsoft(node: onnx.NodeProto, op_type: str) -> bool:
    return node.domain == MICROSOFT_DOMAIN and node.op_type == op_type


def attribute(node: onnx.NodeProto, name: str, default: _Value) -> _Value:
    """For a node that fits its operator's schema, so that the attribute has the default's type."""
    for each in node.attribute:
        if each.name == name:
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


def nodes_of(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """Each with a name to show. Those of subgraphs come last."""
    inner = (
        each for node in body.node for graph in inner_graphs(node) for each in all_graphs(graph)
    )
    for graph in (body, *inner):
        for position, node in enumerate(graph.node):
            yield node_name(node, position), node


def all_nodes(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    for body in (model.graph, *model.functions):
        yield from nodes_of(body)


def default_inputs(graph: onnx.GraphProto, ir_version: int) -> set[str]:
    """From IR version 4, an initializer that is also an input is only that input's default."""
    names = {value.name for value in graph.input} if ir_version >= 4 else set()
    return names & {tensor.name for tensor in graph.initializer}


def remove_named(items: MutableSequence[_Named], names: Container[str | None]) -> None:
    for position in reversed(range(len(items))):
        if items[position].name in names:
            del items[position]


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
