"""What hosts, the engine and the tools may use of a creator or a plugin, beyond its public API.

These are functions, not members, because whatever `Creator` and `Plugin` show is kept for ever.
Outside this package, nothing else reaches into either.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling import registry
from ferrule.plugins.calling.library import Creator, Library
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.calling.watched import always_repeats, is_intercepted, traceable
from ferrule.plugins.compiling.definition import Definition
from ferrule.runtime.arrays import empty_like_library
from ferrule.runtime.bridge import library_of
from ferrule.runtime.tensor import dtype_name

__all__ = [
    "add_clone",
    "always_repeats",
    "built_in_creator",
    "class_of",
    "definition_of",
    "direct",
    "dtype_name",
    "host_call",
    "in_place_outputs",
    "inputs_for",
    "is_intercepted",
    "library_of",
    "native_creator",
    "native_library",
    "native_plugin",
    "traceable",
]

_MOST_CLONES = 32


def built_in_creator(name: str) -> Creator:
    """A built-in plugin's, which a loaded library may provide. Every call of `ops` asks for it."""
    return registry.exact(name, "1", "ferrule") or registry.find(name, "1", "ferrule")


def definition_of(creator: Creator) -> Definition | None:
    """What compiles a plugin class. A creator from a library has none."""
    return creator._definition


def class_of(creator: Creator) -> type | None:
    """The class as its author wrote it. A creator from a library has none."""
    return creator._definition.interface.cls if creator._definition else None


def instance_of(plugin: Plugin) -> Any:
    """An object of that class with the plugin's fields, on which its methods are plain Python."""
    return plugin._instance(plugin.fields)


def in_place_outputs(creator: Creator) -> dict[int, int]:
    """The position of each output that is an in-place input, with the position of that input."""
    return {j: info.same_as for j, info in enumerate(creator.outputs) if info.same_as is not None}


def inputs_for(creator: Creator, count: int) -> tuple[InputInfo, ...]:
    """The declared inputs, with a variadic one repeated to make `count`, and at least once."""
    inputs = creator.inputs
    if not inputs or not (last := inputs[-1]).variadic:
        return inputs
    parts = range(max(count - len(inputs), 0) + 1)
    return *inputs[:-1], *(replace(last, name=f"{last.name}[{part}]") for part in parts)


def native_library(creator: Creator) -> Library:
    """The library whose entries serve the creator and its plugins."""
    return creator._library


def native_creator(creator: Creator) -> int:
    """The address of the `FerruleCreator`."""
    return creator._address


def native_plugin(plugin: Plugin) -> int:
    """The address of the `FerrulePlugin`, which is valid for as long as `plugin` lives."""
    return plugin._handle


def host_call(plugin: Plugin) -> Callable[..., Any]:
    """`call_plugin` of native/direct_call.cpp, for a call that PyTorch has dispatched."""
    return plugin._host_call


def direct(plugin: Plugin, *is_used: bool) -> Callable[..., Any]:
    """Calls a plugin that has no shape inputs or constant inputs, with no Python in between.

    An output that is marked as not used comes back as None, which saves making its tensor.
    """
    unused = sum(1 << position for position, flag in enumerate(is_used) if not flag)
    call = partial(plugin._caller(wanted=~unused), 0, (), 0, empty_like_library)
    # The plugin must outlive the native function. `torch.compile` reads both.
    vars(call).update(plugin=plugin, is_used=is_used)
    return call


def add_clone(
    known: dict[Hashable, Plugin],
    key: Hashable,
    creator: Creator,
    settings: Mapping[str, object],
    arrays: Callable[[], Mapping[str, object]],
) -> Plugin:
    """Adds to a cache of plugins that differ only in `settings`, and so share what is prepared.

    The first of each creator borrows the fields that `arrays` gives. A full cache drops its newest
    plugin, unless a CUDA graph has captured it. As numbers, -0.0 and 0.0 would be one key, so a key
    holds their `repr`.
    """
    entries = list(known.items())  # Another thread may add one.
    if relatives := [plugin for _, plugin in entries if plugin.creator is creator]:
        plugin = relatives[-1].clone(**settings)
    else:
        plugin = creator.create({**arrays(), **settings}, borrow=True)
    if len(entries) >= _MOST_CLONES and not entries[-1][1]._is_in_graph:
        known.pop(entries[-1][0], None)
    known[key] = plugin
    return plugin
