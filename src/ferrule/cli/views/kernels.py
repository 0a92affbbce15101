"""A plugin file's kernels for one architecture: their code, registers, shared memory and spills."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ferrule.cli import terminal
from ferrule.compiler.resources import kernel_resources
from ferrule.errors import ArgumentError, PluginError
from ferrule.ir.target import CPU_ARCHS, HOPPER, Target
from ferrule.ir.types import TYPE_NAMES
from ferrule.plugins.calling.access import definition_of
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.runtime import devices
from ferrule.runtime.tensor import dtype_name


def choose_target(arch: str | None, device: str) -> Target:
    """Unless one is named, the GPU's, or Hopper where there is none."""
    if arch is not None:
        return Target("cpu" if arch in CPU_ARCHS else "cuda", arch)
    found = devices.resolve(device)
    return HOPPER if found.kind == "cpu" and device == "auto" else devices.target_of(found)


def describe(
    creators: Sequence[Creator],
    target: Target,
    *,
    dtype: str | None,
    tactic: int | None,
    with_source: bool,
) -> dict[str, Any]:
    variants: list[dict[str, Any]] = []
    with terminal.progress("Compiling") as progress:
        for creator in creators:
            if (definition := definition_of(creator)) is None:
                raise PluginError(f"{creator.name} is compiled already. Inspect its Python source")
            for key, title in _keys(definition, target, dtype and dtype_name(dtype)):
                if tactic in (None, key.tactic):
                    progress(len(variants), len(variants) + 1, creator.name)
                    variants.append(_describe(definition, key, title, target, with_source))
    if not variants:
        raise ArgumentError(f"no variant for {target.arch} has that --dtype and --tactic")
    return {"kind": "kernels", "arch": target.arch, "variants": variants}


def _keys(
    definition: Definition, target: Target, dtype: str | None
) -> Iterator[tuple[VariantKey, str]]:
    declared = {tactic.id: tactic.method.__name__ for tactic in definition.interface.tactics}
    for key in definition.variant_keys(target):
        if dtype in (None, TYPE_NAMES.get(key.input_types[0])):
            yield key, declared[key.tactic]
            configured = definition.configured_tactics(key, target) if key.tactic == 0 else {}
            for tactic, title in configured.items():
                yield dataclasses.replace(key, tactic=tactic), title


def _describe(
    definition: Definition, key: VariantKey, title: str, target: Target, with_source: bool
) -> dict[str, Any]:
    interface, sources = definition.interface, definition.compile(key, target).sources
    fields = (info for info in interface.fields if info.choices)
    inputs = zip(interface.inputs, key.input_types, strict=True)
    return {
        "plugin": definition.name,
        "inputs": {info.name: TYPE_NAMES[code] for info, code in inputs if code},
        "fields": {
            info.name: terminal.as_json(info.choices[choice])
            for info, choice in zip(fields, key.choices, strict=True)
        },
        "tactic": key.tactic,
        "title": title,
        "kernels": [
            dataclasses.asdict(kernel) | {"problems": kernel.problems}
            for source in sources
            for kernel in kernel_resources(source)
        ],
        **({"sources": [source.readable for source in sources]} if with_source else {}),
    }


def _shared_memory(kernel: dict[str, Any]) -> str:
    static, dynamic = kernel["static_shared_bytes"], kernel["dynamic_shared_bytes"]
    known = terminal.format_bytes(static + (dynamic or 0))
    return known if dynamic is not None else f"{known}, and more at each launch"


def show(record: dict[str, Any]) -> None:
    for number, variant in enumerate(record["variants"]):
        given = [f"{name} {dtype}" for name, dtype in variant["inputs"].items()]
        given += [f"{name}={value!r}" for name, value in variant["fields"].items()]
        heading = (
            f"{variant['plugin']}({', '.join(given)}) for {record['arch']}, "
            f"tactic {variant['tactic']}: {variant['title']}"
        )
        terminal.show("\n" * bool(number) + terminal.printable(heading))
        terminal.show_table(
            (
                (
                    kernel["kernel"],
                    kernel["registers"],
                    _shared_memory(kernel),
                    terminal.format_bytes(kernel["stack_bytes"]),
                    terminal.format_bytes(kernel["spill_store_bytes"]),
                )
                for kernel in variant["kernels"]
            ),
            header=("kernel", "registers", "shared", "local", "spills") * bool(variant["kernels"]),
        )
        for kernel in variant["kernels"]:
            for problem in kernel["problems"]:
                terminal.show(f"  warning: {kernel['kernel']}: {problem}")
        for source in variant.get("sources", ()):
            terminal.show(f"\n{source.expandtabs().rstrip()}")
