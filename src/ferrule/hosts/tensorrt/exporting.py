"""Writes a library of IPluginV3 plugins, which TensorRT 10 and 11 both load."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ferrule.errors import PluginError
from ferrule.files import PathLike
from ferrule.onnx_files.plugin_nodes import INPUT_TYPES, name_clash
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.exporting.export import (
    Adapter,
    Export,
    Progress,
    Use,
    export_library,
    group_uses,
)
from ferrule.plugins.exporting.platforms import choose_platform

ADAPTER = Adapter(
    "TensorRT",
    sources=(Path(__file__).with_name("adapter") / "adapter.cpp",),
    entries=("getCreators", "setLoggerFinder"),
    casts={
        **dict.fromkeys(("bool", "int16", "uint16"), "int32"),
        "uint8": "float32",  # TensorRT casts it only to and from float32 and float16.
        **dict.fromkeys(("uint32", "uint64"), "int64"),
        "float64": "float32",
        "float8_e5m2": "float16",
    },
)
_SELF_REGISTERING = replace(ADAPTER, flags=("-DFERRULE_SELF_REGISTER",), stays_loaded=True)
_LONGEST_NAME = 1023


def export(
    plugins: Collection[Creator | Plugin | Use],
    path: PathLike,
    *,
    devices: Sequence[str] = ("cuda",),
    archs: Sequence[str] = (),
    machine: str | None = None,
    cuda: int | None = None,
    self_register: bool = False,
    progress: Progress | None = None,
) -> Export:
    """A class is exported with all its variants, and a plugin with those that its fields select.

    The options are those of `ferrule export`. CPU code runs only under Ferrule's own host.
    """
    clashes: list[str] = []
    for definition in group_uses(plugins):
        for text in (definition.name, definition.version, definition.namespace):
            if len(text.encode()) > _LONGEST_NAME:
                raise PluginError(
                    f"TensorRT allows {_LONGEST_NAME} bytes in a name, but {text!r:.40}... has more"
                )
        for field in definition.interface.fields:
            if field.name == INPUT_TYPES or field.name.startswith("ferrule_"):
                raise PluginError(
                    f"{definition.name}: the field name {field.name!r} is reserved in TensorRT. "
                    "Rename it"
                )
        clashes += filter(None, [name_clash(definition.name)])
    adapter = _SELF_REGISTERING if self_register else ADAPTER
    platform = choose_platform(devices, archs, machine, cuda)
    written = export_library(plugins, path, adapter, platform, progress=progress)
    return replace(written, notes=(*written.notes, *clashes))
