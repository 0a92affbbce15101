"""Loads Python files of plugins, and compiled libraries."""

from __future__ import annotations

import ctypes
import importlib
import linecache
import os
import platform
import struct
import sys
import traceback
import types
from pathlib import Path

from ferrule.compiler import cache
from ferrule.errors import ArgumentError, FerruleError, FileError, KernelError, PluginError, Span
from ferrule.files import open_input
from ferrule.plugins import registry
from ferrule.plugins.library import Creator, Library

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_files: dict[str, tuple[Creator, ...]] = {}  # By a hash of their contents.
_opened: dict[Path, list[tuple[int, int]]] = {}  # The libraries that each path has held.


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
        name = f"ferrule_plugins_{cache.digest((source,))[:12]}"
        if name not in _files or not all(map(registry.is_declared, _files[name])):
            _files[name] = _run_file(file.absolute(), source, name)
        return _files[name]


def open_library(file: Path) -> Library:
    loaded = open_shared_object(file)
    if hasattr(loaded, "ferrule_library"):
        loaded.ferrule_library.restype = ctypes.c_void_p
        return Library(loaded.ferrule_library(), str(file), loaded)
    if hasattr(loaded, "getCreators"):
        hosted: Library = importlib.import_module("ferrule.hosts.tensorrt").open_library(file)
        return hosted
    raise PluginError(
        f"{file} is a library, but not one made by `ferrule export`, nor one of TensorRT V3 plugins"
    )


def open_shared_object(file: Path) -> ctypes.CDLL:
    with open_input(file) as opened:
        header, status = opened.read(64).ljust(64, b"\0"), os.fstat(opened.fileno())
    if header.startswith(b"\x7fELF\2\1"):
        # The loader calls the first a missing file, and crashes on the second.
        machine, sections = struct.unpack_from("<H20xQ", header, 18)
        if (built_for := _ELF_MACHINES.get(machine, "another machine")) != platform.machine():
            raise PluginError(f"{file} was built for {built_for}, but this is {platform.machine()}")
        if sections + int.from_bytes(header[60:62], "little") * 64 > status.st_size:
            raise FileError(f"{file} is cut short. Copy or export it again")
    # The loader answers a path that it knows with the old library, so a new one is spelled anew.
    file, identity = file.absolute(), (status.st_dev, status.st_ino)
    with registry.lock:
        if identity not in (held := _opened.setdefault(file, [])):
            held.append(identity)
    try:
        return ctypes.CDLL(os.path.join(file.parent, *"." * held.index(identity), file.name))
    except OSError as error:
        raise PluginError(f"cannot load the library {file}: {error}") from error


def _run_file(file: Path, source: bytes, name: str) -> tuple[Creator, ...]:
    try:
        code = compile(source, str(file), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise FileError(f"{file} is neither a library nor valid Python: {error}") from error
    except (RecursionError, MemoryError) as error:
        raise FileError(f"{file} is nested too deeply for Python. Split its expressions") from error
    linecache.checkcache(str(file))
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))  # As for a script, its neighbours can be imported.
    try:
        with registry.declaring(file) as declared:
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
    finally:
        sys.path.remove(str(file.parent))
    named = [value for value in vars(module).values() if isinstance(value, Creator)]
    found = tuple(dict.fromkeys(declared + named))
    if not found:
        raise PluginError(f"{file} declares no plugin. Decorate a class with @ferrule.plugin")
    return found
