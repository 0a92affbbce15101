"""Files of raw arrays: NumPy's, safetensors and ONNX tensors."""

from __future__ import annotations

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np

from ferrule.engine.plans import tensor_file
from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.runtime import host_arrays, limits
from ferrule.runtime.host_arrays import Array

NPY_SIGNATURE = b"\x93NUMPY"
PICKLE_REFUSAL = (
    "it holds a pickle, and loading one can run any code; save a plain array with numpy.save "
    "or safetensors"
)
_MOST_DEFLATE_RATIO = 1032


def _read_npy(file: IO[bytes], size: int) -> Array:
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise FileError(f"its NumPy header is damaged: {error}") from None
    if dtype.hasobject:
        raise FileError(PICKLE_REFUSAL)
    if dtype.kind not in "biuf":
        advice = "; .npy forgets bfloat16 and float8, so use safetensors" * (dtype.kind == "V")
        raise FileError(f"expected real numbers, but it holds {dtype}{advice}")
    host_arrays.check_shape("the array", shape)
    needed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    limits.check("the array's size in bytes", needed, limits.ARRAY_BYTES)
    if needed != held or len(data := file.read(needed)) != needed:
        raise FileError(f"its header describes {needed:,} bytes of data, but it holds {held:,}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")


def _choose(names: Collection[str], wanted: str, by_name: bool) -> str:
    if wanted in names:
        return wanted
    if len(names) == 1 and not by_name:
        return next(iter(names))
    held = ", ".join(map(repr, names)) or "none"
    expected = "an array" if by_name else "one array, or one"
    raise FileError(f"expected {expected} named {wanted!r}, but it holds {held}")


def read_npy(path: Path) -> Array:
    with open_input(path) as file:
        return _read_npy(file, os.fstat(file.fileno()).st_size)


def read_npz(path: Path, name: str, by_name: bool = False) -> Array:
    try:
        with open_input(path) as file, zipfile.ZipFile(file) as archive:
            if any(member.endswith(".pkl") for member in archive.namelist()):
                raise FileError(PICKLE_REFUSAL)
            members = {m.filename[:-4]: m for m in archive.infolist() if m.filename[-4:] == ".npy"}
            if not members:
                raise FileError("it is an archive with no .npy file; save a spreadsheet as CSV")
            member = members[_choose(members, name, by_name)]
            ratio = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_DEFLATE_RATIO
            if member.file_size > ratio * os.fstat(file.fileno()).st_size:
                raise FileError(f"it claims {member.file_size:,} bytes, more than it can hold")
            with archive.open(member) as contents:
                return _read_npy(contents, member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise FileError(f"the archive is damaged or cut short: {error}") from None


def read_safetensors(path: Path, name: str, by_name: bool = False) -> Array:
    with open_input(path) as file:
        stored, _ = tensor_file.read_arrays(file, tensor_file.read_header(file))
    return stored[_choose(stored, name, by_name)]


def read_onnx_tensor(path: Path) -> Array:
    import onnx

    from ferrule.onnx_files import tensors

    tensor = tensors.parse(path, onnx.TensorProto())
    return tensors.read_tensor(tensor, path, "the tensor")
