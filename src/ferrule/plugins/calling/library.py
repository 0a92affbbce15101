"""Libraries, creators and plugins: the C ABI as Python objects."""

from __future__ import annotations

import ctypes
import itertools
import json
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from ferrule.compiler.native import build_library
from ferrule.errors import ArgumentError, PluginError, did_you_mean
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.authoring.fields import FieldInfo, FieldValue, PackedFields, read_info, unpack
from ferrule.plugins.authoring.interface import InputInfo, OutputInfo
from ferrule.plugins.calling import on_demand
from ferrule.plugins.compiling.definition import Definition
from ferrule.runtime import abi, arrays, bridge, devices
from ferrule.runtime.lazy import cached_property
from ferrule.runtime.tensor import checked_shape, dtype_name

if TYPE_CHECKING:
    from _ctypes import _CArgObject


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

    def check(self, status: int) -> None:
        if status:
            bridge.raise_status(status, self.entries.error_text())


@cache
def _on_demand_library() -> Library:
    return Library(on_demand.library_address(), "Python")


class _Shared:
    """It never changes, so it is its own copy. A second owner would outlive the native object."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"{self!r:.80} cannot be pickled. Send its name and `plugin.fields`, and make it again "
            "with ferrule.registry.find(name).create(fields)"
        )


class Creator(_Shared):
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
        return tuple(
            InputInfo(
                info.name.decode(errors="replace"),
                tuple(name for name, code in TYPE_CODES.items() if info.types >> code & 1),
                None if info.like < 0 else info.like,
                None if info.rank < 0 else info.rank,
                bool(info.optional),
                info.shape_length,
            )
            for info in self._info.inputs[: self._info.input_count]
        )

    @cached_property
    def outputs(self) -> tuple[OutputInfo, ...]:
        infos = self._info.outputs[: self._info.output_count]
        return tuple(
            OutputInfo(info.name.decode(errors="replace"), bool(info.is_size_tensor))
            for info in infos
        )

    def create(self, fields: Mapping[str, object] | None = None, *, borrow: bool = False) -> Plugin:
        """A plugin from a field collection, such as `plugin.fields` or a node's attributes.

        With `borrow`, arrays are used in place, and must not change while any clone exists.
        """
        if not isinstance(fields, Mapping | None):
            raise ArgumentError(f"{self.name}: fields are a dict by name, not {fields!r:.80}")
        packed = PackedFields(self._known(fields or {}), owner=self.name, borrow=borrow)
        return Plugin(
            self,
            lambda made: self._library.entries.create(
                self._address, packed.array, packed.count, made
            ),
            [packed] * borrow,
        )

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
        return renamed

    def __repr__(self) -> str:
        return f"<plugin {self.name}, version {self.version!r}, in namespace {self.namespace!r}>"


class Spec(NamedTuple):
    """The type and shape of a tensor."""

    dtype: str
    shape: tuple[int, ...]


@cache
def _caller_factory() -> Callable[..., Callable[..., Any]]:
    source = Path(__file__).parents[1] / "native" / "direct_call.cpp"
    path = build_library("ferrule_calls", [source], link=[bridge.runtime_path()])
    make = bridge.open_library(path, ctypes.PyDLL).fr_make_plugin_caller
    make.argtypes, make.restype = (ctypes.py_object,), ctypes.py_object
    return make


class Plugin(_Shared):
    """A plugin with its fields set. It never changes, and threads may share it."""

    def __init__(
        self, creator: Creator, make: Callable[[_CArgObject], int], borrowed: Sequence[object]
    ) -> None:
        handle = ctypes.c_void_p()
        creator._library.check(make(ctypes.byref(handle)))
        self.creator = creator
        self._handle = handle.value or 0
        self._entries = creator._library.entries
        self._borrowed = tuple(borrowed)
        self._is_in_graph = ctypes.c_bool()  # Whether a CUDA graph may point to its prepared data.
        self._shape_inputs = [i for i, info in enumerate(creator.inputs) if info.shape_length]
        names = self.fields.get(abi.CONSTANT_INPUTS)
        self._constants = {name: _Version() for name in str(names or "").split(",") if name}
        weakref.finalize(self, self._entries.destroy, self._handle).atexit = False

    def __setattr__(self, name: str, value: object) -> None:
        if "_constants" in vars(self):
            raise PluginError(
                f"a plugin never changes. Make another, with plugin.clone({name}=...)"
            )
        super().__setattr__(name, value)

    @property
    def fields(self) -> dict[str, FieldValue]:
        """Every field, defaults too. `creator.create` makes an identical plugin from them."""
        fields, count = ctypes.POINTER(abi.Field)(), ctypes.c_int32()
        self._entries.serialize(self._handle, ctypes.byref(fields), ctypes.byref(count))
        kinds = {info.name: info.kind for info in self.creator.fields}
        named = ((field.name.decode(errors="replace"), field) for field in fields[: count.value])
        return {name: unpack(field, kinds.get(name, "array"), self) for name, field in named}

    def clone(self, /, **changes: object) -> Plugin:
        """A plugin with some fields changed, which shares this one's arrays and prepared data."""
        packed = PackedFields(self.creator._known(changes), owner=self.creator.name)
        clone = Plugin(
            self.creator,
            lambda made: self._entries.clone(self._handle, packed.array, packed.count, made),
            self._borrowed,
        )
        for name in clone._constants.keys() & self._constants:
            clone._constants[name].seen = self._constants[name].seen
        return clone

    def __call__(self, *inputs: object, tactic: int = 0, **named: NoReturn) -> Any:
        """Run on the inputs' device and stream. The results are tensors of the inputs' library.

        None leaves an optional input out. Constant inputs come last.
        """
        if named:
            order = ", ".join(info.name for info in self.creator.inputs)
            raise ArgumentError(
                f"{self.creator.name} takes its inputs ({order}) by position, with None for one "
                f"that is left out, but got {', '.join(named)} by name. Fields go to clone()"
            )
        versions: tuple[int, ...] = ()
        if self._shape_inputs:
            inputs = self._with_shape_inputs(inputs)
        if self._constants:
            constants = inputs[-len(self._constants) :]
            versions = tuple(map(_Version.of, self._constants.values(), constants))
        return self._call(tactic, versions, 0, arrays.empty_like_library, *inputs)

    @cached_property
    def _call(self) -> Callable[..., Any]:
        return self._caller(wanted=-1)

    def _caller(self, wanted: int) -> Callable[..., Any]:
        """`call_plugin` of native/direct_call.cpp, for as long as this plugin lives.

        An output whose bit is not in `wanted` comes back as None, and needs no tensor of its own.
        """
        addresses = self.creator._library.address, self.creator._address, self._handle
        is_in_graph = ctypes.addressof(self._is_in_graph)
        return _caller_factory()((*addresses, wanted, arrays.shrink_result, is_in_graph))

    def _with_shape_inputs(self, inputs: Sequence[object]) -> tuple[object, ...]:
        declared = len(inputs) - len(self._constants)
        return tuple(
            arrays.host_integers(value)
            if i in self._shape_inputs and i < declared and value is not None
            else value
            for i, value in enumerate(inputs)
        )

    def reference(self, *inputs: object) -> Any:
        """What the class's `reference` method gives for NumPy inputs."""
        interface = self.creator._definition and self.creator._definition.interface
        if not interface or not hasattr(interface.cls, "reference"):
            raise PluginError(f"{self.creator.name} has no `reference` method in this process")
        instance: Any = object.__new__(interface.cls)
        values, count = self.fields, len(self._constants)
        if count:
            constants = (np.ravel(value) for value in inputs[-count:])  # type: ignore[call-overload]
            values |= dict(zip(self._constants, constants, strict=True))
        for attribute, info in zip(interface.field_attributes, interface.fields, strict=True):
            object.__setattr__(instance, attribute, values[info.name])
        return instance.reference(*inputs[: len(inputs) - count])

    def infer(self, *inputs: object) -> tuple[Spec, ...]:
        """The outputs' types and largest shapes. An input is a tensor, a (dtype, shape) or None."""
        tensors, inferred = _Described(self, inputs), (abi.Inferred * len(self.creator.outputs))()
        self.creator._library.check(
            self._entries.infer(
                self._handle, tensors.array, tensors.array, len(inputs), None, inferred, None
            )
        )
        return tuple(
            Spec(TYPE_NAMES[out.tensor.type], tuple(out.tensor.shape[: out.tensor.rank]))
            for out in inferred
        )

    def tactics(self, *inputs: object, device: object = "auto") -> tuple[int, ...]:
        """The ids of the tactics that apply to such inputs, the default first."""
        tensors, where = _Described(self, inputs), devices.resolve(device).native
        ids, count = (ctypes.c_int32 * 1024)(), ctypes.c_int32(1024)
        self.creator._library.check(
            self._entries.tactics(
                self._handle, where, tensors.array, len(inputs), ids, ctypes.byref(count)
            )
        )
        return tuple(ids[: count.value])

    def workspace_size(
        self,
        *inputs: object,
        smallest: Sequence[object] | None = None,
        device: object = "auto",
        tactic: int = 0,
    ) -> int:
        """Enough bytes for every shape from the `smallest` inputs up to these."""
        high, size = _Described(self, inputs), ctypes.c_int64()
        if smallest is not None and (
            not isinstance(smallest, Sequence) or len(smallest) != len(inputs)
        ):
            raise ArgumentError(
                f"`smallest` must be a list of {len(inputs)} inputs, but is {smallest!r:.80}"
            )
        if not isinstance(tactic, int | np.integer) or not -1 <= tactic < 1 << 31:
            raise ArgumentError(
                f"a tactic is an integer from `plugin.tactics(...)`, not {tactic!r}"
            )
        low = high if smallest is None else _Described(self, smallest)
        where = devices.resolve(device).native
        self.creator._library.check(
            self._entries.workspace_size(
                self._handle, where, tactic, low.array, high.array, len(inputs), ctypes.byref(size)
            )
        )
        return size.value

    def __repr__(self) -> str:
        shown = (
            f"{name}={value.dtype}[{value.size}]"
            if isinstance(value, np.ndarray)
            else f"{name}={value!r}"
            for name, value in self.fields.items()
        )
        return f"{self.creator.name}({', '.join(shown)})"


class _Described:
    """Inputs as an array of `FerruleTensor`, in which only shape inputs have data."""

    def __init__(self, plugin: Plugin, inputs: Sequence[Any]) -> None:
        self._inputs = plugin._with_shape_inputs(inputs)
        self.array = (abi.Tensor * len(inputs))()
        for index, value in enumerate(self._inputs):
            if value is not None:
                dtype, shape = _spec_of(value)
                data = (
                    value.ctypes.data
                    if index in plugin._shape_inputs and isinstance(value, np.ndarray)
                    else None
                )
                self.array[index] = abi.tensor(TYPE_CODES[dtype], shape, data)


def _spec_of(value: Any) -> Spec:
    if isinstance(value, tuple) and len(value) == 2:
        return Spec(dtype_name(value[0]), checked_shape(value[1]))
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        raise ArgumentError(f"an input is a tensor, a (dtype, shape) or None, not {value!r:.80}")
    return Spec(dtype_name(value.dtype), checked_shape(value.shape))


class _Version:
    """Notices when a constant input is another tensor, or has been changed in place."""

    _numbers = itertools.count(1)

    def __init__(self) -> None:
        # The tensor is held, so that no other can take its address.
        self.seen: tuple[object, object, int] = None, None, 0

    def of(self, tensor: Any) -> int:
        if isinstance(tensor, np.ndarray) and not tensor.dtype.hasobject:
            mark: object = zlib.crc32(np.ravel(tensor).view(np.uint8).data)
        elif bridge.library_of(tensor) == "torch" and not tensor.is_inference():
            mark = tensor._version
        else:
            mark = object()  # There is no telling, so it is prepared again.
        seen = self.seen
        if seen[0] is not tensor or seen[1] != mark:
            seen = self.seen = tensor, mark, next(self._numbers)
        return seen[2]


def remember(plugins: dict[Any, Plugin], key: object, plugin: Plugin, most: int) -> None:
    """Adds to a cache. A full one drops its newest plugin, unless a CUDA graph has captured it."""
    known = list(plugins.items())
    if len(known) >= most and not known[-1][1]._is_in_graph:
        plugins.pop(known[-1][0], None)
    plugins[key] = plugin
