"""Writes a library for ONNX Runtime's `register_custom_ops_library`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ferrule.compiler.nvrtc import nvrtc
from ferrule.errors import ToolchainError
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
    notes = []
    if devices is None:
        devices = ["cpu", "cuda"]
        if cuda is None and not any(arch.startswith(("sm_", "compute_")) for arch in archs):
            try:
                nvrtc()
            except ToolchainError:
                devices = ["cpu"]
                notes.append("the library has no CUDA code, since NVRTC is not installed")
    platform = choose_platform(devices, archs, machine, cuda)
    written = export_library(plugins, path, ADAPTER, platform, progress=progress)
    return replace(written, notes=(*written.notes, *notes))
