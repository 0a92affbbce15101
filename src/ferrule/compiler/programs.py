"""Compiles generated source to an `fr::Program`: a library to load, or an object to link."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ferrule import collector
from ferrule.compiler import cache, images, includes, raw_code, toolchain
from ferrule.compiler.c_headers import c_headers
from ferrule.compiler.folders import without_own_folder
from ferrule.compiler.host import Source, print_function
from ferrule.compiler.images import Image
from ferrule.compiler.native import side_by_side
from ferrule.compiler.nvrtc import Nvrtc, nvrtc
from ferrule.compiler.pipeline import lower
from ferrule.ir import visit
from ferrule.ir.nodes import Function
from ferrule.ir.target import Target

PROGRAM_SYMBOL = "ferrule_program"
_CUDA_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


@collector.paused()
def generate(function: Function, target: Target, *, may_alias: bool = False) -> Source:
    source = print_function(lower(function, target), target, may_alias=may_alias)
    files = {stmt.span.file for stmt in visit.statements(function.body)}
    return replace(source, files=tuple(sorted(files)))


def build_image(source: Source, *, ptx: bool = False, compiler: Nvrtc | None = None) -> Path:
    """The cache entry that holds all the GPU kernels, as a cubin or as PTX."""
    return run_nvrtc(compiler or nvrtc(), source, "ptx" if ptx else "cubin")


def run_nvrtc(
    compiler: Nvrtc, source: Source, kept: Literal["cubin", "ptx", "log"], *more_options: str
) -> Path:
    """The cache entry that holds one of its results."""
    text, raw, arch = source.cuda_with_python_lines or source.cuda, source.raw, source.target.arch
    arch = arch.replace("sm", "compute") if kept == "ptx" else arch
    options = [f"--gpu-architecture={arch}", *_CUDA_FLAGS, *more_options]
    options += ["--generate-line-info"] * bool(source.cuda_with_python_lines)
    folders: tuple[Path, ...] = ()
    headers: dict[str, str] = {}
    if raw.has_includes:
        folders, headers = compiler.include_folders(), {**c_headers(), **raw.headers}
        options += [f"--include-path={folder}" for folder in folders]

    def make(path: Path) -> None:
        with raw_code.blamed_for_errors(raw.calls, on_cpu=False):
            code, log = compiler.compile(
                text, options, "PTX" if kept == "ptx" else "CUBIN", headers
            )
        path.write_bytes(log.encode() if kept == "log" else code)

    ours = (*toolchain.kernel_headers().values(), *headers.values())
    toolkits = includes.reachable(raw.texts, folders)
    unique = os.urandom(16) if includes.has_computed_name(raw.texts) else b""
    key = cache.digest((text, *options, compiler.identity, *ours, *toolkits, unique))
    return cache.fetch(f"{key}.{kept}", make)


def images_of(source: Source, *, ptx: bool = False, compiler: Nvrtc | None = None) -> list[Image]:
    """All of a program's GPU code, not yet compiled."""

    def compile(text: str) -> bytes:
        part = "cuda_with_python_lines" if source.cuda_with_python_lines else "cuda"
        change: dict[str, Any] = {part: text}
        return cache.contents(build_image(replace(source, **change), ptx=ptx, compiler=compiler))

    return images.divide(source, compile, ptx=ptx)


def build_loadable(source: Source) -> Path:
    """A shared library for this machine that exports the program as PROGRAM_SYMBOL."""
    return build_loadables([source])[0]


def build_loadables(sources: Sequence[Source]) -> list[Path]:
    """The longest kernel starts first, and all else is compiled beside it."""
    compiler = toolchain.host_compiler()
    # Generated code uses no C++ library, and linking one would double the time.
    flags = ("-shared", *("-nodefaultlibs", "-lm", "-lc", "-lgcc") * (not compiler.is_zig))
    # The checker's findings are for an editor to open.
    sources = [x if x.is_checked else without_own_folder(x) for x in sources]
    distinct: dict[str, Image] = {}
    used = [[distinct.setdefault(x.symbol, x) for x in images_of(source)] for source in sources]
    codes: dict[str, bytes] = {}
    hosts: dict[int, Path] = {}

    def build(part: Image | int) -> None:
        if isinstance(part, Image):
            codes[part.symbol] = part.build()
        elif used[part]:
            hosts[part] = build_object(sources[part], PROGRAM_SYMBOL, used[part])
        else:
            hosts[part] = _compile(sources[part], PROGRAM_SYMBOL, (), compiler, flags, "so")

    def link(index: int) -> Path:
        host, own = hosts[index], {x.symbol: codes[x.symbol] for x in used[index]}

        def make(path: Path) -> None:
            path.with_name("images.cpp").write_text(images.embed(own, path.parent))
            compiler.run(["-fPIC", "images.cpp", host, "-o", path.name, *flags], path.parent)

        return cache.fetch(f"{cache.digest((host.name, *own.values(), *flags))}.so", make)

    def effort(part: Image | int) -> int:
        return part.effort if isinstance(part, Image) else len(sources[part].host)

    parts: list[Image | int] = [*distinct.values(), *range(len(sources))]
    side_by_side(build, sorted(parts, key=effort, reverse=True))
    unlinked = [index for index, own in enumerate(used) if own]
    hosts |= zip(unlinked, side_by_side(link, unlinked), strict=True)
    return [hosts[index] for index in range(len(sources))]


def build_object(
    source: Source,
    symbol: str,
    used: Sequence[Image],
    *,
    compiler: toolchain.HostCompiler | None = None,
    flags: tuple[str, ...] = (),
) -> Path:
    """An object file that defines the program as `symbol`, and leaves its images undefined."""
    return _compile(
        source, symbol, used, compiler or toolchain.host_compiler(), ("-c", *flags), "o"
    )


def _compile(
    source: Source,
    symbol: str,
    used: Sequence[Image],
    compiler: toolchain.HostCompiler,
    last_flags: tuple[str, ...],
    suffix: str,
) -> Path:
    is_cpu = source.target.device == "cpu"
    tuning = ("-O3", *toolchain.arch_flags(source.target.arch)) if is_cpu else ("-O1",)
    if source.is_mostly_checks:
        # Its time goes to the checker's library, so it is compiled for a quick start. And without
        # AVX: -Og emits no vzeroupper, which Intel's cores need before that library's SSE code.
        tuning = ("-Og",)
    flags = (*toolchain.COMMON_FLAGS, *toolchain.KERNEL_FLAGS, *tuning)
    text = _translation_unit(source, symbol, used)

    raw = source.raw if is_cpu else raw_code.RawCode()

    def run(folder: Path, *arguments: str) -> str:
        for name, contents in {"program.cpp": text, **raw.headers}.items():
            (folder / name).write_text(contents, encoding="utf-8", errors="surrogateescape")
        with raw_code.blamed_for_errors(raw.calls, on_cpu=True):
            return compiler.run([*flags, "program.cpp", *arguments], folder)

    def make(path: Path) -> None:
        run(path.parent, "-o", path.name, *last_flags)

    parts: list[str | bytes] = [text, *flags, *last_flags, compiler.identity]
    if raw.has_includes:  # Only the compiler knows where it finds a system's header.
        with cache.scratch_folder("ferrule-") as folder:
            parts.append(run(folder, "-E", "-P"))
    key = cache.digest((*parts, *toolchain.kernel_headers().values()))
    return cache.fetch(f"{key}.{suffix}", make)


def _translation_unit(source: Source, symbol: str, used: Sequence[Image]) -> str:
    lines = [f'#include "{source.header}"', source.prelude]
    lines += ["namespace {", source.host, "}"]
    members = "run"
    if used:
        table, kernels = images.program_members(source, used)
        lines += table
        members += f", {kernels}"
    visibility = "default" if symbol == PROGRAM_SYMBOL else "hidden"
    lines.append(
        f'extern "C" __attribute__((visibility("{visibility}"))) '
        f"const fr::Program {symbol} = {{{members}}};\n"
    )
    return "\n".join(lines)
