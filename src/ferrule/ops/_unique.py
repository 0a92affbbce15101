"""The distinct values of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T
from ferrule.ops.annotations import (
    Examples,
    InputSpec,
    TensorT,
)
from ferrule.ops.calls import checked_capacity, padded, reused
from ferrule.plugins.calling.access import direct
from ferrule.primitives import argsort, scan, select, sort


@ferrule.plugin(namespace="ferrule")
class UniquePlugin:
    """The distinct values in ascending order, where and how often they occur, and their number."""

    x = ferrule.Input("float32", "float16", "bfloat16", "int32", "int64")
    with_indices: Literal[True, False] = True  # Without it, `first` and `inverse` are empty.
    with_counts: bool = True  # Without it, `counts` is empty.
    capacity: int = -1  # When not -1, the results are cut or padded with zeros to this many.

    def validate(self) -> None:
        ferrule.require(self.capacity >= -1, f"capacity cannot be {self.capacity}; -1 turns it off")

    def outputs(self, x: InputSpec) -> tuple[ferrule.TensorSpec | int, ...]:
        count = ferrule.size_tensor(upper=x.size, dtype="int64")
        length = count if self.capacity < 0 else self.capacity
        first = TensorSpec((length if self.with_indices else 0,), "int64")
        inverse = TensorSpec((x.size if self.with_indices else 0,), "int64")
        counts = TensorSpec((length if self.with_counts else 0,), "int64")
        return TensorSpec((length,), x.dtype), first, inverse, counts, count

    def enqueue(
        self,
        x: T.Buffer,
        values: T.Buffer,
        first: T.Buffer,
        inverse: T.Buffer,
        counts: T.Buffer,
        count: T.Buffer,
    ) -> None:
        ordered = (argsort if self.with_indices else sort)(x.view(1, -1))
        keys = ordered.keys[0, :]
        starts = ferrule.workspace((x.size,), "int32")  # Of the runs of equal keys.

        def starts_run(i: T.Value) -> T.Value:
            previous, key = keys[T.max(T.int32(i) - 1, 0)], keys[i]
            # All NaNs are one.
            return (T.int32(i) == 0) | ((previous != key) & (previous == previous))

        def note_value(run: T.Value, start: tuple[T.Value, T.Value]) -> None:
            i, key = start
            if self.with_counts:
                starts[run] = i
            if T.uint64(run) < T.uint64(self.capacity):
                values[run] = key

        def note_run(i: T.Value, runs: T.Value) -> None:
            inverse[ordered.values[0, i]] = runs - 1
            if starts_run(i):
                starts[runs - 1] = i

        if self.with_indices:
            scan(x.size, starts_run, note_run, identity=T.int32(0), total=count)
        else:
            select(x.size, starts_run, count).for_each(note_value, read=lambda i: (i, keys[i]))
        unfinished = x.size if self.with_indices or self.with_counts else 0
        for run in T.parallel(unfinished if self.capacity < 0 else self.capacity):
            is_found = run < count[()]
            if is_found or self.capacity >= 0:
                if self.with_indices or not is_found:
                    values[run] = keys[starts[run]] if is_found else T.cast(0, x.dtype)
                if self.with_indices:
                    first[run] = ordered.values[0, starts[run]] if is_found else 0
                if self.with_counts:
                    stop = starts[run + 1] if run + 1 < count[()] else x.size
                    counts[run] = stop - starts[run] if is_found else 0

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        yield {}, (np.array([3, np.nan, 1, 3, -np.inf, np.nan, 0], np.float32),)
        yield {"capacity": 600}, (rng.integers(0, 500, 20_000).astype(np.float32),)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        flat = x.ravel() if x.dtype.kind == "i" else x.ravel().astype(np.float32)
        found = np.unique(flat, return_index=True, return_inverse=True, return_counts=True)
        values, first, counts = (padded(found[i], self.capacity, 0) for i in (0, 1, 3))
        indices = (first, found[2]) if self.with_indices else (first[:0], found[2][:0])
        counts = counts if self.with_counts else counts[:0]
        return values.astype(x.dtype), *indices, counts, np.array(len(found[0]), np.int64)


@reused("UniquePlugin")
def _call(
    creator: ferrule.Creator, index: bool, inverse: bool, counts: bool, capacity: int
) -> Callable[..., object]:
    plugin = creator(
        with_indices=bool(index or inverse), with_counts=bool(counts), capacity=capacity
    )
    return direct(plugin, True, index, inverse, counts, capacity >= 0)


def _unique(
    x: TensorT, index: bool, inverse: bool, counts: bool, capacity: int
) -> tuple[TensorT, ...]:
    results = _call(index, inverse, counts, capacity)(x)
    return tuple([result for result in results if result is not None])


def unique(
    x: TensorT,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    """The distinct values of `x` in ascending order, as `numpy.unique` gives them for `x.ravel()`.

    Each option adds an int64 result: where each value first occurs, each element's position among
    the values, and how often each value occurs. On a GPU the call waits for their number.
    """
    results = _unique(x, return_index, return_inverse, return_counts, -1)
    return results[0] if len(results) == 1 else results


def unique_padded(
    x: TensorT,
    capacity: int,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[TensorT, ...]:
    """The results of `unique` for the first `capacity` values, padded with 0, and the true count.

    It never waits, so a CUDA graph can capture it.
    """
    return _unique(x, return_index, return_inverse, return_counts, checked_capacity(capacity))
