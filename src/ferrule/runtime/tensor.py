"""A minimal tensor, for GPU memory where no array library is at hand."""

from __future__ import annotations

import ctypes
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError, DeviceError
from ferrule.ir.types import MAX_ELEMENTS, SCALARS, TYPE_CODES, TYPE_NAMES
from ferrule.runtime import abi
from ferrule.runtime.bridge import check, library_of, native, torch_calls
from ferrule.runtime.devices import Device, current_context, is_alive, resolve, synchronize


class TensorView(NamedTuple):
    """Where any library's tensor lies. It does not keep the tensor alive."""

    dtype: str
    shape: tuple[int, ...]
    address: int
    device: Device
    stream: int


def view_of(tensor: object, name: str, *, will_write: bool = False) -> TensorView:
    code, shape, address, kind, index, stream = native("describe_tensor")(
        tensor, name.encode(), will_write
    )
    return TensorView(TYPE_NAMES[code], shape, address, Device.from_native(kind, index), stream)


def dtype_name(dtype: object) -> str:
    """Our name for a type that is given as a string, or as a NumPy or PyTorch dtype."""
    if type(dtype) is str and dtype in SCALARS:
        return dtype
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = np.dtype(dtype).name
    if name not in SCALARS:
        raise ArgumentError(f"a dtype is one of {', '.join(SCALARS)}, not {dtype!r}")
    return name


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        raise ArgumentError(f"a shape is a tuple of integers, not {shape!r:.80}") from None
    if min(extents, default=0) < 0 or math.prod(filter(None, extents)) > MAX_ELEMENTS:
        raise ArgumentError(
            f"a tensor cannot have the shape {extents}: it holds from 0 to 2**48 elements"
        )
    return extents


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(tensor: Any, name: str = "tensor") -> NDArray[Any]:
    """A NumPy array as it is, and a copy of any other tensor."""
    library = library_of(tensor)
    if library == "numpy":
        return np.asarray(tensor)
    if library == "torch":
        torch_calls().refuse_copy(tensor, name)
        if str(tensor.layout) == "torch.strided":
            tensor = tensor.resolve_neg().contiguous()
    elif library == "cupy" and not tensor.flags.c_contiguous:
        tensor = tensor.copy(order="C")
    elif library == "ferrule":
        synchronize(tensor.device)  # It does not know which stream last wrote to it.
    view = view_of(tensor, name)
    array = np.empty(view.shape, numpy_dtype(view.dtype))
    check(
        native("copy")(
            view.device.native, array.ctypes.data, view.address, array.nbytes, view.stream
        )
    )
    return array


def as_array(value: Any, name: str) -> NDArray[Any]:
    """A tensor of any library, or nested lists of numbers, in host memory."""
    if hasattr(value, "__dlpack__"):
        return to_numpy(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ArgumentError(f"`{name}` cannot be read as an array: {error}") from error


class Tensor:
    """Dense, uninitialised memory on a device, which any DLPack library can use without a copy."""

    def __init__(
        self, shape: Sequence[int], dtype: object = "float32", device: object = "cpu"
    ) -> None:
        self.shape = checked_shape(shape)
        self.dtype = dtype_name(dtype)
        self.device = resolve(device)
        self._layout = abi.tensor(TYPE_CODES[self.dtype], self.shape)
        self._context, data = current_context(self.device), ctypes.c_void_p()
        check(native("allocate")(self.device.native, self.nbytes, ctypes.byref(data)))
        self._layout.data = data
        place = self.device.native, self._context, data
        weakref.finalize(self, native("release"), *place).atexit = False

    @classmethod
    def from_numpy(cls, array: Any, device: object = "cpu") -> Tensor:
        """A copy of `array` on `device`."""
        source = as_array(array, "array")
        dense = np.asarray(source, source.dtype.newbyteorder("="), order="C")
        tensor = cls(dense.shape, dense.dtype, device)
        check(
            native("copy")(
                tensor.device.native, tensor._layout.data, dense.ctypes.data, dense.nbytes, None
            )
        )
        return tensor

    def prefix(self, shape: Sequence[int]) -> Tensor:
        """A tensor of no more elements that shares the start of this one's memory."""
        if min(shape, default=0) < 0 or math.prod(shape) > math.prod(self.shape):
            raise ArgumentError(f"a tensor of shape {self.shape} cannot hold one of shape {shape}")
        view = object.__new__(Tensor)
        layout = abi.tensor(self._layout.type, shape, self._layout.data)
        vars(view).update(vars(self), shape=tuple(shape), _layout=layout, _base=self)
        return view

    @property
    def address(self) -> int:
        """Of its first element, for an API that takes raw pointers."""
        return int(self._layout.data or 0)

    @property
    def nbytes(self) -> int:
        return SCALARS[self.dtype].bytes_for(math.prod(self.shape))

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory, made once the device has finished its work."""
        return to_numpy(self)

    def __copy__(self) -> Tensor:
        return Tensor.from_numpy(self.numpy(), self.device)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a ferrule.Tensor cannot be pickled. Send its .numpy() instead")

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r}, device='{self.device}')"

    def __dlpack_device__(self) -> tuple[int, int]:
        return abi.DEVICE_KINDS[self.device.kind], self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a ferrule.Tensor can only be shared in place; .numpy() makes a copy")
        if not is_alive(self._context):
            raise DeviceError(
                "its memory is gone: its CUDA context was destroyed, or is the parent's of a fork. "
                "After CUDA has started, make workers with the 'spawn' method"
            )
        if stream != -1:
            synchronize(self.device)
        is_versioned = max_version is not None and max_version[0] >= 1
        return native("make_capsule")(
            self, ctypes.byref(self._layout), self.device.native, is_versioned
        )
