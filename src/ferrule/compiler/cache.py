"""The compile cache: files named by a hash of all that made them, and published by renaming.

It holds executable code, so a folder or entry that another user could have written is never read.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ferrule.errors import FileError

# Each entry ends with the SHA-256 of what precedes it. Loaders and linkers ignore the extra bytes.
_SEAL_BYTES = 32


def directory() -> Path:
    """FERRULE_CACHE_DIR, else `ferrule` in the user's cache folder."""
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ferrule"
    ).absolute()


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()[:32]


def fetch(name: str, make: Callable[[Path], None]) -> Path:
    """The entry called `name`. If it is missing or damaged, `make` writes it in an empty folder."""
    folder = _trusted(directory())
    if folder and _is_sound(folder / name):
        return folder / name
    if not folder or not os.access(folder, os.W_OK):
        folder = _private_folder()
        if _is_sound(folder / name):
            return folder / name
    try:
        with scratch_folder(".building-", folder) as scratch:
            made = scratch / name
            make(made)
            seal = hashlib.sha256(made.read_bytes()).digest()
            with made.open("ab") as file:
                file.write(seal)
            made.chmod(0o700)
            made.replace(folder / name)
    except OSError as error:
        raise FileError(
            f"cannot write to the compile cache in {folder}: {error.strerror}. "
            "Free some space, or set FERRULE_CACHE_DIR to another folder"
        ) from error
    return folder / name


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits."""
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def contents(entry: Path) -> bytes:
    """What `make` wrote."""
    return entry.read_bytes()[:-_SEAL_BYTES]


def _is_private(status: os.stat_result) -> bool:
    others_write = stat.S_IWGRP | stat.S_IWOTH
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & others_write


def _is_sound(entry: Path) -> bool:
    try:
        data, status = entry.read_bytes(), entry.stat()
    except OSError:
        return False
    return (
        _is_private(status) and hashlib.sha256(data[:-_SEAL_BYTES]).digest() == data[-_SEAL_BYTES:]
    )


def _trusted(folder: Path) -> Path | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
    except OSError:
        return None
    warnings.warn(
        f"the compile cache {folder} is not used, because other users can write to it. "
        "Run `chmod go-w` on it, or set FERRULE_CACHE_DIR to a folder of your own",
        stacklevel=1,
    )
    return None


@cache
def _private_folder() -> Path:
    """Stands in, until the process ends, for a cache that cannot be used."""
    try:
        folder, owner = tempfile.mkdtemp(prefix="ferrule-"), os.getpid()
    except OSError as error:
        raise FileError(
            f"compiling needs a writable folder, and neither {directory()} nor the temporary "
            "folder is one. Set FERRULE_CACHE_DIR"
        ) from error

    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves it to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)
