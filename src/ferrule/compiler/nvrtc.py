"""NVIDIA's run-time compiler, which needs no GPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from ferrule import forks
from ferrule.compiler.toolchain import kernel_headers
from ferrule.errors import ToolchainError


@dataclass(frozen=True, slots=True)
class Nvrtc:
    path: Path

    @property
    def identity(self) -> str:
        status = self.path.stat()
        return f"{self.path.resolve()} {status.st_size} {status.st_mtime_ns}"

    def version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        _open(self.path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def include_folders(self) -> tuple[Path, ...]:
        """Where the toolkit's headers are: those installed with this NVRTC, if there are any."""
        own = self.path.parents[1] / "include"
        if (own / "cuda_fp16.h").is_file():
            return tuple(folder for folder in (own, own / "cccl") if folder.is_dir())
        from cuda import pathfinder

        found = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl", "nvcc"))
        return tuple(Path(folder) for folder in dict.fromkeys(found) if folder)

    @forks.postponed()  # NVRTC has locks of its own.
    def compile(
        self,
        source: str,
        options: Sequence[str],
        output: Literal["CUBIN", "PTX"],
        more_headers: Mapping[str, str] | None = None,
    ) -> tuple[bytes, str]:
        """The compiled code, and the compiler's log."""
        library, program = _open(self.path), ctypes.c_void_p()
        headers = {**kernel_headers(), **(more_headers or {})}
        texts, names = _strings(list(headers.values())), _strings(list(headers))
        library.nvrtcCreateProgram(
            ctypes.byref(program), _encoded(source), b"kernels.cu", len(headers), texts, names
        )

        def read(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value or 1)
            getattr(library, f"nvrtcGet{what}")(program, buffer)
            return buffer.raw

        try:
            status = library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                major, minor = self.version()
                raise ToolchainError(
                    f"NVRTC {major}.{minor} failed ({' '.join(options)}):\n{log[:4000]}"
                )
            return read(output), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def nvrtc() -> Nvrtc:
    """The library that FERRULE_NVRTC names, else the one installed with pip or the toolkit."""
    if chosen := os.environ.get("FERRULE_NVRTC"):
        if not Path(chosen).is_file():
            raise ToolchainError(f"FERRULE_NVRTC must name libnvrtc.so, but {chosen} is not a file")
        return Nvrtc(Path(chosen).absolute())
    return _installed()


@cache
def _installed() -> Nvrtc:
    from cuda import pathfinder

    try:
        return Nvrtc(Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)))
    except pathfinder.DynamicLibNotFoundError as error:
        raise ToolchainError(
            "compiling for CUDA needs NVRTC, which is not installed. Run "
            "`pip install 'ferrule[cuda13]'`, or 'ferrule[cuda12]' for a driver older than 580"
        ) from error


@cache
def _open(path: Path) -> ctypes.CDLL:
    try:
        # NVRTC looks for this companion by name alone, which fails outside the loader's path.
        for builtins in sorted(path.parent.glob("libnvrtc-builtins.so.*"))[:1]:
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ToolchainError(f"cannot load NVRTC: {error}") from error


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*map(_encoded, texts))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
