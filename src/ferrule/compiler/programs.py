"""Compiles generated source to an `fr::Program`: a library to load, or an object to link."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ferrule.compiler import cache, includes, raw_code, toolchain
from ferrule.compiler.c_headers import c_headers
from ferrule.compiler.folders import without_own_folder
from ferrule.compiler.host import Source, image_symbol, print_function
from ferrule.compiler.nvrtc import Nvrtc, nvrtc
from ferrule.compiler.pipeline import lower
from ferrule.ir import visit
from ferrule.ir.nodes import Function
from ferrule.ir.target import Target

PROGRAM_SYMBOL = "ferrule_program"
_OWN_IMAGE = "ferrule_image"
_CUDA_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def generate(function: Function, target: Target, *, may_alias: bool = False) -> Source:
    source = print_function(lower(function, target), target, may_alias=may_alias)
    files = {stmt.span.file for stmt in visit.statements(function.body)}
    return replace(source, files=tuple(sorted(files)))


def build_image(source: Source, *, ptx: bool = False, compiler: Nvrtc | None = None) -> Path:
    """The cache entry that holds the GPU kernels, as a cubin or as PTX."""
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


def build_images(
    source: Source, *, ptx: bool = False, compiler: Nvrtc | None = None
) -> dict[str, bytes]:
    """All of a program's GPU code, by the symbols that it gets."""
    images = {image_symbol(x): x.ptx if ptx else x.cubin for x, _ in source.binaries}
    if source.needs_nvrtc:
        images[_OWN_IMAGE] = cache.contents(build_image(source, ptx=ptx, compiler=compiler))
    return images


def build_loadable(source: Source) -> Path:
    """A shared library for this machine that exports the program as PROGRAM_SYMBOL."""
    # Generated code uses no C++ library, and linking one would double the time.
    flags = ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
    compiler = toolchain.host_compiler()
    last_flags = flags[:1] if compiler.is_zig else flags
    if not source.is_checked:  # The checker's findings are for an editor to open.
        source = without_own_folder(source)
    return _compile(source, PROGRAM_SYMBOL, build_images(source), compiler, last_flags, "so")


def build_object(
    source: Source,
    symbol: str,
    images: Mapping[str, bytes],
    *,
    compiler: toolchain.HostCompiler | None = None,
    flags: tuple[str, ...] = (),
) -> Path:
    """An object file that defines the program as `symbol`, with what `build_images` gave."""
    return _compile(
        source, symbol, images, compiler or toolchain.host_compiler(), ("-c", *flags), "o"
    )


def _compile(
    source: Source,
    symbol: str,
    images: Mapping[str, bytes],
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
    text = _translation_unit(source, symbol, images, is_exported=suffix == "so")

    raw = source.raw if is_cpu else raw_code.RawCode()

    def run(folder: Path, *arguments: str) -> str:
        for name, contents in {"program.cpp": text, **raw.headers}.items():
            (folder / name).write_text(contents, encoding="utf-8", errors="surrogateescape")
        with raw_code.blamed_for_errors(raw.calls, on_cpu=True):
            return compiler.run([*flags, "program.cpp", *arguments], folder)

    def make(path: Path) -> None:
        for name, image in images.items():
            path.with_name(name).write_bytes(image)
        run(path.parent, "-o", path.name, *last_flags)

    parts: list[str | bytes] = [text, *images.values(), *flags, *last_flags, compiler.identity]
    if raw.has_includes:  # Only the compiler knows where it finds a system's header.
        with cache.scratch_folder("ferrule-") as folder:
            parts.append(run(folder, "-E", "-P"))
    key = cache.digest((*parts, *toolchain.kernel_headers().values()))
    return cache.fetch(f"{key}.{suffix}", make)


def _translation_unit(
    source: Source, symbol: str, images: Mapping[str, bytes], *, is_exported: bool
) -> str:
    lines = [f'#include "{source.header}"', source.prelude]
    for name in images:  # The driver finds the end of PTX by its zero byte.
        lines += [
            r'asm(".pushsection .rodata\n.balign 64\n"',
            rf'    "{name}: .incbin \"{name}\"\n.byte 0\n.popsection");',
            f'extern "C" __attribute__((visibility("hidden"))) const char {name}[];',
        ]
    lines += ["namespace {", source.host, "}"]
    members = "run"
    if images:
        own = _OWN_IMAGE if _OWN_IMAGE in images else "nullptr"
        members += f", {own}, {source.kernel_count}, kernel_table"
    visibility = "default" if is_exported else "hidden"
    lines.append(
        f'extern "C" __attribute__((visibility("{visibility}"))) '
        f"const fr::Program {symbol} = {{{members}}};\n"
    )
    return "\n".join(lines)
