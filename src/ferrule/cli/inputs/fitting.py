"""Giving an array the type and shape that an input declares, without losing anything unsaid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes
import numpy as np

from ferrule.errors import FileError
from ferrule.ir.types import SCALARS
from ferrule.runtime import host_arrays
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array, Dimension, Shape, format_shape

_BLOCK_ELEMENTS = 1 << 16


class Converter:
    """Gives values another type, a block at a time. Any change but rounding is refused."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._rounded, self._largest_change = 0, 0.0

    def convert(
        self, values: Array, locate: Callable[[int], str], *, from_decimal: bool = False
    ) -> Array:
        """`locate` names the place of a flat index."""
        target = SCALARS[self._dtype]
        # On Linux a long double holds every 64-bit integer exactly.
        is_wide = values.dtype.itemsize >= 8 and values.dtype.name != "float64"
        with np.errstate(all="ignore"):
            exact: Array = values.astype(np.longdouble if is_wide else np.float64, copy=False)
            converted: Array = exact.astype(NUMPY_TYPES[self._dtype])
            result = converted.astype(exact.dtype)
            if target.is_float:
                changed = (result != exact) & ~np.isnan(exact)
                lost = changed & ~np.isfinite(result)
                allowed = f"up to {target.largest_finite:g}"
            else:
                changed = lost = (
                    (result != exact) | (exact < target.lowest) | (exact >= target.highest + 1)
                )
                allowed = f"the whole numbers from {target.lowest} to {target.highest}"
            if lost.any():
                index = int(np.argmax(lost))
                value = str(values.flat[index]).removesuffix(".0")
                raise FileError(f"{locate(index)} is {value}, but {self._dtype} holds {allowed}")
            exact, result = exact[changed], result[changed]
            if from_decimal and exact.size:
                digits = ml_dtypes.finfo(converted.dtype).precision
                exact, result = _without_spellings(exact, result, digits)
        self._rounded += exact.size
        self._largest_change = max(self._largest_change, np.abs(result - exact).max(initial=0))
        return converted

    def report(self, note: Callable[[str], None]) -> None:
        if self._rounded:
            note(
                f"{self._rounded:,} values were rounded to {self._dtype}, "
                f"by at most {float(self._largest_change):.2g}"
            )


def _without_spellings(written: Array, stored: Array, digits: int) -> tuple[Array, Array]:
    """Leaves out a number like 0.1, which is how its float32 is printed, and so loses nothing.

    A type that always keeps `digits` decimal digits is printed with up to three more.
    """
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(written))))
    differs = np.ones(written.shape, bool)
    for _ in range(4):
        scaled = written * scale
        differs &= ~(np.abs(np.rint(stored * scale) - scaled) < 1e-5)
        scale *= 10
    return written[differs], stored[differs]


def convert(array: Array, dtype: str, note: Callable[[str], None]) -> Array:
    """The same values in another type. Rounding is noted, and any other change refused."""
    if array.dtype.name == dtype:
        return array.astype(NUMPY_TYPES[dtype], copy=False)
    if array.dtype.kind not in "biuf" and array.dtype.name not in SCALARS:
        raise FileError(f"expected real numbers, but it holds {array.dtype}")

    def locate(start: int, index: int) -> str:
        return f"element {list(map(int, np.unravel_index(start + index, array.shape)))}"

    converter, flat = Converter(dtype), array.reshape(-1)
    result = np.empty(array.size, NUMPY_TYPES[dtype])
    for start in range(0, array.size, _BLOCK_ELEMENTS):
        block = slice(start, start + _BLOCK_ELEMENTS)
        result[block] = converter.convert(flat[block], partial(locate, start))
    converter.report(note)
    return result.reshape(array.shape)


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
