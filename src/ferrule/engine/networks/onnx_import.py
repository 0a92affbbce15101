"""An ONNX model whose nodes are plugins, as a network."""

from __future__ import annotations

from pathlib import Path

import onnx

from ferrule.engine import arrays, limits, onnx_data
from ferrule.engine.arrays import Array, Dimension
from ferrule.engine.networks.network import Network
from ferrule.engine.onnx_data import read_tensor, text
from ferrule.engine.onnx_nodes import Mismatch, is_standard, match_node, node_fields, node_name
from ferrule.errors import ArgumentError, FileError, PluginError
from ferrule.files import PathLike, as_path, open_input
from ferrule.plugins.calling.library import Creator


class StandardOperatorsError(PluginError):
    """A model has operators that a full host must run."""


def read_model(path: Path) -> onnx.ModelProto:
    open_input(path).close()
    try:
        model = onnx_data.parse(path, onnx.ModelProto())
        if not model.graph.output:
            raise FileError("it has no graph with outputs")
        limits.check("the number of nodes", len(model.graph.node), limits.LAYERS)
    except (ArgumentError, FileError) as error:
        raise FileError(f"{path} cannot be read as an ONNX model: {error}") from None
    return model


def import_model(path: PathLike) -> Network:
    path = as_path(path)
    graph = read_model(path).graph
    try:
        return _Importer(graph, path.parent).network(_match_nodes(graph, path))
    except (ArgumentError, FileError) as error:
        raise FileError(f"{path} cannot be imported: {error}") from None


def needs_no_layer(node: onnx.NodeProto) -> bool:
    """Whether a node only gives a name to a constant, or to another tensor."""
    if len(node.output) != 1:
        return False
    if is_standard(node, "Constant"):
        return [attribute.name for attribute in node.attribute] == ["value"]
    return is_standard(node, "Identity") and len(node.input) == 1


def _match_nodes(graph: onnx.GraphProto, path: Path) -> dict[int, Creator]:
    creators = {}
    unmatched: dict[tuple[str, Mismatch], list[str]] = {}
    for position, node in enumerate(graph.node):
        if needs_no_layer(node):
            continue
        found = match_node(node)
        if isinstance(found, Mismatch):
            unmatched.setdefault((text(node.op_type), found), []).append(node_name(node, position))
        else:
            creators[position] = found
    if not unmatched:
        return creators

    lines = [f"{path} has nodes that the embedded engine cannot run:"]
    for (op_type, mismatch), names in unmatched.items():
        reason = mismatch.reason.replace("\n", "\n  ")
        lines.append(f"  {op_type!r} ({', '.join(map(repr, names))}): {reason}")
    kinds = {mismatch.is_standard for _, mismatch in unmatched}
    if True in kinds:
        lines.append(
            "The engine runs plugins only. ONNX Runtime and TensorRT run standard operators, and "
            "`ferrule export --host onnxruntime|tensorrt` gives them the plugins."
        )
    raise (PluginError if False in kinds else StandardOperatorsError)("\n".join(lines))


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return int(dimension.dim_value) if dimension.dim_value >= 0 else None
    return name if (name := text(dimension.dim_param)) not in ("", "?") else None


def declaration(value: onnx.ValueInfoProto) -> tuple[str | None, tuple[Dimension, ...] | None]:
    """A graph input's or output's type and shape, as far as the model states them."""
    tensor = value.type.tensor_type
    dtype = onnx_data.type_name(tensor.elem_type, repr(value.name)) if tensor.elem_type else None
    return dtype, tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None


class _Importer:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._source, self._folder = graph, folder
        self._network = Network()
        self._unread = {text(tensor.name): tensor for tensor in graph.initializer}
        self._aliases: dict[str, str] = {}

    def network(self, creators: dict[int, Creator]) -> Network:
        network = self._network
        for value in self._source.input:
            if (name := text(value.name)) not in self._unread:
                dtype, shape = declaration(value)
                if dtype is None or shape is None:
                    raise FileError(f"input {name!r} must be a tensor with a type and a rank")
                network.add_input(name, dtype, shape)
        for position, node in enumerate(self._source.node):
            name = node_name(node, position)
            try:
                self._add_node(name, node, creators.get(position))
            except (ArgumentError, FileError, PluginError) as error:
                raise FileError(f"node {name!r}: {error}") from None
        for value in self._source.output:
            network._graph.add_output(text(value.name), self._tensor(text(value.name)))
            network._promised[text(value.name)] = declaration(value)
        return network

    def _add_node(self, name: str, node: onnx.NodeProto, creator: Creator | None) -> None:
        inputs = [self._tensor(text(each)) if each else None for each in node.input]
        outputs = [text(each) for each in node.output]
        for output in outputs:
            if any(
                output in names
                for names in (self._unread, self._aliases, self._network._graph.tensors)
            ):
                raise FileError(f"its output {output!r} is already defined")
        if creator:
            plugin = creator.create(node_fields(node, self._folder), borrow=True)
            self._network._add_layer(name, plugin, inputs, outputs)
        elif node.op_type == "Constant":
            self._unread[outputs[0]] = node.attribute[0].t
        else:
            self._aliases[outputs[0]] = inputs[0] or ""

    def _tensor(self, name: str) -> str:
        """A tensor's name in the network. A constant is read when it is first needed."""
        if name in self._unread:
            array: Array = read_tensor(self._unread.pop(name), self._folder, f"constant {name!r}")
            self._network._graph.add_constant(name, arrays.frozen_copy(array))
        return self._aliases.get(name, name)
