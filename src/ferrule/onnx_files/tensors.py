"""Reading ONNX files and their tensors, trusting no size or path that they state."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.runtime import host_arrays, limits
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array

_Message = TypeVar("_Message", onnx.ModelProto, onnx.TensorProto)
_TYPE_NAMES = {
    int(onnx.helper.np_dtype_to_tensor_dtype(dtype)): name for name, dtype in NUMPY_TYPES.items()
}


def parse(path: Path, message: _Message) -> _Message:
    """Fills `message` from a file. External data stays where it is."""
    with open_input(path) as file:
        limits.check("its size in bytes", os.fstat(file.fileno()).st_size, limits.PROTOBUF_BYTES)
        try:
            message.ParseFromString(file.read())
        except (DecodeError, UnicodeDecodeError):
            raise FileError("it is another kind of file, or is damaged or cut short") from None
    return message


def text(value: str | bytes) -> str:
    """Protocol Buffers hands over bytes where a string is not UTF-8."""
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise FileError(f"the text {value[:60]!r} is not UTF-8") from None


def type_name(code: int, what: str) -> str:
    if code not in _TYPE_NAMES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise FileError(f"{what} has the type {name}; expected one of {', '.join(NUMPY_TYPES)}")
    return _TYPE_NAMES[code]


def _external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in tensor.external_data}


def _may_hold_data(path: Path, origin: Path) -> bool:
    folder, file = (Path(os.path.realpath(each)) for each in (origin.parent, path))
    if file.is_relative_to(folder):
        return True
    # A hub's cache keeps a model's files under their hashes in `blobs`, and shows them as links.
    store = Path(os.path.realpath(origin)).parent
    is_linked_from_folder = Path(os.path.realpath(path.parent)).is_relative_to(folder)
    return is_linked_from_folder and store.name == "blobs" and file.parent == store


def external_path(tensor: onnx.TensorProto, origin: Path, what: str) -> Path:
    """The file of a tensor's data, which must belong with `origin`, the file that names it."""
    location = _external_entries(tensor).get("location", "")
    if "\0" in location or not _may_hold_data(origin.parent / location, origin):
        raise FileError(
            f"{what} keeps its data in {location!r}, which leads outside the model's folder; "
            "copy the data into that folder"
        )
    return origin.parent / location


def read_external(tensor: onnx.TensorProto, origin: Path, size: int, what: str) -> bytes:
    path, entries = external_path(tensor, origin, what), _external_entries(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except ValueError:
        raise FileError(f"{what} has an external offset or length that is no number") from None
    with open_input(path) as file:
        held = os.fstat(file.fileno()).st_size
        if length != size or not 0 <= offset <= held - size:
            raise FileError(
                f"{what} needs {size:,} bytes, and claims {length:,} at offset {offset:,} of "
                f"{entries.get('location')!r}, which has {held:,}"
            )
        file.seek(offset)
        return file.read(size)


def read_tensor(tensor: onnx.TensorProto, origin: Path, what: str) -> Array:
    """A tensor's values. `origin` is the file that holds it, beside which its external data is."""
    dtype, shape = type_name(tensor.data_type, what), tuple(tensor.dims)
    host_arrays.check_shape(what, shape)
    size = host_arrays.byte_size(dtype, shape)
    limits.check(f"the size in bytes of {what}", size, limits.ARRAY_BYTES)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raw = read_external(tensor, origin, size, what)
    elif tensor.HasField("raw_data"):
        raw = tensor.raw_data
    else:
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        if held != math.prod(shape) or tensor.HasField("segment"):
            raise FileError(f"{what} has the shape {list(shape)}, but holds {held:,} values")
        raw = onnx.numpy_helper.to_array(tensor).astype(NUMPY_TYPES[dtype]).tobytes()
    if len(raw) != size:
        raise FileError(f"{what} needs {size:,} bytes for its shape, but holds {len(raw):,}")
    return np.frombuffer(raw, NUMPY_TYPES[dtype]).reshape(shape)
