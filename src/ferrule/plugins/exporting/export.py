"""Compiles plugins ahead of time, and links them with a host's adapter into one library."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ferrule
from ferrule.compiler import cache, images, toolchain
from ferrule.errors import ArgumentError, PluginError
from ferrule.files import PathLike, replacing
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.plugins.exporting.building import Build, Built
from ferrule.plugins.exporting.manifest import Arch, Member, narrowed, write_manifest
from ferrule.plugins.exporting.platforms import Platform
from ferrule.runtime import abi

# What the library needs is known only after it is linked, and is then written over these blanks.
_ROOM_FOR_NEEDS = 128
Progress = Callable[[int, int, str], None]


@dataclass(frozen=True, slots=True)
class Adapter:
    """The fixed code that presents `ferrule_library()` to a host."""

    host: str
    sources: tuple[Path, ...] = ()
    entries: tuple[str, ...] = ()  # The symbols to export, besides `ferrule_library`.
    flags: tuple[str, ...] = ()
    # Each type that the host does not allow on a plugin, with the type to cast it to.
    casts: Mapping[str, str] = field(default_factory=dict)
    stays_loaded: bool = False  # Makes `dlclose` leave it in place.
    # Writes C++ with what it must know of the library's plugins, beyond what the ABI says.
    tables: Callable[[Sequence[Member]], str] = lambda _: ""


@dataclass(frozen=True, slots=True)
class Use:
    """A plugin in a model. Only the variants that it can select are compiled."""

    plugin: Plugin
    # For each declared input, a type's name, "absent", or None for any.
    input_types: tuple[str | None, ...] = ()

    def selects(self, key: VariantKey) -> bool:
        values = self.plugin.fields
        infos = (info for info in self.plugin.creator.fields if info.choices)
        return key.choices == tuple(
            info.choices.index(values[info.name]) for info in infos
        ) and all(
            name is None or code == TYPE_CODES.get(name, abi.ABSENT)
            for name, code in zip(self.input_types, key.input_types, strict=False)
        )


@dataclass(frozen=True, slots=True)
class Export:
    """A library that has been written."""

    path: Path
    build_info: dict[str, Any]  # As the library records it.
    notes: tuple[str, ...]  # What was left out, and what may surprise.


def export_library(
    plugins: Collection[Creator | Plugin | Use],
    path: PathLike,
    adapter: Adapter,
    platform: Platform,
    *,
    flags: Sequence[str] = (),
    progress: Progress | None = None,
) -> Export:
    """`flags` apply to the fixed code and to the link, as a sanitizer's must."""
    uses = group_uses(plugins)
    notes = list(platform.notes)
    selected = {
        definition: _select(definition, found, adapter, platform, notes)
        for definition, found in uses.items()
    }
    # Zig's start-up code leaves exit handlers registered when a library is unloaded.
    adapter = replace(adapter, stays_loaded=adapter.stays_loaded or platform.compiler.is_zig)
    info: dict[str, Any] = {
        "ferrule": ferrule.__version__,
        "host": adapter.host,
        "machine": platform.machine,
        "devices": sorted({arch.target.device for arch in platform.archs}),
        "architectures": list(map(str, platform.archs)),
        "plugins": [
            {"name": d.name, "version": d.version, "namespace": d.namespace} for d in selected
        ],
        "needs": platform.cuda_needs(),
    }
    with replacing(path) as temporary:
        temporary.touch()  # Fails now, rather than after minutes of compiling.
        own_flags = (*adapter.flags, *("-DFERRULE_STAY_LOADED",) * adapter.stays_loaded)
        build = Build(platform, flags, progress or (lambda *_: None))
        built = build.run(selected, adapter.sources, own_flags)
        members = built.members
        for described, member in zip(info["plugins"], members, strict=True):
            described["variants"] = len(member.entries)
        notes += (*build.notes(), *_gaps(members, platform))
        blank = json.dumps(info).encode() + b" " * _ROOM_FOR_NEEDS
        tables = write_manifest(members, platform.archs, blank) + adapter.tables(members)
        library = _link(tables, built, adapter, platform, flags)
        info["needs"] |= _system_needs(library)
        temporary.write_bytes(library.replace(blank, json.dumps(info).encode().ljust(len(blank))))
    return Export(Path(path), info, tuple(notes))


def group_uses(plugins: Collection[Creator | Plugin | Use]) -> dict[Definition, list[Use | None]]:
    """None stands for every use."""
    if not isinstance(plugins, Collection):
        raise ArgumentError(f"expected a list of plugins to export, but got {plugins!r:.80}")
    uses: dict[Definition, list[Use | None]] = {}
    for item in plugins:
        if not isinstance(item, Creator | Plugin | Use):
            raise ArgumentError(f"expected a plugin or its class to export, but got {item!r:.80}")
        use = Use(item) if isinstance(item, Plugin) else item
        creator = _creator_of(item)
        if (definition := definition_of(creator)) is None:
            raise PluginError(
                f"{creator.name} comes from the library {native_library(creator).origin}. "
                "Exporting needs its Python source"
            )
        uses.setdefault(definition, []).append(use if isinstance(use, Use) else None)
    if not uses:
        raise ArgumentError("there are no plugins to export")
    keys = [(d.name, d.version, d.namespace) for d in uses]
    for key in keys:
        if keys.count(key) > 1:
            raise PluginError(f"two plugins have the name, version and namespace {key}")
    return uses


def creators_by_definition(
    plugins: Collection[Creator | Plugin | Use],
) -> dict[Definition, Creator]:
    """Each class that `plugins` names, once."""
    definitions = group_uses(plugins)
    creators = {definition_of(creator): creator for creator in map(_creator_of, plugins)}
    return {definition: creators[definition] for definition in definitions}


def _creator_of(item: Creator | Plugin | Use) -> Creator:
    if isinstance(item, Use):
        return item.plugin.creator
    return item.creator if isinstance(item, Plugin) else item


def _select(
    definition: Definition,
    uses: Sequence[Use | None],
    adapter: Adapter,
    platform: Platform,
    notes: list[str],
) -> list[tuple[Arch, VariantKey]]:
    interface = definition.interface
    names = (*(info.name for info in interface.inputs), *(x.name for x in definition.outputs))
    selected, casts = [], {}
    for arch in platform.archs:
        for key in definition.variant_keys(arch.target):
            if not any(use is None or use.selects(key) for use in uses):
                continue
            types = (TYPE_NAMES.get(code, "") for code in (*key.input_types, *key.output_types))
            barred = [(n, t) for n, t in zip(names, types, strict=True) if t in adapter.casts]
            if barred:
                casts[barred[0]] = True
            else:
                selected.append((arch, key))
    accepted = {info.name: info.dtypes for info in interface.inputs}

    def cast(name: str, dtype: str) -> str:
        other = adapter.casts[dtype]
        return (
            f"cast to {other}"
            if other in accepted.get(name, ())
            else f"declare it as {other}, and cast"
        )

    grouped: dict[tuple[str, str], list[str]] = {}
    for name, dtype in casts:
        grouped.setdefault((name, cast(name, dtype)), []).append(dtype)
    advice = "; ".join(
        f"`{name}` as {', '.join(of)} ({how})" for (name, how), of in grouped.items()
    )
    left_out = f"{adapter.host} does not allow on a plugin: {advice}"
    if not selected:
        why = (
            f"has only types that {left_out}"
            if casts
            else "does not take the types that it is used with"
        )
        raise PluginError(f"{definition.name} {why}")
    if casts:
        notes.append(f"{definition.name} is exported without the types that {left_out}")
    return selected


def _gaps(members: Sequence[Member], platform: Platform) -> Iterator[str]:
    """The GPUs that the library's archs seem to cover, and do not."""
    for member in members:
        served = {entry.arch for entry in member.entries if entry.has_gpu_kernels}
        held = dict.fromkeys(x.arch for x in member.entries if x.arch.target.device == "cuda")
        if served and (idle := [str(arch) for arch in held if arch not in served]):
            yield f"{member.definition.name} has no kernels for {', '.join(idle)}"
    exact = narrowed(members)
    if not any(arch.is_ptx and arch not in exact for arch in platform.archs):
        yield from (
            f"the code for {arch} runs only on compute capability {arch.capabilities[0] / 10}, as "
            "Triton compiles it. Name the arch of any later GPU, or add compute_80 for all of them"
            for arch in exact
        )


def _link(
    manifest: str,
    built: Built,
    adapter: Adapter,
    platform: Platform,
    flags: Sequence[str],
) -> bytes:
    entries = "; ".join(("ferrule_library", *adapter.entries))
    options = ["-shared", "-s", "-pthread", "-Wl,--version-script=entries.map", *flags]
    options += ["-Wl,-z,nodelete"] * adapter.stays_loaded
    with cache.scratch_folder("ferrule-export-") as folder:
        definitions = images.embed(built.images, folder)
        (folder / "manifest.cpp").write_text(manifest + definitions, encoding="ascii")
        (folder / "entries.map").write_text(f"{{ global: {entries}; local: *; }};\n")
        # With any less, zig would add its debugging runtime.
        compile_flags = (*toolchain.COMMON_FLAGS, "-O2")
        platform.compiler.run(
            [*compile_flags, *options, "manifest.cpp", *built.objects, "-o", "out.so", "-ldl"],
            folder,
        )
        return (folder / "out.so").read_bytes()


def _system_needs(library: bytes) -> dict[str, str]:
    """The newest symbol versions that the library asks of the system's own."""
    needs = {}
    for name, prefix in (("glibc", b"GLIBC"), ("glibcxx", b"GLIBCXX")):
        found = re.findall(rb"\0" + prefix + rb"_([0-9]+(?:\.[0-9]+)+)(?=\0)", library)
        if found:
            needs[name] = max(found, key=lambda v: tuple(map(int, v.split(b".")))).decode()
    return needs
