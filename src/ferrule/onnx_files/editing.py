"""Replacing some nodes of a model, and writing it with all the rest exactly as it was."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper

from ferrule.files import refuse_overwriting, write_atomically
from ferrule.onnx_files import storage
from ferrule.onnx_files.models import (
    STANDARD_DOMAINS,
    default_inputs,
    inner_graphs,
    is_standard,
    node_name,
    remove_named,
)
from ferrule.onnx_files.opsets import Opsets, meaningful_attributes
from ferrule.onnx_files.outline import outline_of, subgraphs_of
from ferrule.onnx_files.tensors import text
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Array, raw_bytes

_NUMBER_CONSTANTS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def name_of(value: ir.Value | None) -> str:
    """As a node lists it, so empty for an absent input."""
    return text(value.name or "") if value else ""


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else value.shape.rank()


class EditedModel:
    """A model that is read from `source`, changed, and written to `target`.

    Its outline says what gives and what reads each value, and `proto_of` gives a node's attributes.
    Change it only through these methods, which keep the outline and the file's messages in step.
    """

    def __init__(self, proto: onnx.ModelProto, source: Path, target: Path) -> None:
        self.proto, self.source, self.opsets = proto, source, Opsets(proto)
        self._targets = [target, target.with_name(f"{target.name}.data")]
        self.data_files = storage.data_files(proto, source)
        refuse_overwriting(self._targets, [source, *self.data_files])
        self._graphs: dict[ir.Graph, onnx.GraphProto] = {}
        self._nodes: dict[ir.Node, NodeProto] = {}
        self._initializers: dict[ir.Value, TensorProto] = {}
        self._defaults: dict[ir.Value, TensorProto] = {}
        self._fixed: set[ir.Value] = set()
        self._taken: set[str] = set()
        self._results: set[str] = set()
        # Deleted in one pass at the end, since finding one in a message takes a search.
        self._dead_nodes: dict[int, NodeProto] = {}
        self._dead_values: dict[ir.Graph, set[str | None]] = defaultdict(set)
        self.nodes: list[tuple[str, ir.Node]] = []
        """As they were read, each with a name to show, and followed by those of its subgraphs."""
        self._index(outline_of(proto), proto.graph)

    def _index(self, graph: ir.Graph, proto: onnx.GraphProto) -> None:
        self._graphs[graph] = proto
        self._taken.update(item.name for item in (*proto.input, *proto.initializer, *proto.node))
        self._taken.update(sparse.values.name for sparse in proto.sparse_initializer)
        self._results.update(value.name for value in proto.output)
        values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        defaults = default_inputs(proto, self.proto.ir_version)
        for tensor in proto.initializer:
            if value := values.get(tensor.name):
                self._fixed.add(value)
                if tensor.name in defaults:
                    self._defaults[value] = tensor
                else:
                    self._initializers[value] = tensor
        self._fixed.update(values[sparse.values.name] for sparse in proto.sparse_initializer)
        for position, (node, message) in enumerate(zip(graph, proto.node, strict=True)):
            self._nodes[node] = message
            self._taken.update(message.output)
            self._find_fixed(node)
            self.nodes.append((node_name(message, position), node))
            for pair in zip(subgraphs_of(node), inner_graphs(message), strict=True):
                self._index(*pair)

    def _find_fixed(self, first: ir.Node) -> None:
        """Goes on to readers that were seen before it, since ModelOpt leaves nodes out of order."""
        pending = [first]
        while pending:
            node = pending.pop()
            inputs = {value for value in node.inputs if value}
            is_fixed = self.is_standard(node, "Constant") or (
                inputs and inputs <= self._fixed and not subgraphs_of(node)
            )
            if is_fixed and not self._fixed.issuperset(node.outputs):
                self._fixed.update(node.outputs)
                pending += (each for each in node.successors() if each in self._nodes)

    def proto_of(self, node: ir.Node) -> NodeProto:
        return self._nodes[node]

    def is_standard(self, node: ir.Node, op_type: str) -> bool:
        return is_standard(self._nodes[node], op_type)

    def is_default(self, value: ir.Value | None) -> bool:
        """Whether it has an initializer that a run can override."""
        return value in self._defaults

    def freeze(self, value: ir.Value) -> None:
        """Takes a default as a constant. Once nothing reads it, the input is removed too."""
        self._initializers[value] = self._defaults.pop(value)

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Whether it comes only from tensors that the model stores, as weights do."""
        return value in self._fixed

    def constant(self, value: ir.Value | None) -> TensorProto | None:
        """The tensor of an initializer or of a Constant node."""
        if value in self._initializers:
            return self._initializers[value]
        node = value.producer() if value else None
        if node is None or not self.is_standard(node, "Constant"):
            return None
        attributes = meaningful_attributes(self._nodes[node])
        if len(attributes) != 1 or self.opsets.doubt(self._nodes[node]):
            return None
        if dtype := _NUMBER_CONSTANTS.get(attributes[0].name):
            numbers = np.array(helper.get_attribute_value(attributes[0]), dtype)
            return onnx.numpy_helper.from_array(numbers, name_of(value))
        return attributes[0].t if attributes[0].name == "value" else None

    def is_result(self, value: ir.Value) -> bool:
        """By name, since a subgraph's output that comes from outside it is not among the uses."""
        return value.name in self._results

    def fresh_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def replace(
        self, old: Sequence[ir.Node], new: Sequence[NodeProto], *others: ir.Value
    ) -> ir.Node:
        """Puts `new` where the first of `old` is, and removes whatever only `old` needed.

        By name, the new nodes read the old ones' inputs, `others` or each other's outputs, and give
        each old output that is still read. Returns the last of them.
        """
        first, graph = old[0], self._graph_of(old[0])
        values = {name_of(value): value for node in old for value in node.inputs if value}
        values |= {name_of(value): value for value in others}
        results = {name_of(value): value for node in old for value in node.outputs if value.name}
        *leading, last = new
        place, messages = self._nodes[first], self._graphs[graph].node
        copies = []
        for message in leading:
            position = next(i for i, each in enumerate(messages) if each is place)
            messages.insert(position, message)
            copies.append(messages[position])
        place.CopyFrom(last)
        for message in (*copies, place):
            inputs = [values[name] if name else None for name in message.input]
            outputs = [ir.Value(name=name) for name in message.output]
            node = ir.Node(message.domain, message.op_type, inputs, outputs=outputs)
            graph.insert_before(first, node)
            self._nodes[node] = message
            for value in outputs:
                values[name_of(value)] = value
                if before := results.pop(name_of(value), None):
                    value.type, value.shape = before.type, before.shape
                    before.replace_all_uses_with(value, replace_graph_outputs=True)
            self._import(message.domain)
        self._dead_values[graph].update(results)
        self._dead_nodes.update((id(self._nodes[node]), self._nodes[node]) for node in old[1:])
        self._remove_unread(self._detach(old))
        return node

    def _import(self, domain: str) -> None:
        if domain not in (*STANDARD_DOMAINS, *(each.domain for each in self.proto.opset_import)):
            self.proto.opset_import.add(domain=domain, version=1)

    def _graph_of(self, item: ir.Node | ir.Value) -> ir.Graph:
        assert isinstance(item.graph, ir.Graph)
        return item.graph

    def _detach(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """Takes nodes out of the outline, and returns what they read."""
        inputs = [value for node in nodes for value in node.inputs if value]
        self._graph_of(nodes[0]).remove(nodes, safe=True)
        return inputs

    def _remove_unread(self, candidates: list[ir.Value]) -> None:
        while candidates:
            value = candidates.pop()
            node = value.producer()
            together = node.outputs if node else [value]
            if any(each.uses() or self.is_result(each) for each in together):
                continue
            if value in self._initializers:
                self._dead_values[self._graph_of(value)].add(value.name)
            elif node and node.graph is not None:
                self._dead_values[self._graph_of(node)].update(each.name for each in together)
                self._dead_nodes[id(self._nodes[node])] = self._nodes[node]
                candidates += self._detach([node])

    def declare(self, value: ir.Value, element_type: int = 0) -> None:
        """States the type and shape that were inferred for a node's output, or else `element_type`.

        Not every tool can work out a plugin's shapes, and later nodes are optimised by them.
        """
        graph, name = self._graphs[self._graph_of(value)], name_of(value)
        if not name or any(each.name == name for each in (*graph.value_info, *graph.output)):
            return
        if value.type:
            graph.value_info.append(ir.serde.serialize_value(value))
        elif element_type:
            graph.value_info.append(helper.make_tensor_value_info(name, element_type, None))

    def add_initializer(
        self, graph: ir.Graph, wanted: str, array: Array, placer: storage.Placer
    ) -> str:
        """For the `add_arrays` of `write`, so that a large array goes straight to the file."""
        name, code = self.fresh_name(wanted), helper.np_dtype_to_tensor_dtype(array.dtype)
        proto = self._graphs[graph]
        tensor = proto.initializer.add(name=name, data_type=code, dims=array.shape)
        placer.place(tensor, raw_bytes(array).data)
        if self.proto.ir_version < 4:  # There, every initializer must be an input.
            proto.input.append(helper.make_tensor_value_info(name, code, array.shape))
        return name

    def _sweep(self) -> None:
        for graph, proto in self._graphs.items():
            for position in reversed(range(len(proto.node))):
                if id(proto.node[position]) in self._dead_nodes:
                    del proto.node[position]
            names = self._dead_values.pop(graph, set())
            remove_named(proto.initializer, names)
            remove_named(proto.input, names)
            remove_named(proto.value_info, names)

    def has_external_data(self) -> bool:
        self._sweep()
        return bool(storage.data_files(self.proto, self.source))

    def bytes_as_one_file(self) -> int:
        self._sweep()
        tensors = (tensor for tensor, _ in storage.stored_tensors(self.proto))
        outside = sum(storage.byte_size(each) for each in tensors if storage.is_external(each))
        return int(self.proto.ByteSize()) + outside

    def write(
        self, *, is_split: bool, add_arrays: Callable[[storage.Placer], None] | None = None
    ) -> list[Path]:
        """Returns the files. External data passes through memory one tensor at a time."""
        self._sweep()
        paths = self._targets[: 1 + is_split]
        with contextlib.ExitStack() as stack:
            file, *data = (stack.enter_context(write_atomically(path)) for path in paths)
            placer = storage.Placer(data[0] if data else None, self._targets[1].name)
            for tensor, may_leave in storage.stored_tensors(self.proto):
                placer.carry_over(tensor, self.source, may_leave=may_leave)
            if add_arrays:
                add_arrays(placer)
            limits.check("the size of the result", self.proto.ByteSize(), limits.PROTOBUF_BYTES)
            file.write(self.proto.SerializeToString())
        return paths
