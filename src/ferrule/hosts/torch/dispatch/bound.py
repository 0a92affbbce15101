"""A plugin's operator together with its fields, for a direct call that PyTorch must see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.operators import operator_for
from ferrule.hosts.torch.schema import key_of
from ferrule.plugins.calling.access import in_place_outputs
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi
from ferrule.runtime.arrays import host_integers
from ferrule.runtime.tensor import as_array
from ferrule.runtime.torch_internals import as_constant

_bound: WeakKeyDictionary[Plugin, BoundOperator] = WeakKeyDictionary()


def bound_operator(plugin: Plugin) -> BoundOperator:
    return _bound.get(plugin) or _bound.setdefault(plugin, BoundOperator(plugin))


class BoundOperator:
    """An operator with a plugin's fields. The arrays are copied, as a graph may outlive it."""

    def __init__(self, plugin: Plugin) -> None:
        creator, fields = plugin.creator, plugin.fields
        self._name, self._inputs = creator.name, creator.inputs
        self._in_place = set(in_place_outputs(creator).values())
        operator = operator_for(key_of(creator))
        schema, self.wiring = operator.schema, operator.wiring
        self.arguments = schema.bound(fields, tactic=0)
        constants = [name for name in str(fields.get(abi.CONSTANT_INPUTS, "")).split(",") if name]
        self._constant_positions = [schema.arrays[name] for name in constants]
        defaults = {info.name: info.default for info in creator.fields}
        self.arrays = {
            position: untraced(fields[name])
            for name, position in schema.arrays.items()
            if name not in constants and not np.array_equal(fields[name], defaults[name])  # type: ignore[arg-type]
        }

    def __call__(self, inputs: Sequence[Any], tactic: int) -> Any:
        count, wiring = len(inputs) - len(self._constant_positions), self.wiring
        if count < sum(not info.optional for info in self._inputs):
            raise ArgumentError(f"{self._name} takes {len(self._inputs)} inputs, but got {count}")
        shapes = [index for index, info in enumerate(self._inputs[:count]) if info.shape_length]
        values = []
        for index, value in enumerate(inputs):
            if value is not None and index in shapes:
                value = _integers(value)
            elif not isinstance(value, torch.Tensor | None):
                if index in self._in_place:
                    raise ArgumentError(
                        f"{self._name}: `{self._inputs[index].name}` is changed in place, so while "
                        "PyTorch watches the call it must be a PyTorch tensor"
                    )
                value = as_constant(untraced(as_array(value, f"input {index}")), inputs)
            values.append(value)
        arguments = wiring.with_inputs([*self.arguments[:-1], tactic or None], values[:count])
        for position, array in self.arrays.items():
            arguments[position] = as_constant(array, inputs)
        for position, value in zip(self._constant_positions, values[count:], strict=True):
            arguments[position] = value
        return wiring.outputs(arguments, wiring.overload()(*arguments))


def untraced(array: Any) -> Any:
    """A copy of a NumPy array, made by no operator, so that it is real under any tracer."""
    dtype = getattr(torch, array.dtype.name)
    with torch.inference_mode(False):
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cpu")
        flat = torch.frombuffer(np.ravel(array).view(np.uint8).copy(), dtype=dtype)
        return flat if array.ndim == 1 else flat.view(array.shape)


def _integers(shape: Any) -> list[Any]:
    if not isinstance(shape, list | tuple):
        return list(map(int, host_integers(shape).ravel()))
    return [n if isinstance(n, torch.SymInt) else int(host_integers(n)) for n in shape]
