"""Opening users' files, and writing files so that nobody ever sees half of one."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ferrule.errors import ArgumentError, FileError, did_you_mean

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected the path of a file, but got a {type(path).__name__}")
    return Path(path)


def open_input(path: PathLike) -> BinaryIO:
    """A regular file, open for reading."""
    path = as_path(path)
    try:
        # Checked first, because opening a pipe waits for a writer.
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            found = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise FileError(f"{path}: expected a file, but this is {found}")
        return path.open("rb")
    except FileNotFoundError:
        hint = ""
        with contextlib.suppress(OSError):
            hint = did_you_mean(path.name, os.listdir(path.parent))
        raise FileError(f"{path}: no such file; {hint or 'check the path'}") from None
    except (OSError, ValueError) as error:
        raise FileError(f"{path}: cannot be read: {_reason(error)}") from None


def refuse_overwriting(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    present = list(filter(os.path.exists, sources))
    for target in filter(os.path.exists, targets):
        if any(map(target.samefile, present)):
            raise ArgumentError(
                f"{target} is read by this command, so it cannot be written. Choose another name"
            )


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that becomes `path` when the block succeeds, and is removed otherwise."""
    target = Path(os.path.realpath(as_path(path)))
    temporary = target.parent / f".ferrule-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"{path}: cannot be written, because it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {_reason(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """An open file that appears at `path` complete or not at all."""
    with replacing(path) as temporary, temporary.open("xb") as file:
        yield file


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
