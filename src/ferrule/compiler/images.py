"""Divides a program's GPU code into images, as the driver calls a cubin or a text of PTX.

A kernel has an image of its own, so one that several programs launch is compiled only once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ferrule.compiler import cache
from ferrule.compiler.host import Source
from ferrule.compiler.names import string_literal
from ferrule.ir.binaries import Binary

_BETWEEN_KERNELS = re.compile(r'\n\n(?=(?:#line .*\n)?extern "C" __global__)')
_VECTOR_TYPE = re.compile(r"\nusing (\w+) = .*")


@dataclass(frozen=True, slots=True)
class Image:
    symbol: str  # Images that differ only in the name of their one kernel have the same.
    kernels: tuple[str, ...]
    build: Callable[[], bytes]
    effort: int  # The characters that it has to compile.


def divide(source: Source, compile: Callable[[str], bytes], *, ptx: bool = False) -> list[Image]:
    """In the order of the program's kernels. `compile` is given the CUDA C++ of an image."""

    def symbol(code: str) -> str:
        return f"image_{cache.digest((code, source.target.arch, str(ptx)))}"

    def prebuilt(binary: Binary) -> Image:
        code = binary.ptx if ptx else binary.cubin
        return Image(symbol(binary.digest), (binary.entry,), lambda: code, 0)

    binaries = [prebuilt(binary) for binary, _ in source.binaries]
    names = tuple(name for name, _ in source.dynamic_shared_bytes)
    if not names:
        return binaries
    whole = source.cuda_with_python_lines or source.cuda
    if source.raw.calls:  # Kernels may share its `__device__` variables.
        return [Image(symbol(whole), names, partial(compile, whole), len(whole)), *binaries]
    own = (
        Image(
            symbol(text.replace(f" {name}(", " (", 1)), (name,), partial(compile, text), len(text)
        )
        for name, text in zip(names, _each_kernel(whole), strict=True)
    )
    return [*own, *binaries]


def _each_kernel(whole: str) -> Iterator[str]:
    """Each with only the types that it uses, so that its text is the same in any program."""
    opening, *kernels = _BETWEEN_KERNELS.split(whole)
    types = sorted((match[1], match[0]) for match in _VECTOR_TYPE.finditer(opening))
    header = _VECTOR_TYPE.sub("", opening)
    for kernel in kernels:
        used = "".join(line for name, line in types if name in kernel)
        yield f"{header}{used}\n\n{kernel.rstrip()}\n"


def program_members(source: Source, images: Sequence[Image]) -> tuple[list[str], str]:
    """Lines of C++ that list the kernels, and the members of `fr::Program` that then name them."""
    symbols = dict.fromkeys(image.symbol for image in images)
    lines = [f'extern "C" __attribute__((visibility("hidden"))) const char {x}[];' for x in symbols]
    common = next((image.symbol for image in images if len(image.kernels) > 1), "nullptr")
    kernels = [(name, image.symbol) for image in images for name in image.kernels]
    shared_bytes = (count for _, count in (*source.dynamic_shared_bytes, *source.binaries))
    entries = "".join(
        f"{{{string_literal(name)}, {int(count != 0)}, {'nullptr' if own == common else own}}}, "
        for (name, own), count in zip(kernels, shared_bytes, strict=True)
    )
    lines.append(f"static const fr::CudaKernel kernel_table[] = {{{entries}}};")
    return lines, f"{common}, {len(kernels)}, kernel_table"


def embed(codes: Mapping[str, bytes], folder: Path) -> str:
    """C++ that defines each symbol as its code, when it is compiled in `folder`."""
    lines = []
    for symbol, code in codes.items():
        # Named for its contents, which a compiler's own cache would not look at.
        (folder / (file := cache.digest((code,)))).write_bytes(code)
        # The driver finds the end of PTX by its zero byte.
        lines.append(
            rf'asm(".pushsection .rodata\n.balign 64\n.globl {symbol}\n.hidden {symbol}\n'
            rf'{symbol}: .incbin \"{file}\"\n.byte 0\n.popsection");'
        )
    return "".join(f"{line}\n" for line in lines)
