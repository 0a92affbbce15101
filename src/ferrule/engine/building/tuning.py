"""Choosing each layer's tactic by timing it, and remembering the choice."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ferrule.compiler import cache
from ferrule.engine.building.schedule import Constants, Schedule
from ferrule.engine.context import Context
from ferrule.engine.networks.graph import Graph, Input, Layer
from ferrule.engine.networks.profiles import Profile, Range
from ferrule.engine.networks.shapes import Analysis, Site, analyse, shape_lengths
from ferrule.errors import ExecutionError, FileError
from ferrule.files import PathLike, as_path, open_input, write_atomically
from ferrule.ir.types import SCALARS
from ferrule.onnx_files.plugin_nodes import constant_count
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import devices
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array, Shape

# Told the layers that are done, their total, and the name of the next.
Progress: TypeAlias = Callable[[int, int, str], None]

_FORMAT = "ferrule-timing-cache-1"
_MOST_ENTRIES = 20_000
_SECONDS_PER_TACTIC = 0.02
# The default suits every shape in the profile, so another must win by more than noise.
_WINNING_RATIO = 0.95
_LONGEST_LIST = 64


def device_model(device: Device) -> str:
    """What must be the same for one device's timings to hold on another."""
    facts = devices.describe(device)
    return f"{device.kind}: {facts.name}, {facts.target.arch}, {facts.multiprocessors} units"


def random_tensor(dtype: str, shape: Shape) -> Array:
    """Stands in for real data. Integers are 0, because they may be indices."""
    if not SCALARS[dtype].is_float:
        return np.zeros(shape, NUMPY_TYPES[dtype])
    sample = np.random.default_rng(0).standard_normal(min(math.prod(shape), 65521))
    return np.resize(sample.astype(NUMPY_TYPES[dtype]), shape)


class TimingCache:
    """The winning tactics, in a JSON file that builds on any device may share."""

    def __init__(self, path: PathLike | None) -> None:
        self._is_chosen = path is not None
        self._path = cache.directory() / "timings.json" if path is None else as_path(path)
        self.winners = self._read()
        self._saved = dict(self.winners)

    def _read(self) -> dict[str, int]:
        with contextlib.suppress(FileError, OSError, ValueError, RecursionError):
            if not self._path.exists() or not self._path.stat().st_size:
                return {}
            with open_input(self._path) as file:
                match json.load(file):
                    case {"format": str(name), "tactics": dict(winners)} if name == _FORMAT:
                        return {key: value for key, value in winners.items() if type(value) is int}
        if self._is_chosen:
            raise FileError(f"{self._path} is not a timing cache. Remove it, or name another file")
        return {}

    def save(self) -> None:
        if self.winners == self._saved:
            return
        # Another build may have added entries meanwhile. Losing one only costs timing it again.
        merged = list((self._read() | self.winners).items())[-_MOST_ENTRIES:]
        try:
            if not self._is_chosen:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(self._path) as file:
                file.write(
                    json.dumps({"format": _FORMAT, "tactics": dict(merged)}, indent=0).encode()
                )
        except (FileError, OSError):
            if self._is_chosen:
                raise


def _key(site: Site, device: Device, tactics: list[int]) -> str:
    creator = site.plugin.creator
    fields = {
        name: value.tolist() if value.size <= _LONGEST_LIST else (value.dtype.name, value.size)
        for name, value in site.plugin.fields.items()
        if isinstance(value, np.ndarray)
    }
    parts = (
        (creator.namespace, creator.name, creator.version),
        creator.fingerprint,
        site.plugin.fields | fields,
        [facts and (facts.dtype, facts.shapes.opt) for facts in site.inputs],
        {position: values.opt for position, values in site.values.items()},
        device_model(device),
        tactics,
    )
    return cache.digest(map(repr, parts))


def _alone(site: Site, whole: Graph) -> Analysis:
    """A network of one layer, fixed at the shapes that it is tuned for."""
    graph, profile = Graph(), Profile()
    names = [f"input {at}" if facts else None for at, facts in enumerate(site.inputs)]
    for position, (source, facts) in enumerate(zip(site.layer.inputs, site.inputs, strict=True)):
        if source is None or facts is None:
            continue
        name, shape = f"input {position}", facts.shapes.opt
        if position in site.values:
            graph.add_constant(
                name, np.array(site.values[position].opt, facts.dtype).reshape(shape)
            )
        elif source in whole.constants:
            graph.add_constant(name, whole.constants[source])
        else:
            graph.add_input(Input(name, facts.dtype, shape))
            profile[name] = Range(shape, shape, shape)
    outputs = tuple(f"output {position}" for position in range(len(site.layer.outputs)))
    graph.add_layer(Layer(site.layer.name, 0, tuple(names), outputs))
    # A plugin of its own, so that what the losing tactics prepare is freed with it.
    return analyse(graph, [site.plugin.creator.create(site.plugin.fields, borrow=True)], profile)


def _time(
    analysis: Analysis, inputs: Mapping[str, Array], device: Device, tactics: list[int]
) -> dict[int, float]:
    """The seconds that each tactic of a network's only layer takes, or infinity if it fails."""
    constants, seconds = Constants(analysis.graph.constants, device), {}
    for tactic in tactics:
        context = Context(Schedule(analysis, [tactic], constants), cuda_graphs=False)
        seconds[tactic] = math.inf
        # A kernel may assert something of its data that random values do not meet.
        with contextlib.suppress(ExecutionError):
            (first,) = context.time_layers(inputs, samples=1)
            samples = min(max(int(_SECONDS_PER_TACTIC / max(first, 1e-6)), 3), 25)
            (seconds[tactic],) = context.time_layers(inputs, samples=samples)
    return seconds


def winner(seconds: Mapping[int, float]) -> int:
    """Among tactics whose first is the default."""
    default, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < _WINNING_RATIO * seconds[default] < math.inf else default


def _fastest(site: Site, whole: Graph, device: Device, tactics: list[int]) -> int:
    analysis = _alone(site, whole)
    inputs = {
        name: random_tensor(item.dtype, analysis.tensors[name].shapes.opt)
        for name, item in analysis.graph.inputs.items()
    }
    return winner(_time(analysis, inputs, device, tactics))


class CallTimer:
    """Times the tactics of calls that a model makes. Calls that are alike are timed once."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[int, float]] = {}

    def seconds(
        self, plugin: Plugin, inputs: Sequence[Array | None], device: Device
    ) -> dict[int, float]:
        """For each tactic, the default first. It is empty if there is no other to choose."""
        graph, profile, given = Graph(), Profile(), {}
        names = tuple(None if x is None else f"input {at}" for at, x in enumerate(inputs))
        outputs = tuple(f"output {at}" for at in range(len(plugin.creator.outputs)))
        layer = Layer(plugin.creator.name, 0, names, outputs)
        lengths, declared = shape_lengths(layer, plugin), len(inputs) - constant_count(plugin)
        for position, (name, array) in enumerate(zip(names, inputs, strict=True)):
            if name is None or array is None:
                continue
            if lengths[position] or position >= declared:
                graph.add_constant(name, array)
            else:
                graph.add_input(Input(name, array.dtype.name, array.shape))
                profile[name], given[name] = Range(*[array.shape] * 3), array
        graph.add_layer(layer)
        # A plugin of its own, so that what the losing tactics prepare is freed with it.
        analysis = analyse(graph, [plugin.creator.create(plugin.fields, borrow=True)], profile)
        if len(tactics := analysis.sites[0].tactics(device)) == 1:
            return {}
        if (key := _key(analysis.sites[0], device, tactics)) not in self._seconds:
            self._seconds[key] = _time(analysis, given, device, tactics)
        return self._seconds[key]


def choose_tactics(
    analyses: list[Analysis],
    device: Device,
    *,
    known: Sequence[Mapping[int, int]],
    time_tactics: bool,
    timing_cache: PathLike | None,
    progress: Progress | None,
) -> list[list[int]]:
    """For each profile, each layer's tactic. Those that are `known` stay, if they still apply."""
    timings = TimingCache(timing_cache) if time_tactics else None
    total, chosen = sum(len(analysis.sites) for analysis in analyses), list[list[int]]()
    for number, analysis in enumerate(analyses):
        chosen.append([])
        for step, site in enumerate(analysis.sites):
            if progress:
                progress(number * len(analysis.sites) + step, total, site.layer.name)
            tactics = site.tactics(device)
            if known[number].get(step) in tactics:
                tactic = known[number][step]
            elif timings is None or len(tactics) == 1:
                tactic = tactics[0]
            else:
                key = _key(site, device, tactics)
                if timings.winners.get(key) not in tactics:
                    timings.winners[key] = _fastest(site, analysis.graph, device, tactics)
                tactic = timings.winners[key]
            chosen[-1].append(tactic)
    if timings:
        timings.save()
    if progress:
        progress(total, total, "")
    return chosen
