"""The types that the operators are annotated with, besides `T.Buffer` and `T.Value`.

In kernel code a plain `int` is a constant, and a `T.Value` is known only at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from ferrule import lang as T

Index: TypeAlias = T.Value | int
Numeric: TypeAlias = T.Value | float
Condition: TypeAlias = T.Value | bool
# What a plugin's `examples` yields: fields, and inputs to go with them.
Examples: TypeAlias = Iterator[tuple[Mapping[str, object], tuple[np.ndarray, ...]]]


class InputSpec(Protocol):
    """An input as a plugin's `outputs` sees it. Its extents are symbolic, but behave as ints."""

    shape: tuple[int, ...]
    ndim: int
    size: int
    dtype: str


class DLPackTensor(Protocol):
    """A tensor of NumPy, PyTorch, CuPy or any other library that speaks DLPack."""

    @property
    def __dlpack__(self) -> Callable[..., object]: ...


# An operator's results belong to the library of its first input.
TensorT = TypeVar("TensorT", bound=DLPackTensor)


def shape_of(tensor: object) -> tuple[int, ...]:
    """DLPack promises no such attribute, but every library's tensors have it."""
    return tuple(getattr(tensor, "shape", ()))


class RawTensor(Protocol):
    """An input that may be absent, and then has no bytes."""

    raw: T.Buffer
