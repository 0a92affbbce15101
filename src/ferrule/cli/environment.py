"""What is installed on this machine, for `doctor` and for verification records."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import ferrule
from ferrule.compiler import nvrtc, toolchain
from ferrule.runtime import devices
from ferrule.runtime.devices import Device

TOOLS: dict[str, Callable[[], str]] = {
    "c++": lambda: toolchain.host_compiler().version(),
    "nvrtc": lambda: ".".join(map(str, nvrtc.nvrtc().version())),
}
HOSTS = {
    "torch": ("torch",),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
}


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def versions() -> dict[str, str | None]:
    """None stands for what is not installed."""
    found: dict[str, str | None] = {
        "ferrule": ferrule.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: installed_version(name) for name in ("numpy", "onnx")},
        **{name: installed_version(*names) for name, names in HOSTS.items()},
    }
    for name, version in TOOLS.items():
        try:
            found[name] = version()
        except ferrule.FerruleError:
            found[name] = None
    return found


def device_title(device: Device) -> str:
    return f"{device} ({devices.describe(device).name})"


def describe_device(device: Device) -> dict[str, Any]:
    facts = devices.describe(device)
    free, total = devices.memory(device)
    return {
        "device": str(device),
        "name": facts.name,
        "backend": device.kind,
        "arch": facts.target.arch,
        "threads" if device.kind == "cpu" else "multiprocessors": facts.multiprocessors,
        "driver": facts.driver_version or None,
        "free_bytes": free,
        "total_bytes": total,
    }
