"""Replaces a model's standard operators by the built-in plugins, and writes the result."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import helper, numpy_helper

from ferrule.errors import ArgumentError, FileError, PluginError
from ferrule.onnx_files.editing import EditedModel, name_of
from ferrule.onnx_files.models import is_standard, read_model
from ferrule.onnx_files.plugin_nodes import check_domain, make_node
from ferrule.onnx_files.tensors import text, type_name
from ferrule.rewriting.keeping import Unconvertible, check_rank, known_opset, nodes_in_functions
from ferrule.rewriting.standard_nodes import PLUGINS, StandardNode


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    operator: str
    plugin: str | None  # None for a node that is kept.
    reason: str | None  # Why it is kept.


def rewrite_model(
    source: Path, target: Path, operators: Collection[str] = (), domain: str | None = None
) -> tuple[list[Outcome], list[Path]]:
    """What became of each node of `operators`, or of all that have a plugin; and the new files."""
    for name in set(operators) - PLUGINS.keys():
        raise ArgumentError(f"{name!r} has no plugin; expected one of {', '.join(PLUGINS)}")
    check_domain(domain)
    proto, operators = read_model(source), operators or PLUGINS
    try:
        model = EditedModel(proto, source, target)
        outcomes = [
            _outcome(model, name, node, domain)
            for name, node in model.nodes
            if any(model.is_standard(node, each) for each in operators)
        ]
        outcomes += [
            Outcome(name, node.op_type, None, reason)
            for name, node, reason in nodes_in_functions(model)
            if any(is_standard(node, each) for each in operators)
        ]
        if not any(each.plugin for each in outcomes):
            reasons = "".join(f"\n  {each.name!r}: {each.reason}" for each in outcomes[:20])
            raise FileError(
                f"it has no node that a plugin can replace ({', '.join(operators)}){reasons}"
            )
        return outcomes, model.write(is_split=model.has_external_data())
    except FileError as error:
        raise FileError(f"{source} cannot be rewritten: {error}") from None


def _outcome(model: EditedModel, name: str, node: ir.Node, domain: str | None) -> Outcome:
    try:
        return Outcome(name, node.op_type, _replace(model, name, node, domain), None)
    except (Unconvertible, ArgumentError, PluginError) as reason:
        return Outcome(name, node.op_type, None, str(reason))
    except FileError as error:
        raise FileError(f"node {name!r}: {error}") from None


def _replace(model: EditedModel, name: str, node: ir.Node, domain: str | None) -> str:
    """Returns the name of the plugin that took the node's place."""
    standard = StandardNode(model, node, known_opset(model, node))
    _element_type(node.inputs[0])  # Where this is unknown, so is the rank, for the same reason.
    check_rank(node.inputs[0])
    plugin, sources = PLUGINS[node.op_type](standard)
    for port, source in zip(plugin.creator.inputs, sources, strict=True):
        if isinstance(source, np.ndarray) or (port.optional and source is None):
            continue
        try:
            dtype = type_name(_element_type(source), f"its {port.name}")
        except FileError as error:
            raise Unconvertible(str(error)) from None
        if dtype not in port.dtypes:
            raise Unconvertible(f"its {port.name} is {dtype}, not {' or '.join(port.dtypes)}")
    constants, inputs = [], []
    for port, source in zip(plugin.creator.inputs, sources, strict=True):
        if isinstance(source, np.ndarray):
            inputs.append(model.fresh_name(f"{name}.{port.name}"))
            tensor = numpy_helper.from_array(source)
            constants.append(helper.make_node("Constant", [], inputs[-1:], value=tensor))
        else:
            inputs.append(name_of(source))
    given = [name_of(value) for value in node.outputs]
    given += [""] * (len(plugin.creator.outputs) - len(given))
    outputs = [each or model.fresh_name(f"{name}.unused") for each in given]
    replacement = make_node(plugin, inputs, outputs, name=text(node.name or ""), domain=domain)
    for value in model.replace([node], [*constants, replacement]).outputs:
        model.declare(value)
    return plugin.creator.name


def _element_type(value: ir.Value | None) -> int:
    if value is None or not value.dtype:
        raise Unconvertible(f"the type of its input {name_of(value)!r} is not known")
    return int(value.dtype)
