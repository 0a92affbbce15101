"""Describing a network of plugins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from ferrule.engine.networks import shapes
from ferrule.engine.networks.draft import Draft, unused_name
from ferrule.engine.networks.graph import Input
from ferrule.errors import ArgumentError
from ferrule.files import PathLike
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import host_arrays
from ferrule.runtime.host_arrays import Dimension
from ferrule.runtime.tensor import dtype_name, to_numpy


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of a network: an input, a constant or a layer's output."""

    name: str
    network: Network = field(repr=False)


class Network:
    """Inputs, constants and layers of plugins, for `ferrule.build` to make an engine of."""

    def __init__(self) -> None:
        self._draft = Draft()

    @staticmethod
    def from_onnx(path: PathLike) -> Network:
        """The network in an ONNX file. Its nodes must be plugins that are already registered."""
        # Imported here so that running a plan does not load the `onnx` package.
        from ferrule.engine.networks.onnx_import import import_model

        network = Network()
        network._draft = import_model(path)
        return network

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(self._draft.graph.inputs.values())

    @property
    def shape_inputs(self) -> dict[str, int]:
        """The inputs whose values layers read as extents, and how many values each has."""
        return shapes.shape_inputs(self._draft.graph, self._draft.plugins)

    def add_input(self, name: str, dtype: object, shape: Sequence[Dimension]) -> Value:
        """In `shape`, a name or None is an extent that each run chooses, within a profile."""
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise ArgumentError(f"a shape is a sequence, like ('batch', 784): got {shape!r}")
        dimensions = tuple(d.__index__() if isinstance(d, SupportsIndex) else d for d in shape)
        self._draft.graph.add_input(Input(name, dtype_name(dtype), dimensions))
        return Value(name, self)

    def add_constant(self, tensor: object, *, name: str | None = None) -> Value:
        """A copy of `tensor`, which the engine and its plan will hold."""
        if name is None:
            name = unused_name(
                f"constant_{len(self._draft.graph.constants)}", self._draft.graph.tensors
            )
        self._draft.graph.add_constant(name, host_arrays.frozen_copy(to_numpy(tensor, name)))
        return Value(name, self)

    def add_plugin(self, plugin: Plugin, *inputs: Value | None, name: str | None = None) -> Any:
        """Adds a layer, and returns its output, or a tuple when it has several."""
        if not isinstance(plugin, Plugin):
            raise ArgumentError(
                f"a layer needs a plugin, but got {plugin!r}. To create one, call its class or "
                "creator with its fields"
            )
        if name is None:
            name = f"{plugin.creator.name}_{len(self._draft.graph.layers)}"
        names = [None if value is None else self._name_of(value) for value in inputs]
        outputs = tuple(
            Value(each, self) for each in self._draft.add_layer(name, plugin, names, ())
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def add_output(self, name: str, value: Value) -> None:
        """Makes `value` a result of every run, under `name`."""
        self._draft.graph.add_output(name, self._name_of(value))

    def _name_of(self, value: Value) -> str:
        if not isinstance(value, Value):
            raise ArgumentError(
                "expected what add_input, add_constant or add_plugin returned, but got a "
                f"{type(value).__name__}. Unpack a tuple, and pass data to add_constant"
            )
        if value.network is not self:
            raise ArgumentError(f"{value.name!r} belongs to another network")
        return value.name
