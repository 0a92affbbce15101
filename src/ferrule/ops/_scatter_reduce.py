"""Combines values into the places that an index tensor names."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops._scatter_reduce_kernels import Scatter
from ferrule.ops.annotations import DLPackTensor, Examples, InputSpec, TensorT, shape_of
from ferrule.ops.calls import reused, unexpanded
from ferrule.plugins.calling.access import direct

_UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


@ferrule.plugin(namespace="ferrule")
class ScatterReducePlugin:
    """A copy of x, with each element of src combined into its index's place along `dim`."""

    x = ferrule.Input("float32", "float16", "bfloat16", "int32", "int64")
    index = ferrule.Input("int64", "int32")
    src = ferrule.Input(like="x")
    dim: int = 0
    reduce: str = "sum"
    include_self: bool = True  # Otherwise x counts only where nothing arrives.
    broadcast_index: bool = False  # Otherwise the part of src that index lacks is ignored.

    def validate(self) -> None:
        ferrule.require(
            self.reduce in ("replace", *_UFUNCS),
            f"reduce must be replace, sum, mean, prod, amax or amin, not {self.reduce}",
        )

    def outputs(self, x: InputSpec, index: InputSpec, src: InputSpec) -> InputSpec:
        shapes = f"x is {x.shape}, index is {index.shape} and src is {src.shape}"
        ferrule.require((index.ndim == x.ndim) & (src.ndim == x.ndim), f"ranks differ: {shapes}")
        ferrule.require(
            (-x.ndim <= self.dim) & (self.dim < x.ndim), f"x is {x.shape}, with no dim {self.dim}"
        )
        for axis in range(x.ndim):
            is_dim = (self.dim == axis) | (self.dim == axis - x.ndim)
            extent = index.shape[axis]
            if self.broadcast_index:
                ferrule.require(
                    (extent == 1) | (extent == src.shape[axis]),
                    f"index does not broadcast to the shape of src: {shapes}",
                )
                extent = src.shape[axis]
            ferrule.require(
                (extent <= src.shape[axis]) & (is_dim | (extent <= x.shape[axis])),
                f"index must be no larger than src, nor than x except along dim, but {shapes}",
            )
        return x

    def enqueue(self, x: T.Buffer, index: T.Buffer, src: T.Buffer, y: T.Buffer) -> None:
        scatter = Scatter(self, x, index, src, y)
        scatter.start()
        scatter.combine_all()
        scatter.finish()

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        for number, reduce in enumerate(_UFUNCS):
            x, src = (rng.uniform(0.5, 1.5, (rows, 5)).astype(np.float32) for rows in (4, 9))
            fields = {"reduce": reduce, "include_self": number % 2 == 1}
            yield fields, (x, rng.integers(-4, 4, src.shape), src)
        # Both signs, zeros and NaN, along other axes, and with an index that is smaller than src.
        values = np.array([-2.5, -1, -0.5, 0, 0.25, 1, 3] * 4 + [np.nan], np.float32)
        for reduce, dim, shape in (("amax", 1, (2, 6, 3)), ("amin", -1, (3, 4, 7))):
            x, src = rng.choice(values, (3, 4, 4)), rng.choice(values, (3, max(shape[1], 4), 7))
            yield {"reduce": reduce, "dim": dim}, (x, rng.integers(-4, 4, shape), src)
        for reduce, shape in (("mean", (2, 9, 1)), ("prod", (1, 9, 1)), ("amax", (1, 9, 8))):
            x, src = (rng.uniform(0.5, 1.5, (2, rows, 8)).astype(np.float32) for rows in (4, 9))
            fields = {"reduce": reduce, "dim": 1, "broadcast_index": True}
            yield fields, (x, rng.integers(-4, 4, shape), src)
        x, src = (rng.standard_normal((rows, 5), np.float32) for rows in (7, 3))
        yield {"reduce": "replace"}, (x, rng.random(x.shape).argsort(0)[:3], src)  # No repeats.

    def reference(self, x: np.ndarray, index: np.ndarray, src: np.ndarray) -> np.ndarray:
        index = np.broadcast_to(index, src.shape) if self.broadcast_index else index
        coordinates: list[np.ndarray] = list(np.indices(index.shape))
        wide = np.int64 if x.dtype.kind == "i" else np.float32
        values, coordinates[self.dim] = src[tuple(coordinates)].astype(wide), index
        places, totals, hits = tuple(coordinates), x.astype(wide), np.zeros(x.shape, wide)
        np.add.at(hits, places, 1)
        if self.reduce == "replace":
            totals[places] = values
            if ((totals[places] != values) & (values == values)).any():
                raise ValueError("where indices repeat, any of their values may be kept")
            return totals.astype(x.dtype)
        ufunc = _UFUNCS[self.reduce]
        if not self.include_self:  # Any of its own values will do to begin an extreme with.
            totals[places] = values if ufunc.identity is None else ufunc.identity
        with np.errstate(all="ignore"):
            ufunc.at(totals, places, values)
            if self.reduce == "mean":
                count = np.maximum(hits + self.include_self, 1)
                totals = totals // count if x.dtype.kind == "i" else totals / count
            return totals.astype(x.dtype)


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

    With "replace" it is `torch.scatter`. An expanded index is read as it is, with no dense copy.
    A negative index counts from the end. One that is outside `x` writes nothing and raises
    `ExecutionError`, on a GPU from a later call. There, sums and products round in no fixed order.
    """
    compact = unexpanded(index)
    broadcasts = compact is not index and shape_of(index) == shape_of(src)
    call = _call(dim, reduce, include_self, broadcasts)
    result: TensorT = call(x, compact if broadcasts else index, src)
    return result


@reused("ScatterReducePlugin")
def _call(
    creator: ferrule.Creator, dim: int, reduce: str, include_self: bool, broadcasts: bool
) -> Callable[..., object]:
    return direct(
        creator(dim=dim, reduce=reduce, include_self=include_self, broadcast_index=broadcasts)
    )
