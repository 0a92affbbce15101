"""The C ABI's plugins as Python objects."""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from ferrule.compiler.native import build_library
from ferrule.errors import ArgumentError, PluginError
from ferrule.forks import cached_property
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.authoring.fields import FieldValue, PackedFields, unpack
from ferrule.plugins.calling import watched
from ferrule.runtime import abi, arrays, bridge, devices
from ferrule.runtime.tensor import checked_shape, dtype_name

if TYPE_CHECKING:
    from _ctypes import _CArgObject

    from ferrule.plugins.calling.library import Creator


class Shared:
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


class Plugin(Shared):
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

        None leaves an optional input out. Constant inputs come last. An in-place input is changed,
        and is itself among the results.
        """
        if named:
            order = ", ".join(info.name for info in self.creator.inputs)
            raise ArgumentError(
                f"{self.creator.name} takes its inputs ({order}) by position, with None for one "
                f"that is left out, but got {', '.join(named)} by name. Fields go to clone()"
            )
        versions: tuple[int, ...] = ()
        if self._shape_inputs:
            if watched.is_intercepted(inputs):  # A shape may be symbolic, and must not be read.
                return watched.through_operator(self, inputs, tactic)
            inputs = self._with_shape_inputs(inputs)
        if self._constants:
            constants = inputs[-len(self._constants) :]
            versions = tuple(map(_Version.of, self._constants.values(), constants))
        return self._call(tactic, versions, 0, arrays.empty_like_library, *inputs)

    @cached_property
    def _call(self) -> Callable[..., Any]:
        return self._caller(wanted=-1)

    @cached_property
    def _host_call(self) -> Callable[..., Any]:
        return self._caller(wanted=-1, is_dispatched=True)

    def _caller(self, wanted: int, *, is_dispatched: bool = False) -> Callable[..., Any]:
        """`call_plugin` of native/direct_call.cpp, for as long as this plugin lives.

        An output whose bit is not in `wanted` comes back as None, and needs no tensor of its own.
        Unless PyTorch's dispatcher has seen the call, one that it may be watching is diverted.
        """
        addresses = self.creator._library.address, self.creator._address, self._handle
        is_in_graph = ctypes.addressof(self._is_in_graph)
        divert = None if is_dispatched else partial(watched.divert, weakref.ref(self), wanted)
        return _caller_factory()((*addresses, wanted, arrays.shrink_result, is_in_graph, divert))

    def _with_shape_inputs(self, inputs: Sequence[object]) -> tuple[object, ...]:
        declared = len(inputs) - len(self._constants)
        return tuple(
            arrays.host_integers(value)
            if i in self._shape_inputs and i < declared and value is not None
            else value
            for i, value in enumerate(inputs)
        )

    def reference(self, *inputs: object) -> Any:
        """What the class's `reference` method gives for NumPy inputs. In-place ones are copied."""
        interface = self.creator._definition and self.creator._definition.interface
        if not interface or not hasattr(interface.cls, "reference"):
            raise PluginError(f"{self.creator.name} has no `reference` method in this process")
        values, count = self.fields, len(self._constants)
        if count:
            constants = (np.ravel(value) for value in inputs[-count:])  # type: ignore[call-overload]
            values |= dict(zip(self._constants, constants, strict=True))
        changed = {info.same_as for info in self.creator.outputs}
        declared = enumerate(inputs[: len(inputs) - count])
        copied = (np.array(value) if i in changed else value for i, value in declared)
        return self._instance(values).reference(*copied)

    def _instance(self, fields: Mapping[str, object]) -> Any:
        assert self.creator._definition
        interface = self.creator._definition.interface
        instance: Any = object.__new__(interface.cls)
        for attribute, info in zip(interface.field_attributes, interface.fields, strict=True):
            object.__setattr__(instance, attribute, fields[info.name])
        return instance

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
            mark = bridge.torch_calls().version_of(tensor)
            if self.seen[0] is not tensor or self.seen[1] != mark:
                bridge.torch_calls().follow_optimizers(tensor)
        else:
            mark = object()  # There is no telling, so it is prepared again.
        seen = self.seen
        if seen[0] is not tensor or seen[1] != mark:
            seen = self.seen = tensor, mark, next(self._numbers)
        return seen[2]
