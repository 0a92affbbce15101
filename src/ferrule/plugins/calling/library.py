"""The C ABI's libraries, and the creators in them, as Python objects."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from ferrule.errors import ArgumentError, PluginError, did_you_mean
from ferrule.forks import cached_property
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.authoring.fields import FieldInfo, PackedFields, read_info
from ferrule.plugins.authoring.interface import InputInfo, OutputInfo
from ferrule.plugins.calling import on_demand
from ferrule.plugins.calling.plugin import Plugin, Shared
from ferrule.plugins.compiling.definition import Definition
from ferrule.runtime import abi, bridge

if TYPE_CHECKING:
    from _ctypes import _CArgObject

_KNOWN_EXTENSIONS = 1 << abi.ExtensionKind.IN_PLACE | 1 << abi.ExtensionKind.VARIADIC


class Library:
    """A `FerruleLibrary`. `owner` is whatever must stay alive for its address to be valid."""

    def __init__(self, address: int, origin: str, owner: object = None) -> None:
        version = ctypes.c_int32.from_address(address).value
        if version != abi.VERSION:
            raise PluginError(
                f"{origin} has plugin ABI version {version}, but this Ferrule has version "
                f"{abi.VERSION}. "
                "Export it again with this version, or upgrade Ferrule"
            )
        self.address = address
        self.origin = origin
        self.entries = abi.Library.from_address(address)
        self._owner = owner

    @cached_property
    def creators(self) -> tuple[Creator, ...]:
        return tuple(
            Creator((self, address))
            for address in self.entries.creators[: self.entries.creator_count]
        )

    @property
    def build_info(self) -> Any:
        return json.loads(self.entries.build_info or "{}")

    def create(self, creator: int, fields: PackedFields, made: _CArgObject) -> int:
        """As `ferrule_create` in abi.h."""
        if found := abi.find_extension(self.entries.extensions, abi.ExtensionKind.CREATE):
            create = abi.Create.from_address(found).create
            return int(create(creator, _KNOWN_EXTENSIONS, fields.array, fields.count, made))
        return int(self.entries.create(creator, fields.array, fields.count, made))

    def check(self, status: int) -> None:
        if status:
            bridge.raise_status(status, self.entries.error_text())


@cache
def _on_demand_library() -> Library:
    return Library(on_demand.library_address(), "Python")


class Creator(Shared):
    """Makes plugins of one kind. A plugin class becomes one, and is called with its fields."""

    def __init__(self, source: Definition | tuple[Library, int]) -> None:
        self._definition = source if isinstance(source, Definition) else None
        if isinstance(source, Definition):
            self.name, self.version, self.namespace = source.name, source.version, source.namespace
            self.__doc__ = source.interface.cls.__doc__
        else:
            self._library, self._address = source
            texts = (self._info.name, self._info.version, self._info.name_space)
            self.name, self.version, self.namespace = (
                text.decode(errors="replace") for text in texts
            )

    @cached_property
    def _library(self) -> Library:
        return _on_demand_library()

    @cached_property
    def _address(self) -> int:
        assert self._definition
        return on_demand.define(self._definition)

    @property
    def _info(self) -> abi.Creator:
        return abi.Creator.from_address(self._address)

    @property
    def summary(self) -> str:
        return str((self._info.summary or b"").decode(errors="replace"))

    @property
    def fingerprint(self) -> str:
        return str((self._info.fingerprint or b"").decode(errors="replace"))

    @cached_property
    def fields(self) -> tuple[FieldInfo, ...]:
        return tuple(map(read_info, self._info.fields[: self._info.field_count]))

    @cached_property
    def inputs(self) -> tuple[InputInfo, ...]:
        infos, in_place = self._info.inputs[: self._info.input_count], self._in_place_inputs()
        variadic = abi.find_extension(self._info.extensions, abi.ExtensionKind.VARIADIC)
        return tuple(
            InputInfo(
                info.name.decode(errors="replace"),
                tuple(name for name, code in TYPE_CODES.items() if info.types >> code & 1),
                None if info.like < 0 else info.like,
                None if info.rank < 0 else info.rank,
                bool(info.optional),
                info.shape_length,
                position in in_place,
                bool(variadic) and position == len(infos) - 1,
            )
            for position, info in enumerate(infos)
        )

    @cached_property
    def outputs(self) -> tuple[OutputInfo, ...]:
        infos = self._info.outputs[: self._info.output_count]
        return tuple(
            OutputInfo(info.name.decode(errors="replace"), bool(info.is_size_tensor), same_as)
            for info, same_as in zip(infos, self._in_place_inputs(), strict=True)
        )

    def _in_place_inputs(self) -> list[int | None]:
        """For each output, the input that it is."""
        count = self._info.output_count
        found = abi.find_extension(self._info.extensions, abi.ExtensionKind.IN_PLACE)
        inputs = abi.InPlace.from_address(found).inputs[:count] if found else [-1] * count
        return [None if position < 0 else position for position in inputs]

    def create(self, fields: Mapping[str, object] | None = None, *, borrow: bool = False) -> Plugin:
        """A plugin from a field collection, such as `plugin.fields` or a node's attributes.

        With `borrow`, arrays are used in place, and must not change while any clone exists.
        """
        if not isinstance(fields, Mapping | None):
            raise ArgumentError(f"{self.name}: fields are a dict by name, not {fields!r:.80}")
        packed = PackedFields(self._known(fields or {}), owner=self.name, borrow=borrow)
        return Plugin(self, partial(self._library.create, self._address, packed), [packed] * borrow)

    def __call__(self, /, *unnamed: NoReturn, **fields: object) -> Plugin:
        if unnamed:
            named = ", ".join(f"{info.name}=..." for info in self.fields)
            raise ArgumentError(
                f"{self.name} takes its fields by name, but got {len(unnamed)} without one. "
                f"Write plugin = {self.name}({named}), and then plugin(*inputs)"
            )
        return self.create(fields)

    # In its user's code it still looks like the class, so it can be a base and be tested for.
    def __mro_entries__(self, _: object) -> tuple[type]:
        if self._definition is None:
            raise PluginError(f"{self.name} comes from a library, so no class can inherit from it")
        return (self._definition.interface.cls,)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Plugin) and repr(value.creator) == repr(self)

    def _known(self, fields: Mapping[str, object]) -> dict[str, object]:
        """The fields under their stored names. Their names in the class are accepted as well."""
        names = {info.name: info.name for info in self.fields}
        attributes = self._definition.interface.field_attributes if self._definition else ()
        names = {
            **dict(zip(attributes, names, strict=False)),
            **names,
            abi.CONSTANT_INPUTS: abi.CONSTANT_INPUTS,
        }
        for name in fields.keys() - names:
            listed = ", ".join(info.name for info in self.fields) or "none"
            hint = did_you_mean(str(name), names)
            raise PluginError(
                f"{self.name} has no field {name!r}. Its fields are: {listed}{hint and '; '}{hint}"
            )
        renamed = {names[name]: value for name, value in fields.items()}
        if len(renamed) < len(fields):
            raise PluginError(f"{self.name}: a field is given under both of its names")
        for info in self.fields:
            if info.kind == "scalar" and getattr(renamed.get(info.name), "requires_grad", False):
                bridge.torch_calls().refuse_learned_field(self.name, info.name)
        return renamed

    def __repr__(self) -> str:
        return f"<plugin {self.name}, version {self.version!r}, in namespace {self.namespace!r}>"
