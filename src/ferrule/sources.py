"""Reads the files that a plugin's code depends on, and tells when one has since been edited."""

from __future__ import annotations

import io
from collections import Counter
from pathlib import Path

# By the folder of the Python code that needed a file, and the file.
_hashes: dict[tuple[Path, Path], int] = {}
_edits = Counter[Path]()


def read(file: Path, needed_in: Path) -> bytes:
    contents = file.read_bytes()
    if _hashes.get((needed_in, file), hash(contents)) != hash(contents):
        _edits[needed_in] += 1
    _hashes[needed_in, file] = hash(contents)
    return contents


def read_cuda(file: Path, needed_in: Path) -> str:
    """Bytes that are not UTF-8, as in an old comment, reach the compiler as they are."""
    return io.TextIOWrapper(
        io.BytesIO(read(file, needed_in)), "utf-8-sig", "surrogateescape"
    ).read()


def files_read() -> list[Path]:
    return [file for _, file in list(_hashes)]


def edits_under(folder: Path) -> int:
    """A number that grows when a file changes which code in the folder, or below it, has read."""
    for needed_in, file in list(_hashes):
        if needed_in.is_relative_to(folder):
            try:
                read(file, needed_in)
            except OSError:
                _hashes.pop((needed_in, file), None)
                _edits[needed_in] += 1
    return sum(count for where, count in list(_edits.items()) if where.is_relative_to(folder))
