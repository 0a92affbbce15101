"""Compiles plugins ahead of time, and links them with a host's adapter into one library."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ferrule
from ferrule.compiler import cache, programs, toolchain
from ferrule.compiler.folders import without_folders
from ferrule.compiler.host import Source
from ferrule.compiler.native import build_objects
from ferrule.errors import ArgumentError, KernelError, PluginError
from ferrule.files import PathLike, replacing
from ferrule.ir.types import TYPE_CODES, TYPE_NAMES
from ferrule.plugins.calling import on_demand
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.plugins.exporting.manifest import Arch, Entry, Member, narrowed, write_manifest
from ferrule.plugins.exporting.platforms import Platform
from ferrule.runtime import abi, bridge

Progress = Callable[[int, int, str], None]
# What the library needs is known only after it is linked, and is then written over these blanks.
_ROOM_FOR_NEEDS = 128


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
    notes: list[str] = []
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
        members, objects = _compile(
            selected, adapter, platform, flags, progress or (lambda *_: None)
        )
        for described, member in zip(info["plugins"], members, strict=True):
            described["variants"] = len(member.entries)
        notes += (
            f"the code for {arch} runs only on compute capability {arch.capabilities[0] / 10}, as "
            "Triton compiles it. Name the arch of any later GPU, or add compute_80 for all of them"
            for arch in narrowed(members)
        )
        blank = json.dumps(info).encode() + b" " * _ROOM_FOR_NEEDS
        library = _link(
            write_manifest(members, platform.archs, blank), objects, adapter, platform, flags
        )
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
        creator = use.plugin.creator if isinstance(use, Use) else use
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


def _select(
    definition: Definition,
    uses: Sequence[Use | None],
    adapter: Adapter,
    platform: Platform,
    notes: list[str],
) -> list[tuple[Arch, VariantKey]]:
    interface = definition.interface
    names = (*(info.name for info in interface.inputs), *interface.output_names)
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


def _compile(
    selected: Mapping[Definition, Sequence[tuple[Arch, VariantKey]]],
    adapter: Adapter,
    platform: Platform,
    flags: Sequence[str],
    progress: Progress,
) -> tuple[list[Member], list[Path]]:
    """Python generates each variant's code while other threads compile that of earlier ones."""
    members = [Member(definition) for definition in selected]
    work = deque((member, *pair) for member in members for pair in selected[member.definition])
    own_flags = (*adapter.flags, *("-DFERRULE_STAY_LOADED",) * adapter.stays_loaded)
    fixed = dict.fromkeys((*adapter.sources, on_demand.NATIVE / "exported.cpp"), own_flags)
    fixed |= dict.fromkeys((*on_demand.SOURCES, *bridge.CORE_SOURCES), ())
    # Each job has a place in the progress bar: a variant, or a fixed file.
    steps: list[tuple[str, list[Future[Path]]]] = []
    jobs: dict[object, Future[Path]] = {}
    done, total = 0, len(fixed) + len(work)

    def build_fixed(source: Path) -> Path:
        return build_objects([source], flags=(*fixed[source], *flags), compiler=platform.compiler)[
            0
        ]

    def report(*, wait: bool) -> None:
        nonlocal done
        while done < len(steps) and (wait or all(job.done() for job in steps[done][1])):
            progress(done, total, steps[done][0])
            for job in steps[done][1]:
                job.result()
            done += 1

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for path in fixed:
            jobs[path] = pool.submit(build_fixed, path)
            steps.append(("the runtime", [jobs[path]]))
        while work:
            member, arch, key = work.popleft()
            types = ", ".join(TYPE_NAMES.get(code, "absent") for code in key.input_types)
            title = f"{member.definition.name}({types}) for {arch}"
            try:
                variant = member.definition.compile(key, arch.target)
            except KernelError as error:
                raise KernelError(error.span, f"{error.problem} (in {title})", error.hint) from None
            if key.tactic == 0:
                work += ((member, arch, replace(key, tactic=id)) for id in variant.configured)
                total += len(variant.configured)
            sources = list(map(without_folders, variant.sources))
            symbols = tuple(_symbol(source, arch) for source in sources)
            for symbol, source in zip(symbols, sources, strict=True):
                if symbol not in jobs:
                    jobs[symbol] = pool.submit(_build_program, source, symbol, arch, platform)
            is_specific = any(x.is_arch_specific for s in variant.sources for x, _ in s.binaries)
            member.entries.append(Entry(arch, key, variant.words, symbols, is_specific))
            steps.append((title, [jobs[symbol] for symbol in symbols]))
            report(wait=False)
        report(wait=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return members, [job.result() for job in jobs.values()]


def _symbol(source: Source, arch: Arch) -> str:
    return f"program_{cache.digest((source.prelude, source.host, source.cuda, str(arch)))}"


def _build_program(source: Source, symbol: str, arch: Arch, platform: Platform) -> Path:
    images = programs.build_images(source, ptx=arch.is_ptx, compiler=platform.nvrtc)
    # With a namespace for each CPU level, the linker cannot take an inline function that was
    # compiled for one level and use it in another.
    apart = (f"-Dfr=fr_{str(arch).replace('-', '_')}",) if arch.target.device == "cpu" else ()
    return programs.build_object(source, symbol, images, compiler=platform.compiler, flags=apart)


def _link(
    manifest: str,
    objects: Sequence[Path],
    adapter: Adapter,
    platform: Platform,
    flags: Sequence[str],
) -> bytes:
    entries = "; ".join(("ferrule_library", *adapter.entries))
    options = ["-shared", "-s", "-pthread", "-Wl,--version-script=entries.map", *flags]
    options += ["-Wl,-z,nodelete"] * adapter.stays_loaded
    with cache.scratch_folder("ferrule-export-") as folder:
        (folder / "manifest.cpp").write_text(manifest, encoding="ascii")
        (folder / "entries.map").write_text(f"{{ global: {entries}; local: *; }};\n")
        # With any less, zig would add its debugging runtime.
        compile_flags = (*toolchain.COMMON_FLAGS, "-O2")
        platform.compiler.run(
            [*compile_flags, *options, "manifest.cpp", *objects, "-o", "out.so", "-ldl"], folder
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
