"""The indices of the non-zero elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import (
    Examples,
    Index,
    InputSpec,
    TensorT,
)
from ferrule.ops.calls import checked_capacity, padded, reused
from ferrule.ops.limits import MAX_RANK
from ferrule.plugins.calling.access import direct
from ferrule.primitives import select_values


@ferrule.plugin(namespace="ferrule")
class NonZeroPlugin:
    """The indices of the non-zero elements in row-major order, and their number."""

    x = ferrule.Input()
    row_order: bool = ferrule.field(default=True, name="rowOrder")
    index_dtype: Literal["int32", "int64"] = "int32"
    capacity: int = -1  # When not -1, the indices are cut or padded to this many.
    fill: int = -1

    def validate(self) -> None:
        ferrule.require(self.capacity >= -1, f"capacity cannot be {self.capacity}; -1 turns it off")
        if self.index_dtype == "int32":
            fits = (self.fill >= -(2**31)) & (self.fill < 2**31)
            ferrule.require(fits, f"fill is {self.fill}, which does not fit int32 indices")

    def outputs(self, x: InputSpec) -> tuple[ferrule.TensorSpec, int]:
        count = ferrule.size_tensor(upper=x.size, opt=x.size // 2, dtype=self.index_dtype)
        length = count if self.capacity < 0 else self.capacity
        shape = (length, x.ndim) if self.row_order else (x.ndim, length)
        return ferrule.TensorSpec(shape, self.index_dtype), count

    def enqueue(self, x: T.Buffer, indices: T.Buffer, count: T.Buffer) -> None:
        results, total = indices.view(-1), count.view(1)
        rank, capacity, row_order, fill = x.ndim, self.capacity, self.row_order, self.fill
        extents = [x.shape[-1 - axis] for axis in range(MAX_RANK)]  # From the last axis back.
        is_small = x.size < 2**32  # Dividing in 32 bits is several times as quick.
        on_cpu = T.meta_var(ferrule.target().device == "cpu")
        by_width = T.meta_var(_Divisor(T.max(T.uint32(extents[0]), 1)) if on_cpu else None)

        def place(position: Index, axis: Index) -> Index:
            if row_order:
                return position * rank + axis
            return axis * (total[0] if capacity < 0 else capacity) + position

        def write_flat(position: T.Value, index: T.Value) -> None:
            _stream(results, position, [index])

        def pair(index: T.Value) -> tuple[T.Value, T.Value]:
            if by_width is not None:
                return by_width.divmod(T.uint32(index))
            return divmod(T.uint32(index), T.max(T.uint32(extents[0]), 1))

        def write_pair(position: T.Value, index: T.Value) -> None:
            # Two separate stores would each fill only half of every sector.
            _stream(results, 2 * position, pair(index))

        def write_axis(axis: int, position: T.Value, index: T.Value) -> None:
            _stream(results, place(position, axis), [pair(index)[axis]])

        def write_coordinates(position: T.Value, index: T.Value, is_unrolled: bool) -> None:
            rest = index
            for back in T.serial(MAX_RANK, unroll=is_unrolled):
                if back == rank - 1:
                    results[place(position, 0)] = rest
                    return
                # Indexing at run time would put the extents in local memory.
                chosen = sum(T.Select(back == i, each, 0) for i, each in enumerate(extents))
                extent = T.max(T.cast(chosen, rest.dtype), 1)
                rest, results[place(position, rank - 1 - back)] = divmod(rest, extent)

        def write_any(position: T.Value, index: T.Value) -> None:
            if not is_small:  # Unrolled, these divisions would be most of the code.
                write_coordinates(position, index, False)
            elif rank > 0:
                write_coordinates(position, T.uint32(index), True)

        def pad(position: T.Value) -> None:
            for axis in T.serial(rank, unroll=False):
                results[place(position, axis)] = fill

        found = select_values(x, T.bool, count, capacity=capacity)
        if rank == 1:
            found.for_each(write_flat, pad=pad)
        elif rank == 2 and is_small and not row_order:
            rows = [(partial(write_axis, axis), partial(place, 0, axis)) for axis in range(2)]
            found.for_each(rows, pad=pad)
        elif rank == 2 and is_small and T.is_aligned(results, 16):
            found.for_each(write_pair, pad=pad)
        else:
            found.for_each(write_any, pad=pad)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        def sparse(*shape: int) -> np.ndarray:
            return (rng.standard_normal(shape) * (rng.random(shape) < 0.3)).astype(np.float32)

        yield {}, (sparse(28, 28),)
        yield {}, (np.array([0.0, -0.0, np.nan, -np.inf, 1e-45], np.float32),)
        yield {}, (sparse(),)
        yield {"capacity": 9}, (sparse(20),)
        yield {"capacity": 9, "rowOrder": False}, (sparse(2, 3, 4),)
        yield {"rowOrder": False}, (sparse(3, 70, 101),)
        yield {"rowOrder": False}, (sparse(60, 101),)
        yield {"capacity": 9, "rowOrder": False}, (sparse(5, 7),)
        yield {"capacity": 1500}, (sparse(4200),)
        yield {"capacity": 50, "fill": 7, "index_dtype": "int64"}, (sparse(9, 11),)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = np.argwhere(x != 0).astype(self.index_dtype)
        count = np.array(len(found), self.index_dtype)
        found = padded(found, self.capacity, self.fill)
        return found if self.row_order else found.T, count


@T.meta_class
class _Divisor:
    """Divides uint32 by multiplying. Made in host code, or each result would pay for a division."""

    def __init__(self, divisor: T.Value) -> None:
        self._divisor, self._reciprocal = divisor, _reciprocal(divisor)

    @T.inline
    def divmod(self, value: T.Value) -> tuple[T.Value, T.Value]:
        quotient = T.uint32(value * self._reciprocal >> 32)  # At most one short.
        quotient += T.uint32(value - quotient * self._divisor >= self._divisor)
        return quotient, value - quotient * self._divisor


@T.inline
def _reciprocal(divisor: T.Value) -> T.Value:
    reciprocal = T.uint64(2**32) // divisor
    return reciprocal


@T.inline
def _stream(results: T.Buffer, at: Index, values: Iterable[T.Value]) -> None:
    """One store of one or two values, which a GPU marks to be evicted first."""
    indices = [T.cast(value, results.dtype) for value in values]
    if ferrule.target().device == "cuda":
        form = f"{'v2.' * (len(indices) - 1)}{results.dtype.replace('int', 's')}"
        T.ptx[f"st.global.cs.{form}"](results.ptr_to([at]), *indices)
    else:
        for i, index in enumerate(indices):
            results[at + i] = index


@reused("NonZeroPlugin")
def _call(
    creator: ferrule.Creator, row_order: bool, index_dtype: object, capacity: int, fill: int
) -> Callable[..., object]:
    dtype = ferrule.TensorSpec((), index_dtype).dtype  # Its name, from any library's spelling.
    plugin = creator(rowOrder=row_order, index_dtype=dtype, capacity=capacity, fill=fill)
    return direct(plugin, True, capacity >= 0)


def nonzero(x: TensorT, row_order: bool = True, index_dtype: object = "int64") -> TensorT:
    """The indices of the non-zero elements of `x`, as K x rank, or rank x K without `row_order`.

    NaN is non-zero and -0.0 is zero. On a GPU the call waits for K, to allocate the result.
    """
    indices: TensorT = _call(row_order, index_dtype, -1, -1)(x)[0]
    return indices


def nonzero_padded(
    x: TensorT,
    capacity: int,
    *,
    fill: int = -1,
    row_order: bool = True,
    index_dtype: object = "int64",
) -> tuple[TensorT, TensorT]:
    """The first `capacity` results of `nonzero`, padded with `fill`, and the true count.

    It never waits, so a CUDA graph can capture it.
    """
    capacity = checked_capacity(capacity)
    indices, count = _call(row_order, index_dtype, capacity, fill)(x)
    return indices, count
