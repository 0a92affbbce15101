"""Ferrule's own host for TensorRT's V3 plugins. `harness/` holds its native part."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.compiler.native import build_library
from ferrule.errors import ArgumentError, PluginError, did_you_mean
from ferrule.files import PathLike, as_path
from ferrule.hosts.tensorrt.exporting import ADAPTER
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.authoring.declaration import Input
from ferrule.plugins.authoring.interface import OutputInfo
from ferrule.plugins.calling import on_demand
from ferrule.plugins.calling.access import native_creator, native_library, native_plugin
from ferrule.plugins.calling.library import Creator, Library
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.calling.shared_objects import library_in, open_shared_object
from ferrule.runtime import abi, bridge

SOURCES = (Path(__file__).with_name("harness") / "host.cpp", *on_demand.SOURCES)
_TENSOR_TYPES = ("float32", "float16", "bfloat16", "int8", "int32", "int64", "float8_e4m3fn")
# By TensorRT's numbers. Fields of Dims and of four-bit types are not offered.
_FIELD_TYPES = {
    0: "float16",
    1: "float32",
    2: "float64",
    3: "int8",
    4: "int16",
    5: "int32",
    6: "text",
    8: "uint8",
    9: "bfloat16",
    10: "int64",
    11: "float8_e4m3fn",
}


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class _Fields(ctypes.Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(_Field)))


class _Hosted(ctypes.Structure):
    """`HostedCreator` of harness/plugin.h."""

    _fields_ = (
        ("description", abi.Creator),
        ("creator", c_void_p),
        *((name, c_int32) for name in ("is_ours", "runs_on_cpu", "runs_on_cuda")),
    )


@cache
def _host() -> ctypes.CDLL:
    host = bridge.open_library(
        build_library("ferrule_tensorrt", SOURCES, link=[bridge.runtime_path()])
    )
    host.ferrule_v3_logger_finder.restype = c_void_p
    host.ferrule_v3_describe.restype = POINTER(_Fields)
    return host


def open_library(
    path: PathLike,
    *,
    inputs: Mapping[str, Sequence[Input]] | None = None,
    devices: Sequence[str] = ("cuda",),
) -> Library:
    """Any V3 library, whose `creators` make plugins that run through TensorRT's lifecycles.

    A V3 creator does not describe its inputs, so by default any tensors are passed on. `inputs`
    declares them by the plugin's name, which shape inputs need. `devices` says where the library's
    code expects its tensors. A library that Ferrule exported knows both.
    """
    loaded = open_shared_object(as_path(path))
    if not hasattr(loaded, "getCreators") or not hasattr(loaded, "setLoggerFinder"):
        raise PluginError(
            f"{path} is not a library of TensorRT V3 plugins, which exports getCreators and "
            "setLoggerFinder"
        )
    loaded.setLoggerFinder.restype = None
    loaded.setLoggerFinder(c_void_p(_host().ferrule_v3_logger_finder()))
    loaded.getCreators.restype = POINTER(c_void_p)
    count = c_int32()
    found = loaded.getCreators(ctypes.byref(count))
    addresses = [address for address in found[: count.value] if address] if found else []
    ours = library_in(loaded, Path(path))
    return HostedLibrary(str(path), addresses, ours, inputs or {}, devices)


def behind_tensorrt_entries(creator: Creator) -> Creator | None:
    """For a creator of a library exported for TensorRT, the same one as TensorRT reaches it."""
    library = native_library(creator)
    if isinstance(library, HostedLibrary) or library.build_info.get("host") != ADAPTER.host:
        return None
    return open_library(library.origin).creators[library.creators.index(creator)]


class HostedLibrary(Library):
    """Native V3 creators, presented through Ferrule's ABI."""

    def __init__(
        self,
        origin: str,
        addresses: Sequence[int],
        ours: Library | None,
        inputs: Mapping[str, Sequence[Input]],
        devices: Sequence[str],
    ) -> None:
        if not devices or not set(devices) <= set(abi.DEVICE_KINDS):
            raise ArgumentError(f"`devices` is a list of 'cuda' and 'cpu', not {devices!r}")
        info: Any = ours.build_info if ours else {"devices": list(devices), "is_foreign": True}
        file = Path(origin).stat()
        stamp = f"{file.st_size}-{file.st_mtime_ns}".encode()  # A key for timing caches.
        hosted, skipped = [], []
        for position, address in enumerate(addresses):
            texts = (c_char_p * 4)()
            fields = _host().ferrule_v3_describe(c_void_p(address), texts)
            if texts[1] is None:
                skipped.append((texts[0] or b"").decode(errors="replace"))
                continue
            description = (
                abi.Creator.from_address(native_creator(ours.creators[position]))
                if ours
                else _describe(texts, fields, inputs, stamp)
            )
            runs_on = ("cpu" in info["devices"], "cuda" in info["devices"])
            hosted.append(_Hosted(description, address, bool(ours), *runs_on))
        if not hosted:
            raise PluginError(
                f"{origin} has no V3 plugin, which is the only kind that Ferrule hosts. Its "
                f"creators are of the kinds {sorted(set(skipped))}"
            )
        table = abi.Library()
        _host().ferrule_v3_functions(ctypes.byref(table))
        table.creator_count, table.creators = (
            len(hosted),
            _array(c_void_p, map(ctypes.addressof, hosted)),
        )
        table.build_info = json.dumps(
            info | {"other_creators": skipped} if skipped else info
        ).encode()
        super().__init__(ctypes.addressof(table), origin, (table, hosted, ours))
        if not ours:
            self.creators = tuple(_ForeignCreator(self, each) for each in hosted)
        names = [creator.name for creator in self.creators]
        for name in inputs.keys() - names:
            raise ArgumentError(
                f"{origin} has no plugin {name!r}; {did_you_mean(name, names) or f'it has {names}'}"
            )


def _array(kind: Any, items: Any) -> Any:
    items = list(items)
    return (kind * len(items))(*items)


def _describe(
    texts: Any, fields: Any, inputs: Mapping[str, Sequence[Input]], stamp: bytes
) -> abi.Creator:
    name, version, namespace = (text or b"" for text in texts[1:])
    listed = fields[0].fields[: fields[0].count] if fields and fields[0].fields else []
    infos = {}
    for field in listed:
        if field.name and (dtype := _FIELD_TYPES.get(field.type)):
            # Creators often declare a length of 1 for a list, so any length is let through.
            code, kind = (
                (abi.TEXT, abi.FieldKind.SCALAR)
                if dtype == "text"
                else (TYPE_CODES[dtype], abi.FieldKind.ARRAY)
            )
            infos[field.name] = abi.FieldInfo(
                field.name, code, kind, default_value=abi.Field(field.name, None, 0, code)
            )
    declared = inputs.get(name.decode(errors="replace"))
    if declared is not None and not (
        0 < len(declared) <= abi.MAX_TENSORS and all(isinstance(each, Input) for each in declared)
    ):
        raise ArgumentError(
            f"`inputs` gives each plugin a list of ferrule.Input, not {declared!r:.80}"
        )
    ports = [
        abi.InputInfo(
            f"input{i}".encode(),
            sum(1 << TYPE_CODES[dtype] for dtype in each.dtypes if dtype in _TENSOR_TYPES),
            -1,
            -1 if each.ndim is None else each.ndim,
            declared is None and i > 0,
            each.shape_length,
        )
        for i, each in enumerate(declared or [Input()] * abi.MAX_TENSORS)
    ]
    return abi.Creator(
        name,
        version,
        namespace,
        b"",
        stamp,
        len(infos),
        len(ports),
        0,
        _array(abi.FieldInfo, infos.values()),
        _array(abi.InputInfo, ports),
    )


class _ForeignCreator(Creator):
    """Only a V3 plugin knows how many outputs it has, and only its shape rules which are size
    tensors. So each plugin gets a creator of its own, which the native host fills in."""

    def __init__(self, library: Library, hosted: _Hosted) -> None:
        super().__init__((library, ctypes.addressof(hosted)))
        self._hosted = hosted

    @property
    def outputs(self) -> tuple[OutputInfo, ...]:
        infos = self._info.outputs[: self._info.output_count]
        return tuple(OutputInfo(info.name.decode(), bool(info.is_size_tensor)) for info in infos)

    def create(self, fields: Mapping[str, object] | None = None, *, borrow: bool = False) -> Plugin:
        hosted = _Hosted.from_buffer_copy(self._hosted)
        outputs = (abi.OutputInfo(f"output{i}".encode(), 0) for i in range(abi.MAX_TENSORS))
        hosted.description.outputs = _array(abi.OutputInfo, outputs)
        plugin = Creator.create(_ForeignCreator(self._library, hosted), fields, borrow=borrow)
        hosted.description.output_count = _host().ferrule_v3_output_count(
            c_void_p(native_plugin(plugin))
        )
        return plugin
