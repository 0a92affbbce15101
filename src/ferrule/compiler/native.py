"""Builds Ferrule's own C++ files: for an installation, or else once for each user and compiler."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ferrule.compiler import cache, toolchain

# Filled when the package is built. A file's name holds a hash of its sources, so that after an edit
# it is simply not found.
PREBUILT = Path(__file__).with_name("prebuilt")
_INCLUDE = re.compile(rb'^#include "([^"]+)"', re.MULTILINE)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def side_by_side(build: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Each item's result, from a thread for each core if Python can still start them."""
    if len(items) < 2:
        return [build(item) for item in items]
    try:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            futures = [pool.submit(build, item) for item in items]
    except RuntimeError:  # The main thread has ended, and then even the import fails.
        return [build(item) for item in items]
    return [future.result() for future in futures]


def build_objects(
    sources: Sequence[Path],
    *,
    flags: Sequence[str] = (),
    compiler: toolchain.HostCompiler | None = None,
) -> list[Path]:
    """An object file for each source, compiled side by side."""
    chosen = compiler or toolchain.host_compiler()
    options = (*toolchain.COMMON_FLAGS, "-O2", *flags)

    def build(source: Path) -> Path:
        def make(path: Path) -> None:
            chosen.run([*options, "-c", source.absolute(), "-o", path.name], path.parent)

        key = cache.digest((*_with_headers([source]), *options, chosen.identity))
        return cache.fetch(f"{source.stem}-{key}.o", make)

    return side_by_side(build, sources)


def build_library(
    name: str,
    sources: Sequence[Path],
    *,
    flags: Sequence[str] = (),
    link: Sequence[str | Path] = (),
) -> Path:
    """A shared library: the installed one if these sources made it, else one from the cache.

    Libraries from here that it links must be loaded before it is.
    """
    key = _library_key(sources, flags, link)
    installed = PREBUILT / f"lib{name}-{key}.so"
    if installed.is_file():
        return installed
    key = cache.digest((key, toolchain.host_compiler().identity))
    return cache.fetch(f"lib{name}-{key}.so", lambda path: _link(path, sources, flags, link))


def prebuild_library(
    folder: Path, name: str, sources: Sequence[Path], *, link: Sequence[Path] = ()
) -> Path:
    """Writes the file that `build_library` looks for in `PREBUILT`."""
    path = folder / f"lib{name}-{_library_key(sources, (), link)}.so"
    _link(path, sources, (), link)
    return path


def _library_key(sources: Sequence[Path], flags: Sequence[str], link: Sequence[str | Path]) -> str:
    linked = [part.name if isinstance(part, Path) else part for part in link]
    options = (*toolchain.COMMON_FLAGS, *flags, *linked, platform.machine())
    return cache.digest((*sorted(_with_headers(sources)), *options))


def _link(
    path: Path, sources: Sequence[Path], flags: Sequence[str], link: Sequence[str | Path]
) -> None:
    objects = build_objects(sources, flags=flags)
    # With a soname, the loader finds a library that is already loaded wherever its file is.
    options = ("-shared", f"-Wl,-soname,{path.name}", "-pthread", *flags)
    toolchain.host_compiler().run([*options, *objects, "-o", path.name, *link, "-ldl"], path.parent)


def _with_headers(sources: Sequence[Path]) -> list[bytes]:
    """The contents of the files, and of every header of ours that they reach."""
    found: dict[Path, bytes] = {}
    pending = [source.resolve() for source in sources]
    while pending:
        path = pending.pop()
        if path not in found:
            found[path] = path.read_bytes()
            for name in _INCLUDE.findall(found[path]):
                places = (
                    folder / name.decode()
                    for folder in (path.parent, toolchain.INCLUDE, toolchain.PACKAGE)
                )
                pending += [place.resolve() for place in places if place.is_file()][:1]
    return list(found.values())
