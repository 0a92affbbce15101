"""The checker's native library, which is built only when checked code is first loaded."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

from ferrule.compiler.native import build_library
from ferrule.runtime import bridge

_NAMES = ("session", "accesses", "races", "waits", "asynchrony", "reports")


@cache
def load() -> None:
    """Make the functions of ferrule/check.h available to the libraries that are loaded later."""
    sources = [Path(__file__).with_name(f"{name}.cpp") for name in _NAMES]
    path = build_library("ferrule_checker", sources, link=[bridge.runtime_path()])
    bridge.open_library(path, mode=ctypes.RTLD_GLOBAL)
