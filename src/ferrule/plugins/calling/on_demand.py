"""The native library behind plugin classes, which asks Python for each variant as it needs it."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler.native import build_library, side_by_side
from ferrule.ir.target import Target
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.runtime import abi, bridge, devices
from ferrule.runtime.executable import load_program

NATIVE = Path(__file__).parents[1] / "native"
# With the runtime's core, all that a library needs in order to implement the ABI.
SOURCES = tuple(
    NATIVE / f"{name}.cpp"
    for name in ("library", "rules", "constants", "evaluate", "definition", "fields")
)

_FindVariant = ctypes.CFUNCTYPE(None, POINTER(c_int64), c_int, abi.Device, POINTER(c_void_p))
# Native definitions are never freed, so neither is what they point to.
_callbacks: list[object] = []


@cache
def _library() -> ctypes.CDLL:
    path = build_library(
        "ferrule_plugins", (*SOURCES, NATIVE / "on_demand.cpp"), link=[bridge.runtime_path()]
    )
    library = bridge.open_library(path)
    library.ferrule_library.restype = library.fr_define.restype = c_void_p
    return library


def library_address() -> int:
    return int(_library().ferrule_library())


def _aligned(words: bytes) -> ctypes.Array[c_int64]:
    return (c_int64 * (len(words) // 8)).from_buffer_copy(words)


def define(definition: Definition) -> int:
    """The address of a FerruleCreator for the class."""

    @cache
    def compiled(
        key: VariantKey, target: Target
    ) -> tuple[ctypes.Array[c_int64], ctypes.Array[c_void_p]]:
        variant = definition.compile(key, target)
        addresses = side_by_side(load_program, variant.sources)
        return _aligned(variant.words), (c_void_p * len(addresses))(*addresses)

    def find_variant(words: Any, length: int, device: abi.Device, found: Any) -> None:
        try:
            target = devices.target_of(devices.Device.from_native(device.kind, device.index))
            key = VariantKey.from_words(words[:length], definition.interface)
            variant_words, programs = compiled(key, target)
            found[0], found[1] = ctypes.addressof(variant_words), ctypes.addressof(programs)
        except BaseException as error:  # It cannot pass through native code, so it is raised after.
            bridge.defer(error)

    callback = _FindVariant(find_variant)
    _callbacks.append(callback)
    return int(_library().fr_define(_aligned(definition.words()), callback))
