"""Keeps variants' generated source between processes, since a large kernel takes seconds to parse.

A built-in plugin is known by this package's files, and a user's by its fingerprint as well.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler import cache as entries
from ferrule.compiler.host import Source
from ferrule.compiler.toolchain import PACKAGE, kernel_headers
from ferrule.ir.target import Target
from ferrule.lang.core import provenance
from ferrule.plugins.authoring.interface import Interface
from ferrule.plugins.compiling.fingerprints import Fingerprint, Unsure
from ferrule.plugins.compiling.variants import Variant

# Kernels that were parsed under one of these stamps are remembered in this process, and may be
# launched again without the cause of the doubt showing a second time.
_doubted: set[str] = set()


@cache
def _package_digest() -> str:
    # With the folder, since generated code names its Python lines by their paths.
    files = (
        path.read_bytes() for kind in ("*.py", "*.def") for path in sorted(PACKAGE.rglob(kind))
    )
    return entries.digest((str(PACKAGE), *files, *kernel_headers().values()))


class _Witness:
    """Checks, while a plugin is parsed, that its fingerprint has missed nothing."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint, self.stamp = fingerprint, fingerprint.digest

    def note_name(self, namespace: Mapping[str, object], name: str) -> None:
        if not self._fingerprint.covers_name(namespace, name):
            self.doubt()

    def note_reuse(self, kernel: object, stamp: str | None) -> None:
        if stamp != self.stamp and not self._fingerprint.covers_kernel(kernel):
            self.doubt()

    def doubt(self) -> None:
        _doubted.add(self.stamp)


class _NotKept(Exception):
    def __init__(self, variant: Variant) -> None:
        self.variant = variant


def _fingerprint(interface: Interface) -> Fingerprint | None:
    try:
        return Fingerprint(interface)
    except Unsure:
        return None


def remembered(
    interface: Interface, situation: object, target: Target, generate: Callable[[], Variant]
) -> Variant:
    """What `generate` gives. The text of `situation` is all that it depends on but the class."""
    cls = interface.cls
    if cls.__module__.startswith("ferrule."):
        return _fetch(f"{cls.__module__}.{cls.__qualname__} {situation}", target, generate)
    if (fingerprint := _fingerprint(interface)) is None:
        return generate()

    def generate_and_check() -> Variant:
        witness = _Witness(fingerprint)
        token = provenance.witness.set(witness)
        try:
            variant = generate()
        finally:
            provenance.witness.reset(token)
            afterwards = _fingerprint(interface)
            if afterwards is None or afterwards.digest != fingerprint.digest:
                witness.doubt()  # Parsing has changed the program's state.
        if witness.stamp in _doubted:
            raise _NotKept(variant)
        return variant

    return _fetch(f"{fingerprint.digest} {situation}", target, generate_and_check)


def _fetch(key: str, target: Target, generate: Callable[[], Variant]) -> Variant:
    def save(path: Path) -> None:
        variant = generate()
        # Compiling raw CUDA needs its calls' IR, and its headers as they are now.
        if any(source.raw.calls for source in variant.sources):
            raise _NotKept(variant)
        path.write_text(_as_json(variant))

    name = entries.digest((_package_digest(), key, str(target)))
    try:
        return _from_json(entries.contents(entries.fetch(f"{name}.variant", save)), target)
    except _NotKept as outcome:
        return outcome.variant


def _as_json(variant: Variant) -> str:
    names = [
        field.name for field in dataclasses.fields(Source) if field.name not in ("target", "raw")
    ]
    sources = [{name: getattr(source, name) for name in names} for source in variant.sources]
    rest = sorted(variant.consulted), list(variant.configured.items())
    return json.dumps([variant.words.hex(), sources, *rest])


def _from_json(saved: bytes, target: Target) -> Variant:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    words, sources, consulted, configured = json.loads(saved)
    return Variant(
        bytes.fromhex(words),
        tuple(Source(target, **{k: frozen(v) for k, v in each.items()}) for each in sources),
        frozenset(consulted),
        dict(configured),
    )
