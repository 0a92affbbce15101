"""Binds a kernel's arguments, and emits its launch."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from triton._C.libtriton import ir

from ferrule.foreign.triton.cpu.arrays import share_arrays
from ferrule.foreign.triton.cpu.pointers import Pointers
from ferrule.foreign.triton.cpu.tensors import uniform
from ferrule.foreign.triton.cpu.translation import Translation
from ferrule.foreign.triton.cpu.ttir import Ssa, read_kernel
from ferrule.ir import build, visit
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import Allocate, Body, Buffer, Effect, Expr, Launch, LaunchOptions
from ferrule.ir.types import BOOL, INT32, INT64, MAX_ELEMENTS
from ferrule.lang.core import promotion, values
from ferrule.lang.core.buffers import BufferView, make_view
from ferrule.lang.core.context import Frame, current, require_host
from ferrule.lang.core.values import Index, Value

# What any thread's own stack is trusted to hold. A fiber's is as large as its kernel needs.
_STACK_BYTES = 512 * 1024


@runtime_checkable
class Descriptor(Protocol):
    base: BufferView
    shape: Sequence[Index]
    strides: Sequence[Index]


def launch_on_cpu(
    module: ir.module, name: str, grid: Sequence[Index], arguments: Sequence[object]
) -> None:
    """Launch the kernel `name` of a module of TTIR, given the arguments that are not constants."""
    builder = require_host("launching a Triton kernel")
    host, span = builder.frame, builder.span
    kernel = read_kernel(module, name, span)
    parameters = kernel[0].arguments
    buffers: dict[Ssa, Buffer] = {}
    scalars: dict[Ssa, Expr] = {}
    for parameter, argument in _paired(deque(parameters), arguments):
        if parameter.type.pointee:
            buffers[parameter] = _reach(parameter.name, argument)
        else:
            scalar = promotion.to_type(values.operand(argument), parameter.type.dtype)
            scalars[parameter] = builder.share(values.typed(scalar), parameter.name)
    counts = tuple(builder.share(values.as_integer(x, "a grid"), "programs") for x in grid)

    def finish(body: Body) -> None:
        one, shared_bytes = (build.integer(1),) * 3, build.integer(0)
        builder.emit(Launch(name, counts, one, shared_bytes, LaunchOptions(), _placed(body), span))

    builder.frames.append(Frame("kernel", finish=finish))
    pointers = Pointers(kernel, buffers)
    given = [uniform((), pointers.argument(x) if x in buffers else scalars[x]) for x in parameters]
    Translation(pointers, [build.cast(count, INT32) for count in counts]).region(kernel, given)
    builder.span = span
    builder.end_kernel_above(host)


def _paired(parameters: deque[Ssa], arguments: Sequence[object]) -> Iterator[tuple[Ssa, object]]:
    for argument in arguments:
        if isinstance(argument, tuple | list):
            yield from _paired(parameters, argument)
        elif not isinstance(argument, BufferView | Value) and isinstance(argument, Descriptor):
            layout = (*argument.shape, *argument.strides)
            yield from _paired(parameters, (argument.base, *layout))
            yield parameters.popleft(), getattr(argument, "padding", "zero") == "nan"
            if parameters[0].type.dtype == BOOL:  # Newer releases have a second flag.
                yield parameters.popleft(), getattr(argument, "round_f32_to_tf32", False)
            yield from _paired(parameters, layout)
        else:
            yield parameters.popleft(), argument


def _reach(name: str, argument: object) -> Buffer:
    """The memory from an argument's first element to its last, as one axis."""
    if not isinstance(argument, BufferView):
        pointer = values.as_pointer(argument, f"`{name}`")
        pointee = build.pointer_of(pointer).pointee
        return make_view(name, pointer, pointee, [build.const(MAX_ELEMENTS, INT64)]).ir
    count = Value(build.cast(build.product(argument.ir.shape), INT64))
    if not argument.is_dense:
        last = Value(build.const(0, INT64))
        for extent, stride in zip(argument.shape, argument.strides, strict=True):
            last += (values.cast(extent, "int64") - 1) * stride
        count = values.choose(count == 0, count, values.apply(ops.MAXIMUM, last, 0) + 1)
    return make_view(name, argument.ir.data, argument.ir.dtype, [count.expr]).ir


def _placed(body: Body) -> Body:
    body = share_arrays(body)
    needed = sum(
        build.pointer_of(stmt.var).pointee.bytes * (build.known_int(stmt.count) or 0)
        for stmt in visit.statements(body)
        if isinstance(stmt, Allocate)
    )
    # A kernel that waits runs on a fiber.
    return (Effect(threads.YIELD, (), (), current().span), *body) if needed > _STACK_BYTES else body
