"""Keeps the generated source of built-in plugins, whose unrolled kernels take seconds to parse.

Only for them is all that the parser can see known in advance: it is this package's own files.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler import cache as entries
from ferrule.compiler.host import Source
from ferrule.compiler.toolchain import PACKAGE, kernel_headers
from ferrule.ir.target import Target
from ferrule.plugins.compiling.variants import Variant, VariantKey

_SAVED = (
    "host",
    "kernel_count",
    "cuda",
    "cuda_with_python_lines",
    "prelude",
    "dynamic_shared_bytes",
)


@cache
def _package_digest() -> str:
    # With the folder, since generated code names its Python lines by their paths.
    files = (path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))
    return entries.digest((str(PACKAGE), *files, *kernel_headers().values()))


def remembered(
    cls: type, key: VariantKey, target: Target, generate: Callable[[], Variant]
) -> Variant:
    """What `generate` gives, from the cache when `cls` is built in."""
    if not cls.__module__.startswith("ferrule."):
        return generate()

    def save(path: Path) -> None:
        variant = generate()
        sources = [{name: getattr(source, name) for name in _SAVED} for source in variant.sources]
        rest = sorted(variant.consulted), list(variant.configured.items())
        path.write_text(json.dumps([variant.words.hex(), sources, *rest]))

    name = entries.digest((_package_digest(), cls.__qualname__, str(key), str(target)))
    saved = entries.contents(entries.fetch(f"{name}.variant", save))
    words, sources, consulted, configured = json.loads(saved)
    return Variant(
        bytes.fromhex(words),
        tuple(_source(target, each) for each in sources),
        frozenset(consulted),
        dict(configured),
    )


def _source(target: Target, saved: dict[str, Any]) -> Source:
    saved["dynamic_shared_bytes"] = tuple(map(tuple, saved["dynamic_shared_bytes"]))
    return Source(target, **saved)
