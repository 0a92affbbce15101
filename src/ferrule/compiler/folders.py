"""Takes the author's folders out of generated code, which names Python lines by their paths.

What ships then neither reveals them nor depends on them, and checkouts share compiled code.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from ferrule.compiler.host import Source
from ferrule.compiler.names import string_literal
from ferrule.compiler.toolchain import PACKAGE

_OWN = os.path.join(PACKAGE, "")
_FOLDER_IN_DIRECTIVE = re.compile(r'^(#line \d+ ").*/', re.MULTILINE)


def without_own_folder(source: Source) -> Source:
    """Messages name Ferrule's files from its package down. Users' files keep their paths."""
    own = (file for file in source.files if file.startswith(_OWN))
    return replace(source, host=_shortened(source.host, own))


def without_folders(source: Source) -> Source:
    """Messages name only files. The GPU's line tables go, since they hold folders and times."""
    host, cuda = plain_code(source)
    headers = {name: _plain(text, ()) for name, text in source.raw.headers.items()}
    return replace(
        source,
        host=host,
        cuda=cuda,
        cuda_with_python_lines="",
        raw=replace(source.raw, headers=headers),
        binaries=tuple((binary.without_lines(), shared) for binary, shared in source.binaries),
    )


def plain_code(source: Source) -> tuple[str, str]:
    """The host's code and the GPU's, as they are wherever their sources lie."""
    return _plain(source.host, source.files), _plain(source.cuda, source.files)


def _plain(code: str, files: Iterable[str]) -> str:
    shortened = _shortened(code, files)
    return _FOLDER_IN_DIRECTIVE.sub(r"\1", shortened) if "#line" in code else shortened


def _shortened(code: str, files: Iterable[str]) -> str:
    """`code` with a short name wherever a string has one of the files before a line's number."""
    names = {_as_in_string(file): _as_in_string(_short_name(file)) for file in files}
    if not names:
        return code
    paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?:{paths})(?=:\d)", lambda match: names[match[0]], code)


def _short_name(file: str) -> str:
    if file.startswith(_OWN):
        return f"{PACKAGE.name}/{file.removeprefix(_OWN)}"
    return os.path.basename(file)


def _as_in_string(text: str) -> str:
    return string_literal(text)[1:-1]
