"""Translates a call of an operator into the ONNX node that Ferrule's other hosts read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ferrule import registry
from ferrule.hosts.torch.dispatch.wiring import wiring_of
from ferrule.hosts.torch.schema import Key, Schema, key_of
from ferrule.onnx_files.plugin_nodes import make_node, pin_tactic
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi
from ferrule.runtime.tensor import numpy_dtype


def translation(key: Key, schema: Schema, domain: str | None = None) -> Callable[..., Any]:
    def translate(*given: Any, **named: Any) -> Any:
        arguments = schema.complete(given, named)
        arrays = schema.given(schema.arrays, arguments)
        fields = schema.given(schema.settings, arguments) | {abi.CONSTANT_INPUTS: ",".join(arrays)}
        plugin = registry.find(*key).create(fields)
        inputs = wiring_of(key, schema).inputs_of(arguments)
        inputs += [_as_declared(array, schema.array_types[name]) for name, array in arrays.items()]
        return _record(plugin, inputs, arguments[-1], domain)

    return translate


def _as_declared(array: Any, dtype: str) -> Any:
    """Other hosts do not widen an array that was cast with its model."""
    import onnx_ir
    from onnxscript import opset18

    declared = onnx_ir.DataType.from_numpy(numpy_dtype(dtype))
    return array if array.dtype == declared else opset18.Cast(array, to=declared)


def describe(
    plugin: Plugin, inputs: list[Any], tactic: int | None, domain: str | None = None
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The plugin's node, with the inputs and attributes that it has in the exporter's graph."""
    import onnx_ir

    names = [None if value is None else str(index) for index, value in enumerate(inputs)]
    node = make_node(
        plugin, names, [output.name for output in plugin.creator.outputs], domain=domain
    )
    if tactic:
        pin_tactic(node, tactic)
    attributes = {each.name: onnx_ir.serde.deserialize_attribute(each) for each in node.attribute}
    return node, [inputs[int(name)] if name else None for name in node.input], attributes


def _record(plugin: Plugin, inputs: list[Any], tactic: int | None, domain: str | None) -> Any:
    from onnx.defs import OpSchema
    from onnxscript.values import Op, Opset

    node, wired, attributes = describe(plugin, inputs, tactic, domain)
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
    recorded.meta["ferrule"] = key_of(plugin.creator), plugin.fields
    return results
