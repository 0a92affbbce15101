"""Finds the files that users' CUDA C++ includes, so that a cache's key can cover them.

A user's own header is read once, and the compiler is given that text under a name of ours. So what
is compiled is what was hashed, and two folders may each have a header of the same name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ferrule import sources
from ferrule.compiler import cache
from ferrule.compiler.names import line_directive
from ferrule.errors import FileError

# Conditions are not evaluated, so it finds more than the compiler reads. A macro that holds a
# header's name is taken to be included somewhere.
_REFERENCE = re.compile(
    r"""(\#[ \t]*include(?:_next)?[ \t]*
        |__has_include[ \t]*\([ \t]*
        |\#[ \t]*define[ \t]+\w+[ \t]+(?=["<][^"<>\n]*\.(?:h|hh|hpp|hxx|cu|cuh|inc|inl)[">])
        )("[^"\n]+"|<[^>\n]+>)""",
    re.VERBOSE,
)
_GUARD = re.compile(
    r"\A(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*#ifndef\s+(\w+)\s+#define\s+\1\s*\n"
)


class UserHeaders:
    """The users' own headers that one program includes."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}  # By the names that the compiler knows them by.
        self._names: dict[Path, str] = {}
        self._guarded: dict[str, tuple[Path, str]] = {}

    def adopt(self, text: str, folder: Path, needed_in: Path) -> str:
        """`text`, which lies in `folder`, with our name for each header that is found."""
        pending: list[tuple[str, Path]] = []

        def renamed(text: str, beside: Path) -> str:
            def rename(match: re.Match[str]) -> str:
                places = (beside, folder, Path()) if match[2].startswith('"') else (folder,)
                if not (file := _first_file(match[2][1:-1], places)):
                    return match[0]
                name = self._names.setdefault(file.resolve(), f"users_header_{len(self._names)}.h")
                if name not in self.texts:
                    self.texts[name] = ""
                    pending.append((name, file.absolute()))
                return f'{match[1]}"{name}"'

            return _REFERENCE.sub(rename, text)

        adopted = renamed(text, folder)
        for name, file in pending:
            try:
                header = sources.read_cuda(file, needed_in)
            except OSError as error:
                raise FileError(f"cannot read the header {file}: {error.strerror}") from error
            self._check_guard(file, header)
            self.texts[name] = f"{line_directive(1, str(file))}\n{renamed(header, file.parent)}\n"
        return adopted

    def digest(self) -> str:
        """Of what they say, without the first line of each, which says where it lies."""
        return cache.digest(text.partition("\n")[2] for text in self.texts.values())

    def _check_guard(self, file: Path, header: str) -> None:
        if guard := _GUARD.match(header):
            other, other_header = self._guarded.setdefault(guard[1], (file, header))
            if other_header != header:
                raise FileError(
                    f"{other} and {file} differ, and are compiled together, but both have the "
                    f"include guard {guard[1]}, which would hide the second. Rename one's guard"
                )


def reachable(texts: Iterable[str], folders: Sequence[Path]) -> list[str]:
    """The contents of each file in the folders that the texts may include, directly or not."""
    found: dict[Path, str] = {}
    pending: list[tuple[str, tuple[Path, ...]]] = [(text, ()) for text in texts]
    for text, beside in pending:
        for _, reference in _REFERENCE.findall(text):
            places = (*beside, *folders) if reference.startswith('"') else folders
            if (file := _first_file(reference[1:-1], places)) and file.resolve() not in found:
                contents = found[file.resolve()] = file.read_text("utf-8", "surrogateescape")
                pending.append((contents, (file.parent,)))
    return list(found.values())


def has_computed_name(texts: Iterable[str]) -> bool:
    """Whether a macro puts a header's name together, so that nobody can tell which file it is."""
    return any(re.search(r"#[ \t]*include[ \t]+\w+[ \t]*\(", text) for text in texts)


def _first_file(name: str, folders: Iterable[Path]) -> Path | None:
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
