"""Replays a plugin's shape rules on PyTorch's symbolic sizes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from ferrule.errors import ArgumentError, FerruleError
from ferrule.hosts.torch.dispatch.dtypes import CODES, DTYPES, is_widened, type_code
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.calling.access import inputs_for, native_library, native_plugin
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi
from ferrule.runtime.abi import Operation
from ferrule.runtime.torch_internals import require_at_most


def _floor_divide(a: Any, b: Any) -> Any:
    return 0 if isinstance(b, int) and b == 0 else a // b


def _is_positive(a: Any) -> Any:
    return torch.sym_min(torch.sym_max(a, 0), 1)


# Comparisons are arithmetic, so that they put no guard on a size.
_OPERATIONS: dict[int, Callable[[Any, Any], Any]] = {
    Operation.SUM: lambda a, b: a + b,
    Operation.PRODUCT: lambda a, b: a * b,
    Operation.MAX: torch.sym_max,
    Operation.MIN: torch.sym_min,
    Operation.SUBTRACT: lambda a, b: a - b,
    Operation.EQUAL: lambda a, b: 1 - _is_positive(torch.sym_max(a - b, b - a)),
    Operation.LESS: lambda a, b: _is_positive(b - a),
    Operation.FLOOR_DIVIDE: _floor_divide,
    Operation.CEIL_DIVIDE: lambda a, b: (
        _floor_divide(a + b - 1, b) if isinstance(b, int) and b > 0 else -_floor_divide(-a, b)
    ),
}


def plugin_without_arrays(
    creator: Creator, settings: Mapping[str, Any], arrays: Iterable[str]
) -> Plugin:
    """One that takes these arrays as constant inputs, and so never reads them to find a shape."""
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
    return _plugin(creator, *fields.items(), (abi.CONSTANT_INPUTS, ",".join(arrays)))


def fake_outputs(plugin: Plugin, declared: Sequence[Any], arrays: Sequence[Any]) -> Any:
    creator, inputs = plugin.creator, [*declared, *arrays]
    device = _device(creator, declared, arrays)
    rules = _checked_rules(plugin, inputs)
    for info, x in zip(creator.inputs, declared, strict=False):
        if info.inplace and not x.is_contiguous():  # Inductor would copy it there and back.
            raise ArgumentError(
                f"{creator.name}: `{info.name}` is changed in place, so it must be contiguous"
            )

    @cache
    def depends_on_data(index: int) -> bool:
        node = rules.nodes[index]
        if node.operation in _OPERATIONS:
            return depends_on_data(node.a) or depends_on_data(node.b)
        return bool(node.operation == Operation.SIZE)

    @cache
    def extent(index: int) -> Any:
        node = rules.nodes[index]
        if depends_on_data(index):
            # PyTorch must read each unbacked size straight from an output's shape, so an extent
            # such as `count + 1` is a size of its own.
            size = torch.library.get_ctx().new_dynamic_size()
            if node.operation == Operation.SIZE:
                require_at_most(size, torch.sym_max(extent(rules.outputs[node.a].upper), 0))
            return size
        if node.operation == Operation.INPUT_EXTENT:
            return inputs[node.a].shape[node.b]
        if node.operation == Operation.INPUT_VALUE:
            return inputs[node.a][node.b]
        if node.operation == Operation.CONSTANT:
            return node.a
        return _OPERATIONS[node.operation](extent(node.a), extent(node.b))

    outputs = tuple(
        torch.empty(
            [extent(node) for node in rule.shape[: rule.rank]],
            dtype=DTYPES[rule.type],
            device=device,
        )
        for rule in rules.outputs[: len(creator.outputs)]
    )
    return outputs[0] if len(outputs) == 1 else outputs


@lru_cache(maxsize=256)
def _plugin(creator: Creator, *fields: tuple[str, Any]) -> Plugin:
    return creator.create(dict(fields))


def _device(creator: Creator, declared: Sequence[Any], arrays: Sequence[Any]) -> Any:
    devices = {each.device for each in declared if isinstance(each, torch.Tensor)}
    devices |= {each.device for each in arrays if each.device.type != "cpu"}
    if len(devices) > 1:
        raise ArgumentError(
            f"{creator.name}: all tensors must be on one device, but they are on "
            f"{' and '.join(sorted(map(str, devices)))}. Move them, or load those on `meta`"
        )
    return devices.pop() if devices else torch.device("cpu")


def _checked_rules(plugin: Plugin, inputs: Sequence[Any]) -> Any:
    """The shape rules. A requirement on a size that is still symbolic waits for the real call."""
    described: list[Any] = []
    is_concrete, casts = True, _widenings(plugin, inputs)
    for index, (value, cast) in enumerate(zip(inputs, casts, strict=True)):
        if isinstance(value, torch.Tensor):
            subject = f"{plugin.creator.name}: input {index}"
            code = CODES[cast] if cast else type_code(value, subject)
            sizes = tuple(value.shape)
            described.append((TYPE_NAMES[code], sizes))
        else:
            sizes = value or ()
            described.append(value)
            wanted = inputs_for(plugin.creator, len(inputs))[index]
            if value is not None and len(value) != wanted.shape_length:
                raise ArgumentError(
                    f"{plugin.creator.name}: the shape input `{wanted.name}` must hold "
                    f"{wanted.shape_length} integers, but has {len(value)}"
                )
        is_concrete &= all(isinstance(n, int) for n in sizes)
    if is_concrete:
        plugin.infer(*described)
    return _rules(plugin, inputs, casts)


def _widenings(plugin: Plugin, inputs: Sequence[Any]) -> list[torch.dtype | None]:
    """For each input, the type that the operator widens it to, if it is an array and it does."""
    names = [name for name in str(plugin.fields.get(abi.CONSTANT_INPUTS, "")).split(",") if name]
    declared = {info.name: info.dtype for info in plugin.creator.fields}
    casts: list[torch.dtype | None] = [None] * len(inputs)
    for index, name in enumerate(names, len(inputs) - len(names)):
        dtype = getattr(torch, declared[name])
        if isinstance(inputs[index], torch.Tensor) and is_widened(inputs[index].dtype, dtype):
            casts[index] = dtype
    return casts


def takes_types(plugin: Plugin, inputs: Sequence[Any], casts: Sequence[Any]) -> bool:
    """Whether the plugin would accept the inputs' types and ranks after these casts."""
    try:
        widenings = _widenings(plugin, inputs)
        _rules(plugin, inputs, [a or b for a, b in zip(casts, widenings, strict=True)])
    except FerruleError:
        return False
    return True


def _rules(plugin: Plugin, inputs: Sequence[Any], casts: Sequence[Any]) -> Any:
    tensors = (abi.Tensor * len(inputs))()
    for index, (value, cast) in enumerate(zip(inputs, casts, strict=True)):
        if isinstance(value, torch.Tensor):
            code = CODES[cast] if cast else type_code(value, f"input {index}")
            sizes = [n if isinstance(n, int) else 1 for n in value.shape]
            tensors[index] = abi.tensor(code, sizes)
        elif value is not None:
            tensors[index] = abi.tensor(TYPE_CODES["int64"], [len(value)])
    library, rules = native_library(plugin.creator), ctypes.POINTER(abi.ShapeRules)()
    library.check(
        library.entries.shape_rules(
            native_plugin(plugin), tensors, len(inputs), ctypes.byref(rules)
        )
    )
    return rules.contents
