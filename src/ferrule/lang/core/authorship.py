"""Whose code a file holds."""

from __future__ import annotations

import os
import site
from pathlib import Path

_OWN = os.path.join(Path(__file__).parents[2], "")
# Ferrule's own files, Python's library and installed packages, and frozen modules.
_NOT_USERS = (_OWN, os.path.dirname(os.__file__), *site.getsitepackages(), "<frozen")


def is_own_file(file: str) -> bool:
    """Whether code is part of Ferrule, whose libraries are trusted to keep the language's rules."""
    return file.startswith(_OWN)


def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_USERS)
