"""The native library behind plugin classes, which asks Python for each variant as it needs it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler.native import build_library
from ferrule.errors import KernelError
from ferrule.ir.target import Target
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.encoding import Words
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.runtime import abi, bridge, devices
from ferrule.runtime.executable import load_programs

NATIVE = Path(__file__).parents[1] / "native"
# With the runtime's core, all that a library needs in order to implement the ABI.
SOURCES = tuple(
    NATIVE / f"{name}.cpp"
    for name in ("library", "rules", "constants", "evaluate", "definition", "fields")
)

# Either of the two callbacks, each of which gives its answer as one or two pointers.
_Find = ctypes.CFUNCTYPE(None, POINTER(c_int64), c_int, abi.Device, POINTER(c_void_p))
_Answer = tuple["ctypes.Array[c_int64] | ctypes.Array[c_void_p]", ...]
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
    def compiled(key: VariantKey, target: Target) -> _Answer:
        variant = definition.compile(key, target)
        addresses = load_programs(variant.sources)
        return _aligned(variant.words), (c_void_p * len(addresses))(*addresses)

    @cache
    def configured(key: VariantKey, target: Target) -> _Answer:
        words = Words()
        try:
            survey = definition.survey(key, target)
        except KernelError:  # A call of tactic 0 raises it, and other tactics may work.
            words.numbers(0, False)
        else:
            words.each(survey.configured, words.numbers)
            words.numbers(not survey.sources)
            words.data += b"" if survey.sources else survey.words
        return (_aligned(bytes(words.data)),)

    callbacks = _callback(definition, compiled), _callback(definition, configured)
    _callbacks.append(callbacks)
    return int(_library().fr_define(_aligned(definition.words()), *callbacks))


def _callback(definition: Definition, find: Callable[[VariantKey, Target], _Answer]) -> object:
    def answer(words: Any, length: int, device: abi.Device, found: Any) -> None:
        try:
            target = devices.target_of(devices.Device.from_native(device.kind, device.index))
            key = VariantKey.from_words(words[:length], definition.interface)
            for position, array in enumerate(find(key, target)):
                found[position] = ctypes.addressof(array)
        except BaseException as error:  # It cannot pass through native code, so it is raised after.
            bridge.defer(error)

    return _Find(answer)
