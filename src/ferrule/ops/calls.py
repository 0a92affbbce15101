"""What the operators' functions have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

import ferrule
from ferrule.plugins.calling.registry import find

_Made = Callable[..., Callable[..., Any]]


def built_in(name: str, **fields: Any) -> ferrule.Plugin:
    """The plugin of that name, which a loaded library may provide, with these fields."""
    return find(name, "1", "ferrule")(**fields)


def reused(name: str) -> Callable[[_Made], _Made]:
    """Decorates `make(creator, *options)` into a function of the options that keeps its results.

    It runs in every call of an operator, where even keywords would take a noticeable time.
    """

    def decorate(make: _Made) -> _Made:
        @lru_cache(maxsize=64, typed=True)
        def cached(creator: Any, *options: Any) -> Callable[..., Any]:
            if any(hasattr(option, "__dlpack__") for option in options):
                raise TypeError  # A PyTorch tensor keeps its hash when its value changes.
            return make(creator, *options)

        def call_for(*options: Any) -> Callable[..., Any]:
            creator = find(name, "1", "ferrule")
            try:
                return cached(creator, *options)
            except ferrule.FerruleError:  # An ArgumentError is a TypeError too.
                raise
            except TypeError:  # An array cannot be a key. The plugin takes it, or refuses it.
                return make(creator, *options)

        return call_for

    return decorate


def checked_capacity(capacity: object) -> int:
    if not isinstance(capacity, int | np.integer) or capacity < 0:
        raise ferrule.ArgumentError(f"capacity must be an integer from 0 up, not {capacity!r}")
    return int(capacity)


def padded(rows: Any, capacity: int, fill: int) -> Any:
    """For references: an array cut or padded to `capacity` rows, unless that is -1."""
    if capacity < 0:
        return rows
    missing = np.full((max(capacity - len(rows), 0), *rows.shape[1:]), fill, rows.dtype)
    return np.concatenate([rows[:capacity], missing])
