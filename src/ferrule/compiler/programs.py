"""Compiles generated source to an `fr::Program`: a library to load, or an object to link."""

from __future__ import annotations

from pathlib import Path

from ferrule.compiler import cache, raw_code, toolchain
from ferrule.compiler.host import Source, print_function
from ferrule.compiler.nvrtc import Nvrtc, nvrtc
from ferrule.compiler.pipeline import lower
from ferrule.ir.nodes import Function
from ferrule.ir.target import Target

PROGRAM_SYMBOL = "ferrule_program"
_CUDA_FLAGS = (
    "--std=c++17",
    "--fmad=false",
    "--generate-line-info",
    "--device-as-default-execution-space",
)


def generate(function: Function, target: Target, *, may_alias: bool = False) -> Source:
    return print_function(lower(function, target), target, may_alias=may_alias)


def cuda_options(source: Source, arch: str) -> tuple[str, ...]:
    return (f"--gpu-architecture={arch}", *_CUDA_FLAGS, *raw_code.cuda_options(source.raw_calls))


def build_image(source: Source, *, ptx: bool = False, compiler: Nvrtc | None = None) -> Path:
    """The cache entry that holds the GPU kernels, as a cubin or as PTX."""
    chosen = compiler or nvrtc()
    arch = source.target.arch.replace("sm", "compute") if ptx else source.target.arch
    options = cuda_options(source, arch)
    text = source.cuda_with_python_lines

    def make(path: Path) -> None:
        with raw_code.blamed_for_errors(source.raw_calls, on_cpu=False):
            path.write_bytes(chosen.compile(text, options, "PTX" if ptx else "CUBIN")[0])

    key = cache.digest((text, *options, chosen.identity, *toolchain.kernel_headers().values()))
    return cache.fetch(f"{key}.{'ptx' if ptx else 'cubin'}", make)


def build_loadable(source: Source) -> Path:
    """A shared library for this machine that exports the program as PROGRAM_SYMBOL."""
    image = build_image(source) if source.kernel_count else None
    # Generated code uses no C++ library, and linking one would double the time.
    flags = ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
    compiler = toolchain.host_compiler()
    last_flags = flags[:1] if compiler.is_zig else flags
    return _compile(source, PROGRAM_SYMBOL, image, compiler, last_flags, "so")


def build_object(
    source: Source,
    symbol: str,
    image: Path | None,
    *,
    compiler: toolchain.HostCompiler | None = None,
    flags: tuple[str, ...] = (),
) -> Path:
    """An object file that defines the program as `symbol`, with `image` from `build_image`."""
    return _compile(
        source, symbol, image, compiler or toolchain.host_compiler(), ("-c", *flags), "o"
    )


def _compile(
    source: Source,
    symbol: str,
    image: Path | None,
    compiler: toolchain.HostCompiler,
    last_flags: tuple[str, ...],
    suffix: str,
) -> Path:
    is_cpu = source.target.device == "cpu"
    tuning = ("-O3", *toolchain.arch_flags(source.target.arch)) if is_cpu else ("-O1",)
    if source.is_checked:
        # Its time goes to the checker's library, so it is compiled for a quick start. And without
        # AVX: -Og emits no vzeroupper, which Intel's cores need before that library's SSE code.
        tuning = ("-Og",)
    flags = (*toolchain.COMMON_FLAGS, *toolchain.KERNEL_FLAGS, *tuning)
    text = _translation_unit(
        source, symbol, has_image=image is not None, is_exported=suffix == "so"
    )

    def make(path: Path) -> None:
        path.with_name("program.cpp").write_text(text, encoding="utf-8")
        if image:
            path.with_name("image").write_bytes(cache.contents(image))
        with raw_code.blamed_for_errors(source.raw_calls if is_cpu else (), on_cpu=True):
            compiler.run([*flags, "program.cpp", "-o", path.name, *last_flags], path.parent)

    parts = (text, image.name if image else "", *flags, *last_flags, compiler.identity)
    key = cache.digest((*parts, *toolchain.kernel_headers().values()))
    return cache.fetch(f"{key}.{suffix}", make)


def _translation_unit(source: Source, symbol: str, *, has_image: bool, is_exported: bool) -> str:
    lines = [f'#include "{source.header}"', source.prelude, "namespace {", source.host, "}"]
    members = "run"
    if has_image:
        members += f", {symbol}_image, {source.kernel_count}, kernel_table"
        lines += [
            r'asm(".pushsection .rodata\n.balign 64\n"',
            rf'    "{symbol}_image: .incbin \"image\"\n.popsection");',
            f'extern "C" __attribute__((visibility("hidden"))) const char {symbol}_image[];',
        ]
    visibility = "default" if is_exported else "hidden"
    lines.append(
        f'extern "C" __attribute__((visibility("{visibility}"))) '
        f"const fr::Program {symbol} = {{{members}}};\n"
    )
    return "\n".join(lines)
