"""Lets a cache of parsed code see what the parser relies on, and doubt what it did not foresee."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Protocol


class Witness(Protocol):
    # Equal for parses that start from the same state of the user's program.
    stamp: str

    def note_name(self, namespace: Mapping[str, object], name: str) -> None:
        """The parser has looked up a name from outside the function that it is reading."""

    def note_reuse(self, kernel: object, stamp: str | None) -> None:
        """A kernel is launched as it was parsed under the witness that had this stamp."""

    def doubt(self) -> None:
        """The result depends on something outside the program, such as a file."""


witness: ContextVar[Witness | None] = ContextVar("witness", default=None)


def current_stamp() -> str | None:
    found = witness.get()
    return found.stamp if found else None


def depend_on_the_world() -> None:
    """Whatever in Ferrule reads a file or the environment while parsing must call this."""
    if found := witness.get():
        found.doubt()
