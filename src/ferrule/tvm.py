"""TVM's spellings for compiling and running a kernel, so TIRx programs need only new imports."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

from ferrule.errors import ArgumentError, did_you_mean
from ferrule.ir.target import HOPPER
from ferrule.lang.parser.functions import PrimFunc
from ferrule.runtime import executable
from ferrule.runtime.devices import CPU, Device, cuda_device_count, synchronize
from ferrule.runtime.tensor import Tensor

__all__ = ["IRModule", "compile", "cpu", "cuda", "runtime", "target"]

_DEVICE_KINDS = {"cuda": "cuda", "llvm": "cpu", "c": "cpu", "cpu": "cpu", "auto": "auto"}
_entered: ContextVar[tuple[Target, ...]] = ContextVar("entered_targets", default=())


class IRModule(dict[str, PrimFunc]):
    """Kernels by name."""


class Target:
    """ "cuda", "cuda -arch=sm_90a", {"kind": "cuda", "arch": "sm_90a"}, or "llvm" for the CPU.

    In a `with` statement it is the default target of `compile`.
    """

    def __init__(self, target: str | Mapping[str, Any]) -> None:
        if isinstance(target, Mapping):
            options = dict(target)
        else:
            kind, *flags = str(target).split() or [""]
            options = {"kind": kind, **dict(flag.lstrip("-").partition("=")[::2] for flag in flags)}
        self.kind = options.pop("kind", None)
        self.arch: str | None = options.pop("arch", None)
        if str(self.kind) not in _DEVICE_KINDS or options:
            raise ArgumentError(
                f"a target has a kind ({', '.join(_DEVICE_KINDS)}) and perhaps an arch, "
                f"but got {target!r}"
            )

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])


class Module:
    """What `compile` returns. Call it, or one of its kernels by name."""

    def __init__(self, executables: Mapping[str, executable.Executable]) -> None:
        self._executables = executables
        self.mod = SimpleNamespace(imports=list(executables.values()))

    def __getitem__(self, name: str) -> executable.Executable:
        if name not in self._executables:
            known = ", ".join(self._executables)
            hint = did_you_mean(str(name), self._executables)
            raise ArgumentError(f"the module has {known}, but no {name!r}. {hint}")
        return self._executables[name]

    def __call__(self, *arguments: object) -> None:
        (self.mod.imports[0] if len(self._executables) == 1 else self["main"])(*arguments)


def compile(
    mod: IRModule | PrimFunc,
    target: str | Mapping[str, Any] | Target = "auto",
    *,
    tir_pipeline: str = "tirx",
) -> Module:
    """Compile every kernel of `mod`. Inside `with Target(...)`, "auto" is that target.

    As in TVM, "cuda" needs no GPU until a kernel is called. Without one it means Hopper.
    """
    if tir_pipeline not in ("tirx", "default"):
        raise ArgumentError(f"the only tir_pipeline is 'tirx', not {tir_pipeline!r}")
    if target in ("auto", None):
        target = _entered.get()[-1] if _entered.get() else "auto"
    chosen = target if isinstance(target, Target) else Target(target)
    kernels = mod if isinstance(mod, Mapping) else {"main": mod}
    kind = _DEVICE_KINDS[chosen.kind]
    arch = chosen.arch or (HOPPER.arch if kind == "cuda" and not cuda_device_count() else None)
    return Module({name: executable.compile(f, kind, arch=arch) for name, f in kernels.items()})


def cuda(dev_id: int = 0) -> TvmDevice:
    return TvmDevice("cuda", dev_id)


def cpu(dev_id: int = 0) -> TvmDevice:
    return TvmDevice("cpu", dev_id)


class TvmDevice(Device):
    @property
    def exist(self) -> bool:
        return self.kind == "cpu" or self.index < cuda_device_count()

    def sync(self) -> None:
        synchronize(self)


def _tensor(arr: Any, device: object = CPU) -> Tensor:
    return Tensor.from_numpy(arr, device)


target = SimpleNamespace(Target=Target)
runtime = SimpleNamespace(tensor=_tensor, empty=Tensor, Tensor=Tensor)
