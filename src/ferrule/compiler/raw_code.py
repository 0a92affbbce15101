"""Users' own CUDA C++: where it goes in generated code, and how its errors are reported."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ferrule.errors import KernelError, ToolchainError
from ferrule.ir import visit
from ferrule.ir.nodes import Effect, Function

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<[^>\n]*>", re.M)
_CPU_PRELUDE = """\
#include <math.h>
#include <string.h>
#define __device__
#define __host__
#define __forceinline__ inline
"""


class GpuOnlyError(KernelError):
    """Raw CUDA that the CPU or the checker cannot run."""


def raw_calls(function: Function) -> tuple[Effect, ...]:
    statements = visit.statements(function.body)
    return tuple(stmt for stmt in statements if isinstance(stmt, Effect) and stmt.op.user_source)


def definitions(calls: Sequence[Effect]) -> str:
    return "".join(f"{text}\n" for text in dict.fromkeys(call.op.user_source for call in calls))


def cpu_prelude(calls: Sequence[Effect]) -> str:
    """What precedes the program's namespace, so that the code's own includes do nothing in it."""
    for call in calls:
        if not call.op.cpu:
            hint = "compile for 'cuda', or write the kernel in the language"
            raise GpuOnlyError(call.span, f"`{call.op.name}` only runs on a GPU", hint)
    includes = "".join(f"{line}\n" for line in _INCLUDE.findall(definitions(calls)))
    return f"{includes}{_CPU_PRELUDE}" if calls else ""


def cuda_options(calls: Sequence[Effect]) -> tuple[str, ...]:
    """Lets the code include the toolkit's headers, such as cuda_fp16.h, if they are there."""
    if not _INCLUDE.search(definitions(calls)):
        return ()
    from cuda import pathfinder

    folders = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc"))
    return tuple(f"--include-path={folder}" for folder in dict.fromkeys(folders) if folder)


@contextmanager
def blamed_for_errors(calls: Sequence[Effect], *, on_cpu: bool) -> Iterator[None]:
    """Generated code compiles, so a compiler's error is about the user's part."""
    try:
        yield
    except ToolchainError as failure:
        _, _, log = str(failure).partition("\n")
        if not calls or not log:
            raise
        call = next((call for call in calls if call.op.name in log), calls[0])
        what = "cannot run on the CPU" if on_cpu else "does not compile"
        hint = "only plain C++ can; compile for 'cuda', or write it in the language" * on_cpu
        problem = f"the raw CUDA for `{call.op.name}` {what}:\n{log.strip()}"
        raise (GpuOnlyError if on_cpu else KernelError)(call.span, problem, hint) from None
