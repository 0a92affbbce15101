"""Which plugin an ONNX node stands for, by the rules of TensorRT's parser, and with what fields."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from ferrule import registry
from ferrule.errors import FileError, PluginError
from ferrule.onnx_files.models import MICROSOFT_DOMAIN, STANDARD_DOMAINS, is_standard
from ferrule.onnx_files.plugin_nodes import INPUT_TYPES, NAMESPACE, SHAPE_INPUTS, TACTIC, VERSION
from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.plugins.authoring.fields import FieldValue
from ferrule.plugins.calling.library import Creator
from ferrule.runtime import limits

_ONNX_RUNTIME_DOMAINS = ("ai.onnx.ml", MICROSOFT_DOMAIN)
_NOT_FIELDS = (VERSION, NAMESPACE, SHAPE_INPUTS, INPUT_TYPES, TACTIC)


class Mismatch(NamedTuple):
    """Why a node is no layer of the engine."""

    reason: str
    is_standard: bool
    """Whether it is an operator that other hosts run without any plugin."""


def _key_attribute(node: onnx.NodeProto, name: str) -> str | None:
    for attribute in node.attribute:
        if attribute.name == name:
            if attribute.type != AttributeProto.STRING:
                raise PluginError(f"its attribute {name} must be a string")
            return text(attribute.s)
    return None


def _find(node: onnx.NodeProto) -> Creator:
    name, domain = text(node.op_type), text(node.domain)
    version = _key_attribute(node, VERSION) or "1"
    namespace = _key_attribute(node, NAMESPACE) or ""
    try:
        return registry.find(name, version, namespace)
    except PluginError:
        if domain in (namespace, *STANDARD_DOMAINS):
            raise
    return registry.find(name, version, domain)


def match_node(node: onnx.NodeProto) -> Creator | Mismatch:
    if is_standard(node, "NonZero"):
        return registry.find("NonZeroPlugin", "1", "ferrule")
    is_marked = any(attribute.name in _NOT_FIELDS for attribute in node.attribute)
    if node.domain in STANDARD_DOMAINS and onnx.defs.has(text(node.op_type)) and not is_marked:
        return Mismatch("a standard operator", True)
    try:
        return _find(node)
    except PluginError as error:
        if node.domain in _ONNX_RUNTIME_DOMAINS:
            return Mismatch(f"an operator of {node.domain}", True)
        return Mismatch(str(error), False)


def _field(attribute: AttributeProto, origin: Path) -> FieldValue:
    what = f"attribute {attribute.name!r}"
    match attribute.type:
        case AttributeProto.INT:
            return int(attribute.i)
        case AttributeProto.FLOAT:
            return float(attribute.f)
        case AttributeProto.STRING:
            limits.check(f"the length of {what}", len(attribute.s), limits.TEXT_FIELD_CHARACTERS)
            return text(attribute.s)
        case AttributeProto.INTS:
            return np.array(attribute.ints, np.int64)
        case AttributeProto.FLOATS:
            return np.array(attribute.floats, np.float32)
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t, origin, what).reshape(-1)
    kind = AttributeProto.AttributeType.Name(attribute.type)
    raise FileError(f"{what} is of type {kind}; expected numbers, a string or a tensor")


def node_fields(node: onnx.NodeProto, origin: Path) -> dict[str, FieldValue]:
    """`origin` is the model's file, beside which external data is."""
    if is_standard(node, "NonZero"):
        return {"rowOrder": 0, "index_dtype": "int64"}
    limits.check("the number of attributes", len(node.attribute), limits.FIELDS)
    fields = {}
    for attribute in node.attribute:
        if (name := text(attribute.name)) in fields:
            raise FileError(f"attribute {name!r} is given twice")
        if name not in _NOT_FIELDS:
            fields[name] = _field(attribute, origin)
    return fields
