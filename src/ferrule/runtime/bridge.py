"""Loads the native runtime, and gives it the few things that it needs from Python."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ferrule.compiler.native import build_library
from ferrule.errors import ArgumentError, DeviceError, ToolchainError
from ferrule.ir.types import TYPE_CODES
from ferrule.runtime import abi

NATIVE = Path(__file__).with_name("native")
# What every library needs, with or without Python.
CORE_SOURCES = tuple(
    NATIVE / f"{name}.cpp"
    for name in ("support", "driver", "contexts", "pool", "fibers", "launch", "tensor_maps")
)
_PYTHON_SOURCES = tuple(
    NATIVE / f"{name}.cpp" for name in ("tensors", "launcher", "devices", "signals")
)
_DLPACK_CUDA = (2, 13)
# A Python exception that was raised in a callback, waiting for the native call to return.
_deferred = threading.local()


@cache
def runtime_path() -> Path:
    """The runtime's library, loaded. Ferrule's other native libraries link against it."""
    path = build_library("ferrule", (*CORE_SOURCES, *_PYTHON_SOURCES))
    _hooks = open_library(path, ctypes.PyDLL).fr_set_hooks
    _hooks.argtypes, _hooks.restype = (py_object,) * 3, None
    _hooks(raise_status, _export_tensor, _describe_torch_type)
    return path


def open_library(
    path: Path, kind: type[ctypes.CDLL] = ctypes.CDLL, mode: int = ctypes.RTLD_LOCAL
) -> ctypes.CDLL:
    try:
        return kind(str(path), mode)
    except OSError as error:
        raise ToolchainError(
            f"cannot load compiled code: {error}. If the cache is on a file system mounted noexec, "
            "set FERRULE_CACHE_DIR to another folder"
        ) from error


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "error_text": (c_char_p,),
    "pool_size": (c_int,),
    "gpu_count": (c_int, c_void_p),
    "gpu_facts": (c_int, c_int, c_void_p, c_void_p, c_int),
    "gpu_memory": (c_int, abi.Device, c_void_p),
    "context": (c_int, abi.Device, c_void_p),
    "context_is_alive": (c_int, c_void_p),
    "allocate": (c_int, abi.Device, c_int64, c_void_p),
    "release": (None, abi.Device, c_void_p, c_void_p),
    "copy": (c_int, abi.Device, c_void_p, c_void_p, c_int64, c_void_p),
    "synchronize": (c_int, abi.Device),
    "describe_tensor": (py_object, py_object, c_char_p, c_int),
    "make_capsule": (py_object, py_object, c_void_p, abi.Device, c_int),
    "make_launcher": (py_object, py_object),
}


@cache
def native(name: str) -> Callable[..., Any]:
    """A function of the runtime. Those that return a Python object keep the GIL."""
    result, *parameters = _SIGNATURES[name]
    library = open_library(runtime_path(), ctypes.PyDLL if result is py_object else ctypes.CDLL)
    function = library[f"fr_{name}"]
    function.restype, function.argtypes = result, parameters
    return function


def check(status: int) -> None:
    if status:
        raise_status(status, native("error_text")())


def defer(error: BaseException) -> None:
    """Keep an exception from a callback, to raise in place of the COMPILE_FAILED that follows."""
    _deferred.error = error


def raise_status(status: int, text: bytes) -> NoReturn:
    error = _deferred.__dict__.pop("error", None)
    raise error if error and status == abi.Status.COMPILE_FAILED else abi.error_for(status, text)


def library_of(tensor: object) -> str:
    """The package that a tensor comes from. A subclass counts as its base."""
    kind: type = type(tensor)
    return _library_of_type(kind)


@lru_cache(maxsize=64)
def _library_of_type(kind: type) -> str:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((name for name in packages if name in ("numpy", "torch", "cupy", "ferrule")), "")


@cache
def torch_calls() -> ModuleType:
    """The module of that name. It imports PyTorch, so ask only on meeting PyTorch's objects."""
    from ferrule.runtime import torch_calls

    return torch_calls


def _describe_torch_type(kind: type) -> object:
    return torch_calls().describe_type(kind) if _library_of_type(kind) == "torch" else None


def _export_tensor(tensor: Any, raw_name: bytes) -> tuple[object, int, int | None]:
    """A DLPack capsule, the type to read it as (0 for its own), and the stream that it uses."""
    name, library = raw_name.decode(), library_of(tensor)
    # The proxies of torch.fx claim to have every attribute.
    if not hasattr(type(tensor) if library == "torch" else tensor, "__dlpack__"):
        raise ArgumentError(
            f"`{name}` must be a tensor (NumPy, PyTorch, CuPy or any other DLPack array), "
            f"but is of type {type(tensor).__name__}"
        )
    if library == "torch" and tensor.is_neg():
        raise ArgumentError(
            f"`{name}` is a negated view, whose memory holds the opposite of its values. Copy it "
            "first, with .resolve_neg()"
        )
    try:
        type_code = 0
        if library == "torch":
            tensor = tensor.detach()
        elif library in ("numpy", "cupy") and "float" in tensor.dtype.name and tensor.itemsize < 4:
            # DLPack in these libraries does not know the narrow floats of ml_dtypes.
            type_code = TYPE_CODES.get(tensor.dtype.name, 0) * tensor.dtype.isnative
            tensor = tensor.view(f"u{tensor.itemsize}") if type_code else tensor
        kind, index = tensor.__dlpack_device__()
        stream, options = None, {}
        if kind in _DLPACK_CUDA:
            stream = _current_stream(library, index)
            # -1 asks for no synchronisation. An unknown library makes the default stream wait.
            options["stream"] = -1 if library else 1
        try:
            return tensor.__dlpack__(max_version=(1, 0), **options), type_code, stream
        except TypeError:
            return tensor.__dlpack__(**options), type_code, stream
    except DeviceError as error:
        raise DeviceError(f"`{name}` cannot be used: {error}") from error
    except Exception as error:
        raise ArgumentError(
            f"`{name}` (of type {getattr(tensor, 'dtype', '?')}) cannot be read as a dense "
            f"tensor of numbers in native byte order: {error}"
        ) from error


def _current_stream(library: str, index: int) -> int | None:
    if library == "torch":
        return int(sys.modules["torch"].cuda.current_stream(index).cuda_stream)
    if library == "cupy":
        return int(sys.modules["cupy"].cuda.get_current_stream(index).ptr)
    return None if library == "ferrule" else 0
