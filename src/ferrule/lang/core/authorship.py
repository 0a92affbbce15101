"""Whose code a file holds."""

from __future__ import annotations

import os
import site
import types
from pathlib import Path

_OWN = os.path.join(Path(__file__).parents[2], "")
# Ferrule's own files, Python's library and installed packages, and frozen modules.
_NOT_USERS = (_OWN, os.path.dirname(os.__file__), *site.getsitepackages(), "<frozen")
# The modules that carry out a kernel's own expressions.
_EVALUATORS = tuple(
    f"ferrule.lang.{name}"
    for name in ("parser.expressions", "parser.python_builtins", "core.expansion")
)


def is_own_file(file: str) -> bool:
    """Whether code is part of Ferrule, whose libraries are trusted to keep the language's rules."""
    return file.startswith(_OWN)


def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_USERS)


def acts_for_user(frame: types.FrameType | None, parsed_file: str) -> bool:
    """Whether running code serves a user's kernel or function, rather than Ferrule itself."""
    while frame is not None:
        file = frame.f_code.co_filename
        if is_own_file(file):
            return frame.f_globals["__name__"] in _EVALUATORS and not is_own_file(parsed_file)
        if is_users_file(file) and frame.f_code.co_name != "__repr__":
            return True
        frame = frame.f_back
    return False
