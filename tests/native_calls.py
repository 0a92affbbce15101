"""A minimal host that drives a plugin through the C ABI alone."""

import ctypes

import numpy as np
from arrays import to_device

from ferrule.ir.types import TYPE_CODES
from ferrule.runtime import abi, devices
from ferrule.runtime.tensor import Tensor, view_of


def tensor_array(tensors):
    views = [None if tensor is None else view_of(tensor, "tensor") for tensor in tensors]
    described = (
        abi.tensor(TYPE_CODES[v.dtype], v.shape, v.address) if v else abi.Tensor() for v in views
    )
    return (abi.Tensor * len(views))(*described)


class NativeCall:
    def __init__(self, plugin, device, inputs, outputs, *, workspace_bytes=0, host=None):
        self.plugin, self.entries = plugin, plugin.creator._library.entries
        self.inputs = [None if x is None else to_device(x, device) for x in inputs]
        self.workspace = Tensor.from_numpy(np.full(workspace_bytes, 0xAB, np.uint8), device)
        self.call = abi.Call(
            devices.resolve(device).native,
            input_count=len(inputs),
            inputs=tensor_array(self.inputs),
            workspace=view_of(self.workspace, "workspace").address,
            workspace_bytes=workspace_bytes,
            host=host and ctypes.pointer(host),
        )
        self.set_outputs([None if y is None else to_device(y, device) for y in outputs])

    def set_outputs(self, outputs):
        self.outputs = outputs
        self.call.outputs, self.call.output_count = tensor_array(outputs), len(outputs)

    def prepare(self):
        self.plugin.creator._library.check(
            self.entries.prepare(self.plugin._handle, ctypes.byref(self.call))
        )
        return self

    def enqueue(self, phase=abi.Phase.ALL):
        """Runs, waits, and raises what the kernels reported."""
        self.call.phase = phase
        self.plugin.creator._library.check(
            self.entries.enqueue(self.plugin._handle, ctypes.byref(self.call))
        )
        devices.synchronize(devices.Device.from_native(self.call.device.kind, 0))
        self.plugin.creator._library.check(self.entries.take_fault(self.plugin._handle))


class CountingHost:
    """Lends an allocator that keeps track, and a `parallel_for` that runs its tasks backwards."""

    def __init__(self, device):
        self.live, self.allocations, self.parallel_calls = {}, 0, 0
        pointer, task_type = (
            ctypes.c_void_p,
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64),
        )

        @ctypes.CFUNCTYPE(pointer, pointer, abi.Device, ctypes.c_int64)
        def allocate(_context, _device, size):
            memory = Tensor((size,), "uint8", device)
            address = view_of(memory, "memory").address
            self.live[address] = memory
            self.allocations += 1
            return address

        @ctypes.CFUNCTYPE(None, pointer, abi.Device, pointer)
        def release(_context, _device, address):
            del self.live[address]

        @ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64, task_type, pointer)
        def parallel_for(_pool, count, task, data):
            self.parallel_calls += 1
            for index in reversed(range(count)):
                task(data, index)

        self._functions = allocate, release, parallel_for
        allocator, releaser, spreader = (ctypes.cast(f, pointer) for f in self._functions)
        self.host = abi.Host(None, allocator, releaser, None, spreader, 3)
