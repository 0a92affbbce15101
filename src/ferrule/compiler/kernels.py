"""Prints one kernel as a C++ function."""

from __future__ import annotations

from collections import Counter, defaultdict

from ferrule.compiler.expressions import ExpressionPrinter
from ferrule.compiler.names import string_literal
from ferrule.compiler.statements import STATUS_NAMES, StatementPrinter
from ferrule.errors import KernelError
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import threads
from ferrule.ir.intrinsics.ptx.dependent_launch import GRID_WAIT
from ferrule.ir.nodes import (
    Allocate,
    Body,
    Const,
    Effect,
    Fail,
    For,
    Launch,
    Load,
    Stmt,
    Text,
    Var,
    While,
)
from ferrule.ir.target import Target
from ferrule.ir.types import PartTableType, Pointer, TensorMapType

_DYNAMIC_SHARED_ALIGNMENT = 1024
_UNKNOWN_TURNS = 1 << 12
_MANY_MENTIONS = 512


class KernelPrinter(StatementPrinter):
    def __init__(
        self, launch: Launch, target: Target, expression: ExpressionPrinter, faults: list[str]
    ) -> None:
        super().__init__(expression)
        self._launch = launch
        self._target = target
        self._faults = faults
        inner = list(visit.statements(launch.body))
        self._effects = {stmt.op for stmt in inner if isinstance(stmt, Effect)}
        self._operand_indices = _operand_indices(inner) if expression.for_cuda else {}
        self._shared_offsets: dict[Var, int] = {}
        self.waits = any(op.waits for op in self._effects)
        self.starts_early = GRID_WAIT in self._effects and target.compute_capability >= 90
        self.can_fail = any(isinstance(stmt, Fail) for stmt in inner)
        self.local_bytes = self.static_shared_bytes = 0
        self._lay_out([stmt for stmt in inner if isinstance(stmt, Allocate)])

    def _lay_out(self, allocations: list[Allocate]) -> None:
        for stmt in allocations:
            pointer = build.pointer_of(stmt.var)
            size = (build.known_int(stmt.count) or 0) * pointer.pointee.bytes
            if pointer.scope == "local":
                self.local_bytes += size + stmt.align
            elif pointer.scope == "shared":
                start = self._shared_offsets[stmt.var] = _round_up(
                    self.static_shared_bytes, stmt.align
                )
                self.static_shared_bytes = start + size

    def define(self, name: str, variables: list[Var], origins: analysis.Origins | None) -> None:
        """Print the function. Without `origins`, any two pointers may overlap."""
        unaliased = self._unaliased(variables, origins) if origins else set()
        expression = self.expression
        parameters = [self._parameter(var, is_unaliased=var in unaliased) for var in variables]
        if self.can_fail:
            parameters.append("fr::Faults faults")
        if expression.for_cuda:
            qualifiers = f'extern "C" __global__ void{self._launch_bounds()}'
        else:
            qualifiers = "static void" if self.waits else "static FR_INLINE void"
            if any(op.only_arch for op in self._effects):
                # Its time goes to the emulation of wgmma, and optimising the rest is slow.
                qualifiers = f'__attribute__((optimize("Og"))) {qualifiers}'
            parameters.insert(0, "fr::Thread& thread")
        self.out.span = self._launch.span
        with self.out.braces(f"{qualifiers} {name}({', '.join(parameters)})"):
            self.body(self._launch.body)

    def _parameter(self, var: Var, *, is_unaliased: bool) -> str:
        kind, name = self.expression.type(var.type), self.expression.declare(var)
        if not isinstance(var.type, TensorMapType | PartTableType):
            return f"{kind}{' __restrict__' * is_unaliased} {name}"
        # TMA reads a map where the launch has put it, and indexing a table then copies nothing.
        for_cuda = self.expression.for_cuda
        return f"const __grid_constant__ {kind} {name}" if for_cuda else f"const {kind}& {name}"

    def _unaliased(self, variables: list[Var], origins: analysis.Origins) -> set[Var]:
        """The pointers through which nothing is read that another pointer or thread changes."""
        pointers = {v: origins.of(v) for v in variables if isinstance(v.type, Pointer)}
        uses = list(origins.uses(self._launch.body))
        written = {origin for origin, use in uses if use.writes}
        counts = Counter(origin for reached in pointers.values() for origin in reached)
        shared = {origin for origin, count in counts.items() if count > 1}
        if self.starts_early:
            # A load through a read-only pointer may be moved up, to before the wait.
            return set()
        if self.waits or threads.FENCE in self._effects or any(op.accesses for op in self._effects):
            shared.update(origin for origin, use in uses if not use.writes)
        return {var for var, reached in pointers.items() if not reached & shared & written}

    def _launch_bounds(self) -> str:
        options = self._launch.options
        if options.max_registers:
            return f" __maxnreg__({options.max_registers})"
        size = build.known_int(build.product(self._launch.block))
        if not size:
            return ""
        blocks = options.min_blocks_per_multiprocessor
        return f" __launch_bounds__({size}{f', {blocks}' if blocks else ''})"

    def unroll_pragma(self, loop: For, step: int) -> str:
        # Emulated threads spend their time in switching, and unrolling only slows the compiler.
        is_emulated = self.waits and not self.expression.for_cuda
        return "" if is_emulated else super().unroll_pragma(loop, step)

    def allocate(self, stmt: Allocate) -> None:
        pointer = build.pointer_of(stmt.var)
        element, name = self.expression.type(pointer.pointee), self.expression.declare(stmt.var)
        array = f"{element} {name}[{build.known_int(stmt.count) or 1}]"
        if pointer.scope == "local":
            self.out.add(f"alignas({min(stmt.align, self._target.vector_bytes)}) {array};")
            # NVRTC's time grows with the square of how often an array is named, and each wgmma
            # names all its sums. Through references it makes the same code, in half the time.
            indices = self._operand_indices.get(stmt.var, ())
            for index in dict.fromkeys(indices) if len(indices) >= _MANY_MENTIONS else ():
                reference = self.expression.declare_reference(stmt.var, index)
                self.out.add(f"{element}& {reference} = {name}[{self.expression(index)}];")
        elif not self.expression.for_cuda:
            after_static = _round_up(self.static_shared_bytes, _DYNAMIC_SHARED_ALIGNMENT)
            start = self._shared_offsets.get(stmt.var, after_static)
            self.out.add(f"{element}* {name} = ({element}*)(thread.shared + {start});")
        elif pointer.scope == "shared":
            self.out.add(f"__shared__ __align__({stmt.align}) {array};")
        else:
            # Named for its alignment, since all declarations of one name must agree.
            memory = f"__dynamic_shared_{stmt.align}"
            self.out.add(f"extern __shared__ __align__({stmt.align}) char {memory}[];")
            self.out.add(f"{element}* {name} = ({element}*){memory};")

    def fail(self, stmt: Fail) -> None:
        text = "".join(part.value for part in stmt.message if isinstance(part, Text))
        entry = f"{{{STATUS_NAMES[stmt.status]}, {string_literal(located(text, stmt))}}}"
        if entry not in self._faults:
            self._faults.append(entry)
        self.out.add(f"faults.report({self._faults.index(entry)});")

    def effect(self, stmt: Effect) -> None:
        if self.expression.for_cuda and stmt.op.min_arch > self._target.compute_capability:
            raise KernelError(
                stmt.span,
                f"{stmt.op.name} needs sm_{stmt.op.min_arch} or later, but the target is "
                f"{self._target.arch}",
                "compile for a later arch, or branch on ferrule.target().compute_capability",
            )
        if self.expression.for_cuda and stmt.op.only_arch not in ("", self._target.arch):
            raise KernelError(
                stmt.span,
                f"{stmt.op.name} needs {stmt.op.only_arch}, but the target is {self._target.arch}",
                "compile for that arch, or branch on ferrule.target().arch",
            )
        super().effect(stmt)


def _operand_indices(statements: list[Stmt]) -> dict[Var, list[Const]]:
    """For each array, the constant index of every element that an effect takes."""
    found: defaultdict[Var, list[Const]] = defaultdict(list)
    for stmt in statements:
        for operand in stmt.outputs + stmt.args if isinstance(stmt, Effect) else ():
            if (
                isinstance(operand, Load)
                and isinstance(index := operand.indices[0], Const)
                and operand.type is operand.buffer.dtype
                and operand.type is build.pointer_of(operand.buffer.data).pointee
            ):
                found[operand.buffer.data].append(index)
    return found


def located(text: str, stmt: Fail) -> str:
    """A failure's text, which starts with its Python line unless it is about an argument."""
    is_located = stmt.status == "argument" or str(stmt.span) in text
    return text if is_located else f"{stmt.span}: {text}"


def estimated_cost(body: Body) -> int:
    """A guess at the operations that one thread does, to tell whether more cores would pay."""
    total = 0
    for stmt in body:
        turns: int | None = 1
        if isinstance(stmt, For | While):
            turns = build.known_int(stmt.stop) if isinstance(stmt, For) else None
        inner = sum(map(estimated_cost, visit.bodies(stmt)))
        total += 1 + inner * (_UNKNOWN_TURNS if turns is None else abs(turns))
    return min(total, 1 << 30)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
