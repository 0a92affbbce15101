"""Prints a whole function: its host code, and each kernel that it launches."""

from __future__ import annotations

from dataclasses import dataclass, field

from ferrule.compiler import raw_code
from ferrule.compiler.expressions import ExpressionPrinter
from ferrule.compiler.kernels import KernelPrinter, estimated_cost, located
from ferrule.compiler.names import Names, string_literal
from ferrule.compiler.statements import STATUS_NAMES, Listing, StatementPrinter
from ferrule.ir import analysis, build, visit
from ferrule.ir.binaries import Binary
from ferrule.ir.nodes import Allocate, Body, Effect, Fail, Function, Launch, Text
from ferrule.ir.target import Target
from ferrule.ir.types import DType


@dataclass(frozen=True, slots=True)
class Source:
    """Generated code. On the CPU the kernels are a part of the host's translation unit."""

    target: Target
    # C++ that defines `run`, to be put in a namespace.
    host: str
    kernel_count: int
    cuda: str
    cuda_with_python_lines: str
    raw: raw_code.RawCode = field(default_factory=raw_code.RawCode)
    # What the host's translation unit needs before that namespace, besides the header.
    prelude: str = ""
    is_checked: bool = False  # Whether it calls the checker's library.
    is_mostly_checks: bool = False  # Whether it does so for every access to an array.
    # Each kernel in `cuda`, with the bytes that its launch asks for, or None if it computes them.
    dynamic_shared_bytes: tuple[tuple[str, int | None], ...] = ()
    # The kernels that another compiler built, likewise. They are numbered after those.
    binaries: tuple[tuple[Binary, int | None], ...] = ()
    files: tuple[str, ...] = ()  # The Python files whose lines its messages may name.

    @property
    def needs_nvrtc(self) -> bool:
        return self.kernel_count > len(self.binaries)

    @property
    def header(self) -> str:
        return "ferrule/cpu.h" if self.target.device == "cpu" else "ferrule/frame.h"

    @property
    def readable(self) -> str:
        if self.target.device == "cuda":
            return self.cuda
        return f'#include "{self.header}"\n{self.prelude}\n{self.host}'


def print_function(function: Function, target: Target, *, may_alias: bool = False) -> Source:
    """Print a lowered function. With `may_alias`, its slots are allowed to overlap."""
    return _HostPrinter(function, target, may_alias).source()


class _HostPrinter(StatementPrinter):
    def __init__(self, function: Function, target: Target, may_alias: bool) -> None:
        self._globals = Names()
        launches = [stmt for stmt in visit.statements(function.body) if isinstance(stmt, Launch)]
        self._kernel_names = [self._globals.fresh(launch.name) for launch in launches]
        self._dynamic_shared_bytes: list[tuple[str, int | None]] = []
        self._binaries: list[tuple[Binary, int | None]] = []
        self._vector_types: dict[str, str] = {}
        super().__init__(self._expression_printer(for_cuda=False))
        self._function = function
        self._target = target
        self._origins = None if may_alias else analysis.Origins(function.body)
        self._kernels = Listing()
        self._kernel_count = 0
        self._own_kernels = sum(not analysis.binary_of(launch) for launch in launches)
        self._faults: list[str] = []

    def _expression_printer(self, *, for_cuda: bool) -> ExpressionPrinter:
        names = Names(self._globals)
        return ExpressionPrinter(for_cuda=for_cuda, names=names, vector_types=self._vector_types)

    def source(self) -> Source:
        raw = raw_code.gather(self._function)
        prelude = raw.cpu_prelude() if self._target.device == "cpu" else ""
        with self.out.braces("static void run(fr::Frame& frame)"):
            self.body(self._function.body)
        types = "".join(f"using {name} = {full};\n" for name, full in self._vector_types.items())
        host = types
        if self._faults:
            entries = "".join(f"  {entry},\n" for entry in self._faults)
            host += f"static const FerruleFault fault_table[] = {{\n{entries}}};\n"
        if self._target.device == "cpu":
            host += f"{raw.definitions}{self._kernels.text()}\n{self.out.text()}"
            return Source(self._target, host, 0, "", "", raw, prelude)
        host += self.out.text()
        opening = f'#include "ferrule/cuda.h"\n{types}{raw.definitions}'
        plain, with_lines = (self._kernels.text(line_directives=flag) for flag in (False, True))
        return Source(
            self._target,
            host,
            self._kernel_count,
            opening + plain,
            opening + with_lines,
            raw,
            dynamic_shared_bytes=tuple(self._dynamic_shared_bytes),
            binaries=tuple(self._binaries),
        )

    def allocate(self, stmt: Allocate) -> None:
        element = self.expression.type(build.pointer_of(stmt.var).pointee)
        count, name = self.expression(stmt.count), self.expression.declare(stmt.var)
        if build.pointer_of(stmt.var).scope == "local":
            self.out.add(f"alignas({stmt.align}) {element} {name}[{count}];")
            return
        self.out.add(f"{element}* {name} = frame.allocate<{element}>({count});")
        self.out.add("if (frame.status) return;")

    def loop_body(self, body: Body) -> None:
        statements = visit.statements(body)
        if any(
            isinstance(s, Allocate) and build.pointer_of(s.var).scope == "global"
            for s in statements
        ):
            self.out.add("fr::WorkspaceScope workspace_scope{frame};")
        self.body(body)

    def fail(self, stmt: Fail) -> None:
        first, *rest = stmt.message
        parts = (
            (build.text(located(first.value, stmt)), *rest)
            if isinstance(first, Text)
            else stmt.message
        )
        self.out.add(
            f"frame.fail({STATUS_NAMES[stmt.status]}, {', '.join(map(self.expression, parts))});"
        )

    def launch(self, stmt: Launch) -> None:
        for_cuda = self._target.device == "cuda"
        name = self._kernel_names[self._kernel_count]
        self._kernel_count += 1
        if binary := analysis.binary_of(stmt):
            return self._launch_binary(stmt, binary)
        printer = self._expression_printer(for_cuda=for_cuda)
        kernel = KernelPrinter(stmt, self._target, printer, self._faults)
        variables = self.expression.in_declaration_order(analysis.free_variables(stmt.body))
        kernel.define(name, variables, self._origins)
        self._kernels.add()
        self._kernels.extend(kernel.out)

        arguments = [self.expression(var) for var in variables]
        shape = self._shape(stmt, kernel.static_shared_bytes, kernel.starts_early)
        if for_cuda:
            index = len(self._dynamic_shared_bytes)
            self._dynamic_shared_bytes.append((name, build.known_int(stmt.dynamic_shared_bytes)))
            arguments += ["frame.faults(fault_table)"] * kernel.can_fail
            self.out.add(
                f"if (!frame.launch({', '.join([shape, str(index), *arguments])})) return;"
            )
            return
        block = ", ".join(str(build.known_int(extent) or 0) for extent in stmt.block)
        launcher = "fr::launch_fibers" if kernel.waits else f"fr::launch_loops<{block}>"
        needs = f"{{{kernel.local_bytes}, {estimated_cost(stmt.body)}}}"
        captures = "=, faults = frame.faults(fault_table)" if kernel.can_fail else "="
        call = f"{name}({', '.join(['thread', *arguments, *['faults'] * kernel.can_fail])});"
        closure = f"[{captures}](fr::Thread& thread) __attribute__((always_inline)) {{ {call} }}"
        self.out.add(f"if (!{launcher}(frame, {shape}, {needs},")
        self.out.add(f"    {closure})) return;")

    def _launch_binary(self, stmt: Launch, binary: Binary) -> None:
        (call,) = stmt.body
        assert isinstance(call, Effect)
        index = self._own_kernels + len(self._binaries)
        self._binaries.append((binary, build.known_int(stmt.dynamic_shared_bytes)))
        # A program is known by its text, which must therefore change when this kernel does.
        self.out.add(f"// The kernel has the hash {binary.digest}.")
        # The driver copies as many bytes as each parameter has, whatever type C++ gives a literal.
        arguments = (
            f"{self.expression.type(arg.type)}({self.expression(arg)})"
            if isinstance(arg.type, DType)
            else self.expression(arg)
            for arg in call.args
        )
        shape = self._shape(stmt, 0, binary.starts_early, binary.is_cooperative)
        self.out.add(f"if (!frame.launch({', '.join([shape, str(index), *arguments])})) return;")

    def _shape(
        self, stmt: Launch, static_shared: int, starts_early: bool, is_cooperative: bool = False
    ) -> str:
        def extents(*values: object) -> str:
            return f"{{{', '.join(map(str, values))}}}"

        grid, block, (dynamic, cluster) = (
            [
                f"int64_t({self.expression(e)})"
                if build.known_int(e) is None
                else build.known_int(e)
                for e in group
            ]
            for group in (stmt.grid, stmt.block, (stmt.dynamic_shared_bytes, stmt.cluster_size))
        )
        name = string_literal(f"{stmt.name} ({stmt.span})")
        rest = (static_shared, dynamic, int(starts_early), cluster, *[1] * is_cooperative)
        return extents(name, extents(*grid), extents(*block), *rest)
