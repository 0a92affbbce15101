"""The kernels of `scatter_reduce`.

They see the elements that are scattered as [outer, length, inner], where `length` is their extent
along `dim`, and x as [outer, extent, inner]. A *row* is `inner` adjacent elements of either.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.limits import MAX_RANK

if TYPE_CHECKING:
    from ferrule.ops._scatter_reduce import ScatterReducePlugin

# For each reduction, the value that changes no total.
_FLOAT_IDENTITIES = {"sum": -0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}
_INTEGER_IDENTITIES = {"sum": 0, "prod": 1, "amax": -(2**63), "amin": 2**63 - 1}
_ITEMS = 2  # For one GPU thread.
_ROW_ITEMS = {1: 4, 2: 2, 4: 2}
_VECTOR_REDUCTIONS = {2: "prod", 4: "sum"}  # By the lanes of one atomic.
_AHEAD = 16  # How many rows before their use a CPU asks for them.
_OUTSIDE = "an index is outside x"


class _Run(NamedTuple):
    """Adjacent elements of src, and where in x they go."""

    values: T.Value
    place: T.Value
    row: T.Value
    column: T.Value
    is_inside: T.Value
    is_wanted: T.Value  # A thread past the end loads the last run again.


class _Divisor(NamedTuple):
    """Divides numbers below 2^31 by multiplying. A GPU's division takes some 20 instructions."""

    value: T.Value
    factor: T.Value
    shift: T.Value

    def divide(self, number: T.Value) -> tuple[T.Value, T.Value]:
        quotient = T.uint32(T.uint64(number) * T.uint64(self.factor) >> self.shift)
        return quotient, number - quotient * self.value


@T.inline
def _divisor(value: Index) -> _Divisor:
    """With `T.let` the host works these out, and not each thread."""
    shift: T.let = T.uint32(63 - T.clz(T.uint32(value - 1)))
    factor: T.let = T.uint32(((T.uint64(1) << shift) - 1) // T.uint64(value) + 1)
    return _Divisor(T.uint32(value), factor, shift)


@T.meta_class
class Scatter:
    """One call. The reduction is a run-time value, so that each kernel is compiled only once."""

    def __init__(
        self, plugin: ScatterReducePlugin, x: T.Buffer, index: T.Buffer, src: T.Buffer, y: T.Buffer
    ) -> None:
        self.given, self.results = x.view(-1), y.view(-1)
        self.indices, self.sources = index.view(-1), src.view(-1)
        self.is_gpu, self.is_float = ferrule.target().device == "cuda", "float" in x.dtype
        self.dtype = "float32" if self.is_float else "int64"
        self.identities = _FLOAT_IDENTITIES if self.is_float else _INTEGER_IDENTITIES
        self.include_self, self.is_mean = plugin.include_self, plugin.reduce == "mean"
        self.does = {name: plugin.reduce == name for name in ("replace", *self.identities)}
        self.does["sum"] |= self.is_mean
        self.x, self.index, self.src, self.broadcasts = x, index, src, plugin.broadcast_index
        self.dim = T.int32(T.Select(plugin.dim < 0, plugin.dim + x.ndim, plugin.dim))

        self.size = T.Select(self.broadcasts, src.size, index.size)
        self.outer, self.inner = T.prod(x.shape[: self.dim]), T.prod(x.shape[self.dim + 1 :])
        self.length, self.extent = src.shape[self.dim], x.shape[self.dim]
        index_outer = T.prod(index.shape[: self.dim])
        self.index_inner = T.prod(index.shape[self.dim + 1 :])
        self.is_regular = (
            (self.size == src.size)
            & (self.size < 2**31)
            & (T.prod(src.shape[: self.dim]) == self.outer)
            & (T.prod(src.shape[self.dim + 1 :]) == self.inner)
            & (index.shape[self.dim] == self.length)
            & ((index_outer == 1) | (index_outer == self.outer))
            & ((self.index_inner == 1) | (self.index_inner == self.inner))
        )
        self.index_step = T.Select(index_outer > 1, self.length, 0)  # In rows, along `outer`.
        # Where one index names a whole row, the hits are counted for rows.
        self.by_rows = self.is_regular & (self.index_inner == 1) & (self.inner > 1)

        reduces = plugin.reduce != "replace"
        self.is_counted = reduces & (self.is_mean | (self.include_self == 0))
        places = T.Select(self.by_rows, self.outer * self.extent, x.size)
        self.hits = ferrule.workspace((T.Select(self.is_counted, places, 0),), "int32")
        self.totals = self.results
        if x.dtype != self.dtype:
            self.totals = ferrule.workspace((T.Select(reduces, x.size, 0),), self.dtype)

    @T.inline
    def start(self) -> None:
        identity = T.cast(0, self.dtype)
        for name, value in self.identities.items():
            if self.does[name]:
                identity = value
        if self.does["replace"]:
            for i in T.parallel(self.given.size):
                self.results[i] = self.given[i]
            return
        for i in T.parallel(self.given.size):
            self.totals[i] = self.widened(self.given[i]) if self.include_self else identity
            if i < self.hits.size:
                self.hits[i] = 0

    @T.inline
    def finish(self) -> None:
        if self.is_counted or (self.x.dtype != self.dtype and not self.does["replace"]):
            for i in T.parallel(self.given.size):
                total, hits = self.totals[i], 1
                if self.is_counted:
                    hits = self.hits[i // self.inner if self.by_rows else i]
                if self.is_mean:
                    count = T.max(hits + self.include_self, 1)
                    total = total / count if self.is_float else total // count
                self.results[i] = T.cast(total, self.x.dtype) if hits else self.given[i]

    @T.inline
    def combine_all(self) -> None:
        """On the CPU no two workers share a place, so each place gets its values in order."""
        if self.size == 0:
            return
        if not self.is_regular:
            self.by_coordinates()
        elif self.is_gpu:
            self.on_gpu()
        elif self.inner == 1:
            self.by_elements_on_cpu()
        elif self.by_rows:
            self.by_rows_on_cpu()
        else:
            self.by_columns_on_cpu()

    @T.inline
    def by_coordinates(self) -> None:
        """For any shapes. The axes that a tensor lacks have an extent of 1."""
        x, index, src = (
            T.vector(*(tensor.shape[-1 - axis] for axis in range(MAX_RANK)))
            for tensor in (self.x, self.index, self.src)
        )
        shape, rank = src if self.broadcasts else index, self.x.ndim
        share = T.int64(1)
        if not self.is_gpu:
            whole, part = (T.prod(each.shape[self.dim :]) for each in (self.src, self.index))
            share = whole if self.broadcasts else part
        for first in T.parallel(0, self.size, share):
            for i in range(first, first + share):
                rest, place, position, source = i, T.int64(0), T.int64(0), T.int64(0)
                x_stride, index_stride, src_stride = T.int64(1), T.int64(1), T.int64(1)
                for axis in T.unroll(MAX_RANK):
                    if axis < rank:
                        rest, coordinate = divmod(rest, shape[axis])
                        place += 0 if rank - 1 - axis == self.dim else coordinate * x_stride
                        position += coordinate * index_stride if index[axis] > 1 else 0
                        source += coordinate * src_stride
                        x_stride *= x[axis]
                        index_stride *= index[axis]
                        src_stride *= src[axis]
                place += self.checked(self.indices[position]) * self.inner
                self.combine(place, self.sources[source])
                self.count(place)

    @T.inline
    def on_gpu(self) -> None:
        """Atomics are what takes the time, so those on one row are as wide as the GPU has them."""
        has_pairs = T.meta_var(self.is_float)
        has_fours = T.meta_var(self.is_float and ferrule.target().compute_capability >= 90)
        if not self.by_rows:
            self.in_threads(1, _ITEMS, by_rows=False)
        elif has_fours and self.does["sum"] and self.is_in_vectors(4):
            self.in_threads(4, _ROW_ITEMS[4], by_rows=True)
        elif has_pairs and self.does["prod"] and self.is_in_vectors(2):
            self.in_threads(2, _ROW_ITEMS[2], by_rows=True)
        else:
            self.in_threads(1, _ROW_ITEMS[1], by_rows=True)

    def is_in_vectors(self, lanes: int) -> T.Value:
        return (
            (self.inner % lanes == 0) & T.is_aligned(self.src, 16) & T.is_aligned(self.results, 16)
        )

    @T.inline
    def in_threads(self, lanes: int, items: int, by_rows: bool) -> None:
        """A thread has `items` runs of `lanes` elements, and loads all before its first atomic."""
        last, step = T.uint32(self.size - lanes), T.uint32(self.index_step)
        length, inner = _divisor(self.length), _divisor(self.inner)
        kind = T.meta_var(f"{self.x.dtype}x{lanes}" if lanes > 1 else self.x.dtype)

        def load(i: T.Value) -> _Run:
            first = T.min(i, last)
            row, column = inner.divide(first)
            block, along = length.divide(row)
            position = block * step + along
            at, is_inside = self.resolved(
                self.indices[position if by_rows else position * inner.value + column]
            )
            target = block * self.extent + at
            place, is_wanted = target * inner.value + column, is_inside & (i <= last)
            values = self.sources.vload([first], kind)
            return _Run(values, place, target, column, is_inside, is_wanted)

        for worker in T.parallel(T.uint32(T.ceildiv(self.size, 256 * items * lanes) * 256)):
            runs = [
                load(((worker // 256 * items + k) * 256 + worker % 256) * lanes)
                for k in range(items)
            ]
            for name in self.does if lanes == 1 else [_VECTOR_REDUCTIONS[lanes]]:
                if lanes > 1 or self.does[name]:
                    for run in runs:
                        if run.is_wanted:
                            self.combine_lanes(run.place, run.values, name, lanes)
            if self.is_counted:
                for run in runs:
                    if run.is_wanted and not (by_rows and run.column):
                        self.count(run.row if by_rows else run.place)
            # Last, since the compiler would put off each load of src until its index had passed.
            for run in runs:
                assert run.is_inside, _OUTSIDE

    @T.inline
    def combine_lanes(self, place: T.Value, values: T.Value, name: str, lanes: int) -> None:
        if lanes == 1:
            self.combine_atomically(place, values, name)
        elif name == "prod":
            _multiply_atomically(self.totals, place, T.cast(values, "float32x2"))
        else:
            sums = [T.float32(values[lane]) for lane in range(lanes)]
            T.ptx.red.global_.add.v4.f32(self.totals.ptr_to([place]), *sums)

    @T.inline
    def by_elements_on_cpu(self) -> None:
        for block in T.parallel(self.outer):
            for name in self.does:
                if self.does[name]:
                    for i in range(self.length):
                        at = self.checked(self.indices[block * self.index_step + i])
                        place = block * self.extent + at
                        self.combine_in_order(place, self.sources[block * self.length + i], name)
                        self.count(place)

    @T.inline
    def by_columns_on_cpu(self) -> None:
        inner = self.inner
        width = T.ceildiv(inner, 16 * T.ceildiv(T.multiprocessors(), self.outer)) * 16
        for worker in T.parallel(self.outer * T.ceildiv(inner, width)):
            block, part = divmod(worker, T.ceildiv(inner, width))
            for row in range(self.length):
                indices = self.indices[(block * self.index_step + row) * inner :]
                sources = self.sources[(block * self.length + row) * inner :]
                for name in self.does:
                    if self.does[name]:
                        for i in range(part * width, T.min((part + 1) * width, inner)):
                            place = (block * self.extent + self.checked(indices[i])) * inner + i
                            self.combine_in_order(place, sources[i], name)
                            self.count(place)

    @T.inline
    def by_rows_on_cpu(self) -> None:
        """Each worker reads every index, and takes the rows that go to its own part of x."""
        inner, parts = self.inner, T.ceildiv(T.multiprocessors(), self.outer)
        share = T.ceildiv(self.extent, parts)
        for worker in T.parallel(self.outer * parts):
            block, part = divmod(worker, parts)
            rows, targets = T.alloc_local((256,), "int64"), T.alloc_local((256,), "int64")
            for first in range(0, self.length, 256):
                count = 0
                for row in range(first, T.min(first + 256, self.length)):
                    at = self.checked(self.indices[block * self.index_step + row])
                    rows[count], targets[count] = (
                        block * self.length + row,
                        block * self.extent + at,
                    )
                    count += T.uint64(at - part * share) < T.uint64(
                        share
                    )  # With no branch to miss.
                for i in range(count):
                    later = T.min(i + _AHEAD, count - 1)
                    for column in range(0, T.min(inner, 128), 16):
                        T.ptx.prefetch.global_.L1(
                            self.sources.ptr_to([rows[later] * inner + column])
                        )
                        T.ptx.prefetch.global_.L1(
                            self.results.ptr_to([targets[later] * inner + column])
                        )
                    place, source = targets[i] * inner, rows[i] * inner
                    for name in self.does:
                        if self.does[name]:
                            for column in range(inner):
                                self.combine_in_order(
                                    place + column, self.sources[source + column], name
                                )
                    self.count(targets[i])

    @T.inline
    def resolved(self, given: T.Value) -> tuple[T.Value, T.Value]:
        """An index as it counts from the start, and whether it is inside x."""
        at = T.int64(given)
        at += self.extent if at < 0 else 0
        return at, T.uint64(at) < T.uint64(self.extent)

    @T.inline
    def checked(self, given: T.Value) -> T.Value:
        at, is_inside = self.resolved(given)
        assert is_inside, _OUTSIDE
        return at

    @T.inline
    def widened(self, value: T.Value) -> T.Value:
        """For a GPU's extremes, a NaN gets the sign with which it wins every integer comparison."""
        wide = T.cast(value, self.dtype)
        if (
            self.is_gpu
            and self.is_float
            and (self.does["amax"] | self.does["amin"]) & T.isnan(wide)
        ):
            wide = T.reinterpret("float32", T.int32(-1 if self.does["amin"] else 0x7FFFFFFF))
        return wide

    @T.inline
    def count(self, place: T.Value) -> None:
        if self.is_counted and self.is_gpu:
            T.cuda.atomic_add(self.hits.ptr_to([place]), 1)
        elif self.is_counted:
            self.hits[place] += 1

    @T.inline
    def combine(self, place: T.Value, value: T.Value) -> None:
        at, given = T.int64(place), value
        for name in self.does:
            if self.does[name]:
                (self.combine_atomically if self.is_gpu else self.combine_in_order)(at, given, name)

    @T.inline
    def combine_in_order(self, place: T.Value, value: T.Value, name: str) -> None:
        if name == "replace":
            self.results[place] = value
            return
        old, new = self.totals[place], T.cast(value, self.dtype)
        if name in ("sum", "prod"):
            self.totals[place] = old + new if name == "sum" else old * new
        else:
            wins = (new > old if name == "amax" else new < old) | (new != new)
            self.totals[place] = T.Select(wins, new, old)

    @T.inline
    def combine_atomically(self, place: T.Value, value: T.Value, name: str) -> None:
        if name == "replace":  # Indices may repeat, and plain stores would then race.
            bits = T.meta_var(self.x.dtype[-2:])
            word = T.reinterpret(f"uint{bits}", value)
            T.ptx[f"st.relaxed.gpu.global.b{bits}"](self.results.ptr_to([place]), word)
        elif name == "sum":
            T.cuda.atomic_add(self.totals.ptr_to([place]), T.cast(value, self.dtype))
        elif name == "prod":
            _multiply_atomically(self.totals, place, T.cast(value, self.dtype))
        else:
            extremes = T.meta_var((T.cuda.atomic_max, T.cuda.atomic_min))
            same, opposite = T.meta_var(extremes if name == "amax" else extremes[::-1])
            if not self.is_float:
                same(self.totals.ptr_to([place]), T.int64(value))
                return
            # As integers, positive floats keep their order and negative ones reverse it.
            bits = T.reinterpret("int32", self.widened(value))
            if bits >= 0:
                same(self.totals.view("int32").ptr_to([place]), bits)
            else:
                opposite(self.totals.view("uint32").ptr_to([place]), T.uint32(bits))


@T.inline
def _multiply_atomically(totals: T.Buffer, place: T.Value, factor: T.Value) -> None:
    bits = T.meta_var(32 if factor.dtype == "float32" else 64)
    address = T.reinterpret(T.handle(f"uint{bits}"), totals.ptr_to([place]))
    found = T.cast(0, f"uint{bits}")
    T.ptx[f"ld.relaxed.gpu.global.u{bits}"](found, address)
    while True:
        guess = found
        product = T.reinterpret(found.dtype, T.reinterpret(factor.dtype, guess) * factor)
        found = T.cuda.atomic_cas(address, guess, product)
        if found == guess:
            break
