"""The plugin instances behind an operator.

An operator has no state, but a plugin prepares its constant arrays once. So instances are kept by
the memory that their arrays lie in, until that memory is freed or written to.
"""

from __future__ import annotations

import ctypes
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.dispatch.dtypes import CODES, is_widened
from ferrule.hosts.torch.schema import Schema
from ferrule.ir.types import TYPE_NAMES
from ferrule.plugins.calling.access import add_clone
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi
from ferrule.runtime.tensor import numpy_dtype
from ferrule.runtime.torch_calls import follow_optimizers
from ferrule.runtime.torch_internals import version_of

_LARGE_ARRAY = 1 << 16


class Family:
    """Plugins with the same arrays. They are clones, and so share what is prepared."""

    def __init__(self, versions: list[Any], arrays: dict[str, Any], on_device: list[int]) -> None:
        self.versions = versions
        self.arrays = arrays  # Fields: the arrays in host memory, and the names of the others.
        self.on_device = on_device  # Positions of the arguments that are constant inputs.
        self.plugins: dict[Hashable, Plugin] = {}
        self.watchers: list[weakref.ref[Any]] = []


class Instances:
    def __init__(self, creator: Creator, schema: Schema) -> None:
        self.creator = creator
        self._schema = schema
        self._array_positions = tuple(schema.arrays.values())
        self._setting_positions = tuple(schema.settings.values())
        self._families: dict[tuple[Any, ...], Family] = {}

    def find(self, arguments: Sequence[Any]) -> tuple[Plugin, list[int]]:
        """The plugin for a call, and which of the arguments are its constant inputs."""
        places: list[Any] = []
        versions: list[object] = []
        for position in self._array_positions:
            if (array := arguments[position]) is None:
                places.append(None)
                continue
            storage = id(array.untyped_storage())
            places += storage, array.data_ptr(), array.numel(), array.dtype, array.is_contiguous()
            try:
                versions.append(version_of(array))
            except RuntimeError:
                versions.append(self._untracked(array))
        family = self._families.get(place := tuple(places))
        if family is None or family.versions != versions:
            family = self._start_family(place, versions, arguments)
        values = [arguments[position] for position in self._setting_positions]
        plugin = family.plugins.get(repr(values))
        return plugin or self._add_plugin(family, values), family.on_device

    def _untracked(self, array: Any) -> object:
        """A version that equals no other, for a tensor that does not count its changes."""
        problem = (
            f"{self.creator.name}: a constant array was made under torch.inference_mode(), where "
            "changes cannot be seen, so it is prepared again for each call. Make it outside"
        )
        if _is_capturing():
            raise ArgumentError(f"{problem}, or a CUDA graph cannot hold the call")
        if array.numel() >= _LARGE_ARRAY:
            warnings.warn(problem, stacklevel=1)
        return object()

    def _start_family(
        self, place: tuple[Any, ...], versions: list[Any], arguments: Sequence[Any]
    ) -> Family:
        given = self._schema.given(self._schema.arrays, arguments)
        widened = {}
        for name, array in given.items():
            follow_optimizers(array)
            if is_widened(array.dtype, wanted := getattr(torch, self._schema.array_types[name])):
                widened[name] = self._widen(name, array, wanted)
            elif array.dtype != wanted:
                raise ArgumentError(
                    f"{self.creator.name}: `{name}` must be {wanted}, but is {array.dtype}"
                )
            if not array.is_contiguous():
                raise ArgumentError(
                    f"{self.creator.name}: `{name}` must be contiguous. Call .contiguous() once, "
                    "and keep the result"
                )
            if array.is_neg():
                raise ArgumentError(
                    f"{self.creator.name}: `{name}` is a negated view. Call .resolve_neg() once, "
                    "and keep the result"
                )
        fields: dict[str, Any] = {n: _borrow(array) for n, array in given.items() if array.is_cpu}
        fields |= widened
        on_device = [name for name in given if name not in fields]
        fields[abi.CONSTANT_INPUTS] = ",".join(on_device)
        family = Family(versions, fields, [self._schema.arrays[name] for name in on_device])
        families = self._families
        family.watchers = [
            weakref.ref(array.untyped_storage(), lambda _: families.pop(place, None))
            for array in given.values()
        ]
        families[place] = family
        return family

    def _widen(self, name: str, array: torch.Tensor, dtype: torch.dtype) -> NDArray[Any]:
        """On the host, since under `reduce-overhead` a call may not leave a GPU tensor behind."""
        if array.is_cuda and _is_capturing():
            raise ArgumentError(
                f"{self.creator.name}: `{name}` must be widened to {dtype}, which a CUDA graph "
                "cannot capture. Make the call once before capturing it"
            )
        widened: NDArray[Any] = array.detach().cpu().to(dtype).numpy()
        return widened

    def _add_plugin(self, family: Family, settings: list[object]) -> Plugin:
        chosen = dict(zip(self._schema.settings, settings, strict=True))
        fields = {name: value for name, value in chosen.items() if value is not None}
        defaults = {info.name: info.default for info in self.creator.fields if info.name in chosen}
        return add_clone(
            family.plugins, repr(settings), self.creator, defaults | fields, lambda: family.arrays
        )


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _borrow(array: Any) -> Any:
    """A view that does not keep the tensor alive, since the tensor's end is the plugin's."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.data_ptr() or 1)
    return np.frombuffer(memory, numpy_dtype(TYPE_NAMES[CODES[array.dtype]]))
