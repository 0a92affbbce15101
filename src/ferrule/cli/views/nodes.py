"""An ONNX model: its inputs and outputs, and the plugin that each node matches, or why none."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

from ferrule import registry
from ferrule.cli import terminal
from ferrule.cli.views.engines import plugin_title
from ferrule.errors import FerruleError, FileError
from ferrule.onnx_files.matching import Mismatch, match_node, node_fields
from ferrule.onnx_files.models import (
    all_nodes,
    declaration,
    needs_no_layer,
    read_model,
    required_inputs,
)
from ferrule.onnx_files.plugin_nodes import NAMESPACE, VERSION, parser_problems
from ferrule.onnx_files.tensors import text
from ferrule.runtime.host_arrays import format_shape


def _describe_value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    try:
        dtype, shape = declaration(value)
    except FileError:
        dtype = shape = None
    return {"name": text(value.name), "dtype": dtype, "shape": shape}


def _why_not(node: onnx.NodeProto, mismatch: Mismatch) -> str:
    """The one part of the key that keeps a node from a plugin of its name, if there is one."""
    given = {each.name: each for each in node.attribute if each.name.startswith("plugin_")}
    namesakes = [each for each in registry.creators() if each.name == node.op_type]
    if not namesakes or any(each.type != each.STRING for each in given.values()):
        return mismatch.reason
    if mismatch.is_standard:
        return f"{mismatch.reason}, which wins over the plugin of the same name. Rename the plugin"
    texts = {name: text(each.s) for name, each in given.items()}
    version, namespace = texts.get(VERSION) or "1", texts.get(NAMESPACE, "")
    if near := [each.version for each in namesakes if each.namespace in (namespace, node.domain)]:
        return f"it asks for version {version!r}, but the plugin has version {_either(near)}"
    return (
        f"its plugin_namespace is {namespace!r} and its domain is {text(node.domain)!r}, but the "
        f"plugin's namespace is {_either([each.namespace for each in namesakes])}"
    )


def _either(texts: list[str]) -> str:
    return " or ".join(map(repr, sorted(set(texts))))


def _describe_node(name: str, node: onnx.NodeProto, origin: Path) -> dict[str, Any]:
    record: dict[str, Any] = {
        "name": name,
        "op_type": text(node.op_type),
        "domain": text(node.domain),
        "match": None,
        "problem": None,
        "in_tensorrt": [],
    }
    if needs_no_layer(node):
        return record
    found = match_node(node)
    if isinstance(found, Mismatch):
        return record | {"problem": _why_not(node, found)}
    # ONNX's own NonZero is no plugin in TensorRT.
    if node.op_type == found.name:
        record["in_tensorrt"] = list(parser_problems(node, found))
    record["match"] = {"plugin": found.name, "version": found.version, "namespace": found.namespace}
    try:
        found.create(node_fields(node, origin))
    except FerruleError as error:
        record["problem"] = str(error)
    return record


def describe(path: Path) -> dict[str, Any]:
    model = read_model(path)
    graph = model.graph
    return {
        "kind": "model",
        "inputs": [_describe_value(value) for value in required_inputs(graph)],
        "outputs": [_describe_value(value) for value in graph.output],
        "nodes": [_describe_node(name, node, path) for name, node in all_nodes(model)],
    }


def show(record: dict[str, Any]) -> None:
    terminal.show(f"ONNX model of {len(record['nodes'])} nodes\n")
    terminal.show_table(
        (
            kind,
            each["name"],
            each["dtype"] or "?",
            "?" if each["shape"] is None else format_shape(each["shape"]),
        )
        for kind in ("input", "output")
        for each in record[f"{kind}s"]
    )
    terminal.show()
    terminal.show_table(
        (
            (
                node["name"],
                node["op_type"],
                plugin_title(node["match"]) if node["match"] else "-",
                " ".join((node["problem"] or "").split()),
            )
            for node in record["nodes"]
        ),
        header=("node", "operator", "plugin", ""),
    )
    for node in record["nodes"]:
        for problem in node["in_tensorrt"]:
            terminal.show(terminal.printable(f"warning: {node['name']}: {problem}"))
