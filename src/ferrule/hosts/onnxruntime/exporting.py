"""Writes a library for ONNX Runtime's `register_custom_ops_library`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from ferrule.files import PathLike
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.exporting.export import Adapter, Export, Progress, Use, export_library
from ferrule.plugins.exporting.platforms import choose_platform

# A session option, which the adapter reads.
EXTRA_DOMAINS = "ferrule.extra_domains"
ADAPTER = Adapter(
    "ONNX Runtime",
    sources=(Path(__file__).with_name("adapter") / "adapter.cpp",),
    entries=("RegisterCustomOps",),
)


def export(
    plugins: Collection[Creator | Plugin | Use],
    path: PathLike,
    *,
    devices: Sequence[str] | None = None,
    archs: Sequence[str] = (),
    machine: str | None = None,
    cuda: int | None = None,
    progress: Progress | None = None,
) -> Export:
    """A class is exported with all its variants, and a plugin with those that its fields select.

    The options are those of `ferrule export`. By default the library has CPU code, and CUDA code
    too where NVRTC is installed.
    """
    platform = choose_platform(devices, archs, machine, cuda)
    return export_library(plugins, path, ADAPTER, platform, progress=progress)
