"""An ONNX model: its inputs and outputs, and the plugin that each node matches, or why none."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

from ferrule.cli import terminal
from ferrule.cli.views.engines import plugin_title
from ferrule.engine import onnx_import
from ferrule.engine.arrays import format_shape
from ferrule.engine.onnx_data import text
from ferrule.engine.onnx_nodes import Mismatch, match_node, node_fields, node_name
from ferrule.errors import FerruleError, FileError


def _describe_value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    try:
        dtype, shape = onnx_import.declaration(value)
    except FileError:
        dtype = shape = None
    return {"name": text(value.name), "dtype": dtype, "shape": shape}


def _describe_node(node: onnx.NodeProto, position: int, folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = {
        "name": node_name(node, position),
        "op_type": text(node.op_type),
        "domain": text(node.domain),
        "match": None,
        "problem": None,
    }
    if onnx_import.needs_no_layer(node):
        return record
    found = match_node(node)
    if isinstance(found, Mismatch):
        return record | {"problem": found.reason}
    record["match"] = {"plugin": found.name, "version": found.version, "namespace": found.namespace}
    try:
        found.create(node_fields(node, folder))
    except FerruleError as error:
        record["problem"] = str(error)
    return record


def describe(path: Path) -> dict[str, Any]:
    graph = onnx_import.read_model(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    return {
        "kind": "model",
        "inputs": [_describe_value(value) for value in graph.input if value.name not in constants],
        "outputs": [_describe_value(value) for value in graph.output],
        "nodes": [
            _describe_node(node, position, path.parent) for position, node in enumerate(graph.node)
        ],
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
