"""Builds Ferrule's own C++ files, once for each user and compiler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ferrule.compiler import cache, toolchain

_INCLUDE = re.compile(rb'^#include "([^"]+)"', re.MULTILINE)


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

    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, sources))


def build_library(
    name: str,
    sources: Sequence[Path],
    *,
    flags: Sequence[str] = (),
    link: Sequence[str | Path] = (),
) -> Path:
    """A shared library. Libraries from here that it links must be loaded before it is."""
    compiler = toolchain.host_compiler()
    linked = [part.name if isinstance(part, Path) else part for part in link]
    key = cache.digest((*_with_headers(sources), *flags, *linked, compiler.identity))

    def make(path: Path) -> None:
        objects = build_objects(sources, flags=flags)
        # With a soname, the loader finds a library that is already loaded wherever the cache is.
        options = ("-shared", f"-Wl,-soname,{path.name}", "-pthread", *flags)
        compiler.run([*options, *objects, "-o", path.name, *link, "-ldl"], path.parent)

    return cache.fetch(f"lib{name}-{key}.so", make)


def _with_headers(sources: Sequence[Path]) -> list[bytes]:
    """The contents of the files, and of every header of ours that they reach."""
    found: dict[Path, bytes] = {}
    pending = list(sources)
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
