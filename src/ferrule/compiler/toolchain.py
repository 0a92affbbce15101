"""The C++ compiler for host and CPU code."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import PIPE

from ferrule import forks
from ferrule.errors import ToolchainError
from ferrule.ir.target import CPU_ARCHS

PACKAGE = Path(__file__).parents[1]
INCLUDE = PACKAGE / "compiler" / "include"
COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
# No fused multiply-add unless the kernel asks, so that results match the GPU's.
KERNEL_FLAGS = (
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-w",
)


@dataclass(frozen=True, slots=True)
class HostCompiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking for its version would mean starting it."""
        program = Path(self.command[0]).resolve()
        status = program.stat()
        return f"{program} {self.command[1:]} {status.st_size} {status.st_mtime_ns}"

    @property
    def is_zig(self) -> bool:
        return "c++" in self.command[1:] and any("zig" in Path(x).name for x in self.command)

    def version(self) -> str:
        return self.run(["--version"], Path("/")).partition("\n")[0]

    def run(self, arguments: Sequence[str | Path], folder: Path) -> str:
        command = [*self.command, f"-I{INCLUDE}", f"-I{PACKAGE}", *map(str, arguments)]
        try:
            # A child forked meanwhile would hold the pipes open, and we would wait for its end.
            with forks.postponed():
                compiler = subprocess.Popen(
                    command, cwd=folder, stdout=PIPE, stderr=PIPE, text=True, errors="replace"
                )
        except OSError as error:
            raise ToolchainError(f"cannot start the C++ compiler {command[0]}: {error}") from error
        with compiler:
            try:
                output, log = compiler.communicate()
            finally:
                compiler.kill()  # It has ended, unless this is an interrupt.
        if compiler.returncode:
            raise ToolchainError(
                f"the C++ compiler {command[0]} failed with status {compiler.returncode}. "
                f"It must be GCC 9, Clang 10 or later.\n{log[:4000]}"
            )
        return output


def host_compiler() -> HostCompiler:
    """The compiler that CXX names, else the system's, else the one in the `ziglang` package."""
    return _find_compiler(os.environ.get("CXX", ""), os.environ.get("PATH", os.defpath))


@cache
def _find_compiler(chosen: str, search_path: str) -> HostCompiler:
    try:
        words = shlex.split(chosen)
    except ValueError as error:
        raise ToolchainError(f"CXX is {chosen!r}: {error}. Correct it or unset it") from error
    if words:
        if program := shutil.which(words[0], path=search_path):
            return HostCompiler((os.path.abspath(program), *words[1:]))
        raise ToolchainError(
            f"CXX names {words[0]!r}, which is not a program. Correct it or unset it"
        )
    for name in ("c++", "g++", "clang++"):
        if program := shutil.which(name, path=search_path):
            return HostCompiler((os.path.abspath(program),))
    if zig := zig_compiler():
        return zig
    raise ToolchainError(
        "Ferrule needs a C++ compiler, and found none of c++, g++ and clang++ on PATH. Install one "
        "(`apt install g++`), name one in CXX, or run `pip install ziglang`"
    )


def zig_compiler() -> HostCompiler | None:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return HostCompiler((str(Path(package.origin).with_name("zig")), "c++"))


def arch_flags(arch: str) -> tuple[str, ...]:
    """The flags for a CPU level."""
    widest = ("-mprefer-vector-width=512",) if "avx512f" in CPU_ARCHS[arch] else ()
    return (*(f"-m{feature.replace('_', '')}" for feature in CPU_ARCHS[arch]), *widest)


@cache
def kernel_headers() -> dict[str, str]:
    """The headers that generated code can include, by name."""
    paths = sorted(INCLUDE.rglob("*.h"))
    return {str(path.relative_to(INCLUDE)): path.read_text(encoding="utf-8") for path in paths}
