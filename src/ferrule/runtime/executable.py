"""Compiling one kernel, and calling it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn

from ferrule.compiler import checking, programs
from ferrule.compiler.host import Source
from ferrule.errors import ArgumentError
from ferrule.forks import cached_property
from ferrule.ir import analysis, build
from ferrule.ir.nodes import Const, Function, TensorParam, Var
from ferrule.ir.target import HOPPER, Target, cpu_target
from ferrule.ir.types import TYPE_CODES
from ferrule.lang.parser.functions import JitFunc, PrimFunc
from ferrule.lang.parser.host import launcher
from ferrule.runtime import bridge, checker, devices
from ferrule.runtime.devices import Device


def compile(
    kernel: PrimFunc, target: str = "auto", check: bool = False, *, arch: str | None = None
) -> Executable:
    """Compile a kernel.

    `target` is "cuda", "cpu", or "auto" to run wherever each call's tensors are. An `arch` such as
    "sm_90a" compiles for that GPU, whether or not this machine has one.

    With `check`, the kernel runs on the CPU under the checker, and a call raises ExecutionError at
    the first race, bad access or deadlock. `ferrule.target()` is then `arch`, or Hopper unless
    `target` is "cpu".
    """
    if isinstance(kernel, JitFunc):
        raise ArgumentError("a @T.jit kernel is a template: compile kernel.specialize(...) instead")
    if not isinstance(kernel, PrimFunc):
        raise ArgumentError(f"expected a function decorated with @T.prim_func, but got {kernel!r}")
    if target not in ("auto", "cpu", "cuda"):
        raise ArgumentError(f"target is 'auto', 'cpu' or 'cuda', not {target!r}")
    if check and target == "cuda":
        raise ArgumentError(
            "check=True runs a GPU kernel on the CPU: leave out target, and pass tensors that "
            "are in host memory"
        )
    if check and target == "auto" and arch is None:
        chosen = HOPPER
    elif arch is None:
        chosen = devices.target_of(devices.resolve(target))
    else:
        is_cuda = target == "cuda" or (target == "auto" and str(arch).startswith("sm"))
        chosen = Target("cuda" if is_cuda else "cpu", str(arch))
    return Executable(
        kernel,
        chosen,
        is_pinned=arch is not None,
        any_device=target == "auto" and not arch and not check,
        check=check,
    )


def load_programs(sources: Sequence[Source]) -> list[int]:
    """The address of each compiled program. Their libraries stay loaded."""
    if any(source.is_checked for source in sources):
        checker.load()
    libraries = map(bridge.open_library, programs.build_loadables(sources))
    return [ctypes.addressof(ctypes.c_char.in_dll(x, programs.PROGRAM_SYMBOL)) for x in libraries]


class Executable:
    """A compiled kernel. Call it with the kernel's arguments, in order.

    Tensors are used in place. On a GPU the call returns once the kernel is queued on the current
    stream of the tensors' library.
    """

    def __init__(
        self,
        kernel: PrimFunc,
        target: Target,
        *,
        is_pinned: bool,
        any_device: bool,
        check: bool = False,
    ) -> None:
        name = kernel.name
        # The checker runs on the CPU what was parsed for any target.
        self._function = kernel.ir_for(target)
        target = cpu_target() if check and target.device == "cuda" else target

        @cache
        def program(chosen: Target, may_alias: bool) -> tuple[Source, int]:
            if check:
                source = checking.generate(launcher(self._function), chosen)
            else:
                function = launcher(kernel.ir_for(chosen))
                source = programs.generate(function, chosen, may_alias=may_alias)
            return source, load_programs([source])[0]

        def find_program(kind: int, index: int, may_alias: int) -> int:
            device = Device.from_native(kind, index)
            if check and device.kind != "cpu":
                raise ArgumentError(
                    f"{name} was compiled with check=True, which runs on the CPU, but its tensors "
                    f"are on {device}. Pass copies that are in host memory"
                )
            if device.kind != target.device and not any_device:
                raise ArgumentError(
                    f"{name} was compiled for {target.device}, but its tensors are on {device}. "
                    "Move them, or compile with target='auto'"
                )
            if is_pinned:
                devices.require_runnable(target, device)
            return program(target if is_pinned else devices.target_of(device), bool(may_alias))[1]

        self.name = name
        self.target = target
        self._source = program(target, False)[0]
        self._find_program = find_program

    @cached_property
    def _launch(self) -> Callable[..., None]:
        default_device = Device(self.target.device).native
        description = (
            _signature(self._function),
            _parameters(self._function),
            (default_device.kind, default_device.index),
            self._find_program,
        )
        launch: Callable[..., None] = bridge.native("make_launcher")(description)
        return launch

    def __call__(self, *arguments: object, **named: NoReturn) -> None:
        if named:
            raise ArgumentError(
                f"{_signature(self._function)} takes its arguments by position, but got "
                f"{', '.join(named)} by name"
            )
        self._launch(*arguments)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(f"{self!r} cannot be pickled. Compile its kernel in each process")

    def __deepcopy__(self, _: object = None) -> Executable:
        return self

    __copy__ = __deepcopy__

    def inspect_source(self, fmt: str = "") -> str:
        """The generated CUDA C++, or C++ for the CPU. `fmt` may name that format, as in TVM."""
        formats = ("cuda", "cu") if self.target.device == "cuda" else ("c", "cc", "cpp")
        if fmt and fmt not in formats:
            raise ArgumentError(
                f"the source of {self!r} is in the format {formats[0]!r}, not {fmt!r}"
            )
        return self._source.readable

    def __repr__(self) -> str:
        return f"<Executable {_signature(self._function)} for {self.target}>"


def _parameters(function: Function) -> tuple[tuple[str, int, bool, bool], ...]:
    written = analysis.Origins(function.body).written()
    return tuple(
        (
            param.buffer.name,
            TYPE_CODES[param.buffer.dtype.element_name],
            False,
            param.buffer.data in written,
        )
        if isinstance(param, TensorParam)
        else (param.name, TYPE_CODES[build.dtype_of(param).element_name], True, False)
        for param in function.params
    )


def _signature(function: Function) -> str:
    def shown(param: TensorParam | Var) -> str:
        if isinstance(param, Var):
            return f"{param.name}: {param.type}"
        extents = (
            str(e.value) if isinstance(e, Const) else e.name if isinstance(e, Var) else "..."
            for e in param.buffer.shape
        )
        return f"{param.buffer.name}: {param.buffer.dtype}[{', '.join(extents)}]"

    return f"{function.name}({', '.join(map(shown, function.params))})"
