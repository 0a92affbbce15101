"""Calls a plugin through the C ABI, as a host would, on memory that shows every stray write."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.conformance.budget import Stopwatch
from ferrule.conformance.cases import Array
from ferrule.errors import FerruleError
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.calling.access import (
    in_place_outputs,
    inputs_for,
    native_library,
    native_plugin,
)
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import abi, bridge, devices
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import raw_bytes
from ferrule.runtime.tensor import Tensor, numpy_dtype

# A multiple of the 256 bytes that a workspace is aligned to.
_GUARD_BYTES = 4096
_GUARD = np.random.default_rng(0).integers(1, 255, _GUARD_BYTES, np.uint8)
_ENDLESS_SECONDS, _ENDLESS_BYTES = 0.5, 1 << 28
_MustStop = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


class _Interrupt(ctypes.Structure):
    _fields_ = (
        ("extension", abi.Extension),
        ("must_stop", _MustStop),
        ("context", ctypes.c_void_p),
    )


class Failure(Exception):
    """A check that a plugin fails."""

    def __init__(self, check: str, detail: str) -> None:
        super().__init__(detail)
        self.check = check


class StatusError(Exception):
    """An entry of the library has failed."""

    def __init__(self, status: int, error: FerruleError) -> None:
        super().__init__(str(error))
        self.status = status


class Guarded:
    """Bytes on a device, between two guards."""

    def __init__(self, contents: Array, device: Device) -> None:
        self.size = contents.nbytes
        self._memory = Tensor((self.size + 2 * _GUARD_BYTES,), "uint8", device)
        self.address = self._memory.address + _GUARD_BYTES
        self.write(contents)

    def write(self, contents: Array) -> None:
        whole = np.concatenate((_GUARD, raw_bytes(contents), _GUARD))
        copy, device = bridge.native("copy"), self._memory.device.native
        bridge.check(copy(device, self.address - _GUARD_BYTES, whole.ctypes.data, whole.size, None))

    def read(self, check: str, name: str) -> Array:
        before, contents, after = np.split(self._memory.numpy(), (_GUARD_BYTES, -_GUARD_BYTES))
        if (stray := np.flatnonzero(after != _GUARD)).size:
            where = f"byte {self.size + stray[0]} of {name}, which has {self.size} bytes"
            raise Failure(check, f"it writes {where}")
        if (stray := np.flatnonzero(before != _GUARD)).size:
            raise Failure(check, f"it writes {_GUARD_BYTES - stray[-1]} bytes before {name}")
        return contents


@dataclass(frozen=True)
class Fills:
    """The bytes that memory holds before a call. 0xFF is NaN as a float and -1 as an integer."""

    outputs: int = 0xFF
    workspace: int = 0xFF
    is_in_place: bool = True  # Otherwise an in-place input and its output have memory apart.


class Call:
    """One tactic of a plugin, with memory for one set of inputs."""

    def __init__(
        self,
        plugin: Plugin,
        inputs: Sequence[Array | None],
        device: Device,
        tactic: int,
        *,
        may_be_endless: bool = False,
    ) -> None:
        self._plugin, self._device, self._given = plugin, device, inputs
        self._entries = native_library(plugin.creator).entries
        self._inputs = (abi.Tensor * len(inputs))()
        self._input_memory: dict[int, Guarded] = {}
        self._input_infos = inputs_for(plugin.creator, len(inputs))
        self._in_place = in_place_outputs(plugin.creator)
        for index, (info, x) in enumerate(zip(self._input_infos, inputs, strict=False)):
            if x is not None:
                memory = Guarded(x, devices.CPU if info.shape_length else device)
                self._inputs[index] = abi.tensor(TYPE_CODES[x.dtype.name], x.shape, memory.address)
                self._input_memory[index] = memory
        self._bounds = self._infer(None)
        self._infos = plugin.creator.outputs
        self._outputs = (abi.Tensor * len(self._infos))()
        self._output_memory: dict[int, Guarded] = {}
        size, counts = ctypes.c_int64(), (len(inputs), len(self._infos))
        ends = (self._inputs, self._inputs, len(inputs))
        self._require(
            self._entries.workspace_size(
                native_plugin(plugin), device.native, tactic, *ends, ctypes.byref(size)
            )
        )
        self.workspace_bytes = size.value
        self._call = abi.Call(device.native, None, tactic, 0, *counts, self._inputs, self._outputs)
        if may_be_endless:
            self._limit()
        self._require(self._entries.prepare(native_plugin(plugin), ctypes.byref(self._call)))

    def _limit(self) -> None:
        """Refuses a huge workspace, and stops work on the CPU that goes on for long."""
        if self.workspace_bytes > _ENDLESS_BYTES:
            raise StatusError(abi.Status.OUT_OF_MEMORY, FerruleError("its workspace is too large"))
        stopwatch = Stopwatch()
        must_stop = _MustStop(lambda _: stopwatch.seconds > _ENDLESS_SECONDS)
        self._interrupt = _Interrupt(abi.Extension(abi.ExtensionKind.INTERRUPT), must_stop)
        self._call.extensions = ctypes.addressof(self._interrupt)

    @property
    def has_size_tensors(self) -> bool:
        return any(info.is_size_tensor for info in self._infos)

    @property
    def has_state(self) -> bool:
        return bool(self._in_place)

    def _require(self, status: int) -> None:
        try:
            native_library(self._plugin.creator).check(status)
        except FerruleError as error:
            raise StatusError(status, error) from error

    def _infer(self, sizes: Sequence[int] | None) -> Sequence[abi.Inferred]:
        inferred = (abi.Inferred * abi.MAX_TENSORS)()
        known = None if sizes is None else (ctypes.c_int64 * len(sizes))(*sizes)
        ends = (self._inputs, self._inputs, len(self._inputs))
        self._require(
            self._entries.infer(native_plugin(self._plugin), *ends, known, inferred, None)
        )
        return list(inferred)

    def _allocate_output(self, index: int, tensor: abi.Tensor, fill: int) -> None:
        shape = tensor.shape[: tensor.rank]
        size = math.prod(shape) * numpy_dtype(TYPE_NAMES[tensor.type]).itemsize
        memory = self._output_memory[index] = Guarded(np.full(size, fill, np.uint8), self._device)
        self._outputs[index] = abi.tensor(tensor.type, shape, memory.address)

    def allocate(self, fills: Fills) -> None:
        for index in range(len(self._infos)):
            self._allocate_output(index, self._bounds[index].tensor, fills.outputs)
        for output, index in self._in_place.items():
            memory = self._output_memory[output] if fills.is_in_place else self._input_memory[index]
            self._inputs[index].data = memory.address
        if fills.is_in_place:
            self.restore()
        scratch = np.full(self.workspace_bytes, fills.workspace, np.uint8)
        self._workspace = Guarded(scratch, self._device)
        self._call.workspace, self._call.workspace_bytes = self._workspace.address, scratch.size

    def states(self) -> list[tuple[int, int, int]]:
        """The copies that undo a call in place: to where, from where, and how many bytes."""
        pairs = ((self._output_memory[a], self._input_memory[b]) for a, b in self._in_place.items())
        return [(state.address, first.address, first.size) for state, first in pairs]

    def restore(self) -> None:
        for copy in self.states():
            bridge.check(bridge.native("copy")(self._device.native, *copy, None))

    def refill(self, fills: Fills) -> None:
        for memory in self._output_memory.values():
            memory.write(np.full(memory.size, fills.outputs, np.uint8))
        self._workspace.write(np.full(self._workspace.size, fills.workspace, np.uint8))

    def enqueue(self, phase: abi.Phase = abi.Phase.ALL, stream: int | None = None) -> None:
        self._call.phase, self._call.stream = phase, stream
        self._require(self._entries.enqueue(native_plugin(self._plugin), ctypes.byref(self._call)))

    def _wait(self) -> None:
        if self._device.kind == "cuda":
            try:
                devices.synchronize(self._device)
            except FerruleError as error:
                raise StatusError(abi.Status.DEVICE_FAILED, error) from error
            self._require(self._entries.take_fault(native_plugin(self._plugin)))

    def _output(self, index: int, tensor: abi.Tensor) -> Array:
        shape, name = tensor.shape[: tensor.rank], f"the output `{self._infos[index].name}`"
        values = self._output_memory[index].read("outputs", name)
        typed = values.view(numpy_dtype(TYPE_NAMES[tensor.type]))
        if typed.size < math.prod(shape):
            raise Failure("sizes", f"{name} grows after its size was said to be settled")
        return typed[: math.prod(shape)].reshape(shape)

    def _sizes(self, wanted: int = -1) -> list[int]:
        """The values of the size tensors in the mask `wanted`."""
        sizes = [abi.UNKNOWN] * len(self._infos)
        for index, (info, bound) in enumerate(zip(self._infos, self._bounds, strict=False)):
            if info.is_size_tensor and wanted >> index & 1:
                sizes[index] = int(self._output(index, bound.tensor).item())
                if not 0 <= sizes[index] <= bound.upper:
                    raise Failure(
                        "sizes",
                        f"the size tensor `{info.name}` holds {sizes[index]}, but its bounds are "
                        f"0 and {bound.upper}",
                    )
        return sizes

    def results(self) -> list[Array]:
        """The outputs in their real shapes, once all the memory has been looked over."""
        self._wait()
        self._workspace.read("workspace", "the workspace")
        for index, memory in self._input_memory.items():
            name, given = f"the input `{self._input_infos[index].name}`", self._given[index]
            if given is not None and not np.array_equal(
                memory.read("outputs", name), raw_bytes(given)
            ):
                raise Failure("outputs", f"it changes {name}")
        exact = self._infer(self._sizes()) if self.has_size_tensors else self._bounds
        return [self._output(index, exact[index].tensor) for index in range(len(self._infos))]

    def run(self, fills: Fills = Fills()) -> list[Array]:
        """As TensorRT does: at once, into outputs of the largest size."""
        self.allocate(fills)
        self.enqueue()
        return self.results()

    def run_in_halves(self, fills: Fills = Fills()) -> list[Array]:
        """As a host does that reads the sizes, and then allocates exactly."""
        self.allocate(fills)
        self.enqueue(abi.Phase.SIZES)
        self._wait()
        for index, exact in enumerate(self._infer(self._sizes(self._call.settled))):
            if self._bounds[index].dependent_axes:
                self._allocate_output(index, exact.tensor, fills.outputs)
        self.enqueue(abi.Phase.DATA)
        return self.results()
