"""Combines values into the places that an index tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import (
    DLPackTensor,
    Examples,
    Index,
    InputSpec,
    TensorT,
)
from ferrule.ops.calls import reused
from ferrule.ops.limits import MAX_RANK
from ferrule.plugins.calling.access import direct

_IDENTITIES = {"sum": -0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}
_ITEMS = 2  # For one GPU thread.


@ferrule.plugin(namespace="ferrule")
class ScatterReducePlugin:
    """A copy of x, with each element of src combined into its index's place along `dim`."""

    x = ferrule.Input("float32", "float16")
    index = ferrule.Input("int64", "int32")
    src = ferrule.Input(like="x")
    dim: int = 0
    reduce: str = "sum"
    include_self: bool = True  # Otherwise x counts only where nothing arrives.

    def validate(self) -> None:
        ferrule.require(
            self.reduce in ("mean", *_IDENTITIES),
            f"reduce must be sum, mean, prod, amax or amin, not {self.reduce}",
        )

    def outputs(self, x: InputSpec, index: InputSpec, src: InputSpec) -> InputSpec:
        shapes = f"x is {x.shape}, index is {index.shape} and src is {src.shape}"
        ferrule.require((index.ndim == x.ndim) & (src.ndim == x.ndim), f"ranks differ: {shapes}")
        ferrule.require(
            (-x.ndim <= self.dim) & (self.dim < x.ndim), f"x is {x.shape}, with no dim {self.dim}"
        )
        for axis in range(x.ndim):
            is_dim = (self.dim == axis) | (self.dim == axis - x.ndim)
            ferrule.require(
                (index.shape[axis] <= src.shape[axis])
                & (is_dim | (index.shape[axis] <= x.shape[axis])),
                f"index must be no larger than src, nor than x except along dim, but {shapes}",
            )
        return x

    def enqueue(self, x: T.Buffer, index: T.Buffer, src: T.Buffer, y: T.Buffer) -> None:
        given, results = x.view(-1), y.view(-1)
        totals = results if x.dtype == "float32" else ferrule.workspace((x.size,), "float32")
        is_mean, include_self = self.reduce == "mean", self.include_self
        is_counted = is_mean or not include_self
        hits = ferrule.workspace((x.size if is_counted else 0,), "int32")
        for name, identity in _IDENTITIES.items():
            if self.reduce == name or (is_mean and name == "sum"):
                for i in T.parallel(x.size):
                    totals[i] = _dominant_nan(given[i], name) if include_self else identity
                    if is_counted:
                        hits[i] = 0
                self.scatter(x, index, src, totals, hits, name)
        if is_counted or x.dtype != "float32":
            for i in T.parallel(x.size):
                total = totals[i] / (hits[i] + include_self) if is_mean else totals[i]
                results[i] = total if include_self or hits[i] else given[i]

    def scatter(
        self,
        x: T.Buffer,
        index: T.Buffer,
        src: T.Buffer,
        totals: T.Buffer,
        hits: T.Buffer,
        name: str,
    ) -> None:
        """Sees index as [outer, length, inner], where `length` is its extent along `dim`."""
        dim = T.int32(self.dim + x.ndim if self.dim < 0 else self.dim)
        outer, length, inner = (
            T.prod(index.shape[:dim]),
            index.shape[dim],
            T.prod(index.shape[dim + 1 :]),
        )
        extent, stride = x.shape[dim], T.prod(x.shape[dim + 1 :])
        is_whole = index.size == src.size and outer == T.prod(x.shape[:dim]) and inner == stride
        indices, sources = index.view(-1), src.view(-1)
        is_gpu = T.meta_var(ferrule.target().device == "cuda")

        def combine(given: T.Value, source: T.Value, base: Index) -> None:
            at, value = T.int64(given), T.float32(source)
            at += extent if at < 0 else 0
            assert T.uint64(at) < T.uint64(extent), "an index is outside x"
            place = base + at * stride
            (_combine_atomically if is_gpu else _combine)(totals, place, value, name)
            if hits.size and is_gpu:
                T.cuda.atomic_add(hits.ptr_to([place]), 1)
            elif hits.size:
                hits[place] += 1

        # On the CPU no two workers share a place, so each place gets its values in order.
        if not is_whole or index.size >= 2**31:
            share = 1 if is_gpu else T.max(length * inner, 1)
            for first in T.parallel(0, index.size, share):
                for i in range(first, first + share):
                    source = sources[_relocated(i, index, src, -1)]
                    combine(indices[i], source, _relocated(i, index, x, dim))
        elif is_gpu:
            for worker in T.parallel(T.uint32(T.ceildiv(index.size, 256 * _ITEMS) * 256)):
                # All of a thread's loads are in flight before its first atomic.
                mine = [(worker // 256 * _ITEMS + k) * 256 + worker % 256 for k in range(_ITEMS)]
                last = T.uint32(index.size - 1)
                loaded = [(indices[T.min(i, last)], sources[T.min(i, last)]) for i in mine]
                for i, pair in zip(mine, loaded, strict=True):
                    if i <= last:
                        row = i // T.uint32(length * inner) if outer > 1 else 0
                        combine(*pair, row * extent * stride + i % T.uint32(inner))
        elif inner == 1:
            for row in T.parallel(outer):
                for i in range(row * length, (row + 1) * length):
                    combine(indices[i], sources[i], row * extent)
        else:
            width = T.ceildiv(inner, 16 * T.ceildiv(T.multiprocessors(), outer)) * 16
            for worker in T.parallel(outer * T.ceildiv(inner, width)):
                row, part = divmod(worker, T.ceildiv(inner, width))
                for step in range(row * length, (row + 1) * length):
                    for column in range(part * width, T.min((part + 1) * width, inner)):
                        i = step * inner + column
                        combine(indices[i], sources[i], row * extent * stride + column)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        for number, reduce in enumerate(("mean", *_IDENTITIES)):
            x, src = (rng.uniform(0.5, 1.5, (rows, 5)).astype(np.float32) for rows in (4, 9))
            fields = {"reduce": reduce, "include_self": number % 2 == 0}
            yield fields, (x, rng.integers(-4, 4, src.shape), src)
        # Both signs, zeros and NaN, along other axes, and with an index that is smaller than src.
        values = np.array([-2.5, -1, -0.5, 0, 0.25, 1, 3] * 4 + [np.nan], np.float32)
        for reduce, dim, shape in (("amax", 1, (2, 6, 3)), ("amin", -1, (3, 4, 7))):
            x, src = rng.choice(values, (3, 4, 4)), rng.choice(values, (3, max(shape[1], 4), 7))
            yield {"reduce": reduce, "dim": dim}, (x, rng.integers(-4, 4, shape), src)

    def reference(self, x: np.ndarray, index: np.ndarray, src: np.ndarray) -> np.ndarray:
        name = "sum" if self.reduce == "mean" else self.reduce
        ufunc = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}[name]
        places: list[np.ndarray] = list(np.indices(index.shape))
        values, places[self.dim] = src[tuple(places)].astype(np.float32), index
        totals = np.where(self.include_self, x, _IDENTITIES[name]).astype(np.float32)
        hits = np.full(x.shape, self.include_self, np.float32)
        np.add.at(hits, tuple(places), 1)
        with np.errstate(all="ignore"):
            ufunc.at(totals, tuple(places), values)
            return np.where(hits, totals / hits if self.reduce == "mean" else totals, x).astype(
                x.dtype
            )


@T.inline
def _relocated(position: Index, origin: T.Buffer, tensor: T.Buffer, ignored_axis: Index) -> T.Value:
    """The flat position in `tensor` of the coordinates that `position` has in `origin`."""
    result, stride = T.int64(0), T.int64(1)
    for axis in T.unroll(-1, -1 - MAX_RANK, -1):  # Axes that a tensor lacks have an extent of 1.
        position, coordinate = divmod(position, origin.shape[axis])
        result += 0 if axis + origin.ndim == ignored_axis else coordinate * stride
        stride *= tensor.shape[axis]
    return result


@T.inline
def _combine(totals: T.Buffer, place: T.Value, value: T.Value, name: str) -> None:
    old = totals[place]
    if name in ("sum", "prod"):
        totals[place] = old + value if name == "sum" else old * value
    else:
        totals[place] = T.Select(value > old if name == "amax" else value < old, value, old)
        if T.isnan(value):
            totals[place] = value


@T.inline
def _combine_atomically(totals: T.Buffer, place: T.Value, value: T.Value, name: str) -> None:
    signed, unsigned = (totals.view(dtype).ptr_to([place]) for dtype in ("int32", "uint32"))
    if name == "sum":
        T.cuda.atomic_add(totals.ptr_to([place]), value)
    elif name == "prod":
        found = 0
        T.ptx.ld.relaxed.gpu.global_.s32(found, signed)
        while True:
            guess = found
            product = T.reinterpret("int32", T.reinterpret("float32", guess) * value)
            found = T.cuda.atomic_cas(signed, guess, product)
            if found == guess:
                break
    else:
        # As integers, positive floats keep their order and negative ones reverse it.
        bits = T.reinterpret("int32", _dominant_nan(value, name))
        if bits >= 0:
            (T.cuda.atomic_max if name == "amax" else T.cuda.atomic_min)(signed, bits)
        else:
            (T.cuda.atomic_min if name == "amax" else T.cuda.atomic_max)(unsigned, T.uint32(bits))


@T.inline
def _dominant_nan(value: T.Value, name: str) -> T.Value:
    """`value` as a float32. A NaN gets the sign with which it wins every integer comparison."""
    winner = T.reinterpret("float32", T.int32(-1 if name == "amin" else 0x7FFFFFFF))
    return winner if name in ("amax", "amin") and T.isnan(value) else T.float32(value)


def scatter_reduce(
    x: TensorT,
    dim: int,
    index: DLPackTensor,
    src: DLPackTensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> TensorT:
    """As `torch.scatter_reduce`, where `reduce` is "sum", "mean", "prod", "amax" or "amin".

    A negative index counts from the end. One that is outside `x` writes nothing and raises
    `ExecutionError`, on a GPU from a later call. There, sums and products round in no fixed order.
    """
    result: TensorT = _call(dim, reduce, include_self)(x, index, src)
    return result


@reused("ScatterReducePlugin")
def _call(
    creator: ferrule.Creator, dim: int, reduce: str, include_self: bool
) -> Callable[..., object]:
    return direct(creator(dim=dim, reduce=reduce, include_self=include_self))
