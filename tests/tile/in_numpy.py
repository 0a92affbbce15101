"""The oracle: a tile kernel's own source, run by Python with NumPy's arrays for tiles."""

import itertools
import types

import ml_dtypes  # noqa: F401  It teaches NumPy the names of the narrow floats.
import numpy as np


def _is_integer(dtype):
    return dtype.kind in "iub"


class Tile(np.ndarray):
    """It differs from an array only in never changing, and in the types of its sums."""

    def __matmul__(self, other):
        exact, result = ("int64", "int32") if _is_integer(self.dtype) else ("float64", "float32")
        return np.einsum("ik,kj", self.astype(exact), other.astype(exact)).astype(result).view(Tile)

    def sum(self, axis=None, keepdims=False):
        narrow = "int32" if _is_integer(self.dtype) else "float32"
        return self._reduced(np.add, axis, keepdims, narrow if self.itemsize < 4 else self.dtype)

    def max(self, axis=None, keepdims=False):
        return self._reduced(np.fmax, axis, keepdims, self.dtype)

    def min(self, axis=None, keepdims=False):
        return self._reduced(np.fmin, axis, keepdims, self.dtype)

    def _reduced(self, function, axis, keepdims, dtype):
        result = function.reduce(np.asarray(self).astype(dtype), axis, dtype, keepdims=keepdims)
        return result.view(Tile) if result.ndim else result

    def __iadd__(self, _):
        return NotImplemented

    __isub__ = __imul__ = __ior__ = __iand__ = __ixor__ = __iadd__


def _tuple(items):
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def _blocks(extents, steps=None, *, warps=4, stages=None):
    if not isinstance(extents, tuple | list):
        return range(0, extents, steps or 1)
    return itertools.product(*map(range, itertools.repeat(0), extents, steps or [1] * len(extents)))


def _window(buffer, corner, shape):
    """Which elements of a tile lie in the buffer, and the indices of those."""
    offsets = [np.zeros(shape, int)] * (buffer.ndim - len(shape)) + list(np.indices(shape))
    rows = np.indices(shape)[0]
    indices = [
        np.asarray(start)[rows] if np.ndim(start) else offset + int(start)
        for start, offset in zip(_tuple(corner), offsets, strict=True)
    ]
    pairs = zip(indices, buffer.shape, strict=True)
    inside = np.all([(index >= 0) & (index < extent) for index, extent in pairs], axis=0)
    return inside, tuple(index[inside] for index in indices)


def _full(shape, value, dtype="float32"):
    return np.full(shape, value, dtype).view(Tile)


def _load(buffer, corner, shape, fill=0):
    inside, indices = _window(buffer, corner, _tuple(shape))
    result = _full(shape, fill, buffer.dtype)
    result[inside] = buffer[indices]
    return result


def _store(buffer, corner, value):
    inside, indices = _window(buffer, corner, value.shape)
    buffer[indices] = value[inside].astype(buffer.dtype)


def _atomic_add(buffer, corner, value):
    inside, indices = _window(buffer, corner, value.shape)
    np.add.at(buffer, indices, value[inside].astype(buffer.dtype))


class Buffer(np.ndarray):
    def permute(self, *axes):
        return self.transpose(axes)

    def ptr_to(self, indices):
        return self, tuple(indices)


def _add_to_element(pointer, value):
    buffer, indices = pointer
    old = buffer[indices]
    buffer[indices] += value
    return old


_TILE = types.SimpleNamespace(
    blocks=_blocks,
    load=_load,
    store=_store,
    atomic_add=_atomic_add,
    full=_full,
    zeros=lambda shape, dtype="float32": _full(shape, 0, dtype),
    arange=lambda count: np.arange(count, dtype="int32").view(Tile),
    where=lambda *operands: np.where(*operands).view(Tile),
    map=lambda function, *operands: np.vectorize(function)(*operands).view(Tile),
)
_T = types.SimpleNamespace(
    inline=lambda function: function,
    meta_class=lambda kind: kind,
    max=np.fmax,
    min=np.fmin,
    unroll=range,
    int32=np.int32,
    int64=np.int64,
    float32=np.float32,
    alloc_shared=np.zeros,
    alloc_local=np.zeros,
    cuda=types.SimpleNamespace(atomic_add=_add_to_element),
)


def run(kernel, *arguments, **constants):
    """What the arrays among the arguments hold afterwards. They themselves are left as they are."""
    function = kernel.__wrapped__
    names = {**function.__globals__, "tile": _TILE, "T": _T}
    copies = [x.copy().view(Buffer) if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        types.FunctionType(function.__code__, names)(*copies, **constants)
    return [np.asarray(x) for x in copies if isinstance(x, np.ndarray)]
