"""The type and the range of shapes of every tensor, worked out by the plugins' own rules."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.engine.networks.graph import Graph, Layer
from ferrule.engine.networks.profiles import Profile, Range
from ferrule.errors import ArgumentError
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.onnx_files.plugin_nodes import constant_count
from ferrule.plugins.calling.access import native_library, native_plugin
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi, host_arrays
from ferrule.runtime.bridge import raise_status
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import Array, Shape, format_range

_MIN, _OPT, _MAX = range(3)


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of a tensor before any run."""

    dtype: str
    shapes: Range
    values: Range | None = None
    """Of a size tensor, or of an input that is read as a shape."""
    awaits_sizes: bool = False
    """Whether its shape follows from size tensors that its own layer writes."""
    is_dependent: bool = False
    """Whether its shape depends on data, in its own layer or in an earlier one."""

    @property
    def capacity(self) -> int:
        return host_arrays.byte_size(self.dtype, self.shapes.max)

    def __str__(self) -> str:
        return f"{self.dtype} {format_range(self.shapes.min, self.shapes.max)}"


def _fixed(shape: Shape) -> Range:
    return Range(shape, shape, shape)


def _shape(tensor: abi.Tensor) -> Shape:
    return tuple(tensor.shape[: tensor.rank])


def shape_lengths(layer: Layer, plugin: Plugin) -> list[int]:
    """For each input of a layer, how many values it gives as a shape, or 0 for an ordinary one."""
    declared = [info.shape_length for info in plugin.creator.inputs]
    return (declared + [0] * len(layer.inputs))[: len(layer.inputs)]


def shape_inputs(graph: Graph, plugins: Sequence[Plugin]) -> dict[str, int]:
    """The network's inputs that are read as shapes, and how many values each has."""
    found, as_data = {}, set(graph.outputs.values())
    for layer in graph.layers:
        lengths = shape_lengths(layer, plugins[layer.plugin])
        for name, length in zip(layer.inputs, lengths, strict=True):
            if name is not None and not length:
                as_data.add(name)
            elif name is not None and name in graph.inputs:
                found[name] = length
    for name, length in found.items():
        item = graph.inputs[name]
        if name in as_data:
            raise ArgumentError(
                f"input {name!r} is read as a shape and as data; make it two inputs"
            )
        if item.dtype not in ("int32", "int64") or item.shape not in [
            (length,),
            *[()] * (length == 1),
        ]:
            raise ArgumentError(
                f"input {name!r} is read as a shape, so it must be int32 or int64 [{length}], "
                f"but is {item.dtype} {host_arrays.format_shape(item.shape)}"
            )
    return found


@dataclass(slots=True)
class Site:
    """A plugin in its place in a network, where it is asked about its inputs through the C ABI."""

    layer: Layer
    plugin: Plugin
    inputs: list[Facts | None]
    values: dict[int, Range]
    """Of its shape inputs, by position."""
    _points: list[Any] = field(init=False)
    _memory: list[Array] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._points = [self._tensors(point) for point in (_MIN, _OPT, _MAX)]

    @property
    def library(self) -> abi.Library:
        return native_library(self.plugin.creator).entries

    def _tensors(self, point: int) -> Any:
        tensors = (abi.Tensor * len(self.inputs))()
        for position, facts in enumerate(self.inputs):
            if facts:
                tensors[position] = abi.tensor(TYPE_CODES[facts.dtype], facts.shapes[point])
                if position in self.values:
                    self._memory.append(np.array(self.values[position][point]).astype(facts.dtype))
                    tensors[position].data = self._memory[-1].ctypes.data
        return tensors

    def _check(self, status: int) -> None:
        if status:
            given = ", ".join(
                f"{name!r} {facts}" if facts else "nothing"
                for name, facts in zip(self.layer.inputs, self.inputs, strict=True)
            )
            place = f"layer {self.layer.name!r}, given {given or 'nothing'}: "
            raise_status(status, place.encode(errors="replace") + self.library.error_text())

    def _infer(self, low: int, high: int, sizes: Any = None, least: Any = None) -> Any:
        outputs = (abi.Inferred * len(self.layer.outputs))()
        ends = self._points[low], self._points[high]
        self._check(
            self.library.infer(
                native_plugin(self.plugin), *ends, len(self.inputs), sizes, outputs, least
            )
        )
        return outputs

    def outputs(self, has_dependent_inputs: bool) -> Iterator[Facts]:
        count = len(self.layer.outputs)
        least = (abi.Tensor * count)()
        most = self._infer(_MIN, _MAX, least=least)
        usual = self._infer(_OPT, _OPT)
        # A hosted TensorRT plugin shows its size tensors only once its shapes have been asked for.
        is_size = [output.is_size_tensor for output in self.plugin.creator.outputs]
        sizes = [
            min(max(each.optimum, 0), each.upper) if size else abi.UNKNOWN
            for each, size in zip(usual, is_size, strict=True)
        ]
        if any(is_size):
            usual = self._infer(_OPT, _OPT, (ctypes.c_int64 * count)(*sizes))
        for index, bound in enumerate(most):
            shapes = Range(_shape(least[index]), _shape(usual[index].tensor), _shape(bound.tensor))
            host_arrays.check_shape(f"output {index} of layer {self.layer.name!r}", shapes.max)
            values = Range((0,), (sizes[index],), (bound.upper,)) if is_size[index] else None
            awaits = bool(bound.dependent_axes)
            is_dependent = awaits or (has_dependent_inputs and shapes.min != shapes.max)
            yield Facts(TYPE_NAMES[bound.tensor.type], shapes, values, awaits, is_dependent)

    def tactics(self, device: Device) -> list[int]:
        """The ids that apply, the default first."""
        room = 16
        while True:
            ids, count = (ctypes.c_int32 * room)(), ctypes.c_int32(room)
            asked = (device.native, self._points[_OPT], len(self.inputs), ids, ctypes.byref(count))
            self._check(self.library.tactics(native_plugin(self.plugin), *asked))
            if count.value <= room:
                return ids[: count.value] or [0]
            room = count.value

    def workspace_bytes(self, device: Device, tactic: int) -> int:
        size = ctypes.c_int64()
        asked = (self._points[_MIN], self._points[_MAX], len(self.inputs), ctypes.byref(size))
        self._check(
            self.library.workspace_size(native_plugin(self.plugin), device.native, tactic, *asked)
        )
        return size.value


@dataclass(frozen=True, slots=True)
class Analysis:
    """A network under one profile."""

    graph: Graph
    tensors: dict[str, Facts]
    sites: list[Site]


def _shape_values(graph: Graph, layer: Layer, name: str, facts: Facts, length: int) -> Range:
    if (
        name in graph.constants
        and graph.constants[name].size == length
        and facts.dtype in ("int32", "int64")
    ):
        return _fixed(tuple(graph.constants[name].reshape(-1).tolist()))
    if facts.values is None or len(facts.values.min) != length:
        raise ArgumentError(
            f"layer {layer.name!r} reads {name!r} ({facts}) as a shape, so it must be {length} "
            "integers that the host knows: a constant, an input of the network or a size tensor"
        )
    return facts.values


def analyse(graph: Graph, plugins: Sequence[Plugin], profile: Profile) -> Analysis:
    tensors = {name: Facts(a.dtype.name, _fixed(a.shape)) for name, a in graph.constants.items()}
    read_as_shapes = shape_inputs(graph, plugins)
    for name, item in graph.inputs.items():
        if name in read_as_shapes:
            shape = (read_as_shapes[name],) * len(item.shape)
            tensors[name] = Facts(item.dtype, _fixed(shape), profile[name])
        else:
            tensors[name] = Facts(item.dtype, profile[name])
    sites = []
    for layer in graph.layers:
        plugin = plugins[layer.plugin]
        _check_wiring(graph, layer, plugin)
        if constant_count(plugin):
            # A plugin is prepared for one set of constant inputs at a time.
            plugin = plugin.clone()
        values, depends = {}, False
        for position, length in enumerate(shape_lengths(layer, plugin)):
            if (source := layer.inputs[position]) is not None:
                depends |= tensors[source].is_dependent
                if length:
                    values[position] = _shape_values(graph, layer, source, tensors[source], length)
                    depends |= source not in graph.inputs and source not in graph.constants
        inputs = [None if source is None else tensors[source] for source in layer.inputs]
        sites.append(Site(layer, plugin, inputs, values))
        tensors.update(zip(layer.outputs, sites[-1].outputs(depends), strict=True))
    return Analysis(graph, tensors, sites)


def _check_wiring(graph: Graph, layer: Layer, plugin: Plugin) -> None:
    creator = plugin.creator
    if len(layer.outputs) != len(creator.outputs):
        raise ArgumentError(
            f"layer {layer.name!r} has {len(layer.outputs)} outputs, but {creator.name} has "
            f"{len(creator.outputs)}. Build the engine again with this version of the plugin"
        )
    if (count := constant_count(plugin)) and len(layer.inputs) > len(creator.inputs):
        for name in layer.inputs[-count:]:
            if name not in graph.constants:
                raise ArgumentError(
                    f"layer {layer.name!r} prepares {name!r} in advance, so it must be a constant"
                )
