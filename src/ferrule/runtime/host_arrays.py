"""Element types and shapes of host arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule.errors import ArgumentError
from ferrule.ir.types import SCALARS
from ferrule.runtime import limits
from ferrule.runtime.tensor import dtype_name, numpy_dtype

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
# A number is fixed. A name or None is chosen at run time, and equal names have equal extents.
Dimension: TypeAlias = int | str | None

NUMPY_TYPES = {name: numpy_dtype(name) for name in SCALARS}
ALIGNMENT = 64


def check_shape(what: str, shape: Sequence[object]) -> None:
    """Refuses what is not a list of extents within the limits."""
    limits.check(f"the rank of {what}", len(shape), limits.RANK)
    elements = 1
    for extent in shape:
        if type(extent) is not int or extent < 0:
            raise ArgumentError(
                f"the extents of {what} must be integers, 0 or more: got {extent!r}"
            )
        elements *= max(extent, 1)
    limits.check(f"the number of elements of {what}", elements, limits.ELEMENTS)


def byte_size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * NUMPY_TYPES[dtype].itemsize


def format_shape(shape: Sequence[Dimension]) -> str:
    return f"[{', '.join('?' if extent is None else str(extent) for extent in shape)}]"


def format_range(low: Shape, high: Shape) -> str:
    return format_shape([a if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True)])


def raw_bytes(array: Array) -> Array:
    """The memory of an array in row-major order. The narrow floats have no buffer protocol."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def frozen_copy(array: Array) -> Array:
    """A read-only copy, dense, in native byte order and aligned for vector loads."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + array.nbytes].view(NUMPY_TYPES[dtype_name(array.dtype.name)])
    copy = copy.reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy
