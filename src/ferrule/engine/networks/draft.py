"""A network that is being put together, by hand or from a model."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from ferrule.engine.networks.graph import Graph, Layer
from ferrule.errors import ArgumentError
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime.host_arrays import Dimension


def unused_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


class Draft:
    """A graph, and the plugins that its layers refer to."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.plugins: list[Plugin] = []
        # What a model file says of its outputs, which the builder checks: a type and a shape.
        self.promised: dict[str, tuple[str | None, tuple[Dimension, ...] | None]] = {}
        self.pins: dict[int, int] = {}  # The tactics that a model file gives, by layer.
        self._plugin_places: dict[int, int] = {}

    def add_layer(
        self, name: str, plugin: Plugin, inputs: Sequence[str | None], outputs: Sequence[str]
    ) -> tuple[str, ...]:
        """Outputs that are left off, or whose name is empty, are named after the layer."""
        declared = [output.name for output in plugin.creator.outputs]
        if len(outputs) > len(declared):
            raise ArgumentError(
                f"layer {name!r} lists {len(outputs)} outputs, but its plugin has {len(declared)}"
            )
        names = tuple(
            given or unused_name(f"{name}.{own}", self.graph.tensors)
            for given, own in itertools.zip_longest(outputs, declared)
        )
        place = self._plugin_places.get(id(plugin), len(self.plugins))
        self.graph.add_layer(Layer(name, place, tuple(inputs), names))
        if place == len(self.plugins):
            self._plugin_places[id(plugin)] = place
            self.plugins.append(plugin)
        return names
