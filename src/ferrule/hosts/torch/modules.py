"""Modules that keep a plugin's constant arrays as buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.operators import operator_for
from ferrule.hosts.torch.schema import Key, key_of
from ferrule.onnx_files.plugin_nodes import TACTIC
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi


def to_tensor(array: Any) -> Any:
    """A copy of a NumPy array, also of the narrow floats that `torch.from_numpy` does not know."""
    with torch.inference_mode(False):
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
        if array.size:
            tensor.view(-1).view(torch.uint8).numpy()[:] = np.ravel(array).view(np.uint8)
        return tensor


class TypedArrays(torch.nn.Module):
    """Some of its buffers keep their types when it is cast."""

    _array_names: tuple[str, ...]
    _other_typed_names: tuple[str, ...] = ()

    def _move_array(self, name: str, move: Callable[[Any], Any]) -> Any:
        array = self._buffers[name]
        moved = move(array)
        return moved if moved.dtype == array.dtype else array.to(moved.device)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        held = {n: self._buffers[n] for n in (*self._array_names, *self._other_typed_names)}
        with torch.inference_mode(False):
            moved = {n: self._move_array(n, fn) for n, each in held.items() if each is not None}
        try:
            self._buffers.update(dict.fromkeys(moved))
            super()._apply(fn, recurse)
            held = moved
        finally:
            self._buffers.update(held)
        return self


class ArrayModule(TypedArrays):
    """Its arrays are a plugin's, and count their changes even under `torch.inference_mode`."""

    _key: Key
    _pinned_tactic: int | None = None
    # Set while the module is being tuned.
    _in_place_of_operator: Callable[..., Any] | None = None

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(state, prefix, *rest)
        if self._pinned_tactic is not None:  # An untuned module has only its arrays.
            state[prefix + TACTIC] = torch.tensor(self._pinned_tactic, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (pin := state.pop(prefix + TACTIC, None)) is not None:
            is_id = isinstance(pin, torch.Tensor) and pin.dtype == torch.int64 and pin.ndim == 0
            if is_id and 0 <= int(pin) < 1 << 31:
                self._pinned_tactic = int(pin)
            else:
                rest[-1].append(
                    f"{prefix}{TACTIC} must be a tactic's id in int64, but is {pin!r:.80}"
                )
        for name in self._array_names:
            mine, given = self._buffers[name], state.get(prefix + name)
            if mine is not None and isinstance(given, torch.Tensor) and given.dtype != mine.dtype:
                # PyTorch would convert it, and turn floats into meaningless codes.
                rest[-1].append(
                    f"{prefix}{name} must be {mine.dtype}, but is {given.dtype}. Load a float "
                    "checkpoint before quantizing, and do not cast a quantized one"
                )
                return
        super()._load_from_state_dict(state, prefix, *rest)
        self._track_changes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        operator_for(self._key)
        self._track_changes()

    def _track_changes(self) -> None:
        with torch.inference_mode(False):
            for name in self._array_names:
                array = self._buffers[name]
                if array is not None and (array.is_inference() or not array.is_contiguous()):
                    self._buffers[name] = array.clone(memory_format=torch.contiguous_format)


class PluginModule(ArrayModule):
    """A plugin with its fields set, as a module that is called with the plugin's inputs."""

    def __init__(self, plugin: Plugin, *, tactic: int = 0) -> None:
        super().__init__()
        if not isinstance(plugin, Plugin) or plugin.fields.get(abi.CONSTANT_INPUTS):
            raise ArgumentError(
                "expected a plugin, made by calling its class with all its arrays and other "
                f"fields, but got {plugin!r:.80}"
            )
        self._key, fields = key_of(plugin.creator), plugin.fields
        operator = operator_for(self._key)
        schema, self._wiring = operator.schema, operator.wiring
        self._arguments = schema.bound(fields, tactic)
        self._array_positions = {}
        for name, position in schema.arrays.items():
            buffer = schema.names[position]
            buffer += "_" * hasattr(self, buffer)
            self.register_buffer(buffer, to_tensor(fields[name]))
            self._array_positions[buffer] = position
        self._array_names = tuple(self._array_positions)
        self._description = repr(plugin)

    def forward(self, *inputs: Any) -> Any:
        arguments = self._wiring.with_inputs(self._arguments, inputs)
        for name, position in self._array_positions.items():
            arguments[position] = getattr(self, name)
        if self._pinned_tactic is not None:
            arguments[-1] = self._pinned_tactic
        tuning = self._in_place_of_operator
        call = self._wiring.overload() if tuning is None else tuning
        return self._wiring.outputs(arguments, call(*arguments))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._wiring = operator_for(self._key).wiring  # The first release did not store it.

    def extra_repr(self) -> str:
        return self._description
