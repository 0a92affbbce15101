"""Adapters that present plugins to other frameworks. Each imports its framework only on use."""

import importlib
from typing import TYPE_CHECKING

# The hosts that load an exported library. Each is a package with a function `export`.
__all__ = ["onnxruntime", "tensorrt", "torch"]

if TYPE_CHECKING:
    from ferrule.hosts import onnxruntime, tensorrt, torch
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
