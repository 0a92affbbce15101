"""What code is compiled for."""

from __future__ import annotations

import os
import platform
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from ferrule.errors import ArgumentError, DeviceError

_AVX2 = ("avx2", "fma", "f16c", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Each level with the features that it needs, best first for each kind of machine.
CPU_ARCHS = {
    "x86-64-v4-vnni": (*_AVX512, "avx512_vnni"),
    "x86-64-v4": _AVX512,
    "x86-64-v3": _AVX2,
    "x86-64": (),
    "aarch64": (),
}
OLDEST_GPU = 75


@dataclass(frozen=True, slots=True)
class Target:
    """A kind of device, and its architecture: `sm_90a`, `x86-64-v3` and so on."""

    device: Literal["cpu", "cuda"]
    arch: str

    def __post_init__(self) -> None:
        if self.device == "cpu" and self.arch not in CPU_ARCHS:
            raise ArgumentError(f"a CPU arch is one of {', '.join(CPU_ARCHS)}, not {self.arch!r}")
        if self.device == "cuda" and self.compute_capability < OLDEST_GPU:
            raise ArgumentError(
                f"a CUDA arch is written like 'sm_90a' and is sm_{OLDEST_GPU} or later, "
                f"not {self.arch!r}"
            )

    def __str__(self) -> str:
        return f"{self.device} ({self.arch})"

    @property
    def compute_capability(self) -> int:
        """90 for `sm_90a`, and 0 on the CPU."""
        match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", str(self.arch))
        return int(match[1]) if match else 0

    @property
    def vector_bytes(self) -> int:
        """The width of a CPU's vector registers, or of a GPU's widest access."""
        features = CPU_ARCHS.get(self.arch, ())
        return 64 if "avx512f" in features else 32 if "avx2" in features else 16


HOPPER = Target("cuda", "sm_90a")


def cuda_target(compute_capability: int) -> Target:
    """The target that uses all of a GPU. Hopper's own instructions need the `a` suffix."""
    if compute_capability < OLDEST_GPU:
        raise DeviceError(f"this GPU is sm_{compute_capability}; the oldest is sm_{OLDEST_GPU}")
    return Target("cuda", f"sm_{compute_capability}{'a' * (compute_capability == 90)}")


def cpu_target() -> Target:
    """The best level that this machine runs, unless FERRULE_CPU_ARCH names a lower one."""
    runnable = runnable_cpu_archs()
    arch = os.environ.get("FERRULE_CPU_ARCH") or runnable[0]
    if arch not in runnable:
        raise DeviceError(f"FERRULE_CPU_ARCH is {arch!r}, but this CPU runs {', '.join(runnable)}")
    return Target("cpu", arch)


@cache
def runnable_cpu_archs() -> tuple[str, ...]:
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        raise DeviceError(
            f"Ferrule runs on Linux and WSL2, on x86-64 and aarch64; this is {sys.platform} on "
            f"{machine}"
        )
    if machine == "aarch64":
        return ("aarch64",)
    with Path("/proc/cpuinfo").open() as lines:
        features = set(next((line for line in lines if line.startswith("flags")), "").split())
    return tuple(
        arch for arch, needs in CPU_ARCHS.items() if "x86" in arch and features.issuperset(needs)
    )
