"""The safetensors format: a JSON header, then raw arrays.

The format's own library cannot lend NumPy a mapped array, nor write a file piece by piece.
"""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ferrule.errors import ArgumentError, FileError
from ferrule.runtime import host_arrays, limits
from ferrule.runtime.host_arrays import ALIGNMENT, NUMPY_TYPES, Array, Shape

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_NAMES = {code: name for name, code in _CODES.items()}
_LENGTH_BYTES = 8
# A smaller file is read whole, so that it does not matter what happens to it afterwards.
_MAP_FROM_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: Shape
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Header:
    raw: bytes
    """All of the file that comes before the arrays."""
    metadata: dict[str, Any]
    descriptions: dict[str, Any]


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise FileError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise FileError(f"{what} is not valid JSON: {error}") from None


def has_signature(start: bytes) -> bool:
    return start[_LENGTH_BYTES - 3 : _LENGTH_BYTES + 1] == b"\0\0\0{"


def read_header(file: BinaryIO) -> Header:
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    start = file.read(_LENGTH_BYTES + 1)
    if not has_signature(start):
        raise FileError("it does not begin like a safetensors file")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    limits.check("the header's size in bytes", length, limits.HEADER_BYTES)
    if _LENGTH_BYTES + length > size:
        raise FileError(f"it is cut short: its header needs {length:,} bytes, of {size:,} in all")
    raw = start + file.read(max(length - 1, 0))
    descriptions = parse_json(raw[_LENGTH_BYTES:].decode(errors="replace"), "its header")
    metadata = descriptions.pop("__metadata__", None)
    return Header(raw, metadata if isinstance(metadata, dict) else {}, descriptions)


def _entry(name: str, description: object) -> Entry:
    match description:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if code not in _NAMES:
                raise FileError(f"array {name!r} has the type {code!r}, which is not supported")
            host_arrays.check_shape(f"array {name!r}", shape)
            entry = Entry(_NAMES[code], tuple(shape), start, end)
            if end - start == host_arrays.byte_size(entry.dtype, entry.shape):
                return entry
            raise FileError(f"array {name!r} has {end - start:,} bytes, unlike its type and shape")
    raise FileError(f"array {name!r} lacks a valid dtype, shape or data_offsets")


def read_arrays(file: BinaryIO, header: Header) -> tuple[dict[str, Array], Array]:
    """Each array, and the bytes of all of them. They are read-only, and outlive `file`."""
    entries = {name: _entry(name, item) for name, item in header.descriptions.items()}
    claimed = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        if entry.start != claimed:
            raise FileError(f"array {name!r} does not start where the one before it ends")
        claimed = entry.end
    held = os.fstat(file.fileno()).st_size - len(header.raw)
    if held != claimed:
        fault = "it is cut short" if held < claimed else "it has extra bytes at the end"
        raise FileError(f"{fault}: its header describes {claimed:,} bytes of data, not {held:,}")

    if held >= _MAP_FROM_BYTES:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(mapping, np.uint8, held, len(header.raw))
    else:
        file.seek(len(header.raw))
        data = host_arrays.frozen_copy(np.frombuffer(file.read(held), np.uint8, held))
    found = {}
    for name, entry in entries.items():
        array = data[entry.start : entry.end].view(NUMPY_TYPES[entry.dtype]).reshape(entry.shape)
        found[name] = array if array.flags.aligned else host_arrays.frozen_copy(array)
    return found, data


def lay_out(named: Mapping[str, Array], metadata: Mapping[str, str]) -> tuple[bytes, list[Array]]:
    """A file's header, and the runs of bytes that follow it."""
    descriptions: dict[str, object] = {"__metadata__": dict(metadata)}
    pieces, offset = [], 0
    # The format allows no padding, so the order keeps each array aligned as far as its size is.
    for name in sorted(named, key=lambda name: -np.gcd(named[name].nbytes, ALIGNMENT)):
        array = named[name]
        descriptions[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        pieces.append(host_arrays.raw_bytes(array))
        offset += array.nbytes
    text = json.dumps(descriptions, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
    if len(text) > limits.HEADER_BYTES:
        raise ArgumentError(f"the header would exceed the limit of {limits.HEADER_BYTES:,} bytes")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, pieces
