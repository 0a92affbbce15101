"""A network as plain data. Tensors are known by name, and plugins by their place in a list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ferrule.errors import ArgumentError, did_you_mean
from ferrule.runtime import host_arrays, limits
from ferrule.runtime.host_arrays import Array, Dimension

FieldValue: TypeAlias = bool | int | float | str | Array


@dataclass(frozen=True, slots=True)
class Input:
    """An input of a network."""

    name: str
    dtype: str
    shape: tuple[Dimension, ...]


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that it takes to create a plugin."""

    name: str
    version: str
    namespace: str
    fields: Mapping[str, FieldValue]


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    plugin: int
    inputs: tuple[str | None, ...]
    """None stands for an optional input that is left out."""
    outputs: tuple[str, ...]


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"the name of {kind} must be a text that is not empty: got {name!r}")
    limits.check(f"the length of the name of {kind}", len(name), limits.NAME_CHARACTERS)


@dataclass(slots=True)
class Graph:
    """Grows only through its methods, so it is always well formed and in running order."""

    inputs: dict[str, Input] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """The tensor behind each output's name."""
    tensors: set[str] = field(default_factory=set)

    def copy(self) -> Graph:
        return Graph(
            dict(self.inputs),
            dict(self.constants),
            list(self.layers),
            dict(self.outputs),
            set(self.tensors),
        )

    def add_input(self, item: Input) -> None:
        self._check_new(item.name)
        limits.check("the number of inputs", len(self.inputs) + 1, limits.NETWORK_TENSORS)
        for dimension in item.shape:
            if isinstance(dimension, str):
                _check_name("a dimension", dimension)
        extents = [1 if d is None or isinstance(d, str) else d for d in item.shape]
        host_arrays.check_shape(f"input {item.name!r}", extents)
        self.inputs[item.name] = item
        self.tensors.add(item.name)

    def add_constant(self, name: str, array: Array) -> None:
        self._check_new(name)
        host_arrays.check_shape(f"constant {name!r}", array.shape)
        self.constants[name] = array
        self.tensors.add(name)

    def add_layer(self, layer: Layer) -> None:
        _check_name("a layer", layer.name)
        limits.check("the number of layers", len(self.layers) + 1, limits.LAYERS)
        for kind, names in (("inputs", layer.inputs), ("outputs", layer.outputs)):
            what = f"the number of {kind} of layer {layer.name!r}"
            limits.check(what, len(names), limits.LAYER_TENSORS)
        for name in layer.inputs:
            if name is not None:
                self._check_known(name, f"layer {layer.name!r}")
        for name in layer.outputs:
            self._check_new(name)
        if len(set(layer.outputs)) != len(layer.outputs):
            raise ArgumentError(f"layer {layer.name!r} gives two of its outputs the same name")
        self.layers.append(layer)
        self.tensors.update(layer.outputs)

    def add_output(self, name: str, tensor: str) -> None:
        _check_name("an output", name)
        limits.check("the number of outputs", len(self.outputs) + 1, limits.NETWORK_TENSORS)
        if name in self.outputs:
            raise ArgumentError(f"there is already an output named {name!r}")
        self._check_known(tensor, f"output {name!r}")
        self.outputs[name] = tensor

    def _check_new(self, name: str) -> None:
        _check_name("a tensor", name)
        if name in self.tensors:
            raise ArgumentError(f"there is already a tensor named {name!r}")

    def _check_known(self, name: str, reader: str) -> None:
        if name not in self.tensors:
            raise ArgumentError(
                f"{reader} reads {name!r}, which is no input, constant or output of an earlier "
                f"layer; {did_you_mean(name, self.tensors) or 'define it first'}"
            )
