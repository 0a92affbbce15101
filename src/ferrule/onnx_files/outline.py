"""A model's structure in `onnx_ir`, with the types and shapes that ONNX can infer.

`onnx_ir` cannot hold all that a file may: it drops sparse initializers, and refuses maps and sparse
attributes. So it is given only the wiring, and the file's own messages keep everything else.
"""

from __future__ import annotations

import contextlib

import onnx
import onnx_ir as ir

from ferrule.errors import FileError
from ferrule.onnx_files import storage
from ferrule.onnx_files.models import all_graphs, default_inputs, inner_graphs, remove_named
from ferrule.onnx_files.tensors import text

_KNOWN_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}


def outline_of(model: onnx.ModelProto) -> ir.Graph:
    """The nodes in the model's order. They have no attributes but their subgraphs."""
    outline = _with_inferred_values(model)
    _keep_only_wiring(outline.graph)
    try:
        return ir.serde.deserialize_graph(outline.graph)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise FileError(f"its graph is not valid: {cause}") from None


def _with_inferred_values(model: onnx.ModelProto) -> onnx.ModelProto:
    outline = onnx.ModelProto()
    outline.CopyFrom(model)
    for tensor, _ in storage.stored_tensors(outline):
        if tensor.HasField("raw_data") and storage.byte_size(tensor) > storage.SMALL_TENSOR_BYTES:
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
    # A shape that follows from a default's values does not hold for every run.
    for graph in all_graphs(outline.graph):
        remove_named(graph.initializer, default_inputs(graph, model.ir_version))
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
    ):
        return onnx.shape_inference.infer_shapes(outline, data_prop=True)
    # A cleared field's memory is freed only with its whole message.
    smaller = onnx.ModelProto()
    smaller.ParseFromString(outline.SerializeToString())
    return smaller


def _keep_only_wiring(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type not in _KNOWN_TYPES:
            value.ClearField("type")
    for tensor in graph.initializer:
        tensor.name = text(tensor.name)
        tensor.ClearField("data_location")
        if tensor.data_type not in _KNOWN_TYPES:
            tensor.ClearField("data_type")
    for sparse in graph.sparse_initializer:
        graph.input.add(name=text(sparse.values.name))
    for node in graph.node:
        subgraphs = list(inner_graphs(node))
        for subgraph in subgraphs:
            _keep_only_wiring(subgraph)
        del node.attribute[:]
        if subgraphs:
            node.attribute.add(name="subgraphs", type=onnx.AttributeProto.GRAPHS, graphs=subgraphs)


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """In the order of `inner_graphs`."""
    return [graph for each in node.attributes.values() for graph in each.as_graphs()]
