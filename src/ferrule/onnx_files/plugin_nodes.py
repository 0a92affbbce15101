"""The ONNX node for a plugin, written so that TensorRT's parser reads it rightly.

The parser narrows integers to int32 and doubles to float32, and garbles int64, uint8 and bool
tensors, all without a word.

The hosts import this file, and most of their uses need no `onnx`, so that is imported on use.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import ArgumentError, FileError
from ferrule.plugins.authoring.fields import FieldValue
from ferrule.plugins.calling.access import inputs_for
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi
from ferrule.runtime.tensor import dtype_name

if TYPE_CHECKING:
    import onnx

VERSION = "plugin_version"
NAMESPACE = "plugin_namespace"
INPUT_TYPES = "tensorrt_input_types"
SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"
# TensorRT's parser passes on only the attributes that a creator declares, so it skips this one.
TACTIC = "ferrule_tactic"
# The only domain in which ONNX Runtime's TensorRT provider looks for plugins. It also serves those
# without a namespace, since ONNX's checker refuses an unknown operator in the default domain.
TENSORRT_DOMAIN = "trt.plugins"
_INTACT_TENSORS = ("float32", "float16", "bfloat16", "int8", "int16", "int32")


def check_domain(domain: str | None) -> None:
    if domain not in (None, TENSORRT_DOMAIN):
        raise ArgumentError(
            f"the domain can be {TENSORRT_DOMAIN!r}, or be left out for each plugin's namespace, "
            f"but is {domain!r:.80}"
        )


def domain_of(creator: Creator, domain: str | None = None) -> str:
    """The domain of the creator's nodes, given the one that the user has asked for."""
    check_domain(domain)
    return domain or creator.namespace or TENSORRT_DOMAIN


def name_clash(name: str) -> str | None:
    import onnx

    if not onnx.defs.has(name):
        return None
    return (
        f"{name} is also a standard ONNX operator, and TensorRT's parser will prefer its own. "
        f"Give the plugin another name, such as {name}Plugin"
    )


def make_node(
    plugin: Plugin,
    inputs: Sequence[str | None],
    outputs: Sequence[str],
    *,
    name: str | None = None,
    input_types: Sequence[object] = (),
    domain: str | None = None,
) -> onnx.NodeProto:
    """A node from which TensorRT's parser, and Ferrule's other hosts, make this same plugin.

    None leaves an optional input out. `input_types` pins the first inputs' types, except where it
    has None. The node's domain is the plugin's namespace, unless `domain` is "trt.plugins". The
    model must import version 1 of it.
    """
    import onnx

    creator = creator_of(plugin)
    given = wired(plugin, inputs)
    if not 0 < len(outputs) <= len(creator.outputs) or isinstance(outputs, str):
        names = ", ".join(output.name for output in creator.outputs)
        raise ArgumentError(
            f"{creator.name} has the outputs {names}, but got the names {outputs!r}"
        )
    if not all(isinstance(each, str) for each in (*filter(None, given), *outputs)):
        raise ArgumentError(f"a node's tensors are given by name, not as {(inputs, outputs)!r:.80}")
    if clash := name_clash(creator.name):
        warnings.warn(clash, stacklevel=2)
    kinds = {field.name: field.kind for field in creator.fields}
    attributes: dict[str, Any] = {
        VERSION: creator.version,
        NAMESPACE: creator.namespace,
        INPUT_TYPES: pinned_types(plugin, given, input_types),
    }
    if shapes := shape_positions(plugin, given):
        attributes[SHAPE_INPUTS] = shapes
    domain = domain_of(creator, domain)
    node = onnx.helper.make_node(
        creator.name, [each or "" for each in given], outputs, name, domain=domain, **attributes
    )
    node.attribute.extend(
        _attribute(key, value, kinds.get(key, "scalar")) for key, value in plugin.fields.items()
    )
    add_missing_fields(node, creator)
    return node


def add_missing_fields(node: onnx.NodeProto, creator: Creator) -> None:
    """Writes out the defaults, because TensorRT's parser warns of each field that a node lacks."""
    present = {attribute.name: attribute for attribute in node.attribute}
    listed = present.get(abi.CONSTANT_INPUTS)
    constant_inputs = listed.s.decode().split(",") if listed else []
    for field in creator.fields:
        value = np.empty(0, np.int8) if field.name in constant_inputs else field.default
        if field.name not in present and value is not None:
            node.attribute.append(_attribute(field.name, value, field.kind))
    has_arrays = any(field.kind == "array" for field in creator.fields)
    reserved = [abi.CONSTANT_INPUTS, INPUT_TYPES] if has_arrays else [INPUT_TYPES]
    node.attribute.extend(
        _attribute(name, "", "scalar") for name in reserved if name not in present
    )


def pinned_tactic(node: onnx.NodeProto) -> int | None:
    for attribute in node.attribute:
        if attribute.name == TACTIC:
            if attribute.type != attribute.INT or not 0 <= attribute.i < 1 << 31:
                raise FileError(f"its attribute {TACTIC} must be an integer from 0 to 2**31 - 1")
            return int(attribute.i)
    return None


def pin_tactic(node: onnx.NodeProto, tactic: int) -> None:
    """Ferrule's engine and ONNX Runtime then run this tactic, wherever it applies."""
    for position in reversed(range(len(node.attribute))):
        if node.attribute[position].name == TACTIC:
            del node.attribute[position]
    added = node.attribute.add(name=TACTIC, i=tactic)
    added.type = added.INT


def creator_of(plugin: Plugin) -> Creator:
    if not isinstance(plugin, Plugin):
        raise ArgumentError(
            f"expected a plugin, made by calling its class with its fields, but got {plugin!r:.80}"
        )
    return plugin.creator


def constant_count(plugin: Plugin) -> int:
    names = str(plugin.fields.get(abi.CONSTANT_INPUTS, ""))
    return len(names.split(",")) if names else 0


def wired(plugin: Plugin, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, checked, with None for an absent one and without those at the end."""
    count = len(inputs) - constant_count(plugin)
    infos = inputs_for(plugin.creator, count)
    if len(infos) + constant_count(plugin) > abi.MAX_TENSORS:
        raise ArgumentError(
            f"{plugin.creator.name} takes up to {abi.MAX_TENSORS} inputs, but got {len(inputs)}"
        )
    declared = [
        None if isinstance(each, str) and not each else each for each in inputs[: max(count, 0)]
    ]
    while declared and declared[-1] is None:
        declared.pop()
    is_missing = any(
        not info.optional and (i >= len(declared) or declared[i] is None)
        for i, info in enumerate(infos)
    )
    if is_missing or count > len(infos) or isinstance(inputs, str):
        names = ", ".join(
            info.name + " (optional)" * info.optional + " (one or more)" * info.variadic
            for info in plugin.creator.inputs
        )
        constants = plugin.fields.get(abi.CONSTANT_INPUTS)
        raise ArgumentError(
            f"{plugin.creator.name} takes a list of the inputs "
            f"{names}{f', then {constants}' if constants else ''}, but got {inputs!r:.200}"
        )
    return [*declared, *inputs[count:]]


def shape_positions(plugin: Plugin, given: Sequence[object]) -> list[int]:
    infos = plugin.creator.inputs[: len(given) - constant_count(plugin)]
    return [i for i, info in enumerate(infos) if info.shape_length and given[i] is not None]


def pinned_types(plugin: Plugin, given: Sequence[object], input_types: Sequence[object]) -> str:
    """The value of INPUT_TYPES, which also marks the absent inputs that TensorRT cannot."""
    infos, count = plugin.creator.inputs, len(given) - constant_count(plugin)
    if len(input_types) > len(infos) or isinstance(input_types, str):
        raise ArgumentError(f"`input_types` lists up to {len(infos)} types, but is {input_types!r}")
    pins = []
    for i, info in enumerate(infos):
        pin = (
            dtype_name(input_types[i])
            if i < len(input_types) and input_types[i] is not None
            else "any"
        )
        if pin not in ("any", *info.dtypes):
            raise ArgumentError(
                f"`{info.name}` of {plugin.creator.name} takes {', '.join(info.dtypes)}, not {pin}"
            )
        # Optional tensors at the end are told by their count, but shape inputs are counted apart.
        is_marked = given[i] is None if i < count else bool(info.shape_length)
        pins.append("absent" if is_marked else pin)
    while pins and pins[-1] == "any":
        pins.pop()
    return ",".join(pins)


def _attribute(name: str, value: FieldValue, kind: str) -> onnx.AttributeProto:
    import onnx

    if isinstance(value, str):
        return onnx.helper.make_attribute(name, value)
    values = np.asarray(value)
    carried = _without_loss(values, kind)
    if carried is None:
        return onnx.helper.make_attribute(name, ",".join(map(repr, values.ravel().tolist())))
    if kind == "array":
        return onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(carried))
    if kind == "scalar":
        return onnx.helper.make_attribute(name, carried.item())
    form = onnx.AttributeProto.INTS if carried.dtype.kind == "i" else onnx.AttributeProto.FLOATS
    return onnx.helper.make_attribute(name, carried.tolist(), attr_type=form)


def _without_loss(values: np.ndarray[Any, Any], kind: str) -> np.ndarray[Any, Any] | None:
    """The values in the narrowest type that the parser delivers intact, if there is one."""
    if kind == "array" and values.dtype.name in _INTACT_TENSORS:
        return values
    if "float" in values.dtype.name:
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32)
        return narrow if np.array_equal(narrow, values.astype(np.float64), equal_nan=True) else None
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    for dtype in (np.int8, np.int16, np.int32):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return values.astype(dtype)
    return None


def parser_problems(node: onnx.NodeProto, creator: Creator) -> Iterator[str]:
    """How TensorRT's parser would misread a node that matches this creator."""
    import onnx

    if clash := name_clash(creator.name):
        yield clash
    dtypes = {field.name: field.dtype for field in creator.fields}
    marked: list[int] = []
    for attribute in node.attribute:
        if attribute.name == SHAPE_INPUTS:
            marked = [i % max(len(node.input), 1) for i in attribute.ints]
        if attribute.name not in dtypes:
            continue
        if any(not -(1 << 31) <= number < 1 << 31 for number in (attribute.i, *attribute.ints)):
            yield f"TensorRT's parser cuts `{attribute.name}` to 32 bits. Write it as a string"
        if attribute.type == onnx.AttributeProto.TENSOR:
            stored = "an unknown type"
            with contextlib.suppress(KeyError):
                stored = onnx.helper.tensor_dtype_to_np_dtype(attribute.t.data_type).name
            if stored == "float64" and dtypes[attribute.name] == "float64":
                yield f"TensorRT's parser rounds `{attribute.name}` to float32. Write it as text"
            elif stored not in (*_INTACT_TENSORS, "float64"):
                yield (
                    f"TensorRT's parser garbles `{attribute.name}`, a tensor of {stored}. Write it "
                    f"as one of {', '.join(_INTACT_TENSORS)}"
                )
    shapes = [
        i
        for i, info in enumerate(creator.inputs[: len(node.input)])
        if info.shape_length and node.input[i]
    ]
    if sorted(marked) != shapes:
        yield f"TensorRT's parser needs the attribute {SHAPE_INPUTS} to be {shapes}"
