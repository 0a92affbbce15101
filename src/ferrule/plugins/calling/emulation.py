"""Runs a plugin's GPU code on the CPU, and any of its code under the checker."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import replace
from functools import cache

from ferrule.compiler import checking, programs
from ferrule.compiler.host import Source
from ferrule.compiler.passes.instrument import HAS_RUN
from ferrule.errors import ArgumentError, KernelError, PluginError
from ferrule.ir import build, visit
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr, Function
from ferrule.ir.target import Target, cpu_target
from ferrule.lang.core import targets
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.compiling.definition import Definition, runs_on
from ferrule.plugins.compiling.variants import Variant, VariantKey
from ferrule.runtime import bridge, checker


class _Emulated(Definition):
    def __init__(self, original: Definition, pretended: Target, check: bool) -> None:
        super().__init__(
            original.interface.cls, original.name, original.version, original.namespace
        )
        self._pretended = pretended
        self._check = check
        self.kernels: dict[Source, list[str]] = {}  # Of each checked program.
        usable = (tactic for tactic in self.interface.tactics if runs_on(tactic, pretended))
        self.interface.tactics = tuple(replace(tactic, device="cpu") for tactic in usable)

    def compile(self, key: VariantKey, target: Target) -> Variant:
        if target.device != "cpu":
            raise ArgumentError(f"this {self.name} is emulated, so its tensors must be on the CPU")
        with targets.emulating():
            return super().compile(key, self._pretended)

    def generate(self, function: Function, target: Target) -> Source:
        if target.device == "cuda":
            function = replace(function, body=visit.rewrite_expressions(function.body, _as_on_gpu))
        if not self._check:
            return super().generate(function, cpu_target())
        outputs = range(self.interface.first_output_slot, self.interface.first_field_slot)
        source = checking.generate(function, cpu_target(), outputs)
        self.kernels[source] = [f"{x.name} ({x.span})" for x in checking.launches(function)]
        return source


def _as_on_gpu(expr: Expr) -> Expr:
    if isinstance(expr, Call) and expr.op is host.MULTIPROCESSORS:
        return build.const(targets.EMULATED_MULTIPROCESSORS, build.dtype_of(expr))
    return expr


def emulated(creator: Creator, arch: str = "sm_90a", *, check: bool = False) -> Creator:
    """A twin whose plugins take CPU tensors, and run the tactics and kernels meant for a GPU.

    With `check` they run under the checker, prepare steps included. The arch "cpu" stands for the
    plugin's own CPU code.
    """
    if not isinstance(creator, Creator):
        raise ArgumentError(f"expected a class decorated with @ferrule.plugin, not {creator!r:.80}")
    if creator._definition is None:
        raise PluginError(f"{creator.name} comes from a library, whose code cannot be emulated")
    return _twin(
        creator._definition, cpu_target() if arch == "cpu" else Target("cuda", arch), check
    )


def kernels_never_run(twin: Creator) -> list[str]:
    """The launches in a checked twin's compiled variants that no call has reached in any."""
    assert isinstance(twin._definition, _Emulated)
    checker.load()
    has_run: dict[str, bool] = {}
    for source, names in twin._definition.kernels.items():
        try:
            library = bridge.open_library(programs.build_loadable(source))
        except KernelError:  # The call that needed this variant has raised it.
            continue
        seen: Counter[str] = Counter()
        for name, flag in zip(
            names, (ctypes.c_bool * len(names)).in_dll(library, HAS_RUN), strict=True
        ):
            seen[name] += 1
            title = name if seen[name] == 1 else f"launch {seen[name]} of {name}"
            has_run[title] = has_run.get(title, False) or flag
    return [title for title, flag in has_run.items() if not flag]


@cache
def _twin(definition: Definition, pretended: Target, check: bool) -> Creator:
    return Creator(_Emulated(definition, pretended, check))
