"""An ONNX model whose nodes are plugins, as a network."""

from __future__ import annotations

from pathlib import Path

import onnx

from ferrule.engine.networks.draft import Draft
from ferrule.engine.networks.graph import Input
from ferrule.errors import ArgumentError, FileError, PluginError
from ferrule.files import PathLike, as_path
from ferrule.onnx_files.matching import Mismatch, match_node, node_fields
from ferrule.onnx_files.models import (
    declaration,
    needs_no_layer,
    node_name,
    read_model,
)
from ferrule.onnx_files.plugin_nodes import pinned_tactic
from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.plugins.calling.library import Creator
from ferrule.runtime import host_arrays
from ferrule.runtime.host_arrays import Array


class StandardOperatorsError(PluginError):
    """A model has operators that a full host must run."""


def import_model(path: PathLike) -> Draft:
    path = as_path(path)
    graph = read_model(path).graph
    try:
        return _Importer(graph, path).draft(_match_nodes(graph, path))
    except (ArgumentError, FileError) as error:
        raise FileError(f"{path} cannot be imported: {error}") from None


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


class _Importer:
    def __init__(self, graph: onnx.GraphProto, origin: Path) -> None:
        self._source, self._origin = graph, origin
        self._draft = Draft()
        self._unread = {text(tensor.name): tensor for tensor in graph.initializer}
        self._aliases: dict[str, str] = {}

    def draft(self, creators: dict[int, Creator]) -> Draft:
        draft = self._draft
        for value in self._source.input:
            if (name := text(value.name)) not in self._unread:
                dtype, shape = declaration(value)
                if dtype is None or shape is None:
                    raise FileError(f"input {name!r} must be a tensor with a type and a rank")
                draft.graph.add_input(Input(name, dtype, shape))
        for position, node in enumerate(self._source.node):
            name = node_name(node, position)
            try:
                self._add_node(name, node, creators.get(position))
            except (ArgumentError, FileError, PluginError) as error:
                raise FileError(f"node {name!r}: {error}") from None
        for value in self._source.output:
            draft.graph.add_output(text(value.name), self._tensor(text(value.name)))
            draft.promised[text(value.name)] = declaration(value)
        return draft

    def _add_node(self, name: str, node: onnx.NodeProto, creator: Creator | None) -> None:
        inputs = [self._tensor(text(each)) if each else None for each in node.input]
        outputs = [text(each) for each in node.output]
        for output in outputs:
            if any(
                output in names
                for names in (self._unread, self._aliases, self._draft.graph.tensors)
            ):
                raise FileError(f"its output {output!r} is already defined")
        if creator:
            plugin = creator.create(node_fields(node, self._origin), borrow=True)
            if (tactic := pinned_tactic(node)) is not None:
                self._draft.pins[len(self._draft.graph.layers)] = tactic
            self._draft.add_layer(name, plugin, inputs, outputs)
        elif node.op_type == "Constant":
            self._unread[outputs[0]] = node.attribute[0].t
        else:
            self._aliases[outputs[0]] = inputs[0] or ""

    def _tensor(self, name: str) -> str:
        """A tensor's name in the network. A constant is read when it is first needed."""
        if name in self._unread:
            array: Array = read_tensor(self._unread.pop(name), self._origin, f"constant {name!r}")
            self._draft.graph.add_constant(name, host_arrays.frozen_copy(array))
        return self._aliases.get(name, name)
