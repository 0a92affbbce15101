"""What the operators' functions have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

import ferrule
from ferrule.plugins.calling.access import always_repeats, built_in_creator, traceable

_Made = Callable[..., Callable[..., Any]]


def built_in(name: str, **fields: Any) -> ferrule.Plugin:
    """The plugin of that name, which a loaded library may provide, with these fields."""
    return built_in_creator(name)(**fields)


def reused(name: str) -> Callable[[_Made], _Made]:
    """Decorates `make(creator, *options)` into a function of the options that keeps its results.

    It runs in every call of an operator, where even keywords would take a noticeable time.
    `torch.compile` does not trace `make`, which returns a `Plugin` or a `direct` call of one.
    """

    def decorate(make: _Made) -> _Made:
        @lru_cache(maxsize=64, typed=True)
        def cached(creator: Any, *options: Any) -> Callable[..., Any]:
            if any(hasattr(option, "__dlpack__") for option in options):
                raise TypeError  # A PyTorch tensor keeps its hash when its value changes.
            return make(creator, *options)

        @traceable
        def call_for(*options: Any) -> Callable[..., Any]:
            creator = built_in_creator(name)
            try:
                return cached(creator, *options)
            except ferrule.FerruleError:  # An ArgumentError is a TypeError too.
                raise
            except TypeError:  # An array cannot be a key. The plugin takes it, or refuses it.
                return make(creator, *options)

        return call_for

    return decorate


def unexpanded(tensor: Any) -> Any:
    """A view in which each axis that repeats one element has extent 1, or else the tensor itself.

    A PyTorch tensor stays whole if a graph is being recorded that might later get a dense one.
    """
    is_torch = hasattr(tensor, "untyped_storage")
    strides = tensor.stride() if is_torch else getattr(tensor, "strides", None) or ()
    if 0 not in strides:
        return tensor
    is_cut = [
        stride == 0 and tensor.shape[axis] > 1 and (not is_torch or always_repeats(tensor, axis))
        for axis, stride in enumerate(strides)
    ]
    if not any(is_cut):
        return tensor
    return tensor[tuple([slice(0, 1) if cut else slice(None) for cut in is_cut])]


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
