"""Stable sorts of each row of a buffer, and the largest keys of each row."""

from __future__ import annotations

from typing import NamedTuple, cast

from ferrule import lang as T
from ferrule import target, workspace
from ferrule.primitives.annotations import (
    Index,
    KeepInRow,
    ReadInRow,
)
from ferrule.primitives.ordering import sort_code
from ferrule.primitives.radix import Sides
from ferrule.primitives.radix_cpu import CpuRadixSort
from ferrule.primitives.radix_gpu import GpuRadixSort

_LONGEST_ROW = 2**31 - 2**24  # Positions are int32, with room for a last, partial chunk.
_NO_VALUES = cast(T.Buffer, None)  # Typed so that `argsort(...).values` needs no test for None.


class Sorted(NamedTuple):
    """Buffers in the call's workspace. Row r is valid up to `counts[r]`."""

    keys: T.Buffer
    values: T.Buffer  # None after a `sort` of keys alone.
    counts: T.Buffer


def sort(
    keys: T.Buffer,
    values: T.Buffer | None = None,
    *,
    descending: bool = False,
    keep: KeepInRow | None = None,
) -> Sorted:
    """In host code: sort each row of `keys`, which is [rows, length], and move `values` along.

    Equal keys stay in order. NaN is the largest key, and -0.0 equals 0.0. With `keep(row, index)`,
    only the elements for which it holds take part.
    """
    if values is None:
        return _sort(keys, None, keys.dtype, descending, keep)
    _require_same_shape(keys, values)
    return _sort(keys, lambda row, index: values[row, index], values.dtype, descending, keep)


@T.inline
def _require_same_shape(keys: T.Buffer, values: T.Buffer) -> None:
    T.static_assert(values.ndim == keys.ndim, "values must have the shape of the keys")
    for wanted, found in zip(keys.shape, values.shape, strict=True):
        assert found == wanted, (
            f"an axis of the values has {found} elements, not the keys' {wanted}"
        )


def argsort(keys: T.Buffer, *, descending: bool = False, keep: KeepInRow | None = None) -> Sorted:
    """Like `sort`, with each key's int32 index in its row as the value."""
    return _sort(keys, lambda _, index: index, "int32", descending, keep)


@T.inline
def top_k(keys: T.Buffer, k: Index, *, largest: bool = True) -> Sorted:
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
def _sort(
    keys: T.Buffer,
    value: ReadInRow | None,
    value_type: str,
    descending: bool,
    keep: KeepInRow | None,
) -> Sorted:
    T.static_assert(keys.ndim == 2, "keys must be [rows, length]; for one row, use .view(1, -1)")
    rows, length = T.int64(keys.shape[0]), T.int64(keys.shape[1])
    assert length <= _LONGEST_ROW, f"a sorted row has at most {_LONGEST_ROW} keys, not {length}"
    both = workspace((2, rows, length), keys.dtype)
    sides = Sides(
        both,
        both if value is None else workspace((2, rows, length), value_type),
        workspace((rows,), "int32"),
    )
    result = Sorted(
        sides.keys[0, :], _NO_VALUES if value is None else sides.values[0, :], sides.counts
    )
    is_kept = keep or (lambda row, index: True)
    is_gpu = T.meta_var(target().device == "cuda")
    if length <= 48 or (is_gpu and (length <= 256 or rows * length <= 2**26 // length)):
        _sort_by_counting(keys, value, descending, is_kept, result, 32 if is_gpu else 1)
    else:
        (GpuRadixSort if is_gpu else CpuRadixSort)(keys, value, descending, is_kept, sides).run()
    return result


@T.inline
def _sort_by_counting(
    keys: T.Buffer,
    value: ReadInRow | None,
    descending: bool,
    keep: KeepInRow,
    result: Sorted,
    lanes: int,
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
