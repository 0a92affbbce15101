"""Loads Python files of plugins, and compiled libraries."""

from __future__ import annotations

import importlib
import linecache
import os
import sys
import traceback
import types
from pathlib import Path

from ferrule.compiler import cache
from ferrule.errors import ArgumentError, FerruleError, FileError, KernelError, PluginError, Span
from ferrule.files import open_input
from ferrule.hosts.tensorrt import hosting
from ferrule.loading.neighbours import Neighbours, neighbours_in
from ferrule.plugins.calling import registry
from ferrule.plugins.calling.library import Creator, Library
from ferrule.plugins.calling.shared_objects import library_in, open_shared_object

_files: dict[str, tuple[Creator, ...]] = {}  # By their modules' names.


def load(path: str | os.PathLike[str]) -> tuple[Creator, ...]:
    """Register the plugins in a Python file or an exported library. Either runs the file's code."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected the path of a plugin file, but got {path!r:.80}")
    file = Path(path)
    try:
        with open_input(file) as opened:
            start = opened.read(4)
            source = None if start == b"\x7fELF" else start + opened.read()
    except OSError as error:
        raise FileError(f"cannot read the plugin file {file}: {error.strerror}") from error
    if source is None:
        return registry.register(open_library(file).creators)
    with registry.lock:
        file = file.absolute()
        neighbours = neighbours_in(file.parent)
        name = f"ferrule_plugins_{cache.digest((source, neighbours.package))[:12]}"
        if name not in _files or not all(map(registry.is_declared, _files[name])):
            _files[name] = _run_file(file, source, name, neighbours)
        return _files[name]


def open_library(file: Path) -> Library:
    loaded = open_shared_object(file)
    if (library := library_in(loaded, file)) is not None:
        return library
    if hasattr(loaded, "getCreators"):
        return hosting.open_library(file)
    raise PluginError(
        f"{file} is a library, but not one made by `ferrule export`, nor one of TensorRT V3 plugins"
    )


def _run_file(file: Path, source: bytes, name: str, neighbours: Neighbours) -> tuple[Creator, ...]:
    try:
        code = compile(source, str(file), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise FileError(f"{file} is neither a library nor valid Python: {error}") from error
    except (RecursionError, MemoryError) as error:
        raise FileError(f"{file} is nested too deeply for Python. Split its expressions") from error
    linecache.checkcache(str(file))
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    vars(module)["__builtins__"] = neighbours.builtins
    importlib.invalidate_caches()
    try:
        with neighbours.running(), registry.declaring(file) as declared:
            exec(code, vars(module))
    except FerruleError:
        raise
    except Exception as error:
        line = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(file)
        ][-1]
        raise KernelError(Span(str(file), line or 1), f"{type(error).__name__}: {error}") from error
    named = [value for value in vars(module).values() if isinstance(value, Creator)]
    found = tuple(dict.fromkeys(declared + named))
    if not found:
        raise PluginError(f"{file} declares no plugin. Decorate a class with @ferrule.plugin")
    return found
