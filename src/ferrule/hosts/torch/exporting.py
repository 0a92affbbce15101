"""Writes a library for `torch.ops.load_library` and libtorch. It needs no PyTorch to do so."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ferrule.compiler.names import string_literal
from ferrule.errors import PluginError
from ferrule.files import PathLike
from ferrule.hosts.torch.schema import Parameter, Schema, torch_name
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.exporting.export import (
    Adapter,
    Export,
    Progress,
    Use,
    creators_by_definition,
    export_library,
)
from ferrule.plugins.exporting.manifest import Member
from ferrule.plugins.exporting.platforms import choose_platform

_KINDS = {
    "Tensor": "tensor",
    "SymInt": "integer",
    "int": "integer",
    "float": "real",
    "bool": "flag",
    "str": "text",
}


def export(
    plugins: Collection[Creator | Plugin | Use],
    path: PathLike,
    *,
    devices: Sequence[str] | None = None,
    archs: Sequence[str] = (),
    machine: str | None = None,
    cuda: int | None = None,
    progress: Progress | None = None,
) -> Export:
    """A class is exported with all its variants, and a plugin with those that its fields select.

    The options are those of `ferrule export`. By default the library has CPU code, and CUDA code
    too where NVRTC is installed.
    """
    creators = creators_by_definition(plugins)
    names: dict[tuple[str, str], Creator] = {}
    for creator in creators.values():
        if (other := names.setdefault(_name_of(creator), creator)) is not creator:
            raise PluginError(
                f"{other} and {creator} would both be the PyTorch operator "
                f"{'::'.join(_name_of(creator))}. Rename one"
            )

    def tables(members: Sequence[Member]) -> str:
        return "\n".join(_tables([(creators[member.definition], member) for member in members]))

    adapter = Adapter(
        "PyTorch",
        sources=(Path(__file__).with_name("adapter") / "adapter.cpp",),
        entries=("ferrule_torch_register", "ferrule_torch_release"),
        stays_loaded=True,  # PyTorch keeps the kernels' addresses.
        tables=tables,
    )
    platform = choose_platform(devices, archs, machine, cuda)
    return export_library(plugins, path, adapter, platform, progress=progress)


def _name_of(creator: Creator) -> tuple[str, str]:
    return torch_name((creator.name, creator.version, creator.namespace))


def _tables(members: Sequence[tuple[Creator, Member]]) -> Iterator[str]:
    """The lines of C++ that define what `adapter/operators.h` describes."""
    yield '#include "hosts/torch/adapter/operators.h"\nnamespace fr::torch {'
    operators = []
    for index, (creator, member) in enumerate(members):
        schema = Schema(creator)
        parameters = ", ".join(_parameter(creator, each) for each in schema.parameters)
        yield f"static const Parameter parameters_{index}[] = {{{parameters}}};"
        texts = ", ".join(map(string_literal, (*_name_of(creator), schema.text)))
        has_prepare_steps = any(len(entry.symbols) > 1 for entry in member.entries)
        operators.append(
            f"{{{texts}, parameters_{index}, {len(schema.parameters)}, {int(has_prepare_steps)}, "
            f"kernel<{index}>}}"
        )
    yield f"const Operator operators[] = {{{', '.join(operators)}}};\n}}\n"


def _parameter(creator: Creator, parameter: Parameter) -> str:
    name, role, written = parameter.name, parameter.role, parameter.type
    infos = creator.inputs if role == "input" else creator.fields
    index = 0 if role == "tactic" else [info.name for info in infos].index(name)
    kind = _KINDS[written.removesuffix("[]").partition("(")[0]]
    flags = f"{int(written.endswith('[]'))}, {int(not parameter.required)}"
    return f"{{Role::{role}, {index}, Kind::{kind}, {flags}}}"
