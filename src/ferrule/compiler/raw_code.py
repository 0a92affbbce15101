"""Users' own CUDA C++: where it goes in generated code, and how its errors are reported."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ferrule.compiler.includes import UserHeaders
from ferrule.compiler.names import line_directive
from ferrule.errors import KernelError, ToolchainError
from ferrule.ir import visit
from ferrule.ir.nodes import Effect, Function

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*(<[^>\n]*>)?", re.M)
# The user's kernel becomes a device function, which a kernel of ours calls and nothing else.
# The macros are written out again afterwards, because NVRTC ignores `push_macro`.
_AS_DEVICE_FUNCTIONS = """\
#undef __global__
#undef __launch_bounds__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
{line}
{source}
#undef __global__
#undef __launch_bounds__
#define __global__ __attribute__((global))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
"""
# Under NVRTC, libcu++ declares int64_t as `long long`, where ours is `long`.
_USES_LIBCUDACXX = re.compile(r'#\s*include\s*[<"](cuda/|cub/|thrust/|cooperative_groups)')
_WITH_OWN_INT64 = """\
#define int64_t libcudacxx_int64_t
#define uint64_t libcudacxx_uint64_t
typedef long long int64_t;
typedef unsigned long long uint64_t;
{source}#undef int64_t
#undef uint64_t
"""
_CPU_PRELUDE = """\
#include <math.h>
#include <stdio.h>
#include <string.h>
namespace {
// CUDA needs no header for it. Ours also flushes, so that Python's output stays in order.
template <class... Arguments> int printf(const char* format, Arguments... arguments) {
  fr::print(format, arguments...);
  return sizeof...(arguments);
}
}
#define __device__
#define __host__
#define __forceinline__ inline
"""


class GpuOnlyError(KernelError):
    """Raw CUDA that the CPU or the checker cannot run."""


@dataclass(frozen=True, slots=True)
class RawCode:
    """All the users' code in one program."""

    calls: tuple[Effect, ...] = ()
    definitions: str = ""  # It goes before the kernels, and changes when a header does.
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def texts(self) -> tuple[str, ...]:
        return self.definitions, *self.headers.values()

    @property
    def has_includes(self) -> bool:
        return bool(_INCLUDE.search(self.definitions))

    def cpu_prelude(self) -> str:
        """What precedes the program's namespace, so that system headers do nothing in it."""
        for call in self.calls:
            if not call.op.cpu:
                hint = "compile for 'cuda', or write the kernel in the language"
                raise GpuOnlyError(call.span, f"`{call.op.name}` only runs on a GPU", hint)
        names = filter(None, _INCLUDE.findall("\n".join(self.texts)))
        includes = "".join(f"#if __has_include({n})\n#include {n}\n#endif\n" for n in names)
        return f"{includes}{_CPU_PRELUDE}" if self.calls else ""


def gather(function: Function) -> RawCode:
    statements = visit.statements(function.body)
    calls = tuple(stmt for stmt in statements if isinstance(stmt, Effect) and stmt.op.user_source)
    headers, texts = UserHeaders(), []
    for call in calls:
        file, folder = call.op.user_file, Path(call.span.file).absolute().parent
        text = headers.adopt(call.op.user_source, Path(file).parent if file else folder, folder)
        if file:
            text = _AS_DEVICE_FUNCTIONS.format(line=line_directive(1, file), source=text)
        texts.append(text)
    if headers.texts:
        texts.append(f"// Its headers have the hash {headers.digest()}.")
    definitions = "".join(f"{text}\n" for text in dict.fromkeys(texts))
    if any(map(_USES_LIBCUDACXX.search, (definitions, *headers.texts.values()))):
        definitions = _WITH_OWN_INT64.format(source=definitions)
    return RawCode(calls, definitions, headers.texts)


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
        if not on_cpu and call.op.user_file:
            hint = "if this is host code, put it between `#ifndef __CUDACC_RTC__` and `#endif`"
        if not on_cpu and re.search(r'open source file "(cuda|nv/|crt/)', log):
            hint = "the toolkit's headers come with `pip install 'ferrule[cuda13]'`, or [cuda12]"
        problem = f"the raw CUDA for `{call.op.name}` {what}:\n{log.strip()}"
        raise (GpuOnlyError if on_cpu else KernelError)(call.span, problem, hint) from None
