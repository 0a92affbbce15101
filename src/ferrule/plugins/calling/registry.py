"""Registers creators, and finds them by name, version and namespace."""

from __future__ import annotations

import difflib
import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import overload

from ferrule import forks
from ferrule.errors import ArgumentError, PluginError
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.compiling.definition import Definition

_Key = tuple[str, str, str]
_BUILT_IN_NAMESPACE = "ferrule"
lock = forks.Lock()  # Loading shares it, since a file that runs may load another.
_classes: dict[_Key, Creator] = {}
# These win over classes, so that a loaded library serves even where its source is imported.
_compiled: dict[_Key, Creator] = {}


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
        with lock:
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
    """Whether the same class has run again: in a notebook, after an edit, or from a copy."""
    files = old.span.file, new.span.file
    return (
        old.interface.cls.__module__ == new.interface.cls.__module__
        or os.path.realpath(files[0]) == os.path.realpath(files[1])
        or linecache.getlines(files[0]) == linecache.getlines(files[1]) != []
    )


def creators() -> tuple[Creator, ...]:
    """All that are registered so far. `ferrule.registry` adds the built-in ones."""
    with lock:
        return tuple((_classes | _compiled).values())


def exact(name: str, version: str, namespace: str | None) -> Creator | None:
    """The quick part of `find`, which the operators ask at every call."""
    key = name, version, namespace
    try:
        return _compiled.get(key) or _classes.get(key)  # type: ignore[arg-type]
    except TypeError:
        return None


def find(name: str, version: str = "1", namespace: str | None = None) -> Creator:
    """The creator with this name and version, among those that are registered so far."""
    if creator := exact(name, version, namespace):
        return creator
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
    with lock:
        _compiled.update((_key(creator), creator) for creator in added)
    return added


def is_declared(creator: Creator) -> bool:
    """Whether no other class has taken this one's place."""
    return _classes.get(_key(creator)) is creator


@contextmanager
def declaring(file: Path) -> Iterator[list[Creator]]:
    """Around the running of a file. If that fails, its classes are withdrawn.

    Otherwise the list then has the classes that were declared, apart from the built-in ones.
    """
    with lock:
        before, added = dict(_classes), list[Creator]()
        try:
            yield added
        except BaseException:
            for key, creator in list(_classes.items()):
                if creator._definition and creator._definition.span.file == str(file):
                    del _classes[key]
            _classes.update(before)
            raise
        added.extend(
            creator
            for key, creator in _classes.items()
            if before.get(key) is not creator and creator.namespace != _BUILT_IN_NAMESPACE
        )
