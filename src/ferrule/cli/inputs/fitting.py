"""Giving an array the type and shape that an input declares, without losing anything unsaid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.errors import FileError
from ferrule.ir.types import SCALARS
from ferrule.runtime import host_arrays
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array, Dimension, Shape, format_shape


def _by_index(index: Shape) -> str:
    return f"element {list(index)}"


def convert(
    array: Array,
    dtype: str,
    note: Callable[[str], None],
    locate: Callable[[Shape], str] = _by_index,
) -> Array:
    """The same values in another type. Rounding is noted, and any other change refused."""
    target = SCALARS[dtype]
    if array.dtype.name == dtype:
        return array.astype(NUMPY_TYPES[dtype], copy=False)
    if array.dtype.kind not in "biuf" and array.dtype.name not in SCALARS:
        raise FileError(f"expected real numbers, but it holds {array.dtype}")
    with np.errstate(all="ignore"):
        # On Linux a long double holds every 64-bit integer and every float exactly.
        exact = array.astype(np.longdouble)
        converted: Array = exact.astype(NUMPY_TYPES[dtype])
        if target.is_float:
            result = converted.astype(np.float64)
            lost = ~np.isfinite(result) & (result != exact) & ~np.isnan(exact)
            allowed = f"up to {target.largest_finite:g}"
        else:
            lost = (exact != np.floor(exact)) | (exact < target.lowest) | (exact > target.highest)
            allowed = f"the whole numbers from {target.lowest} to {target.highest}"
        if lost.any():
            index = tuple(map(int, np.unravel_index(np.argmax(lost), lost.shape)))
            raise FileError(f"{locate(index)} is {array[index]}, but {dtype} holds {allowed}")
        if target.is_float and (rounded := np.isfinite(exact) & (result != exact)).any():
            change = float(np.abs(result - exact)[rounded].max())
            note(f"{rounded.sum():,} values were rounded to {dtype}, by at most {change:.2g}")
    return converted


def fits(shape: Shape, declared: Sequence[Dimension]) -> bool:
    """Whether the shapes agree, once leading extents of 1 are added or dropped."""
    extra = max(len(shape) - len(declared), 0)
    return all(extent == 1 for extent in shape[:extra]) and all(
        not isinstance(dimension, int) or dimension == extent
        for dimension, extent in zip(declared, _with_rank(shape, len(declared)), strict=True)
    )


def _with_rank(shape: Shape, rank: int) -> Shape:
    return ((1,) * rank + shape)[len(shape) :]


def can_flatten(shape: Shape, declared: Sequence[Dimension]) -> bool:
    """Whether a matrix, read row by row, is one vector of the declared length."""
    size = math.prod(shape)
    is_vector = len(declared) == 1 and shape[1:] == (1,)
    return len(shape) == 2 and (is_vector or size in declared[-1:]) and fits((size,), declared)


def reshape(array: Array, declared: Sequence[Dimension], note: Callable[[str], None]) -> Array:
    host_arrays.check_shape("the array", array.shape)
    shape = array.shape
    if not fits(shape, declared):
        if not can_flatten(shape, declared):
            raise FileError(
                f"expected the shape {format_shape(declared)}, but it holds {format_shape(shape)}"
            )
        if 1 not in shape:
            note(f"its {shape[0]} rows of {shape[1]} were joined into one of {array.size}")
        shape = (array.size,)
    return np.require(array, requirements=["C", "A", "W"]).reshape(_with_rank(shape, len(declared)))
