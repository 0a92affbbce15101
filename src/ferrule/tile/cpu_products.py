"""The vectorised product of two matrices in one CPU thread's own memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import lang as T
from ferrule.ir.types import INT64
from ferrule.lang.core.values import Value, as_constant
from ferrule.tile.emit import let, loop, unrolled


def add_product(
    sums: T.Buffer,
    a: T.Buffer,
    b: T.Buffer,
    vector_bytes: int,
    allocate: Callable[[Sequence[int], str], T.Buffer] = T.alloc_local,
) -> None:
    """`sums += a @ b`, all of one type. Either factor may be a transposed view.

    `allocate` gives the room for a copy of `b`, if one is needed.
    """
    if b.is_dense:
        _multiply_rows(vector_bytes, sums, a, b)
    elif a.is_dense and a.shape[0] <= 8:
        _multiply_along_depth(vector_bytes, sums, a, b.permute(1, 0))
    else:
        _multiply_rows(vector_bytes, sums, a, _packed(b, allocate(_extents(b), b.dtype)))


def _extents(matrix: T.Buffer) -> list[int]:
    return [as_constant(extent, "the extent of a matrix") for extent in matrix.shape]


def _lanes(vector_bytes: int, extent: int, dtype: str) -> tuple[int, str]:
    lanes = math.gcd(extent, vector_bytes // 4)
    return lanes, f"{dtype}x{lanes}" if lanes > 1 else dtype


def _multiply_rows(vector_bytes: int, sums: T.Buffer, a: T.Buffer, b: T.Buffer) -> None:
    """A patch of the sums stays in vector registers while the depth is run through."""
    (rows, columns), depth = _extents(sums), a.shape[1]
    lanes, vector = _lanes(vector_bytes, columns, sums.dtype)
    registers = 24 if vector_bytes == 64 else 12
    wide = _largest_divisor(columns // lanes, registers // 6)
    high = _largest_divisor(rows, min(registers // wide, 8))
    with (
        loop("column", 0, columns, wide * lanes, dtype=INT64) as column,
        loop("row", 0, rows, high, dtype=INT64) as row,
    ):
        patch = T.alloc_local((high, wide), vector)
        with unrolled([high, wide]) as (i, j):
            patch[i, j] = sums.vload([row + i, column + j * lanes], vector)
        with (
            loop("k", 0, depth, unroll=False, dtype=INT64) as k,
            unrolled([high, wide]) as (i, j),
        ):
            right = b.vload([k, column + j * lanes], vector)
            patch[i, j] = _multiply_add(T.cast(a[row + i, k], vector), right, patch[i, j])
        with unrolled([high, wide]) as (i, j):
            sums.vstore([row + i, column + j * lanes], patch[i, j])


def _multiply_along_depth(vector_bytes: int, sums: T.Buffer, a: T.Buffer, b: T.Buffer) -> None:
    """With few rows, transposing `b` would take longer than the product."""
    lanes, vector = _lanes(vector_bytes, _extents(a)[1], sums.dtype)
    with (
        loop("row", 0, sums.shape[0], dtype=INT64) as row,
        loop("column", 0, sums.shape[1], dtype=INT64) as column,
    ):
        total = T.alloc_local((1,), vector)
        total[0] = T.cast(0, vector)
        with loop("k", 0, a.shape[1], lanes, dtype=INT64) as k:
            left, right = a.vload([row, k], vector), b.vload([column, k], vector)
            total[0] = _multiply_add(left, right, total[0])
        folded = let("total", total[0])
        while (lanes := lanes // 2) > 0:
            low, high = (T.Shuffle([folded], [*range(at, at + lanes)]) for at in (0, lanes))
            folded = let("total", low + high)
        sums[row, column] = sums[row, column] + folded


def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return T.fma(a, b, total) if total.dtype.startswith("float") else a * b + total


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def _packed(transposed: T.Buffer, copy: T.Buffer) -> T.Buffer:
    """A copy whose rows are contiguous. It is made in strips, whose lines stay in the cache."""
    rows, columns = _extents(transposed)
    strip = math.gcd(columns, 16)
    with (
        loop("column", 0, columns, strip, dtype=INT64) as column,
        loop("row", 0, rows, unroll=False, dtype=INT64) as row,
        unrolled([strip]) as (j,),
    ):
        copy[row, column + j] = transposed[row, column + j]
    return copy
