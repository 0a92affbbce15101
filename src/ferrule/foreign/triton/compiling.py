"""Triton's compiler, run ahead of time for a GPU that need not be there."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import pathlib
import re
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import JITFunction, driver
from triton.runtime.errors import PTXASError

from ferrule.compiler import cache
from ferrule.errors import KernelError, Span
from ferrule.forks import Lock
from ferrule.ir.binaries import Binary
from ferrule.lang.core.context import current, error

# The releases whose hidden arguments, launch attributes and IR have been read and tested.
RELEASES = ("3.6", "3.7", "3.8", "3.9")
_HOPPER, _WITHOUT_TMA = 90, 80
_TENSOR_MEMORY_COLUMNS = 512
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_MOST_SHARED_KIB = 227
# Where PTX names source files: in debugging data, and as the bytes that `device_assert` prints.
_LINE_TABLES = re.compile(r"^[ \t]*\.(?:(?:loc|file)\s.*|section\s+\.debug_\w+\s*\{[^}]*\})", re.M)
_ASSERTED_FILE = re.compile(r"(assertFile_\d+)\[\d+\] = \{([^}]*)\}")

Path = tuple[int, ...]  # Of a parameter, and then of an item of a tuple.
_lock = Lock()


class Unfit(KernelError):
    """A kernel cannot run with these constants on this GPU, though it might with others."""


class _Source(ASTSource):  # type: ignore[misc]
    fingerprint = ""

    def hash(self) -> str:
        return hashlib.sha256(f"{super().hash()}{self.fingerprint}".encode()).hexdigest()


@dataclass(frozen=True)
class Request:
    """A kernel with its arguments' types and its constants."""

    kernel: JITFunction
    signature: Mapping[str, object]
    constants: Mapping[Path, object]
    options: Mapping[str, object]

    def source(self, aligned: frozenset[Path] = frozenset()) -> _Source:
        hints = {path: [["tt.divisibility", 16]] for path in sorted(aligned)}
        return _Source(self.kernel, dict(self.signature), dict(self.constants), hints)


def require_known_release() -> None:
    if ".".join(triton.__version__.split(".")[:2]) not in RELEASES:
        raise error(
            f"Ferrule does not know how Triton {triton.__version__} launches its kernels",
            f"build with Triton {RELEASES[0]} to {RELEASES[-1]}: pip install 'ferrule[triton]'",
        )


@functools.cache
def option_names() -> frozenset[str]:
    """The keywords of a launch that are for the compiler, such as `num_warps`."""
    options = make_backend(_gpu(_HOPPER)).parse_options({})
    return frozenset(field.name for field in dataclasses.fields(options))


def _gpu(capability: int) -> GPUTarget:
    return GPUTarget("cuda", capability, 32)


def _options(request: Request, gpu: GPUTarget) -> object:
    try:
        return make_backend(gpu).parse_options(dict(request.options))
    except AssertionError as failure:
        raise error(f"Triton cannot compile `{request.kernel.__name__}`: {failure}") from None


def _first_ir(request: Request, gpu: GPUTarget, options: object, context: ir.context) -> ir.module:
    backend = make_backend(gpu)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    return request.source().make_ir(gpu, options, functions, modules, context)


def fingerprint_of(request: Request, capability: int) -> str:
    """What the kernel means now.

    Triton works out a kernel's cache key once in a process. After a helper or a global has been
    defined again, that key would find the old code.
    """
    gpu, context = _gpu(capability), ir.context()
    with _compiling(request.kernel, gpu):
        return str(_first_ir(request, gpu, _options(request, gpu), context))


def compile_for_gpu(
    request: Request, capability: int, aligned: frozenset[Path], fingerprint: str
) -> CompiledKernel:
    source = request.source(aligned)
    source.fingerprint = fingerprint
    with _compiling(request.kernel, _gpu(capability)):
        compiled = triton.compile(source, _gpu(capability), dict(request.options))
    found, name = compiled.metadata, request.kernel.__name__
    needs = (
        (found.shared, _SHARED_KIB.get(capability, _MOST_SHARED_KIB) << 10, "bytes of shared"),
        (found.tmem_size or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor"),
    )
    for need, limit, what in needs:
        if need > limit:
            problem = f"`{name}` needs {need} {what} memory, but sm_{capability} has {limit}"
            raise Unfit(current().span, problem, "use smaller blocks, or a lower num_stages")
    return compiled


@contextmanager
def optimised_ir(request: Request, capability: int) -> Iterator[ir.module]:
    """The kernel's TTIR, with pointers for descriptors. A capability of 0 stands for a CPU."""
    gpu, context = _gpu(max(capability, _HOPPER)), ir.context()
    with _compiling(request.kernel, _gpu(capability) if capability else None):
        options = _options(request, gpu)
        module = _first_ir(request, gpu, options, context)
        module = make_backend(gpu).make_ttir(module, {}, options, _WITHOUT_TMA)
    yield module


class _Driver:
    """Answers a kernel's questions about its target, which Triton would put to the local GPU."""

    def __init__(self, target: GPUTarget | None, real: object) -> None:
        self._target, self._real, self._thread = target, real, threading.get_ident()

    def get_current_target(self) -> GPUTarget | None:
        if threading.get_ident() == self._thread:
            return self._target
        return (self._real or driver.default).get_current_target()  # type: ignore[union-attr]

    def __getattr__(self, name: str) -> object:
        return getattr(self._real or driver.default, name)


@contextmanager
def _compiling(kernel: JITFunction, target: GPUTarget | None) -> Iterator[None]:
    with _lock:
        real = driver._active
        driver.set_active(_Driver(target, real))
        try:
            yield
        except CompilationError as failure:
            raise _located(failure, kernel) from None
        except PTXASError as failure:
            raise Unfit(
                current().span, f"`{kernel.__name__}` does not assemble: {failure}"
            ) from None
        finally:
            driver.set_active(real)


def _located(failure: CompilationError, kernel: JITFunction) -> KernelError:
    """Triton's error, at the innermost line of the user's that it names."""
    functions = _reachable(kernel)
    spans, problem, is_assertion = [current().span], "", False
    cause: BaseException | None = failure
    while isinstance(cause, CompilationError):
        problem = cause.error_message or problem
        is_assertion |= isinstance(cause, CompileTimeAssertionFailure)
        if (function := functions.get(cause.src)) and hasattr(cause.node, "lineno"):
            spans.append(_span(function, cause.node))
        cause = cause.__cause__
    problem = str(cause or problem or ("a static_assert fails" if is_assertion else "an error"))
    kind = Unfit if is_assertion else KernelError
    located = kind(spans.pop(), f"Triton cannot compile `{kernel.__name__}`: {problem}")
    located.callers += reversed(spans)
    return located


def _reachable(kernel: JITFunction) -> dict[str, JITFunction]:
    """A kernel and the user's helpers that it can name, by their source text."""
    found, pending = {}, [kernel]
    while pending:
        function = pending.pop()
        if function.src not in found and not function.__module__.startswith("triton."):
            found[function.src] = function
            scope = function.get_capture_scope().values()
            pending += (value for value in scope if isinstance(value, JITFunction))
    return found


def _span(function: JITFunction, node: ast.expr) -> Span:
    """Triton parses a function without its indentation and decorators."""
    skipped, line = next(
        (i, line) for i, line in enumerate(function.raw_src) if line.lstrip().startswith("def ")
    )
    indent = len(line) - len(line.lstrip())
    end = indent + (node.end_col_offset or 0) if node.end_lineno == node.lineno else 0
    number = function.starting_line_number + skipped + node.lineno - 1
    return Span(function.fn.__code__.co_filename, number, indent + node.col_offset, end)


def as_binary(compiled: CompiledKernel, capability: int) -> Binary:
    cubin, found = compiled.asm["cubin"], compiled.metadata
    backend, plain = make_backend(_gpu(capability)), _without_lines(compiled.asm["ptx"])
    digest = cache.digest((plain, backend.hash(), f"{found.enable_fp_fusion} {found.ptx_options}"))

    def assemble(path: pathlib.Path) -> None:
        path.write_bytes(backend.make_cubin(plain, {}, found, capability))

    def without_lines() -> Binary:
        assembled = cache.contents(cache.fetch(f"{digest}.cubin", assemble))
        return dataclasses.replace(binary, cubin=assembled, ptx=plain.encode())

    binary = Binary(
        found.name,
        digest,
        cubin,
        compiled.asm["ptx"].encode(),
        functools.partial(_usage, cubin),
        without_lines,
        is_arch_specific=capability >= _HOPPER,
        starts_early=found.launch_pdl and capability >= _HOPPER,
        is_cooperative=found.launch_cooperative_grid,
    )
    return binary


def _without_lines(ptx: str) -> str:
    def base_name(match: re.Match[str]) -> str:
        name = bytes(map(int, match[2].split(","))).rpartition(b"/")[2]
        return f"{match[1]}[{len(name) + 1}] = {{{', '.join(map(str, name))}}}"

    return _ASSERTED_FILE.sub(base_name, _LINE_TABLES.sub("", ptx))


def _usage(cubin: bytes) -> tuple[int, int]:
    with cache.scratch_folder("ferrule-") as folder:
        (folder / "kernel.cubin").write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
    return int(registers), int(stack)
