"""Describing a network of plugins."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from ferrule.engine import arrays
from ferrule.engine.arrays import Dimension
from ferrule.engine.networks import shapes
from ferrule.engine.networks.graph import Graph, Input, Layer
from ferrule.errors import ArgumentError
from ferrule.files import PathLike
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime.tensor import dtype_name, to_numpy


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of a network: an input, a constant or a layer's output."""

    name: str
    network: Network = field(repr=False)


def _unused(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


class Network:
    """Inputs, constants and layers of plugins, for `ferrule.build` to make an engine of."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._plugins: list[Plugin] = []
        self._plugin_places: dict[int, int] = {}
        # What a model file says of its outputs, which the builder checks: a type and a shape.
        self._promised: dict[str, tuple[str | None, tuple[Dimension, ...] | None]] = {}

    @staticmethod
    def from_onnx(path: PathLike) -> Network:
        """The network in an ONNX file. Its nodes must be plugins that are already registered."""
        from ferrule.engine.networks.onnx_import import import_model

        return import_model(path)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(self._graph.inputs.values())

    @property
    def shape_inputs(self) -> dict[str, int]:
        """The inputs whose values layers read as extents, and how many values each has."""
        return shapes.shape_inputs(self._graph, self._plugins)

    def add_input(self, name: str, dtype: object, shape: Sequence[Dimension]) -> Value:
        """In `shape`, a name or None is an extent that each run chooses, within a profile."""
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise ArgumentError(f"a shape is a sequence, like ('batch', 784): got {shape!r}")
        dimensions = tuple(d.__index__() if isinstance(d, SupportsIndex) else d for d in shape)
        self._graph.add_input(Input(name, dtype_name(dtype), dimensions))
        return Value(name, self)

    def add_constant(self, tensor: object, *, name: str | None = None) -> Value:
        """A copy of `tensor`, which the engine and its plan will hold."""
        if name is None:
            name = _unused(f"constant_{len(self._graph.constants)}", self._graph.tensors)
        self._graph.add_constant(name, arrays.frozen_copy(to_numpy(tensor, name)))
        return Value(name, self)

    def add_plugin(self, plugin: Plugin, *inputs: Value | None, name: str | None = None) -> Any:
        """Adds a layer, and returns its output, or a tuple when it has several."""
        if not isinstance(plugin, Plugin):
            raise ArgumentError(
                f"a layer needs a plugin, but got {plugin!r}. To create one, call its class or "
                "creator with its fields"
            )
        if name is None:
            name = f"{plugin.creator.name}_{len(self._graph.layers)}"
        names = [None if value is None else self._name_of(value) for value in inputs]
        outputs = tuple(Value(each, self) for each in self._add_layer(name, plugin, names, ()))
        return outputs[0] if len(outputs) == 1 else outputs

    def add_output(self, name: str, value: Value) -> None:
        """Makes `value` a result of every run, under `name`."""
        self._graph.add_output(name, self._name_of(value))

    def _add_layer(
        self, name: str, plugin: Plugin, inputs: Sequence[str | None], outputs: Sequence[str]
    ) -> tuple[str, ...]:
        """Outputs that are left off, or whose name is empty, are named after the layer."""
        declared = [output.name for output in plugin.creator.outputs]
        if len(outputs) > len(declared):
            raise ArgumentError(
                f"layer {name!r} lists {len(outputs)} outputs, but its plugin has {len(declared)}"
            )
        names = tuple(
            given or _unused(f"{name}.{own}", self._graph.tensors)
            for given, own in itertools.zip_longest(outputs, declared)
        )
        place = self._plugin_places.get(id(plugin), len(self._plugins))
        self._graph.add_layer(Layer(name, place, tuple(inputs), names))
        if place == len(self._plugins):
            self._plugin_places[id(plugin)] = place
            self._plugins.append(plugin)
        return names

    def _name_of(self, value: Value) -> str:
        if not isinstance(value, Value):
            raise ArgumentError(
                "expected what add_input, add_constant or add_plugin returned, but got a "
                f"{type(value).__name__}. Unpack a tuple, and pass data to add_constant"
            )
        if value.network is not self:
            raise ArgumentError(f"{value.name!r} belongs to another network")
        return value.name
