"""Keeps a forked child from waiting for a lock that one of its parent's threads held."""

from __future__ import annotations

import functools
import importlib._bootstrap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

__all__ = ["Lock", "cached_property", "postponed"]

_gate = threading.RLock()
_unfinished: set[threading.RLock] = set()


class Lock:
    """A re-entrant lock that a forked child finds free. It lasts as long as the process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._free)

    def _free(self) -> None:
        if self._lock.acquire(blocking=False):  # The thread that forked may be inside it.
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


@contextmanager
def postponed() -> Iterator[None]:
    """A fork waits until this is left. It is for finite work with locks that are not ours."""
    with (mine := threading.RLock()):
        try:
            with _gate:
                _unfinished.add(mine)
            yield
        finally:
            _unfinished.discard(mine)


def _wait_for_unfinished() -> None:
    _gate.acquire()
    for lock in list(_unfinished):
        with lock:
            pass


def _forget_unfinished_imports() -> None:
    """Python leaves locked, and half run, any module that another thread was importing."""
    locks = vars(importlib._bootstrap)["_module_locks"]
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner not in (None, threading.get_ident()):
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


os.register_at_fork(
    before=_wait_for_unfinished, after_in_parent=_gate.release, after_in_child=_gate.release
)
os.register_at_fork(after_in_child=_forget_unfinished_imports)

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's holds one lock for all instances, which a forked child may find taken.

        Threads that race here all get the first result.
        """

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
