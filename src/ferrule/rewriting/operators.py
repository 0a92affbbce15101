"""Replaces a model's standard operators by the built-in plugins, and writes the result."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import onnx

from ferrule.errors import ArgumentError, FileError, PluginError
from ferrule.files import refuse_overwriting, write_atomically
from ferrule.ir.types import MAX_RANK
from ferrule.onnx_files.models import inner_graphs, is_standard, node_name, read_model
from ferrule.onnx_files.plugin_nodes import make_node
from ferrule.onnx_files.tensors import text, type_name
from ferrule.rewriting import graphs, storage
from ferrule.rewriting.layers import Unconvertible
from ferrule.rewriting.standard_nodes import PLUGINS, StandardNode
from ferrule.runtime import limits

_DOMAIN = "ferrule"


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    operator: str
    plugin: str | None  # None for a node that is kept.
    reason: str | None  # Why it is kept.


def rewrite_model(
    source: Path, target: Path, operators: Collection[str] = ()
) -> tuple[list[Outcome], list[Path]]:
    """What became of each node of `operators`, or of all that have a plugin; and the new files."""
    for name in set(operators) - PLUGINS.keys():
        raise ArgumentError(f"{name!r} has no plugin; expected one of {', '.join(PLUGINS)}")
    model = read_model(source)
    data_path = target.with_name(f"{target.name}.data")
    try:
        refuse_overwriting([target, data_path], [source, *storage.data_files(model, source.parent)])
        outcomes = _Rewriter(model, source.parent, operators or PLUGINS).run()
        is_split = bool(storage.data_files(model, source.parent))
        with contextlib.ExitStack() as files:
            file = files.enter_context(write_atomically(target))
            if is_split:
                data = files.enter_context(write_atomically(data_path))
                placer = storage.Placer(data, data_path.name)
                for tensor, may_leave in storage.stored_tensors(model):
                    placer.carry_over(tensor, source.parent, may_leave=may_leave)
            limits.check("the size of the result", model.ByteSize(), limits.PROTOBUF_BYTES)
            file.write(model.SerializeToString())
    except FileError as error:
        raise FileError(f"{source} cannot be rewritten: {error}") from None
    return outcomes, [target, data_path] if is_split else [target]


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, folder: Path, operators: Collection[str]) -> None:
        self._model, self._folder, self._operators = model, folder, operators
        self._names, self._inferred = graphs.Names(model.graph), storage.inferred_values(model)
        self._consumed: set[str] = set()
        self._outcomes: list[Outcome] = []

    def run(self) -> list[Outcome]:
        self._visit(self._model.graph, None, self._inferred)
        if not any(each.plugin for each in self._outcomes):
            reasons = "".join(f"\n  {each.name!r}: {each.reason}" for each in self._outcomes[:20])
            raise FileError(
                f"it has no node that a plugin can replace ({', '.join(self._operators)}){reasons}"
            )
        graphs.remove_unused(self._model.graph, self._consumed - {""})
        if all(each.domain != _DOMAIN for each in self._model.opset_import):
            self._model.opset_import.add(domain=_DOMAIN, version=1)
        return self._outcomes

    def _visit(
        self,
        graph: onnx.GraphProto,
        outer: graphs.Scope | None,
        outer_values: dict[str, onnx.ValueInfoProto],
    ) -> None:
        scope = graphs.Scope(graph, outer, self._model.ir_version)
        constants = (
            onnx.helper.make_tensor_value_info(text(each.name), each.data_type, each.dims)
            for each in graph.initializer
        )
        declared = (*graph.output, *constants, *graph.input)
        values = outer_values | {v.name: v for v in declared if v.type.tensor_type.elem_type}
        for position, node in enumerate(graph.node):
            for inner in inner_graphs(node):
                self._visit(inner, scope, values)
            if not any(is_standard(node, each) for each in self._operators):
                continue
            name, operator = node_name(node, position), node.op_type
            try:
                self._replace(name, node, scope, values)
                self._outcomes.append(Outcome(name, operator, node.op_type, None))
            except (Unconvertible, ArgumentError, PluginError) as reason:
                self._outcomes.append(Outcome(name, operator, None, str(reason)))
            except FileError as error:
                raise FileError(f"node {name!r}: {error}") from None

    def _replace(
        self,
        name: str,
        node: onnx.NodeProto,
        scope: graphs.Scope,
        values: dict[str, onnx.ValueInfoProto],
    ) -> None:
        def tensor_type(position: int) -> onnx.TypeProto.Tensor:
            given = graphs.input_at(node, position)
            if given not in values:
                raise Unconvertible(f"the type of its input {given!r} is not known")
            return values[given].type.tensor_type

        rank = len(tensor_type(0).shape.dim) if tensor_type(0).HasField("shape") else None
        if (rank or 0) > MAX_RANK:
            raise Unconvertible(f"its input has more than {MAX_RANK} axes")
        plugin = PLUGINS[node.op_type](StandardNode(node, scope, self._folder, rank))
        for position, port in enumerate(ports := plugin.creator.inputs):
            try:
                dtype = type_name(tensor_type(position).elem_type, f"its {port.name}")
            except FileError as error:
                raise Unconvertible(str(error)) from None
            if dtype not in port.dtypes:
                raise Unconvertible(f"its {port.name} is {dtype}, not {' or '.join(port.dtypes)}")
        inputs = [graphs.input_at(node, position) for position in range(len(ports))]
        given = [*map(text, node.output)]
        given += [""] * (len(plugin.creator.outputs) - len(given))
        outputs = [each or self._names.fresh(f"{name}.unused") for each in given]
        replacement = make_node(plugin, inputs, outputs, name=text(node.name))
        self._consumed.update(node.input[len(ports) :])
        node.CopyFrom(replacement)
        # Not every tool can work out a plugin's shapes, and later nodes are optimised by them.
        stated = {value.name for value in (*scope.graph.value_info, *scope.graph.output)}
        scope.graph.value_info.extend(
            self._inferred[each]
            for each in outputs
            if each in self._inferred and each not in stated
        )
