"""Which plugins, and which of their variants, `ferrule export` compiles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from ferrule import loading, registry
from ferrule.cli import terminal
from ferrule.errors import ArgumentError, FerruleError, PluginError, did_you_mean
from ferrule.ir.target import cpu_target
from ferrule.ir.types import TYPE_NAMES
from ferrule.onnx_files.matching import Mismatch, match_node, node_fields
from ferrule.onnx_files.models import is_standard, node_name, read_model
from ferrule.onnx_files.plugin_nodes import constant_count
from ferrule.onnx_files.tensors import text
from ferrule.plugins.calling.access import definition_of
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.exporting.export import Use
from ferrule.runtime.tensor import numpy_dtype


def plugins_to_export(
    files: Sequence[Path], names: Sequence[str], model: Path | None
) -> Sequence[Creator | Use]:
    loaded = [creator for file in files for creator in loading.load(file)]
    if model:
        uses = list(_ModelWalk(model).uses())
        if not uses:
            raise PluginError(f"{model} has no node that is a plugin. See `ferrule inspect`")
        _check_names(names, [use.plugin.creator for use in uses])
        return [use for use in uses if not names or use.plugin.creator.name in names]
    if loaded and {creator.name for creator in loaded}.issuperset(names):
        return [creator for creator in loaded if not names or creator.name in names]
    built_ins = [creator for creator in registry.creators() if creator.namespace == "ferrule"]
    _check_names(names, [*loaded, *built_ins])
    return [creator for creator in (*loaded, *built_ins) if not names or creator.name in names]


def _check_names(names: Sequence[str], creators: Sequence[Creator]) -> None:
    known = sorted({creator.name for creator in creators})
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f"there are {', '.join(known)}"
            raise ArgumentError(f"there is no plugin {name!r} to export; {hint}")


class _ModelWalk:
    """Follows element types through a model. Where one is unknown, every type is exported."""

    def __init__(self, path: Path) -> None:
        self._path, self._model = path, read_model(path)
        self._opsets = {each.domain: each.version for each in self._model.opset_import}

    def uses(self) -> Iterator[Use]:
        yield from self._graph(self._model.graph, {})
        for function in self._model.functions:
            yield from self._nodes(function.node, {})

    def _graph(self, graph: onnx.GraphProto, outer: dict[str, int]) -> Iterator[Use]:
        values = (*graph.input, *graph.value_info, *graph.output)
        types = outer | {value.name: value.type.tensor_type.elem_type for value in values}
        return self._nodes(
            graph.node, types | {each.name: each.data_type for each in graph.initializer}
        )

    def _nodes(self, nodes: Sequence[onnx.NodeProto], types: dict[str, int]) -> Iterator[Use]:
        functions = {(each.domain, each.name) for each in self._model.functions}
        for position, node in enumerate(nodes):
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    yield from self._graph(graph, types)
            # Other hosts have a NonZero of their own.
            found = Mismatch("", True) if is_standard(node, "NonZero") else match_node(node)
            where = f"node {node_name(node, position)!r} of {self._path}"
            if isinstance(found, Creator):
                try:
                    use = Use(found.create(node_fields(node, self._path)))
                except FerruleError as error:
                    raise PluginError(f"{where}: {error}") from None
                use = Use(use.plugin, _input_types(node, use, types))
                results = _output_types(use)
                yield use
            elif found.is_standard or (node.domain, node.op_type) in functions:
                results = self._standard_output_types(node, types)
            else:
                terminal.note(
                    f"note: {terminal.printable(where)} is left out, since {text(node.op_type)!r} "
                    "matches no plugin"
                )
                results = []
            types |= {name: code for name, code in zip(node.output, results, strict=False) if code}

    def _standard_output_types(self, node: onnx.NodeProto, types: dict[str, int]) -> list[int]:
        # ONNX raises many kinds for a node that it cannot type.
        with contextlib.suppress(Exception):
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            given = {
                name: onnx.helper.make_tensor_type_proto(types[name], None)
                for name in node.input
                if name
            }
            found = onnx.shape_inference.infer_node_outputs(schema, node, given)
            return [
                found[name].tensor_type.elem_type if name in found else 0 for name in node.output
            ]
        return []


def _input_types(node: onnx.NodeProto, use: Use, types: dict[str, int]) -> tuple[str | None, ...]:
    names = node.input[: len(node.input) - constant_count(use.plugin)]

    def type_of(position: int) -> str | None:
        if position >= len(names) or not names[position]:
            return "absent"
        # TensorRT does not tell a plugin the type of a shape input.
        if use.plugin.creator.inputs[position].shape_length:
            return None
        with contextlib.suppress(KeyError):
            return str(onnx.helper.tensor_dtype_to_np_dtype(types[names[position]]).name)
        return None

    return tuple(map(type_of, range(len(use.plugin.creator.inputs))))


def _output_types(use: Use) -> list[int]:
    """Those on which all the variants that the node can select agree, and 0 for the others."""
    definition = definition_of(use.plugin.creator)
    keys = filter(use.selects, definition.variant_keys(cpu_target())) if definition else ()
    columns = [set(column) for column in zip(*(key.output_types for key in keys), strict=True)]
    return [
        onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(TYPE_NAMES[min(column)]))
        if len(column) == 1
        else 0
        for column in columns
    ]
