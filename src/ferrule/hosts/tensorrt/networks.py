"""Adds a plugin to a network that is being built with TensorRT's Python package."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import forks
from ferrule.errors import ArgumentError, PluginError, ToolchainError
from ferrule.hosts.tensorrt.exporting import ADAPTER, export
from ferrule.onnx_files.plugin_nodes import (
    INPUT_TYPES,
    creator_of,
    pinned_types,
    shape_positions,
    wired,
)
from ferrule.plugins.authoring.fields import FieldInfo, FieldValue
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import devices

_lock = forks.Lock()
# The fingerprint of each class that this module has exported and loaded.
_loaded: dict[tuple[str, str, str], str] = {}


def add_plugin(
    network: Any,
    plugin: Plugin,
    inputs: Sequence[Any],
    *,
    name: str | None = None,
    input_types: Sequence[object] = (),
    archs: Sequence[str] = (),
) -> Any:
    """Export the plugin's class, load it into TensorRT's registry, and return the new layer.

    A class that the registry has already is taken from there. `archs` defaults to those of this
    machine's GPUs. The other arguments are as for `make_node`. From TensorRT 10.3, a plugin with an
    in-place input needs `PreviewFeature.ALIASED_PLUGIN_IO_10_03` in the builder's config.
    """
    trt = _tensorrt()
    creator = creator_of(plugin)
    given = wired(plugin, inputs)
    _check_in_place(creator, given)
    infos = {field.name: field for field in creator.fields}
    values = {**plugin.fields, INPUT_TYPES: pinned_types(plugin, given, input_types)}
    # Plain bytes in the declared type, since the bindings cannot take every type as an array.
    memory = {key: _as_bytes(value, infos.get(key)) for key, value in values.items()}
    fields = trt.PluginFieldCollection(
        [trt.PluginField(key, data, trt.PluginFieldType.UNKNOWN) for key, data in memory.items()]
    )
    with _lock:
        registered = _registered(trt.get_plugin_registry(), creator, archs)
    made = registered.create_plugin(name or creator.name, fields, trt.TensorRTPhase.BUILD)
    if made is None:
        raise PluginError(f"TensorRT could not create {creator.name}. Its logger has the reason")
    shapes = shape_positions(plugin, given)
    tensors = [each for i, each in enumerate(given) if each is not None and i not in shapes]
    layer = network.add_plugin_v3(tensors, [given[i] for i in shapes], made)
    if layer is None:
        raise PluginError(
            f"TensorRT could not add {creator.name} to the network. Its logger has the reason"
        )
    if name:
        layer.name = name
    return layer


def _check_in_place(creator: Creator, given: Sequence[object]) -> None:
    for info, tensor in zip(creator.inputs, given, strict=False):
        if info.inplace and sum(each is tensor for each in given) > 1:
            raise ArgumentError(
                f"{creator.name} changes `{info.name}` in place, so that tensor cannot also be "
                "another of its inputs"
            )


def _tensorrt() -> Any:
    try:
        return importlib.import_module("tensorrt")
    except ImportError as error:
        raise ToolchainError(
            f"this needs TensorRT's Python package (`pip install tensorrt`): {error}"
        ) from error


def _as_bytes(value: FieldValue, field: FieldInfo | None) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray):
        return value.view(np.uint8)
    return np.frombuffer(field.to_bytes(value) if field else str(value).encode(), np.uint8)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ferrule-tensorrt-")


def _registered(registry: Any, creator: Creator, archs: Sequence[str]) -> Any:
    key = creator.name, creator.version, creator.namespace
    library = native_library(creator)
    if definition_of(creator) is None and library.build_info.get("host") != ADAPTER.host:
        raise PluginError(
            f"{creator.name} comes from {library.origin}, which Ferrule did not export for TensorRT"
        )
    if _loaded.get(key, creator.fingerprint) != creator.fingerprint:
        raise PluginError(
            f"TensorRT has loaded an earlier {creator.name}, which may still be in use. Start a "
            "new process, or give the class another version"
        )
    # Asking for a creator that is not there would log an error.
    if any((c.name, c.plugin_version, c.plugin_namespace) == key for c in registry.all_creators):
        return registry.get_creator(*key)
    path = Path(library.origin)
    if definition_of(creator):
        if not archs:
            devices.resolve("cuda")
            gpus = (devices.Device("cuda", index) for index in range(devices.cuda_device_count()))
            archs = [devices.target_of(gpu).arch for gpu in gpus]
        path = Path(tempfile.mkdtemp(dir=_folder().name), "libplugin.so")
        export([creator], path, archs=archs)
    if not registry.load_library(str(path.absolute())):
        raise PluginError(
            f"TensorRT could not load the library of {creator.name}. Its logger has the reason"
        )
    _loaded[key] = creator.fingerprint
    return registry.get_creator(*key)
