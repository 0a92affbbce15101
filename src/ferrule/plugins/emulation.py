"""Runs a plugin's GPU code on the CPU."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ferrule.compiler.host import Source
from ferrule.compiler.target import Target, cpu_target
from ferrule.errors import ArgumentError, PluginError
from ferrule.ir.nodes import Function
from ferrule.plugins.definition import Definition, runs_on
from ferrule.plugins.library import Creator
from ferrule.plugins.variants import Variant, VariantKey


class _Emulated(Definition):
    def __init__(self, original: Definition, gpu: Target) -> None:
        super().__init__(
            original.interface.cls, original.name, original.version, original.namespace
        )
        self._gpu = gpu
        usable = (tactic for tactic in self.interface.tactics if runs_on(tactic, gpu))
        self.interface.tactics = tuple(replace(tactic, device="cpu") for tactic in usable)

    def compile(self, key: VariantKey, target: Target) -> Variant:
        if target.device != "cpu":
            raise ArgumentError(
                f"this {self.name} emulates a GPU, so its tensors must be on the CPU"
            )
        return super().compile(key, self._gpu)

    def generate(self, function: Function, target: Target) -> Source:
        return super().generate(function, cpu_target())


@cache
def emulated(creator: Creator, arch: str = "sm_90a") -> Creator:
    """A twin whose plugins take CPU tensors, and run the tactics and kernels meant for a GPU."""
    if creator.definition is None:
        raise PluginError(f"{creator.name} comes from a library, whose GPU code cannot be emulated")
    return Creator(_Emulated(creator.definition, Target("cuda", arch)))
