"""Where an exported library will run, and the compilers that build for it."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ferrule.compiler import toolchain
from ferrule.compiler.nvrtc import Nvrtc, nvrtc
from ferrule.errors import ArgumentError, ToolchainError
from ferrule.ir.target import CPU_ARCHS, Target
from ferrule.plugins.exporting.manifest import Arch

_MACHINES = ("x86_64", "aarch64")
# Older than every system that TensorRT 10 and ONNX Runtime's wheels support.
_CROSS_GLIBC = "2.28"
_OLDEST_DRIVERS = {12: "525", 13: "580"}
_JETSON_ORIN = "sm_87"
_OPTIONAL = ("sm_75", _JETSON_ORIN, "sm_101", "sm_110")


@dataclass(frozen=True, slots=True)
class Platform:
    machine: str
    archs: tuple[Arch, ...]  # The best first.
    compiler: toolchain.HostCompiler
    nvrtc: Nvrtc | None
    # Default archs that a plugin may lack, since few are written with them in mind.
    optional: frozenset[Arch] = frozenset()
    notes: tuple[str, ...] = ()

    def cuda_needs(self) -> dict[str, str]:
        """A cubin runs on any driver of its major version. PTX needs the minor version too."""
        if not self.nvrtc:
            return {}
        major, minor = self.nvrtc.version()
        needs = {"driver": _OLDEST_DRIVERS.get(major, f"for CUDA {major}.0")}
        if any(arch.is_ptx for arch in self.archs):
            needs["cuda_for_ptx"] = f"{major}.{minor}"
        return needs


def choose_platform(
    devices: Sequence[str] | None,
    archs: Sequence[str] = (),
    machine: str | None = None,
    cuda: int | None = None,
) -> Platform:
    """A device with none of its own among `archs` gets its default ones.

    None stands for the CPU, and for CUDA too where NVRTC is installed or a GPU is asked for.
    """
    if devices is None:
        if cuda is None and not any(arch.startswith(("sm_", "compute_")) for arch in archs):
            try:
                nvrtc()
            except ToolchainError:
                note = "the library has no CUDA code, since NVRTC is not installed"
                return replace(choose_platform(["cpu"], archs, machine), notes=(note,))
        devices = ["cpu", "cuda"]
    for name, given in (("devices", devices), ("archs", archs)):
        if isinstance(given, str):
            raise ArgumentError(f"`{name}` is a list: write {name}=[{given!r}]")
    for device in devices:
        if device not in ("cpu", "cuda"):
            raise ArgumentError(f"a library is exported for 'cuda' or 'cpu', not {device!r}")
    chosen = list(map(_read_arch, archs))
    if [str(arch) for arch in chosen if arch.target.device == "cuda"] == [_JETSON_ORIN]:
        machine = machine or "aarch64"
        # On the Jetson itself, the installed NVRTC is the one that suits its driver.
        cuda = cuda or (None if machine == platform.machine() else 12)
    machine = machine or platform.machine()
    if machine not in _MACHINES:
        raise ArgumentError(f"a machine is {' or '.join(_MACHINES)}, not {machine!r}")
    levels = [name for name in CPU_ARCHS if name.startswith("x86") == (machine == "x86_64")]
    for arch in chosen:
        if arch.target.device not in devices:
            raise ArgumentError(
                f"the arch {arch} needs the device {arch.target.device}. Add that device"
            )
        if arch.target.device == "cpu" and str(arch) not in levels:
            raise ArgumentError(f"the arch {arch} does not run on the machine {machine}")
    compiler = _find_nvrtc(cuda) if "cuda" in devices else None
    named = {arch.target.device for arch in chosen}
    defaults = _default_gpus(machine, compiler) if compiler and "cuda" not in named else ()
    chosen += map(_read_arch, defaults)
    if "cpu" in devices and "cpu" not in named:
        chosen += map(_read_arch, levels)
    if not chosen:
        raise ArgumentError("a library needs at least one device: 'cuda' or 'cpu'")
    ordered = tuple(sorted(dict.fromkeys(chosen), key=lambda arch: arch.preference))
    optional = frozenset(_read_arch(name) for name in defaults if name in _OPTIONAL)
    return Platform(machine, ordered, _find_compiler(machine), compiler, optional)


def _default_gpus(machine: str, compiler: Nvrtc) -> list[str]:
    """A cubin also serves the later desktop GPUs of its major version, and the PTX all the rest."""
    version = compiler.version()
    names = ["sm_75", "sm_80", "sm_90a", "compute_80"]
    names += ["sm_100", "sm_120"] * (version >= (12, 8))
    if machine == "aarch64":  # Jetsons. CUDA 13 gave Thor a new number.
        names += [_JETSON_ORIN]
        names += ["sm_110" if version >= (13, 0) else "sm_101"] * (version >= (12, 8))
    return names


def _read_arch(name: str) -> Arch:
    if name in CPU_ARCHS:
        return Arch(Target("cpu", name))
    if not re.fullmatch(r"(sm|compute)_[0-9]{2,3}[af]?", name):
        raise ArgumentError(
            "an arch is written like sm_90a, like compute_90 for PTX, or is one of "
            f"{', '.join(CPU_ARCHS)}; not {name!r}"
        )
    return Arch(Target("cuda", name.replace("compute", "sm")), name.startswith("compute"))


def _find_compiler(machine: str) -> toolchain.HostCompiler:
    if machine == platform.machine():
        return toolchain.host_compiler()
    if not (zig := toolchain.zig_compiler()):
        raise ToolchainError(f"compiling for {machine} on this machine needs `pip install ziglang`")
    return toolchain.HostCompiler((*zig.command, "-target", f"{machine}-linux-gnu.{_CROSS_GLIBC}"))


def _find_nvrtc(major: int | None) -> Nvrtc:
    if major is None:
        return nvrtc()
    if major not in _OLDEST_DRIVERS:
        raise ArgumentError(f"the CUDA version is 12 or 13, not {major!r}")
    # The wheels of both versions can be installed side by side.
    for folder in sys.path:
        for path in sorted(Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}")):
            return Nvrtc(path.absolute())
    try:
        if nvrtc().version()[0] == major:
            return nvrtc()
    except ToolchainError:
        pass
    raise ToolchainError(
        f"code for a CUDA {major} driver needs that version's NVRTC, which is not installed. "
        f"Run `pip install 'ferrule[cuda{major}]'`, or name its libnvrtc.so in FERRULE_NVRTC"
    )
