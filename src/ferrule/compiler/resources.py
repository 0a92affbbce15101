"""What each GPU kernel of a program takes, as NVIDIA's assembler reports it. It needs no GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ferrule.compiler import cache, programs
from ferrule.compiler.host import Source
from ferrule.compiler.nvrtc import nvrtc
from ferrule.errors import ToolchainError

# Its C75xx notes say that wgmma was serialised, or that setmaxnreg was ignored.
_WARNING = re.compile(r"^.*(?:\(C75\d\d\)|serialized|setmaxnreg).*$", re.M)


@dataclass(frozen=True, slots=True)
class Resources:
    kernel: str
    registers: int  # Of each thread.
    static_shared_bytes: int
    dynamic_shared_bytes: int | None  # None if each launch computes it.
    stack_bytes: int  # A thread's local memory: its spills, and arrays indexed at run time.
    spill_store_bytes: int
    spill_load_bytes: int
    warnings: tuple[str, ...]

    @property
    def problems(self) -> tuple[str, ...]:
        """What makes the kernel slower than its source suggests."""
        spills = f"it spills {self.spill_store_bytes} bytes of registers"
        return (spills,) * bool(self.spill_store_bytes) + self.warnings


def kernel_resources(source: Source) -> tuple[Resources, ...]:
    """For each of the source's GPU kernels, in the order of their launches. Binaries come last."""
    log = _assembler_log(source) if source.needs_nvrtc else ""
    found = [_read(log, name, dynamic) for name, dynamic in source.dynamic_shared_bytes]
    for binary, dynamic in source.binaries:
        # A cubin does not tell spills from other uses of the stack, which are rare in these.
        registers, stack = binary.usage()
        found.append(Resources(binary.entry, registers, 0, dynamic, stack, stack, stack, ()))
    return tuple(found)


def _assembler_log(source: Source) -> str:
    compiler = nvrtc()
    options = ["--ptxas-options=-v"]
    # From 12.9, NVRTC can answer from a cache of its own, and then the assembler does not run.
    options += ["--no-cache"] * (compiler.version() >= (12, 9))
    return cache.contents(programs.run_nvrtc(compiler, source, "log", *options)).decode()


def _read(log: str, kernel: str, dynamic_shared_bytes: int | None) -> Resources:
    found = re.search(
        rf"Function properties for {kernel}\n"
        r"\D*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads\n"
        r".*Used (\d+) registers(?:.* (\d+) bytes smem)?",
        log,
    )
    if not found:
        raise ToolchainError(f"NVRTC reported no resources for `{kernel}`:\n{log[:2000]}")
    stack, stores, loads, registers, shared = (int(number or 0) for number in found.groups())
    # A warning that names no function may be about any.
    warnings = (
        line.partition(": ")[2].strip()
        for line in _WARNING.findall(log)
        if f"'{kernel}'" in line or "function '" not in line
    )
    return Resources(
        kernel,
        registers,
        shared,
        dynamic_shared_bytes,
        stack,
        stores,
        loads,
        tuple(dict.fromkeys(warnings)),
    )
