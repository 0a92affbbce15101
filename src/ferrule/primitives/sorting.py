"""Stable sorts of each row of a buffer, and the largest keys of each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule import lang as T
from ferrule import target, workspace
from ferrule.primitives.ordering import sort_code
from ferrule.primitives.radix_cpu import CpuRadixSort
from ferrule.primitives.radix_gpu import GpuRadixSort

Predicate = Callable[[Any, Any], Any]
_LONGEST_ROW = 2**31 - 2**24  # Positions are int32, with room for a last, partial chunk.


class Sorted(NamedTuple):
    """Buffers in the call's workspace. Row r is valid up to `counts[r]`."""

    keys: Any
    values: Any
    counts: Any


def sort(
    keys: Any, values: Any = None, *, descending: bool = False, keep: Predicate | None = None
) -> Sorted:
    """In host code: sort each row of `keys`, which is [rows, length], and move `values` along.

    Equal keys stay in order. NaN is the largest key, and -0.0 equals 0.0. With `keep(row, index)`,
    only the elements for which it holds take part.
    """
    if values is None:
        return _sort(keys, None, None, descending, keep)  # type: ignore[no-any-return]
    _require_same_shape(keys, values)
    return _sort(keys, lambda row, index: values[row, index], values.dtype, descending, keep)  # type: ignore[no-any-return]


@T.inline
def _require_same_shape(keys: Any, values: Any) -> None:
    T.static_assert(values.ndim == keys.ndim, "values must have the shape of the keys")
    for wanted, found in zip(keys.shape, values.shape, strict=True):
        assert found == wanted, (
            f"an axis of the values has {found} elements, not the keys' {wanted}"
        )


def argsort(keys: Any, *, descending: bool = False, keep: Predicate | None = None) -> Sorted:
    """Like `sort`, with each key's int32 index in its row as the value."""
    return _sort(keys, lambda _, index: index, "int32", descending, keep)  # type: ignore[no-any-return]


@T.inline
def top_k(keys: Any, k: Any, *, largest: bool = True) -> Sorted:
    """In host code: the first `k` results of `argsort`, largest first, without sorting the rest."""
    rows, length = keys.shape
    assert 0 <= k <= length, f"k must be from 0 to the length of a row, {length}, but is {k}"
    # Each of these groups has a best key. At least k keys are as good as the k-th of those, and
    # few others are.
    groups = T.min(length, 2 * T.int64(k) + 1001)
    best = workspace((rows, groups), sort_code(T.cast(0, keys.dtype)).dtype)
    for i in T.parallel(rows * groups):
        row, group = divmod(i, groups)
        code = sort_code(keys[row, group], largest)
        for index in T.serial(group + groups, length, groups, unroll=8):
            code = T.min(code, sort_code(keys[row, index], largest))
        best[row, group] = code
    bounds = sort(best).keys
    found = argsort(
        keys,
        descending=largest,
        keep=lambda row, i: k > 0 and sort_code(keys[row, i], largest) <= bounds[row, k - 1],
    )
    for row in T.parallel(rows):
        found.counts[row] = k
    return Sorted(found.keys[:, :k], found.values[:, :k], found.counts)


@T.inline
def _sort(keys: Any, value: Any, value_type: Any, descending: bool, keep: Any) -> Sorted:
    T.static_assert(keys.ndim == 2, "keys must be [rows, length]; for one row, use .view(1, -1)")
    rows, length = T.int64(keys.shape[0]), T.int64(keys.shape[1])
    assert length <= _LONGEST_ROW, f"a sorted row has at most {_LONGEST_ROW} keys, not {length}"
    sides = Sorted(
        workspace((2, rows, length), keys.dtype),
        None if value is None else workspace((2, rows, length), value_type),
        workspace((rows,), "int32"),
    )
    result = Sorted(sides.keys[0], None if value is None else sides.values[0], sides.counts)
    is_kept = keep or (lambda row, index: True)
    is_gpu = T.meta_var(target().device == "cuda")
    if length <= 48 or (is_gpu and (length <= 256 or rows * length <= 2**26 // length)):
        _sort_by_counting(keys, value, descending, is_kept, result, 32 if is_gpu else 1)
    else:
        (GpuRadixSort if is_gpu else CpuRadixSort)(keys, value, descending, is_kept, sides).run()
    return result


@T.inline
def _sort_by_counting(
    keys: Any, value: Any, descending: bool, keep: Any, result: Sorted, lanes: int
) -> None:
    """A key's place is the number of keys before it. For few keys, that beats many launches."""
    rows, length = T.int64(keys.shape[0]), T.int32(keys.shape[1])
    places = length + 1  # The extra one is past all keys, so its place is their count.
    T.device_entry("sort_by_counting")
    lane, team = T.thread_id([lanes, 8])
    row, index = divmod(T.cta_id([T.ceildiv(rows * places, 8)]) * 8 + team, places)
    if row >= rows or (index < length and not keep(row, index)):
        return
    own = sort_code(keys[row, index] if index < length else T.cast(0, keys.dtype), descending)
    own = own if index < length else T.max_value(own.dtype)
    place = 0
    for other in T.serial(lane, length, lanes, unroll=4):
        code = sort_code(keys[row, other], descending)
        place += T.bool(keep(row, other)) & ((code < own) | ((code == own) & (other < index)))
    place = T.cuda.warp_sum(place, lanes)
    if lane == 0 and index == length:
        result.counts[row] = place
    elif lane == 0:
        result.keys[row, place] = keys[row, index]
        if value is not None:
            result.values[row, place] = value(row, index)
