"""The kernel with which `ferrule doctor` tries a device."""

import numpy as np

from ferrule import lang as T
from ferrule.errors import DeviceError
from ferrule.runtime.devices import Device
from ferrule.runtime.executable import compile
from ferrule.runtime.tensor import Tensor


@T.prim_func
def count(memory: T.handle) -> None:
    numbers = T.match_buffer(memory, (64,), "int32")
    T.device_entry()
    thread = T.thread_id([64])
    numbers[thread] = thread


def run_on(device: Device) -> None:
    numbers = Tensor.from_numpy(np.zeros(64, np.int32), device)
    compile(count, target=device.kind)(numbers)
    if numbers.numpy().tolist() != list(range(64)):
        raise DeviceError(f"a kernel on {device} gave wrong results")
