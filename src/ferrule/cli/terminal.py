"""All that the commands print. Text from users' files cannot act on the terminal."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from ferrule.errors import FileError

_SECONDS_BETWEEN_PLAIN_UPDATES = 5.0


def printable(text: object) -> str:
    """The text on one line, with control characters written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _write(text: str, stream: TextIO | None, name: str) -> None:
    if stream is None:
        raise FileError(f"{name} cannot be written, because it is closed")
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # What is still buffered would fail again when Python exits.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise FileError(f"{name} cannot be written: {error.strerror or error}") from None


def _printable_lines(text: str) -> str:
    return "".join(printable(line) + "\n" for line in text.split("\n"))


def show(text: str = "") -> None:
    """Prints part of a command's result."""
    _write(_printable_lines(text), sys.stdout, "standard output")


def note(text: str) -> None:
    """Prints a remark that is not part of the result."""
    if sys.stderr is not None:
        _write(_printable_lines(text), sys.stderr, "standard error")


@contextlib.contextmanager
def reporting_system_errors() -> Iterator[None]:
    """Makes a `FileError` of any failure to read or write, as when the help meets a full disk."""
    try:
        yield
    except OSError as error:
        _write("", sys.stdout, "standard output")
        raise FileError(str(error)) from None


def as_json(value: object) -> object:
    """Numbers and arrays as JSON can hold them. It has no infinity or NaN, so those become text."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list | tuple):
        return [as_json(item) for item in plain]
    return str(plain) if isinstance(plain, float) and not math.isfinite(plain) else plain


def show_json(value: object) -> None:
    _write(json.dumps(value, indent=2, allow_nan=False) + "\n", sys.stdout, "standard output")


def show_table(rows: Iterable[Sequence[object]], *, header: Sequence[str] = ()) -> None:
    """Prints aligned columns. No cell is cut, whatever the terminal's width."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """A function of (done, total, current item): a bar on a terminal, rare lines elsewhere."""
    if sys.stderr is None or not sys.stderr.isatty():
        last = time.monotonic()

        def write_line(done: int, total: int, item: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_PLAIN_UPDATES:
                last = time.monotonic()
                note(f"{title}: {done}/{total} {printable(item)}")

        yield write_line
        return

    from rich import console
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, item: bar.update(
            task, completed=done, total=total, description=printable(item)
        )
