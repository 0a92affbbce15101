"""From a network's shapes to what the native loop needs: where to wait, and where tensors lie."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ferrule.engine import bindings
from ferrule.engine.bindings import ABSENT
from ferrule.engine.building.arena import Lifetime, plan_arena
from ferrule.engine.building.in_place import InPlace, Update
from ferrule.engine.networks.shapes import Analysis
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.calling.access import native_library, native_plugin
from ferrule.runtime import abi, host_arrays
from ferrule.runtime.devices import Device, PerContext
from ferrule.runtime.host_arrays import Array, format_range
from ferrule.runtime.tensor import Tensor

_COPY_BELOW_BYTES = 1 << 20
_NAME_CHARACTERS_IN_MESSAGES = 120
_versions = itertools.count(1 << 62)


class Constants:
    """A network's constants on its device, each put there once for each CUDA context."""

    def __init__(self, named: Mapping[str, Array], device: Device) -> None:
        self.device = device
        # Tells plugins that these are not the constants which once lay at the same addresses.
        self.version = next(_versions)
        self._named = named
        self._placed = PerContext[dict[str, tuple[object, int]]](device)

    def address(self, name: str) -> int:
        placed = self._placed.get(dict)
        if name not in placed:
            array = self._named[name]
            if self.device.kind == "cuda":
                tensor = Tensor.from_numpy(array, self.device)
                placed.setdefault(name, (tensor, tensor.address))
            else:
                aligned = (
                    host_arrays.frozen_copy(array)
                    if array.ctypes.data % host_arrays.ALIGNMENT
                    else array
                )
                placed.setdefault(name, (aligned, aligned.ctypes.data))
        return placed[name][1]


def _for_message(name: str) -> bytes:
    return repr(name[:_NAME_CHARACTERS_IN_MESSAGES])[1:-1].encode()


def _array(kind: Any, items: Iterator[Any]) -> Any:
    listed = list(items)
    return (kind * len(listed))(*listed)


class Schedule:
    """One profile of an engine, ready to run. It keeps alive all that its structures point to."""

    def __init__(self, analysis: Analysis, tactics: Sequence[int], constants: Constants) -> None:
        self.analysis, self.tactics, self.device = analysis, list(tactics), constants.device
        self._constants = constants
        self.workspaces = [
            site.workspace_bytes(self.device, tactic)
            for site, tactic in zip(analysis.sites, tactics, strict=True)
        ]
        self._slots = {name: index for index, name in enumerate(analysis.tensors)}
        self._producers = {
            name: step for step, layer in enumerate(analysis.graph.layers) for name in layer.outputs
        }
        self._sizes = self._sizes_to_read()
        self.waits = self._find_waits()
        self.in_place = InPlace(analysis)
        self._direct = self._direct_outputs()
        self._offsets, self._workspace_offsets, self.arena_bytes = self._place()
        self._described = PerContext[bindings.Schedule](self.device)
        self.native()  # Constants that do not fit on the device fail the build, and not a run.

    def native(self) -> bindings.Schedule:
        """What the native loop reads, with the constants of the current CUDA context."""
        return self._described.get(self._describe)

    def _sizes_to_read(self) -> set[str]:
        tensors, found = self.analysis.tensors, set[str]()
        for site in self.analysis.sites:
            layer = site.layer
            if any(tensors[name].awaits_sizes for name in layer.outputs):
                found.update(name for name in layer.outputs if tensors[name].values)
            found.update(
                name for at in site.values if (name := layer.inputs[at]) in self._producers
            )
        return found

    def _find_waits(self) -> list[int]:
        """The steps before which the host reads sizes. The one after the last layer is the end."""
        tensors, graph = self.analysis.tensors, self.analysis.graph
        waits, unread = [], set[str]()
        for step, site in enumerate(self.analysis.sites):
            if any(
                name in unread and (position in site.values or tensors[name].awaits_sizes)
                for position, name in enumerate(site.layer.inputs)
            ):
                waits.append(step)
                unread.clear()
            unread.update(site.layer.outputs)
        if any(name in unread and tensors[name].awaits_sizes for name in graph.outputs.values()):
            waits.append(len(graph.layers))
        return waits

    def updated_input(self, tensor: str) -> Update | None:
        """The input of the network whose new state this tensor is."""
        update = self.in_place.updates.get(tensor)
        return update if update and update.origin in self.analysis.graph.inputs else None

    def _is_early(self, tensor: str) -> bool:
        """Whether its shape is known before any layer runs."""
        first_wait = self.waits[0] if self.waits else len(self.analysis.sites)
        is_inferred = self._producers.get(tensor, -1) < first_wait
        return is_inferred and not self.analysis.tensors[tensor].awaits_sizes

    def _direct_outputs(self) -> dict[str, str]:
        """For each tensor that a layer can write straight into a result, that result's name."""
        return {
            tensor: name
            for name, tensor in self.analysis.graph.outputs.items()
            if tensor in self._producers and self._is_early(tensor)
            # The result's buffer may be the input, which other layers have yet to read.
            if (update := self.updated_input(tensor)) is None or update.is_shared
        }

    def _place(self) -> tuple[dict[str, int], list[int], int]:
        graph, tensors = self.analysis.graph, self.analysis.tensors
        last_use = dict.fromkeys(graph.inputs, 0) | self._producers
        for step, layer in enumerate(graph.layers):
            last_use.update((name, step) for name in layer.inputs if name in last_use)
        for name in self._sizes:
            later = bisect.bisect_right(self.waits, self._producers[name])
            if later < len(self.waits):
                last_use[name] = max(last_use[name], self.waits[later] - 1)
        last_use.update(
            (name, len(graph.layers)) for name in graph.outputs.values() if name in last_use
        )
        states: dict[str, list[str]] = {}  # Tensors that take one place in turn.
        for name in last_use:
            # The CPU always works in the caller's tensors. A GPU may go through the arena.
            if name in self._producers or (self.device.kind == "cuda" and not tensors[name].values):
                states.setdefault(self.in_place.first(name), []).append(name)
        placed = [
            names
            for names in states.values()
            if self.device.kind == "cuda" or names[-1] not in self._direct
        ]
        buffers = [
            Lifetime(
                max(tensors[name].capacity for name in names),
                self._producers.get(names[0], 0),
                last_use[names[-1]],
            )
            for names in placed
        ]
        buffers += [Lifetime(size, step, step) for step, size in enumerate(self.workspaces)]
        offsets, size = plan_arena(buffers)
        homes = {name: at for names, at in zip(placed, offsets, strict=False) for name in names}
        return homes, offsets[len(placed) :], size

    def _describe(self) -> bindings.Schedule:
        graph = self.analysis.graph
        return bindings.Schedule(
            self.device.native,
            self.arena_bytes,
            _COPY_BELOW_BYTES,
            len(graph.layers) in self.waits,
            *map(len, (self._slots, graph.layers, graph.inputs, graph.outputs)),
            _array(bindings.Slot, self._describe_slots()),
            _array(bindings.Layer, self._describe_layers()),
            _array(bindings.Input, self._describe_inputs()),
            _array(bindings.Output, self._describe_outputs()),
        )

    def _describe_slots(self) -> Iterator[bindings.Slot]:
        constants = self.analysis.graph.constants
        for name, facts in self.analysis.tensors.items():
            initial = abi.tensor(TYPE_CODES[facts.dtype], facts.shapes.opt)
            host_values = None
            if name in constants:
                initial.version = self._constants.version
                initial.data, host_values = (
                    self._constants.address(name),
                    constants[name].ctypes.data,
                )
            offset = self._offsets.get(name, ABSENT)
            old = self.in_place.overwritten.get(name, "")
            previous = self._slots[old] if old in self._producers else ABSENT
            yield bindings.Slot(
                initial, host_values, offset, facts.capacity, name in self._sizes, previous
            )

    def _describe_layers(self) -> Iterator[bindings.Layer]:
        waits = set(self.waits)
        for step, site in enumerate(self.analysis.sites):
            layer = site.layer
            overwritten = map(self.in_place.overwritten.get, layer.outputs)
            yield bindings.Layer(
                b"'%s'" % _for_message(layer.name),
                native_library(site.plugin.creator).address,
                native_plugin(site.plugin),
                self._workspace_offsets[step],
                self.workspaces[step],
                self.tactics[step],
                step in waits,
                sum(1 << position for position in site.values),
                len(layer.inputs),
                len(layer.outputs),
                tuple(ABSENT if name is None else self._slots[name] for name in layer.inputs),
                tuple(self._slots[name] for name in layer.outputs),
                tuple(layer.inputs.index(name) if name else ABSENT for name in overwritten),
            )

    def _describe_inputs(self) -> Iterator[bindings.Input]:
        first_bearers: dict[str, tuple[int, int]] = {}
        for index, item in enumerate(self.analysis.graph.inputs.values()):
            facts = self.analysis.tensors[item.name]
            low, _, high = facts.values or facts.shapes
            described = bindings.Input(
                _for_message(item.name),
                format_range(low, high).encode(),
                self._slots[item.name],
                len(low) if facts.values else 0,
                low,
                high,
            )
            for axis, dimension in enumerate(item.shape):
                if isinstance(dimension, str):
                    described.dimensions[axis] = _for_message(dimension)
                    first = first_bearers.setdefault(dimension, (index, axis))
                    described.first_input[axis], described.first_axis[axis] = first
            yield described

    def _describe_outputs(self) -> Iterator[bindings.Output]:
        inputs = {name: index for index, name in enumerate(self.analysis.graph.inputs)}
        for name, tensor in self.analysis.graph.outputs.items():
            update = self.updated_input(tensor)
            yield bindings.Output(
                _for_message(name),
                self._slots[tensor],
                self._is_early(tensor),
                self._direct.get(tensor) == name,
                self.analysis.tensors[tensor].is_dependent,
                inputs[update.origin] if update else ABSENT,
                bool(update and update.is_shared),
            )
