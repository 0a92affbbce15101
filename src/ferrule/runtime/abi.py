"""The structures of `ferrule/abi.h`, for ctypes."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum

from ferrule import errors
from ferrule.ir.intrinsics import host
from ferrule.ir.types import MAX_RANK

VERSION = 1
MAX_TENSORS = host.MAX_TENSORS
UNKNOWN = -(1 << 63)
ABSENT, TEXT = 0, 63
CONSTANT_INPUTS = "constant_inputs"
DEVICE_KINDS = {"cpu": 1, "cuda": 2}


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_FIELD = 2
    UNSUPPORTED = 3
    DEVICE_FAILED = 4
    OUT_OF_MEMORY = 5
    NOT_PREPARED = 6
    ASSERT_FAILED = 7
    OVERFLOW = 8
    KERNEL_FAULT = 9
    COMPILE_FAILED = 10
    INTERRUPTED = 11


class FieldKind(IntEnum):
    SCALAR = 0
    LIST = 1
    ARRAY = 2


class Phase(IntEnum):
    ALL = 0
    SIZES = 1
    DATA = 2


class ExtensionKind(IntEnum):
    INTERRUPT = 1
    CREATE = 2
    IN_PLACE = 3
    VARIADIC = 4
    FAULT_WATCH = 5


class Operation(IntEnum):
    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    SUBTRACT = 4
    EQUAL = 5
    LESS = 6
    FLOOR_DIVIDE = 7
    CEIL_DIVIDE = 8
    CONSTANT = 9
    INPUT_EXTENT = 10
    INPUT_VALUE = 11
    SIZE = 12


_ERRORS: dict[int, type[errors.FerruleError]] = {
    Status.BAD_ARGUMENT: errors.ArgumentError,
    Status.DEVICE_FAILED: errors.DeviceError,
    Status.OUT_OF_MEMORY: errors.OutOfMemoryError,
    Status.ASSERT_FAILED: errors.ExecutionError,
    Status.OVERFLOW: errors.ExecutionError,
    Status.KERNEL_FAULT: errors.ExecutionError,
    Status.COMPILE_FAILED: errors.ToolchainError,
}


def error_for(status: int, text: bytes) -> errors.FerruleError:
    return _ERRORS.get(status, errors.PluginError)(text.decode(errors="replace"))


def _int32s(*names: str) -> list[tuple[str, type[c_int32]]]:
    return [(name, c_int32) for name in names]


class Device(Structure):
    _fields_ = _int32s("kind", "index")


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_int32s("type", "rank"),
        ("shape", c_int64 * MAX_RANK),
        ("version", c_uint64),
    )


def tensor(type_code: int, shape: Sequence[int], data: int | None = None) -> Tensor:
    if len(shape) > MAX_RANK:
        raise errors.ArgumentError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    return Tensor(data, type_code, len(shape), (c_int64 * MAX_RANK)(*shape))


class Field(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("length", c_int64),
        *_int32s("type", "borrowed"),
    )


class FieldInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_int32s("type", "kind", "required", "choice_count"),
        ("choices", POINTER(Field)),
        ("default_value", Field),
    )


class InputInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("types", c_uint64),
        *_int32s("like", "rank", "optional", "shape_length"),
    )


class OutputInfo(Structure):
    _fields_ = (("name", c_char_p), ("is_size_tensor", c_int32))


class Creator(Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "version", "name_space", "summary", "fingerprint")),
        *_int32s("field_count", "input_count", "output_count"),
        ("fields", POINTER(FieldInfo)),
        ("inputs", POINTER(InputInfo)),
        ("outputs", POINTER(OutputInfo)),
        ("extensions", c_void_p),
    )


class Node(Structure):
    _fields_ = (("operation", c_int64), ("a", c_int64), ("b", c_int64))


class OutputRule(Structure):
    _fields_ = (
        *_int32s("type", "rank"),
        ("shape", c_int32 * MAX_RANK),
        *_int32s("upper", "optimum"),
    )


class ShapeRules(Structure):
    _fields_ = (("node_count", c_int32), ("nodes", POINTER(Node)), ("outputs", POINTER(OutputRule)))


class Host(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("context", "allocate", "release", "pool", "parallel_for")),
        ("threads", c_int32),
        ("extensions", c_void_p),
    )


class Call(Structure):
    _fields_ = (
        ("device", Device),
        ("stream", c_void_p),
        *_int32s("tactic", "phase", "input_count", "output_count"),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("host", POINTER(Host)),
        ("fault", c_void_p),
        ("settled", c_uint32),
        ("mirrored", c_uint32),
        ("mirrors", POINTER(c_void_p)),
        ("extensions", c_void_p),
    )


class Inferred(Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("dependent_axes", c_uint32),
        ("upper", c_int64),
        ("optimum", c_int64),
    )


_P, _I = c_void_p, c_int32


class Library(Structure):
    _fields_ = (
        *_int32s("abi_version", "creator_count"),
        ("creators", POINTER(c_void_p)),
        ("build_info", c_char_p),
        ("error_text", CFUNCTYPE(c_char_p)),
        ("create", CFUNCTYPE(_I, _P, _P, _I, _P)),
        ("clone", CFUNCTYPE(_I, _P, _P, _I, _P)),
        ("destroy", CFUNCTYPE(None, _P)),
        ("serialize", CFUNCTYPE(None, _P, _P, _P)),
        ("shape_rules", CFUNCTYPE(_I, _P, _P, _I, _P)),
        ("infer", CFUNCTYPE(_I, _P, _P, _P, _I, _P, _P, _P)),
        ("tactics", CFUNCTYPE(_I, _P, Device, _P, _I, _P, _P)),
        ("workspace_size", CFUNCTYPE(_I, _P, Device, _I, _P, _P, _I, _P)),
        ("prepare", CFUNCTYPE(_I, _P, _P)),
        ("enqueue", CFUNCTYPE(_I, _P, _P)),
        ("take_fault", CFUNCTYPE(_I, _P)),
        ("extensions", c_void_p),
    )


class Extension(Structure):
    _fields_ = (("kind", c_uint32), ("next", c_void_p))


class InPlace(Structure):
    _fields_ = (("extension", Extension), ("inputs", POINTER(c_int32)))


class Create(Structure):
    _fields_ = (("extension", Extension), ("create", CFUNCTYPE(_I, _P, c_uint64, _P, _I, _P)))


def find_extension(first: int | None, kind: ExtensionKind) -> int | None:
    """Its address, in the list that starts at `first`."""
    while first and (extension := Extension.from_address(first)).kind != kind:
        first = extension.next
    return first
