"""Writes plugins' operators as the ONNX nodes that Ferrule's other hosts read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ferrule import registry
from ferrule.errors import ToolchainError
from ferrule.files import PathLike
from ferrule.hosts.torch.operators import Key, Operator, registered
from ferrule.onnx_files.plugin_nodes import TACTIC, make_node, pin_tactic
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi

# An ONNX file holds 2 GB, and only initializers can go in a file beside it.
_MOST_FIELD_BYTES = 1536 << 20


def onnx_translations() -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` of `torch.onnx.export`, for every operator made so far.

    Constant arrays become constant inputs of the nodes.
    """
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise ToolchainError(
            "PyTorch needs onnxscript to write ONNX. Run `pip install 'ferrule[torch]'`"
        ) from None
    return {each.overload: _translation(each) for each in registered.values()}


def export_onnx(model: Any, args: tuple[Any, ...], path: PathLike, **options: Any) -> Any:
    """`torch.onnx.export`, with constant arrays as fields of the nodes for as long as they fit."""
    table = onnx_translations() | (options.pop("custom_translation_table", None) or {})
    external_data = options.pop("external_data", None)
    program = torch.onnx.export(model, args, custom_translation_table=table, **options)
    _embed_arrays(program.model.graph)
    program.save(path, external_data=external_data)
    return program


def _translation(operator: Operator) -> Callable[..., Any]:
    def translate(*given: Any, **named: Any) -> Any:
        schema = operator.schema
        arguments = schema.complete(given, named)
        arrays = schema.given(schema.arrays, arguments)
        fields = schema.given(schema.settings, arguments) | {abi.CONSTANT_INPUTS: ",".join(arrays)}
        plugin = registry.find(*operator.key).create(fields)
        inputs = [*(arguments[i] for i in schema.inputs), *arrays.values()]
        return _record(plugin, inputs, arguments[-1])

    return translate


def _describe(
    plugin: Plugin, inputs: list[Any], tactic: int | None
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The plugin's node, with the inputs and attributes that it has in the exporter's graph."""
    import onnx_ir

    names = [None if value is None else str(index) for index, value in enumerate(inputs)]
    node = make_node(plugin, names, [output.name for output in plugin.creator.outputs])
    if tactic:
        pin_tactic(node, tactic)
    attributes = {each.name: onnx_ir.serde.deserialize_attribute(each) for each in node.attribute}
    return node, [inputs[int(name)] if name else None for name in node.input], attributes


def _record(plugin: Plugin, inputs: list[Any], tactic: int | None) -> Any:
    from onnx.defs import OpSchema
    from onnxscript.values import Op, Opset

    node, wired, attributes = _describe(plugin, inputs, tactic)
    optional = partial(
        OpSchema.FormalParameter, param_option=OpSchema.FormalParameterOption.Optional
    )
    # The exporter reads a type only to make a tensor of a list, which is always a shape input.
    types = [(f"T{index}", ["tensor(int64)"], "") for index in range(len(wired) + 1)]
    declared = OpSchema(
        node.op_type,
        node.domain,
        1,
        inputs=[optional(f"input{index}", f"T{index + 1}") for index in range(len(wired))],
        outputs=[OpSchema.FormalParameter(name, "T0") for name in node.output],
        type_constraints=types,
    )
    results = Op(Opset(node.domain, 1), node.op_type, declared)(*wired)
    recorded = (results if len(node.output) == 1 else results[0]).producer()
    recorded.attributes.update(attributes)
    creator = plugin.creator
    recorded.meta["ferrule"] = (creator.name, creator.version, creator.namespace), plugin.fields
    return results


def _embed_arrays(graph: Any) -> None:
    room = _MOST_FIELD_BYTES
    for node in graph.all_nodes():
        key: Key
        key, fields = node.meta.get("ferrule", (None, {}))
        if not (names := fields.get(abi.CONSTANT_INPUTS)):
            continue
        names = names.split(",")
        declared, arrays = node.inputs[: -len(names)], node.inputs[-len(names) :]
        if any(array.const_value is None for array in arrays):
            continue
        if (size := sum(array.const_value.nbytes for array in arrays)) > room:
            continue
        room -= size
        values = {n: array.const_value.numpy() for n, array in zip(names, arrays, strict=True)}
        plugin = registry.find(*key).create(fields | values | {abi.CONSTANT_INPUTS: ""})
        _, wired, attributes = _describe(plugin, list(declared), node.attributes.get_int(TACTIC))
        node.resize_inputs(len(wired))
        node.attributes.clear()
        node.attributes.update(attributes)
        for array in arrays:
            if array.is_initializer() and not (array.uses() or array.is_graph_output()):
                array.graph.initializers.pop(array.name)
