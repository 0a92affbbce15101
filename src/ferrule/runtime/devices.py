"""The devices that code can run on."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from ferrule.errors import ArgumentError, DeviceError
from ferrule.ir.target import Target, cpu_target, cuda_target, runnable_cpu_archs
from ferrule.runtime import abi
from ferrule.runtime.bridge import check, native

_Item = TypeVar("_Item")


class Device(NamedTuple):
    kind: Literal["cpu", "cuda"]
    index: int = 0  # type: ignore[assignment]

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def native(self) -> abi.Device:
        return abi.Device(abi.DEVICE_KINDS[self.kind], self.index)

    @staticmethod
    def from_native(kind: int, index: int) -> Device:
        return CPU if kind == abi.DEVICE_KINDS["cpu"] else Device("cuda", index)


CPU = Device("cpu")


@dataclass(frozen=True, slots=True)
class DeviceFacts:
    name: str
    target: Target
    multiprocessors: int  # On the CPU, the threads that a launch can use.
    driver_version: str  # The newest CUDA that the driver supports; empty on the CPU.


def cuda_device_count() -> int:
    """0 when there is no driver. This initialises CUDA."""
    count = ctypes.c_int()
    return 0 if native("gpu_count")(ctypes.byref(count)) else count.value


def resolve(device: object = "auto") -> Device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`, which is checked to exist."""
    name = str(device)
    if name == "auto":
        return Device("cuda") if cuda_device_count() else CPU
    if name == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ArgumentError(f"a device is 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    found = Device("cuda", int(match[1] or 0))
    describe(found)
    return found


def target_of(device: Device) -> Target:
    return cpu_target() if device.kind == "cpu" else describe(device).target


def require_runnable(target: Target, device: Device) -> None:
    """Refuse code that was compiled for an architecture which `device` cannot run."""
    own = target_of(device)
    if device.kind == "cpu":
        runs = target.arch in runnable_cpu_archs()
    elif target.arch.endswith("a"):
        runs = target.compute_capability == own.compute_capability
    else:
        runs = (
            own.compute_capability // 10 * 10 <= target.compute_capability <= own.compute_capability
        )
    if not runs:
        raise DeviceError(
            f"the code was compiled for {target.arch}, which {device} ({own.arch}) cannot run. "
            "Compile it without `arch`"
        )


@cache
def describe(device: Device) -> DeviceFacts:
    if device.kind == "cpu":
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return DeviceFacts(
            model[1] if model else platform.machine(), cpu_target(), native("pool_size")(), ""
        )
    facts, name = (ctypes.c_int * 3)(), ctypes.create_string_buffer(256)
    check(native("gpu_facts")(device.index, facts, name, len(name)))
    capability, multiprocessors, version = facts
    driver = f"{version // 1000}.{version % 1000 // 10}"
    return DeviceFacts(name.value.decode(), cuda_target(capability), multiprocessors, driver)


def memory(device: Device) -> tuple[int, int]:
    """The free and the total bytes."""
    if device.kind == "cpu":
        page = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page
    sizes = (ctypes.c_uint64 * 2)()
    check(native("gpu_memory")(device.native, sizes))
    return sizes[0], sizes[1]


def current_context(device: Device) -> int | None:
    """Stands for the CUDA context that a call on `device` would use, and never for another."""
    context = ctypes.c_void_p()
    if device.kind == "cuda":
        check(native("context")(device.native, ctypes.byref(context)))
    return context.value


def is_alive(context: int | None) -> bool:
    return context is None or bool(native("context_is_alive")(context))


class PerContext(Generic[_Item]):
    """Something that dies with its CUDA context, and so is made once in each. The CPU has one."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._items: dict[int | None, _Item] = {}

    def get(self, make: Callable[[], _Item]) -> _Item:
        context = current_context(self._device)
        if context not in self._items:
            for old in list(self._items):
                if not is_alive(old):
                    self._items.pop(old, None)
            self._items.setdefault(context, make())
        return self._items[context]


def synchronize(device: object = "auto") -> None:
    """Wait for a GPU's work, and raise the failure of any kernel that was called directly."""
    check(native("synchronize")(resolve(device).native))
