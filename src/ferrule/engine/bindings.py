"""The structures of native/schedule.h for ctypes, and the native library that reads them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import Structure, c_char_p, c_int32, c_int64, c_uint32, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler.native import build_library
from ferrule.ir.types import MAX_RANK
from ferrule.runtime import abi
from ferrule.runtime.bridge import open_library, runtime_path

ABSENT = -1
# The functions `run` and `synchronize` of native/binding.cpp.
NativeContext = tuple[Callable[..., tuple[Any, ...] | None], Callable[[], tuple[int, int, int]]]


def _of_type(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Slot(Structure):
    _fields_ = (
        ("initial", abi.Tensor),
        ("host_values", c_void_p),
        *_of_type(c_int64, "offset capacity"),
        *_of_type(c_int32, "is_size previous"),
    )


class Layer(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_of_type(c_void_p, "library plugin"),
        *_of_type(c_int64, "workspace_offset workspace_bytes"),
        *_of_type(c_int32, "tactic waits"),
        ("shape_inputs", c_uint32),
        *_of_type(c_int32, "input_count output_count"),
        *_of_type(c_int32 * abi.MAX_TENSORS, "inputs outputs overwrites"),
    )


class Input(Structure):
    _fields_ = (
        *_of_type(c_char_p, "name allowed"),
        *_of_type(c_int32, "slot shape_length"),
        *_of_type(c_int64 * MAX_RANK, "low high"),
        ("dimensions", c_char_p * MAX_RANK),
        *_of_type(c_int32 * MAX_RANK, "first_input first_axis"),
    )


class Output(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_of_type(c_int32, "slot is_early is_direct is_dependent updates is_shared"),
    )


class Schedule(Structure):
    _fields_ = (
        ("device", abi.Device),
        *_of_type(c_int64, "arena_bytes copy_below_bytes"),
        *_of_type(c_int32, "ends_with_wait slot_count layer_count input_count output_count"),
        ("slots", ctypes.POINTER(Slot)),
        ("layers", ctypes.POINTER(Layer)),
        ("inputs", ctypes.POINTER(Input)),
        ("outputs", ctypes.POINTER(Output)),
    )


@cache
def context_maker() -> Callable[[tuple[object, ...]], NativeContext]:
    folder = Path(__file__).with_name("native")
    sources = [folder / "context.cpp", folder / "binding.cpp"]
    library = open_library(build_library("engine", sources, link=[runtime_path()]), ctypes.PyDLL)
    function = library.fr_make_context
    function.restype, function.argtypes = py_object, (py_object,)
    return function
