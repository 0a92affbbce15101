"""Write a GPU kernel in Python, test it without a GPU, and ship it as a native plugin."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ferrule import forks  # noqa: F401  Any of the imports below may be cut short by a fork.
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
    "QuantizedWeight": "quantization.weights",
    "quantize": "quantization.weights",
    "Context": "engine.context",
    "Engine": "engine.engine",
    "build": "engine.engine",
    "Network": "engine.networks.network",
    "Array": "plugins.authoring.declaration",
    "Input": "plugins.authoring.declaration",
    "ShapeInput": "plugins.authoring.declaration",
    "field": "plugins.authoring.declaration",
    "prepare": "plugins.authoring.declaration",
    "tactic": "plugins.authoring.declaration",
    "Config": "lang.tuning.configurations",
    "tune": "lang.tuning.kernels",
    "on_demand": "lang.tuning.on_demand",
    "target": "lang.core.targets",
    "bucket": "foreign.choices",
    "emulated": "plugins.calling.emulation",
    "Creator": "plugins.calling.library",
    "Plugin": "plugins.calling.plugin",
    "load": "loading",
    "plugin": "plugins.calling.registry",
    "TensorSpec": "plugins.rules.shapes",
    "require": "plugins.rules.shapes",
    "size_tensor": "plugins.rules.shapes",
    "workspace": "lang.parser.host",
    "Executable": "runtime.executable",
    "Tensor": "runtime.tensor",
    "compile": "runtime.executable",
    "synchronize": "runtime.devices",
}
_MODULES = ("hosts", "lang", "ops", "primitives", "registry", "tile", "tvm")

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
    from ferrule import hosts as hosts
    from ferrule import lang as lang
    from ferrule import ops as ops
    from ferrule import primitives as primitives
    from ferrule import registry as registry
    from ferrule import tile as tile
    from ferrule import torch as torch
    from ferrule import tvm as tvm
    from ferrule.engine.context import Context as Context
    from ferrule.engine.engine import Engine as Engine
    from ferrule.engine.engine import build as build
    from ferrule.engine.networks.network import Network as Network
    from ferrule.foreign.choices import bucket as bucket
    from ferrule.lang.core.targets import target as target
    from ferrule.lang.parser.host import workspace as workspace
    from ferrule.lang.tuning.configurations import Config as Config
    from ferrule.lang.tuning.kernels import tune as tune
    from ferrule.lang.tuning.on_demand import on_demand as on_demand
    from ferrule.loading import load as load
    from ferrule.plugins.authoring.declaration import Array as Array
    from ferrule.plugins.authoring.declaration import Input as Input
    from ferrule.plugins.authoring.declaration import ShapeInput as ShapeInput
    from ferrule.plugins.authoring.declaration import field as field
    from ferrule.plugins.authoring.declaration import prepare as prepare
    from ferrule.plugins.authoring.declaration import tactic as tactic
    from ferrule.plugins.calling.emulation import emulated as emulated
    from ferrule.plugins.calling.library import Creator as Creator
    from ferrule.plugins.calling.plugin import Plugin as Plugin
    from ferrule.plugins.calling.registry import plugin as plugin
    from ferrule.plugins.rules.shapes import TensorSpec as TensorSpec
    from ferrule.plugins.rules.shapes import require as require
    from ferrule.plugins.rules.shapes import size_tensor as size_tensor
    from ferrule.quantization.weights import QuantizedWeight as QuantizedWeight
    from ferrule.quantization.weights import quantize as quantize
    from ferrule.runtime.devices import synchronize as synchronize
    from ferrule.runtime.executable import Executable as Executable
    from ferrule.runtime.executable import compile as compile
    from ferrule.runtime.tensor import Tensor as Tensor
else:

    def __getattr__(name: str) -> object:
        # `torch` is not in `__all__`, so that `import *` works without PyTorch.
        if name in (*_MODULES, "torch"):
            return importlib.import_module(f"ferrule.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"ferrule.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
