"""Launches Triton's own cubins, with the parameters that its own launcher would pass."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

import triton
from triton.compiler import CompiledKernel

from ferrule.foreign.choices import branch
from ferrule.foreign.triton import alignment
from ferrule.foreign.triton.arguments import Argument
from ferrule.foreign.triton.compiling import Request, as_binary, compile_for_gpu, fingerprint_of
from ferrule.foreign.triton.descriptors import TensorDescriptor
from ferrule.ir import build
from ferrule.ir.intrinsic import Access, Intrinsic
from ferrule.ir.nodes import Effect, Expr, Launch, LaunchOptions
from ferrule.ir.types import UINT64, DType, Pointer, TensorMapType
from ferrule.lang.builtins.allocation import workspace
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value

_NULL = build.const(0, UINT64)
_WORKSPACE_ALIGNMENT = 256
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?")
_DERIVES_POINTER = re.compile(
    r"tt\.(addptr|splat|broadcast|expand_dims|bitcast|reshape|make_tensor_descriptor)"
)
_WRITES = re.compile(r"tt\.(store|atomic_rmw|atomic_cas|descriptor_(store|reduce|scatter))")


def launch_on_gpu(
    request: Request, capability: int, grid: Sequence[Expr], arguments: Sequence[Argument]
) -> None:
    """If the kernel is `Unfit`, this emits nothing."""
    fingerprint = fingerprint_of(request, capability)
    variants = [
        (variant.condition, compile_for_gpu(request, capability, variant.aligned, fingerprint))
        for variant in alignment.variants(arguments)
    ]
    # Where a hint changes nothing, the variant with fewer conditions serves for both.
    later = [compiled.asm["cubin"] for _, compiled in variants[1:]]
    branch(
        [
            (condition, functools.partial(_launch, compiled, capability, grid, arguments))
            for position, (condition, compiled) in enumerate(variants)
            if compiled.asm["cubin"] not in later[position : position + 1]
        ]
    )


def _launch(
    compiled: CompiledKernel, capability: int, grid: Sequence[Expr], arguments: Sequence[Argument]
) -> None:
    builder, found, one = current(), compiled.metadata, build.integer(1)
    grid = (build.product((grid[0], build.integer(found.num_ctas))), *grid[1:])
    if found.profile_scratch_size or (found.global_scratch_align or 1) > _WORKSPACE_ALIGNMENT:
        raise error(f"`{found.name}` is instrumented for a profiler or a sanitizer")
    scratch: Expr = _NULL
    if found.global_scratch_size:
        size = build.product((*grid, build.integer(found.global_scratch_size)))
        scratch = workspace((Value(size),), "uint8").ir.data
    visible = [builder.share(x, "argument") for x in _parameters(compiled, arguments)]
    parameters = (*visible, scratch, _NULL)  # The last is for a profiler.
    _require_agreement(compiled, parameters)
    written = _written_parameters(compiled.asm["ttir"])
    accesses = tuple(
        Access(position, "write" if position in written else "read")
        for position, parameter in enumerate(parameters)
        if isinstance(parameter.type, Pointer)
    )
    op = Intrinsic(
        found.name,
        "",
        "",
        accesses=accesses,
        where="device",
        binary=as_binary(compiled, capability),
    )
    builder.emit(
        Launch(
            found.name,
            tuple(grid),
            (build.integer(32 * found.num_warps), one, one),
            build.integer(found.shared),
            LaunchOptions(),
            (Effect(op, (), parameters, builder.span),),
            builder.span,
            build.integer(found.num_ctas),
        )
    )


def _parameters(compiled: CompiledKernel, arguments: Sequence[Argument]) -> Iterator[Expr]:
    layouts = iter(compiled.metadata.tensordesc_meta or ())
    for value in (argument.value for argument in arguments):
        if isinstance(value, TensorDescriptor):
            yield from value.parameters(next(layouts, None))
        else:
            yield value.ir.data if isinstance(value, BufferView) else value.expr


def _require_agreement(compiled: CompiledKernel, parameters: Sequence[Expr]) -> None:
    """The driver takes a kernel's parameters on trust, so they are compared with its PTX."""
    found, ptx = compiled.metadata, compiled.asm["ptx"]
    heading = ptx.partition(f".entry {found.name}(")[2].partition("{")[0]
    wanted = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(heading)]
    given = [
        x.type.bytes if isinstance(x.type, DType) else 128 if type(x.type) is TensorMapType else 8
        for x in parameters
    ]
    threads = [int(count) for count in re.findall(r"\.reqntid (\d+)", heading)]
    if wanted != given or threads != [32 * found.num_warps]:
        raise error(
            f"Triton {triton.__version__} compiled `{found.name}` for {threads} threads and "
            f"parameters of {wanted} bytes, but Ferrule would launch {32 * found.num_warps} "
            f"with {given}",
            "build with an unmodified release of Triton",
        )


def _written_parameters(ttir: str) -> set[int]:
    """The positions of the parameters that a store plainly goes through. There may be others."""
    lines = iter(ttir.partition("tt.func public")[2].partition("tt.func")[0].splitlines())
    names = re.findall(r"(%[\w$.-]+): ", next(lines))
    origins: dict[str, int | None] = {name: position for position, name in enumerate(names)}
    written = set()
    for line in lines:
        match = re.match(r'\s*(?:(%[\w$.-]+)\S* = )?"?([\w.]+)[^%]*(%[\w$.#-]+)?', line)
        if match is None:
            continue
        result, op, first = match.groups()
        if _WRITES.fullmatch(op):
            written.add(origins.get(first))
        if op in ("scf.for", "scf.while"):
            for carried, start in re.findall(r"(%[\w$.-]+) = (%[\w$.#-]+)", line):
                origins[carried] = origins.get(start)
        if result:
            origins[result] = origins.get(first) if _DERIVES_POINTER.fullmatch(op) else None
    return {position for position in written if position is not None}
