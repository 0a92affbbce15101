"""Finds creators by name, version and namespace, and loads files of plugins."""

from __future__ import annotations

import ctypes
import difflib
import importlib
import linecache
import os
import platform
import struct
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import overload

from ferrule.compiler import cache
from ferrule.errors import ArgumentError, FerruleError, FileError, KernelError, PluginError, Span
from ferrule.files import open_input
from ferrule.plugins.definition import Definition
from ferrule.plugins.library import Creator, Library

_Key = tuple[str, str, str]
_BUILT_IN_NAMESPACE = "ferrule"
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_lock = threading.RLock()
_classes: dict[_Key, Creator] = {}
# These win over classes, so that a loaded library serves even where its source is imported.
_compiled: dict[_Key, Creator] = {}
_files: dict[str, tuple[Creator, ...]] = {}  # By a hash of their contents.
_opened: dict[Path, list[tuple[int, int]]] = {}  # The libraries that each path has held.


def _key(creator: Creator) -> _Key:
    return creator.name, creator.version, creator.namespace


@overload
def plugin(cls: type, /) -> Creator: ...
@overload
def plugin(
    *, name: str | None = None, version: str = "1", namespace: str = ""
) -> Callable[[type], Creator]: ...
def plugin(
    cls: type | None = None, /, *, name: str | None = None, version: str = "1", namespace: str = ""
) -> Creator | Callable[[type], Creator]:
    """Turn a class into a plugin's creator, and register it. `name` defaults to the class's."""

    def declare(cls: type) -> Creator:
        texts = name or getattr(cls, "__name__", ""), str(version), namespace
        if not isinstance(cls, type) or not all(
            isinstance(t, str) and t.isprintable() for t in texts
        ):
            raise PluginError(
                "@ferrule.plugin decorates a class, and takes a printable name=, version= and "
                "namespace="
            )
        definition = Definition(cls, *texts)
        creator = Creator(definition)
        with _lock:
            earlier = _classes.get(_key(creator))
            if (
                earlier
                and earlier._definition
                and not _is_redefinition(earlier._definition, definition)
            ):
                raise PluginError(
                    f"{creator} is declared at both {earlier._definition.span} and "
                    f"{definition.span}. "
                    "Give one another name, version or namespace"
                )
            _classes[_key(creator)] = creator
        return creator

    return declare if cls is None else declare(cls)


def _is_redefinition(old: Definition, new: Definition) -> bool:
    """Whether the same class has run again: in a notebook, or after its file was edited."""
    same_module = old.interface.cls.__module__ == new.interface.cls.__module__
    return same_module or os.path.realpath(old.span.file) == os.path.realpath(new.span.file)


def creators() -> tuple[Creator, ...]:
    """All that are registered, the built-in ones included."""
    importlib.import_module("ferrule.ops")
    with _lock:
        return tuple((_classes | _compiled).values())


def find(name: str, version: str = "1", namespace: str | None = None) -> Creator:
    """The creator with this name and version. The namespace is needed if several have one."""
    try:  # The operators ask at every call, so this comes before the checks.
        key = name, version, namespace
        return _compiled.get(key) or _classes[key]  # type: ignore[arg-type, index]
    except (KeyError, TypeError):
        pass
    if not isinstance(name, str) or not (namespace is None or isinstance(namespace, str)):
        raise ArgumentError(f"a name and a namespace are strings, not {(name, namespace)!r:.80}")
    version = str(version)
    candidates = creators()
    found = [
        c
        for c in candidates
        if (c.name, c.version) == (name, version) and namespace in (None, c.namespace)
    ]
    if len(found) == 1:
        return found[0]
    wanted = f"plugin {name!r}, version {version!r}" + (
        "" if namespace is None else f", in namespace {namespace!r}"
    )
    if found:
        raise PluginError(
            f"the {wanted} is in several namespaces: "
            f"{', '.join(repr(c.namespace) for c in found)}. Name one"
        )
    close = difflib.get_close_matches(name.lower(), {c.name.lower() for c in candidates})
    near = "".join(f"\n  {creator}" for creator in candidates if creator.name.lower() in close)
    raise PluginError(
        f"there is no {wanted}. Load its file first, with ferrule.load(FILE) or --plugins FILE"
        + (near and f". Near matches:{near}")
    )


def register(library_creators: Iterable[Creator]) -> tuple[Creator, ...]:
    """Add the creators of a compiled library."""
    added = tuple(library_creators)
    with _lock:
        _compiled.update((_key(creator), creator) for creator in added)
    return added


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
        return register(open_library(file).creators)
    with _lock:
        name = f"ferrule_plugins_{cache.digest((source,))[:12]}"
        if name not in _files or any(_classes.get(_key(c)) is not c for c in _files[name]):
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
    with _lock:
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
    before = dict(_classes)
    sys.path.insert(0, str(file.parent))  # As for a script, its neighbours can be imported.
    try:
        exec(code, vars(module))
    except BaseException as error:
        for key in [
            key
            for key, creator in _classes.items()
            if creator._definition and creator._definition.span.file == str(file)
        ]:
            del _classes[key]
        _classes.update(before)
        if isinstance(error, FerruleError) or not isinstance(error, Exception):
            raise
        line = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(file)
        ][-1]
        raise KernelError(Span(str(file), line or 1), f"{type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
    is_new = (
        c
        for key, c in _classes.items()
        if before.get(key) is not c and c.namespace != _BUILT_IN_NAMESPACE
    )
    found = tuple(
        dict.fromkeys(
            (*is_new, *(value for value in vars(module).values() if isinstance(value, Creator)))
        )
    )
    if not found:
        raise PluginError(f"{file} declares no plugin. Decorate a class with @ferrule.plugin")
    return found
