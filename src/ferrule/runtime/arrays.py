"""Making results in the caller's own array library."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError, DeviceError
from ferrule.ir.types import TYPE_NAMES
from ferrule.runtime.bridge import library_of
from ferrule.runtime.tensor import Tensor, as_array, numpy_dtype, view_of

_Maker = Callable[[Any, tuple[int, ...]], Any]
_makers: dict[tuple[type, int], _Maker] = {}


def empty_like_library(example: Any, shape: tuple[int, ...], type_code: int) -> Any:
    """An uninitialised tensor from the library of `example`, on its device."""
    maker = _makers.get((type(example), type_code))
    if maker is None:
        maker = _makers[type(example), type_code] = _maker(
            library_of(example), TYPE_NAMES[type_code]
        )
    try:
        return maker(example, shape)
    except (MemoryError, RuntimeError) as error:
        raise DeviceError(
            f"cannot allocate {TYPE_NAMES[type_code]}{list(shape)}: {error}"
        ) from error


@cache
def _maker(library: str, name: str) -> _Maker:
    if library == "torch":
        torch = sys.modules["torch"]
        empty, torch_dtype = torch.empty, getattr(torch, name)
        return lambda example, shape: empty(size=shape, dtype=torch_dtype, device=example.device)
    dtype = numpy_dtype(name)

    def in_cupy(example: Any, shape: tuple[int, ...]) -> Any:
        with example.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def elsewhere(example: Any, shape: tuple[int, ...]) -> Any:
        if example is None:
            return np.empty(shape, dtype)
        tensor = Tensor(shape, name, view_of(example, "the input").device)
        # The array API standard's way to take a tensor over. Without it, results stay ours.
        namespace = getattr(example, "__array_namespace__", None)
        return namespace().from_dlpack(tensor) if namespace else tensor

    return {"numpy": lambda _, shape: np.empty(shape, dtype), "cupy": in_cupy}.get(
        library, elsewhere
    )


def shrink(tensor: Any, shape: tuple[int, ...]) -> Any:
    """The start of a dense tensor's memory, with a smaller shape."""
    if isinstance(tensor, Tensor):
        return tensor.prefix(shape)
    if library_of(tensor):
        return tensor.reshape(-1)[: math.prod(shape)].reshape(shape)
    reshape = tensor.__array_namespace__().reshape
    return reshape(reshape(tensor, (-1,))[: math.prod(shape)], shape)


def shrink_result(tensor: Any, shape: tuple[int, ...]) -> Any:
    """As `shrink`, for a tensor that nothing else refers to, and which may therefore change."""
    return tensor.resize_(shape) if library_of(tensor) == "torch" else shrink(tensor, shape)


def host_integers(values: Any) -> NDArray[np.int64]:
    """A shape input, which may be a tensor on any device or a sequence of integers."""
    array = as_array(values, "a shape input")
    if array.dtype.kind not in "iu":
        raise ArgumentError(f"a shape input holds integers, but got {values!r:.80}")
    return np.asarray(array, np.int64, order="C")
