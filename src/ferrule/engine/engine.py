"""Building an engine from a network, and keeping it as a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule import registry
from ferrule.engine.building.schedule import Constants, Schedule
from ferrule.engine.building.tuning import Progress, choose_tactics, device_model
from ferrule.engine.context import Context
from ferrule.engine.networks import profiles
from ferrule.engine.networks.graph import Graph, Input, Recipe
from ferrule.engine.networks.network import Network
from ferrule.engine.networks.profiles import Profile, ProfileRequest
from ferrule.engine.networks.shapes import Analysis, Facts, analyse, shape_inputs
from ferrule.engine.plans.plan import Plan, read_plan, write_plan
from ferrule.errors import ArgumentError, PluginError
from ferrule.files import PathLike
from ferrule.plugins.calling.access import in_place_outputs
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import devices, limits
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import format_shape


class Engine:
    """A network with its tactics chosen and its memory planned, on one device. It never changes.

    `ferrule.build` and `Engine.load` make one.
    """

    def __init__(
        self,
        plugins: Sequence[Plugin],
        analyses: Sequence[Analysis],
        tactics: Sequence[Sequence[int]],
        device: Device,
        is_tuned: bool,
    ) -> None:
        self._graph, self._plugins = analyses[0].graph, list(plugins)
        self._device, self._is_tuned = device, is_tuned
        constants = Constants(self._graph.constants, device)
        self._schedules = [
            Schedule(*pair, constants) for pair in zip(analyses, tactics, strict=True)
        ]

    @staticmethod
    def load(
        path: PathLike,
        *,
        device: object = "auto",
        time_tactics: bool = True,
        timing_cache: PathLike | None = None,
        progress: Progress | None = None,
    ) -> Engine:
        """The engine in a plan, whose plugins must be registered; see `ferrule.load`.

        Tactics are chosen again, as in `ferrule.build`, if they were timed on another device.
        """
        plan, found = read_plan(path), devices.resolve(device)
        plugins = _create_plugins(plan, path)
        analyses = _analyse(plan.graph, plugins, plan.profiles)
        was_tuned = plan.tuned_on == device_model(found)
        known = [dict(enumerate(ids)) if was_tuned else {} for ids in plan.tactics]
        if not plan.tuned_on:  # Nothing was timed, so whatever is not a default was pinned.
            for pins, ids, analysis in zip(known, plan.tactics, analyses, strict=True):
                for step, (tactic, site) in enumerate(zip(ids, analysis.sites, strict=True)):
                    if tactic not in (0, *site.tactics(found)[:1]):
                        pins[step] = tactic
        tactics = choose_tactics(
            analyses,
            found,
            known=known,
            time_tactics=time_tactics,
            timing_cache=timing_cache,
            progress=progress,
        )
        return Engine(plugins, analyses, tactics, found, was_tuned or time_tactics)

    def save(self, path: PathLike) -> None:
        """Writes a plan, which appears complete or not at all."""
        recipes = [
            Recipe(each.creator.name, each.creator.version, each.creator.namespace, each.fields)
            for each in self._plugins
        ]
        tactics = [schedule.tactics for schedule in self._schedules]
        tuned_on = device_model(self._device) if self._is_tuned else ""
        write_plan(Plan(self._graph, recipes, list(self.profiles), tactics, tuned_on), path)

    def context(
        self, profile: int = 0, *, cuda_graphs: bool = True, wait_for_faults: bool = True
    ) -> Context:
        """A new execution context for one of the profiles. All contexts share the weights.

        Without `wait_for_faults`, a run does not wait to learn whether a GPU kernel has failed,
        and the failure is logged.
        """
        schedule = self._schedule(profile)
        return Context(schedule, cuda_graphs=cuda_graphs, wait_for_faults=wait_for_faults)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(self._graph.inputs.values())

    @property
    def shape_inputs(self) -> dict[str, int]:
        """The inputs whose values layers read as extents, and how many values each has."""
        return shape_inputs(self._graph, self._plugins)

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each profile, every input's (min, opt, max)."""
        every = (schedule.analysis.tensors for schedule in self._schedules)
        return tuple(
            {name: tensors[name].values or tensors[name].shapes for name in self._graph.inputs}
            for tensors in every
        )

    def describe(self, profile: int = 0) -> dict[str, Any]:
        """The tensors, layers, tactics and memory under one profile, as data that JSON can hold."""
        schedule, graph = self._schedule(profile), self._graph
        tensors = schedule.analysis.tensors
        waits = set(schedule.waits)
        layers = [
            {
                "name": site.layer.name,
                "plugin": site.plugin.creator.name,
                "version": site.plugin.creator.version,
                "namespace": site.plugin.creator.namespace,
                "inputs": list(site.layer.inputs),
                "outputs": [_describe_tensor(name, tensors[name]) for name in site.layer.outputs],
                "tactic": schedule.tactics[step],
                "workspace_bytes": schedule.workspaces[step],
                "waits_for_sizes": step in waits,
                "copies": [
                    site.layer.inputs[position]
                    for output, position in in_place_outputs(site.plugin.creator).items()
                    if site.layer.outputs[output] not in schedule.in_place.overwritten
                ],
            }
            for step, site in enumerate(schedule.analysis.sites)
        ]
        weights = [value for plugin in self._plugins for value in plugin.fields.values()]
        weights += graph.constants.values()
        return {
            "device": str(self._device),
            "tactics_timed": self._is_tuned,
            "inputs": [_describe_tensor(name, tensors[name]) for name in graph.inputs],
            "outputs": [
                _describe_tensor(name, tensors[each]) | _describe_update(schedule, each)
                for name, each in graph.outputs.items()
            ],
            "layers": layers,
            "memory": {
                "weight_bytes": sum(getattr(value, "nbytes", 0) for value in weights),
                "context_bytes": schedule.arena_bytes,
            },
        }

    def _schedule(self, profile: int) -> Schedule:
        if type(profile) is not int or not 0 <= profile < len(self._schedules):
            raise ArgumentError(
                f"expected a profile from 0 to {len(self._schedules) - 1}, got {profile!r}"
            )
        return self._schedules[profile]


def build(
    network: Network,
    *profiles: ProfileRequest,
    device: object = "auto",
    time_tactics: bool = True,
    timing_cache: PathLike | None = None,
    progress: Progress | None = None,
) -> Engine:
    """An engine for `network`, on the GPU if there is one, unless `device` says otherwise.

    A profile gives (min, opt, max) for what is dynamic, by the name of a dimension or an input:
    `{"batch": (1, 8, 64)}`. Tactics are timed at opt, and the winners kept in `timing_cache`, by
    default a file in the compile cache. `progress(done, total, layer)` is called as it goes.
    A tactic that the model pins is kept wherever it applies.
    """
    if not isinstance(network, Network):
        raise ArgumentError(
            f"expected a Network, but got a {type(network).__name__}. Read a model with "
            "Network.from_onnx, and a plan with Engine.load"
        )
    found, plugins = devices.resolve(device), list(network._draft.plugins)
    analyses = _analyse(network._draft.graph.copy(), plugins, profiles or [{}])
    for analysis in analyses:
        _check_promises(network, analysis)
    tactics = choose_tactics(
        analyses,
        found,
        known=[network._draft.pins] * len(analyses),
        time_tactics=time_tactics,
        timing_cache=timing_cache,
        progress=progress,
    )
    engine = Engine(plugins, analyses, tactics, found, time_tactics)
    for profile in range(len(analyses)):
        engine.context(profile)  # Compiles and prepares every layer, so that failures show here.
    return engine


def _analyse(
    graph: Graph, plugins: Sequence[Plugin], requests: Sequence[ProfileRequest]
) -> list[Analysis]:
    if not graph.outputs:
        raise ArgumentError("the network has no outputs. Name one with add_output")
    limits.check("the number of profiles", len(requests), limits.PROFILES)
    as_shapes = shape_inputs(graph, plugins)
    return [
        analyse(graph, plugins, profiles.resolve(each, graph.inputs, as_shapes))
        for each in requests
    ]


def _check_promises(network: Network, analysis: Analysis) -> None:
    for name, (dtype, shape) in network._draft.promised.items():
        facts = analysis.tensors[analysis.graph.outputs[name]]
        low, _, high = facts.shapes
        shape_agrees = shape is None or (
            len(shape) == len(low)
            and all(
                not isinstance(d, int) or a <= d <= b
                for d, a, b in zip(shape, low, high, strict=True)
            )
        )
        if dtype not in (None, facts.dtype) or not shape_agrees:
            declared = f"{dtype or ''} {'' if shape is None else format_shape(shape)}".strip()
            raise ArgumentError(
                f"the model declares output {name!r} as {declared}, but its layers make it {facts}"
            )


def _create_plugins(plan: Plan, path: PathLike) -> list[Plugin]:
    users = {layer.plugin: layer.name for layer in reversed(plan.graph.layers)}
    plugins = []
    for place, recipe in enumerate(plan.recipes):
        try:
            creator = registry.find(recipe.name, recipe.version, recipe.namespace)
            plugins.append(creator.create(recipe.fields, borrow=True))
        except (ArgumentError, PluginError) as error:
            raise PluginError(f"{path}, layer {users.get(place)!r}: {error}") from None
    return plugins


def _describe_update(schedule: Schedule, tensor: str) -> dict[str, str]:
    update = schedule.updated_input(tensor)
    return {"updates": update.origin} if update else {}


def _describe_tensor(name: str, facts: Facts) -> dict[str, Any]:
    shapes = {point: list(shape) for point, shape in facts.shapes._asdict().items()}
    return {"name": name, "dtype": facts.dtype, **shapes, "depends_on_data": facts.is_dependent}
