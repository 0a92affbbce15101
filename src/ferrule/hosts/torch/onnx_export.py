"""Exports a model that has plugins to ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ferrule import registry
from ferrule.errors import ToolchainError
from ferrule.files import PathLike
from ferrule.hosts.torch.onnx_nodes import describe, translation
from ferrule.hosts.torch.operators import operator_for, registered
from ferrule.hosts.torch.schema import Key, key_of
from ferrule.onnx_files.plugin_nodes import TACTIC, check_domain
from ferrule.runtime import abi

# An ONNX file holds 2 GB, and only initializers can go in a file beside it.
_MOST_FIELD_BYTES = 1536 << 20


def onnx_translations(*, domain: str | None = None) -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` of `torch.onnx.export`, for built-in and defined operators.

    Constant arrays become constant inputs of the nodes. `domain` is as for `make_node`.
    """
    _check_options(domain)
    for creator in registry.creators():
        if creator.namespace == "ferrule":
            operator_for(key_of(creator))
    return {
        each.functional: translation(key, each.schema, domain) for key, each in registered.items()
    }


def _check_options(domain: str | None) -> None:
    check_domain(domain)
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise ToolchainError(
            "PyTorch needs onnxscript to write ONNX. Run `pip install 'ferrule[torch]'`"
        ) from None


def export_onnx(
    model: Any, args: tuple[Any, ...], path: PathLike, *, domain: str | None = None, **options: Any
) -> Any:
    """`torch.onnx.export`, with constant arrays as fields of the nodes for as long as they fit."""
    _check_options(domain)
    external_data = options.pop("external_data", None)
    program = torch.onnx.export(model, args, **options)
    graph = program.model.graph
    for node in graph.all_nodes():
        if domain and "ferrule" in node.meta:
            node.domain, graph.opset_imports[domain] = domain, 1
    _embed_arrays(graph)
    RemoveUnusedNodesPass()(program.model)
    program.save(path, external_data=external_data)
    return program


def _embed_arrays(graph: Any) -> None:
    room = _MOST_FIELD_BYTES
    for node in graph.all_nodes():
        key: Key
        key, fields = node.meta.get("ferrule", (None, {}))
        if not (names := fields.get(abi.CONSTANT_INPUTS)):
            continue
        names = names.split(",")
        declared, arrays = node.inputs[: -len(names)], node.inputs[-len(names) :]
        values = dict(zip(names, map(_constant, arrays), strict=True))
        if any(value is None for value in values.values()):
            continue
        if (size := sum(value.nbytes for value in values.values())) > room:
            continue
        room -= size
        plugin = registry.find(*key).create(fields | values | {abi.CONSTANT_INPUTS: ""})
        _, wired, attributes = describe(plugin, list(declared), node.attributes.get_int(TACTIC))
        node.resize_inputs(len(wired))
        node.attributes.clear()
        node.attributes.update(attributes)


def _constant(array: Any) -> Any:
    """Its values, if they are known. The exporter folds only small casts."""
    if array.const_value is not None:
        return array.const_value.numpy()
    node = array.producer()
    if node is None or node.op_type != "Cast" or (narrow := _constant(node.inputs[0])) is None:
        return None
    return narrow.astype(onnx_ir.DataType(node.attributes.get_int("to")).numpy())
