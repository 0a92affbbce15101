"""Every error that a user can cause, and the source positions that some of them carry."""

from __future__ import annotations

import difflib
import linecache
from collections.abc import Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of one line of a user's source file. Columns count from 0."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The line with the stretch underlined, or nothing when the source is gone."""
        line = linecache.getline(self.file, self.line).rstrip()
        text = line.lstrip()
        if not text:
            return ""
        indent = len(line) - len(text)
        start = max(self.column - indent, 0)
        end = min(self.end_column - indent, len(text)) if self.end_column else len(text)
        return f"    {text}\n    {' ' * start}{'^' * max(end - start, 1)}"


class FerruleError(Exception):
    """The base of every error that Ferrule reports."""


class KernelError(FerruleError):
    """A mistake in the source of a kernel or a plugin class."""

    def __init__(self, span: Span, problem: str, hint: str = "") -> None:
        super().__init__(span, problem, hint)
        self.span = span
        self.problem = problem
        self.hint = hint
        # Where the helpers that lead to the mistake are called, innermost first.
        self.callers: list[Span] = []

    def __str__(self) -> str:
        parts = (
            f"{self.span}:{self.span.column + 1}: {self.problem}",
            self.span.excerpt(),
            self.hint and f"hint: {self.hint}",
            *(f"called from {caller}" for caller in dict.fromkeys(self.callers)),
        )
        return "\n".join(part for part in parts if part)


class ArgumentError(FerruleError, TypeError, ValueError):
    """A value has the wrong type, shape, layout or device for the call that received it."""


class ToolchainError(FerruleError):
    """A compiler is missing or has failed."""


class DeviceError(FerruleError):
    """A device is missing, unsupported or out of memory, or its driver reported a failure."""


class OutOfMemoryError(DeviceError):
    """Lets a host free its spare memory and try again. Users catch it as a `DeviceError`."""


class ExecutionError(FerruleError):
    """A running kernel failed an `assert`, overflowed an output or could not make progress."""


class PluginError(FerruleError):
    """A plugin cannot be found, loaded or created."""


class FileError(FerruleError):
    """A file is missing, unreadable, unwritable or not what it claims to be."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question that names the closest known spelling, or nothing when none is close."""
    spellings = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f"did you mean `{spellings[close[0]]}`?" if close else ""
