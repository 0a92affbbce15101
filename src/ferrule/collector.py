"""Holds off Python's cyclic garbage collector, which would take a fifth of the compiler's time.

The IR is millions of small objects, few of them in cycles, and it would search them over and over.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # The threads that will turn it on again.


@contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:
        _pausing.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_in_child() -> None:
    """The other threads do not exist there."""
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
