"""What the code that is being parsed will be compiled for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ferrule.errors import FerruleError
from ferrule.ir.target import Target


class TargetNeeded(BaseException):
    """Stops the parsing of a kernel that asks for its target before it has one.

    It is no `Exception`, so that a helper's `except` cannot take it for a mistake.
    """


@dataclass
class TargetUse:
    target: Target | None
    was_asked: bool = False
    depends_on_tactic: bool = False


_innermost: ContextVar[TargetUse | None] = ContextVar("target_use", default=None)
_is_emulated = ContextVar("is_emulated", default=False)
# An H100's, so that launches are shaped as on a GPU, and alike on every machine.
EMULATED_MULTIPROCESSORS = 132


@contextmanager
def compiling_for(chosen: Target | None) -> Iterator[TargetUse]:
    """Answers `target()`, and records whether it was called."""
    use = TargetUse(chosen)
    token = _innermost.set(use)
    try:
        yield use
    finally:
        _innermost.reset(token)
        if use.depends_on_tactic:
            depend_on_tactic()


def depend_on_tactic() -> None:
    """Note that the code being parsed, and all that launches it, differs between tactics."""
    if use := _innermost.get():
        use.depends_on_tactic = True


@contextmanager
def emulating() -> Iterator[None]:
    """The code parsed in here runs on the CPU, whatever its target says."""
    token = _is_emulated.set(True)
    try:
        yield
    finally:
        _is_emulated.reset(token)


def emulates_a_gpu() -> bool:
    chosen = known_target()
    return _is_emulated.get() and chosen is not None and chosen.device == "cuda"


def runs_on_cpu() -> bool:
    """For code that cannot be emulated as it is, but has another form for the CPU."""
    depend_on_tactic()  # Or else it would be kept, and shared with its twin of the same target.
    return target().device == "cpu" or _is_emulated.get()


def known_target() -> Target | None:
    """The target if there is one yet. Unlike `target()`, this makes no code depend on it."""
    use = _innermost.get()
    return None if use is None else use.target


def target() -> Target:
    """What this code is being compiled for. Branches on it cost nothing at run time."""
    if (use := _innermost.get()) is None:
        raise FerruleError("ferrule.target() can only be used in a kernel or in a plugin's enqueue")
    if use.target is None:
        raise TargetNeeded
    use.was_asked = True
    return use.target
