"""Write a GPU kernel in Python, test it without a GPU, and ship it as a native plugin."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ferrule.errors import (
    ArgumentError,
    DeviceError,
    ExecutionError,
    FerruleError,
    FileError,
    KernelError,
    PluginError,
    ToolchainError,
)

__version__ = "0.1.0"

# Everything else is imported on first use, which keeps `import ferrule` and `--help` quick.
_HOMES = {
    "Executable": "runtime.executable",
    "Tensor": "runtime.tensor",
    "compile": "runtime.executable",
    "synchronize": "runtime.devices",
}
_MODULES = ("lang", "ops", "tvm")

__all__ = [
    "ArgumentError",
    "DeviceError",
    "ExecutionError",
    "FerruleError",
    "FileError",
    "KernelError",
    "PluginError",
    "ToolchainError",
    *_HOMES,
    *_MODULES,
]

if TYPE_CHECKING:
    from ferrule.runtime.devices import synchronize as synchronize
    from ferrule.runtime.executable import Executable as Executable
    from ferrule.runtime.executable import compile as compile
    from ferrule.runtime.tensor import Tensor as Tensor
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"ferrule.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
