"""What the operators' functions have in common."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

import ferrule
from ferrule.plugins.registry import find


def built_in(name: str, only: tuple[bool, ...] | None = None, /, **fields: Any) -> ferrule.Plugin:
    """The plugin of that name, which a loaded library may provide, with these fields.

    `only` says of each output whether it is used. Calls give None for the rest, which is quicker.
    """
    creator = find(name, "1", "ferrule")
    try:
        return _created(creator, only, **fields)
    except TypeError:  # An array cannot be a key. The plugin takes it, or says what is wrong.
        return creator(**fields)


@lru_cache(maxsize=256, typed=True)
def _created(
    creator: ferrule.Creator, only: tuple[bool, ...] | None, /, **fields: Any
) -> ferrule.Plugin:
    plugin = creator(**fields)
    if only:
        plugin._bind(sum(is_used << position for position, is_used in enumerate(only)))
    return plugin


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
