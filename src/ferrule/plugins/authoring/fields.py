"""Fields: their declarations, and their values on the way to and from the C ABI."""

from __future__ import annotations

import ctypes
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError, FerruleError, PluginError
from ferrule.ir.types import SCALARS, TYPE_CODES, TYPE_NAMES
from ferrule.plugins.authoring.declaration import Array
from ferrule.runtime import abi
from ferrule.runtime.tensor import as_array, dtype_name, numpy_dtype

FieldValue: TypeAlias = bool | int | float | str | NDArray[Any]
Kind: TypeAlias = Literal["scalar", "list", "array"]
KINDS: tuple[Kind, ...] = ("scalar", "list", "array")
_PYTHON_TYPES: dict[object, str] = {bool: "bool", int: "int64", float: "float32", str: "text"}


@dataclass(frozen=True, eq=False)
class FieldInfo:
    name: str
    dtype: str  # Or "text".
    kind: Kind
    default: FieldValue | None  # None when the field is required.
    choices: tuple[FieldValue, ...] = ()  # Of a compile-time field.

    @property
    def type_code(self) -> int:
        return abi.TEXT if self.dtype == "text" else TYPE_CODES[self.dtype]

    def to_bytes(self, value: FieldValue | None) -> bytes:
        if isinstance(value, str):
            return value.encode()
        return b"" if value is None else np.asarray(value, numpy_dtype(self.dtype)).tobytes()


def read_annotation(annotation: Any) -> tuple[str, Kind, tuple[FieldValue, ...]] | None:
    """The dtype, kind and choices that an annotation declares, if a field can have it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    kind: Kind = "scalar"
    if origin is Literal:
        types = {type(choice) for choice in arguments}
        is_uniform = len(types) == 1 and types <= {bool, int, str}
        if not is_uniform or (int in types and not all(abs(n) < 1 << 63 for n in arguments)):
            return None
        return _PYTHON_TYPES[types.pop()], kind, arguments
    if (origin in (Array, list) and arguments) or (origin is tuple and arguments[1:] == (...,)):
        annotation, kind = arguments[0], "array" if origin is Array else "list"
    try:
        dtype = _PYTHON_TYPES.get(annotation) or dtype_name(annotation)
    except (FerruleError, TypeError):
        return None
    return None if dtype == "text" and kind != "scalar" else (dtype, kind, ())


class PackedFields:
    """Python values as an array of `FerruleField`, with the memory that it points to."""

    def __init__(self, values: Mapping[str, object], *, owner: str, borrow: bool = False) -> None:
        self.count = len(values)
        self.array = (abi.Field * self.count)()
        self.memory: list[NDArray[Any]] = []
        for packed, (name, value) in zip(self.array, values.items(), strict=True):
            if not isinstance(name, str) or "\0" in name:
                raise PluginError(f"{owner}: there is no field {name!r}")
            data = _as_array(value, f"{owner}: the field `{name}`")
            self.memory.append(data)
            packed.name, packed.data, packed.length = (
                name.encode(errors="replace"),
                data.ctypes.data,
                data.size,
            )
            packed.type = (
                abi.TEXT if isinstance(value, str | bytes) else TYPE_CODES[data.dtype.name]
            )
            packed.borrowed = borrow


def _as_array(value: object, subject: str) -> NDArray[Any]:
    if isinstance(value, str | bytes):
        return np.frombuffer(
            value.encode(errors="replace") if isinstance(value, str) else value, np.uint8
        )
    try:
        array = as_array(value, "the value")
    except ArgumentError as error:
        raise PluginError(f"{subject}: {error}") from error
    if array.dtype.name not in SCALARS:
        raise PluginError(
            f"{subject} must be a number, a string or an array of numbers, but is {value!r:.80}"
        )
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def unpack(field: abi.Field, kind: Kind, owner: object) -> FieldValue:
    """A field's value. An array is a read-only view that keeps `owner` alive."""
    if field.type == abi.TEXT:
        return ctypes.string_at(field.data, field.length).decode(errors="replace")
    dtype = numpy_dtype(TYPE_NAMES[field.type])
    memory = (ctypes.c_char * (field.length * dtype.itemsize)).from_address(field.data or 1)
    memory.owner = owner
    array = np.frombuffer(memoryview(memory).toreadonly(), dtype)
    value: FieldValue = array.item() if kind == "scalar" else array
    return value


def read_info(info: abi.FieldInfo) -> FieldInfo:
    kind = KINDS[info.kind]
    return FieldInfo(
        info.name.decode(errors="replace"),
        "text" if info.type == abi.TEXT else TYPE_NAMES[info.type],
        kind,
        None if info.required else unpack(info.default_value, kind, None),
        tuple(unpack(choice, kind, None) for choice in info.choices[: info.choice_count]),
    )
