"""The device part of a function: where it starts, and the shape of its launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ferrule.errors import KernelError, Span, did_you_mean
from ferrule.ir import build, visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import threads
from ferrule.ir.nodes import (
    Allocate,
    Body,
    Call,
    Const,
    Expr,
    Launch,
    LaunchOptions,
    Load,
    Stmt,
    Var,
)
from ferrule.ir.types import INT32, Pointer
from ferrule.lang.core.context import Frame, current, declared_variables, error, require_device
from ferrule.lang.core.values import Value, as_constant, as_integer

_MAX_THREADS = 1024
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_MAX_SHARED_BYTES = 227 * 1024
_MAX_LOCAL_BYTES = 512 * 1024
_ONE = build.integer(1)
# This is replaced when the kernel ends, and its shape is known.
CLUSTER_SIZE = Call(Intrinsic("cluster_size", "", "", where="device"), (), INT32)


class Kernel(Frame):
    """The frame of device code, with what its statements have declared about the launch."""

    def __init__(self, *, name: str = "", is_parallel_loop: bool = False) -> None:
        super().__init__("kernel", finish=self._finish)
        self.name = f"{name or current().name}_kernel"
        self.span = current().span
        self.is_parallel_loop = is_parallel_loop
        self.grid: dict[int, Expr] = {}
        self.block: dict[int, Expr] = dict.fromkeys(range(3), _ONE) if is_parallel_loop else {}
        # Thread counts that follow from the warp and warpgroup ids, each with its declaration.
        self.totals: list[tuple[Expr, Span]] = []
        self.least_threads = 0
        self.clusters: Expr | None = None
        self.cluster_size: Expr | None = None
        self.options = LaunchOptions(is_parallel_loop=is_parallel_loop)
        self.dynamic_shared_bytes: Expr | None = None

    def on_host(self, expr: Expr, what: str) -> Expr:
        """An expression from device code, in terms that the host can evaluate."""
        if isinstance(expr, Const):
            return expr
        builder = current()
        frames = builder.frames[builder.frames.index(self) :] if self in builder.frames else []
        inner = declared_variables(self.body).union(
            *(declared_variables(tuple(frame.statements)) for frame in frames)
        )

        def is_known(candidate: Expr) -> bool:
            return not any(
                isinstance(part, Load)
                or (isinstance(part, Var) and part in inner)
                or (isinstance(part, Call) and part.op.where == "device")
                for part in visit.subexpressions(candidate)
            )

        found = builder.expand(expr, is_known)
        if found is None:
            raise error(
                f"{what} must be known before the kernel starts",
                "compute it from shapes and scalar parameters, before T.device_entry()",
            )
        return found if builder.can_change(found) else builder.constant(found) or found

    def declare(self, axes: dict[int, Expr], axis: int, extent: object) -> Expr:
        expr = self.on_host(as_integer(extent, "an extent"), "the extent of a launch")
        is_block = axes is self.block
        what, limits = ("threads", threads.MAX_BLOCK) if is_block else ("blocks", threads.MAX_GRID)
        known, least = build.known_int(expr), int(is_block)
        if known is not None and not least <= known <= limits[axis]:
            raise error(
                f"a launch has {least} to {limits[axis]} {what} along {'xyz'[axis]}, not {known}",
                "spread the work over more blocks, or loop in each thread",
            )
        if axis in axes:
            self._require_equal(axes[axis], expr, f"{what} along {'xyz'[axis]}")
        axes.setdefault(axis, expr)
        if is_block:
            check_thread_count(build.product(tuple(axes.values())))
        return expr

    def _require_equal(self, first: Expr, second: Expr, what: str) -> None:
        known = [build.known_int(first), build.known_int(second)]
        if None not in known and known[0] != known[1]:
            raise error(f"this declares {known[1]} {what}, but another id declares {known[0]}")
        if None in known and first != second:
            builder = current()
            frames, builder.frames = builder.frames, self._host_frames()
            message = (f"the ids disagree on the number of {what}: ", first, " and ", second)
            builder.require(build.binary(ops.EQUAL, first, second), "argument", *message)
            builder.frames = frames

    def _host_frames(self) -> list[Frame]:
        frames = current().frames
        return frames[: frames.index(self)] if self in frames else frames

    def _block_shape(self) -> tuple[Expr, ...]:
        builder = current()
        if not self.block:
            if not self.totals and not self.least_threads:
                raise error(
                    "the kernel does not say how many threads a block has",
                    "add `tx = T.thread_id([256])` after T.device_entry()",
                )
            self.block[0] = self.totals[0][0] if self.totals else build.integer(self.least_threads)
        shape = tuple(self.block.get(axis, _ONE) for axis in range(3))
        count = build.product(tuple(self.block.values()))
        for total, builder.span in self.totals:
            self._require_equal(count, total, "threads")
        builder.span = self.span
        return shape

    def _finish(self, body: Body) -> None:
        builder = current()
        after, builder.span = builder.span, self.span
        block = self._block_shape()
        cluster_size = self.cluster_size or _ONE
        if self.clusters is not None:
            self.declare(self.grid, 0, Value(build.product((self.clusters, cluster_size))))
        elif self.cluster_size:
            blocks = self.grid.setdefault(0, cluster_size)
            rest = build.binary(ops.FLOORMOD, blocks, cluster_size)
            self._require_equal(rest, build.integer(0), "blocks outside whole clusters")
        x, y, z = (Call(op, (), INT32) for op in threads.THREAD_INDEX)
        flat: Expr = build.integer(0)
        for index, extent in zip((z, y, x), reversed(block), strict=True):
            if build.known_int(extent) != 1:
                scaled = build.binary(ops.MUL, flat, build.cast(extent, INT32))
                flat = build.binary(ops.ADD, scaled, index)
        inner = declared_variables(body)
        hoisted: dict[Expr, Var] = {}

        def lower(expr: Expr) -> Expr:
            if not isinstance(expr, Call):
                return expr
            if expr.op is threads.FLAT_THREAD_INDEX:
                return visit.rewrite(flat, lower)
            if expr.op is CLUSTER_SIZE.op:
                return cluster_size
            if expr.op.where != "host":
                return expr
            if expr not in hoisted:
                known = self.on_host(expr, "a position in a field or a shape")
                hoisted[expr] = builder.let(expr.op.name.removeprefix("slot_"), known)
            return hoisted[expr]

        def lower_statement(stmt: Stmt) -> tuple[Stmt]:
            builder.span = stmt.span
            _check_uses_of_host_variables(stmt, inner)
            return (visit.map_expressions(stmt, lambda expr: visit.rewrite(expr, lower)),)

        shared_bytes, body = self._size_shared_memory(body)
        body = visit.rewrite_statements(body, lower_statement)
        grid = tuple(self.grid.get(axis, _ONE) for axis in range(3))
        launch = Launch(self.name, grid, block, shared_bytes, self.options, body, self.span)
        builder.emit(replace(launch, cluster_size=cluster_size))
        builder.span = after

    def _size_shared_memory(self, body: Body) -> tuple[Expr, Body]:
        """Check the limits. Gives the dynamic size, and a body whose counts are all constants."""
        builder = current()
        used = dict.fromkeys(("shared", "shared.dyn", "local"), 0)
        dynamic: list[Expr] = []

        def measure(stmt: Stmt) -> tuple[Stmt]:
            if not isinstance(stmt, Allocate):
                return (stmt,)
            builder.span, kind = stmt.span, build.pointer_of(stmt.var)
            count = self.on_host(stmt.count, "the size of dynamic shared memory")
            size = build.product((count, build.integer(kind.pointee.bytes)))
            if kind.scope == "shared.dyn":
                if dynamic:
                    raise error(
                        "a kernel has only one allocation of dynamic shared memory",
                        "carve several buffers out of it with T.SMEMPool()",
                    )
                dynamic.append(size)
            padded = math.ceil(used[kind.scope] / stmt.align) * stmt.align
            used[kind.scope] = padded + (build.known_int(size) or 0)
            _check_memory(used, kind)
            return (replace(stmt, count=build.integer(build.known_int(count) or 0)),)

        body = visit.rewrite_statements(body, measure)
        if self.dynamic_shared_bytes is not None:
            dynamic.append(self.dynamic_shared_bytes)
        if len(dynamic) == 2:
            return build.binary(ops.MAXIMUM, *dynamic), body
        return dynamic[0] if dynamic else build.integer(0), body


def _check_memory(used: Mapping[str, int], latest: Pointer) -> None:
    if used["shared"] > _MAX_STATIC_SHARED_BYTES:
        raise error(
            f"the kernel uses {used['shared']} bytes of static shared memory, "
            f"but the limit is {_MAX_STATIC_SHARED_BYTES}",
            'use smaller tiles, or dynamic shared memory: T.SMEMPool() or scope="shared.dyn"',
        )
    if (total := used["shared"] + used["shared.dyn"]) > _MAX_SHARED_BYTES:
        raise error(
            f"the kernel uses {total} bytes of shared memory, "
            f"but no GPU gives a block more than {_MAX_SHARED_BYTES}",
            "use smaller tiles",
        )
    if latest.scope == "local" and used["local"] > _MAX_LOCAL_BYTES:
        raise error(
            f"a thread uses {used['local']} bytes of local memory, "
            f"but the limit is {_MAX_LOCAL_BYTES}",
            "use smaller tiles, or keep large arrays in a tensor or in workspace",
        )


def check_thread_count(count: Expr) -> None:
    known = build.known_int(count)
    if known is not None and not 1 <= known <= _MAX_THREADS:
        raise error(
            f"a block has 1 to {_MAX_THREADS} threads, not {known}",
            "spread the work over more blocks, or loop in each thread",
        )


def _check_uses_of_host_variables(stmt: Stmt, inner: set[Var]) -> None:
    parts = visit.subexpressions(*visit.expressions(stmt))
    exposed = [x.args[0] for x in parts if type(x) is Call and x.op is ops.ADDRESS_OF]
    changed = (*visit.written_places(stmt), *exposed)
    for var in (x for x in changed if isinstance(x, Var) and x not in inner):
        raise KernelError(
            stmt.span,
            f"`{var.name}` belongs to the host code, so threads cannot change it",
            "declare it after T.device_entry(), or inside the T.parallel loop",
        )
    for expr in [x for x in parts if type(x) is Var and x not in inner]:
        if isinstance(expr.type, Pointer) and expr.type.scope == "local":
            raise KernelError(
                stmt.span,
                f"`{expr.name}` is local to the host code, so threads cannot use it",
                "allocate it after T.device_entry(), or inside the T.parallel loop",
            )


def current_kernel(what: str) -> Kernel:
    kernel = require_device(what).kernel_frame
    assert isinstance(kernel, Kernel)
    return kernel


def device_entry(name: str = "") -> None:
    """Everything after this statement runs on the device, once in each thread.

    Profilers show the kernel as `<name>_kernel`; the default is the name of the function.
    """
    builder = current()
    if builder.kernel_frame is not None:
        raise error("this is already device code", "remove the second T.device_entry()")
    builder.frames.append(Kernel(name=str(name)))


_OPTIONS = {
    "tirx.launch_bounds_min_blocks_per_sm": ("min_blocks_per_multiprocessor", 1, 32),
    "tirx.max_registers": ("max_registers", 16, 255),
}


def attr(attributes: Mapping[str, Any]) -> None:
    """Set launch attributes of the kernel, such as "tirx.launch_bounds_min_blocks_per_sm"."""
    kernel = current_kernel("T.attr")
    for key, value in attributes.items():
        if key == "tirx.dyn_smem_bytes":
            kernel.dynamic_shared_bytes = kernel.on_host(as_integer(value, key), key)
        elif key in _OPTIONS:
            option, least, most = _OPTIONS[key]
            if not least <= (number := as_constant(value, key)) <= most:
                raise error(f"{key} is from {least} to {most}, not {number}")
            change: dict[str, Any] = {option: number}
            kernel.options = replace(kernel.options, **change)
        elif key != "tirx.required_block_size":  # Every launch has the declared block size.
            known = (*_OPTIONS, "tirx.dyn_smem_bytes", "tirx.required_block_size")
            raise error(f"the attribute {key!r} is not supported", did_you_mean(key, known))
    if kernel.options.max_registers and kernel.options.min_blocks_per_multiprocessor:
        raise error("tirx.max_registers cannot be combined with launch bounds", "keep one of them")


def func_attr(attributes: Mapping[str, Any]) -> None:
    """Accept TVM's attributes of a function that change nothing here."""
    known = ("global_symbol", "tir.noalias", "tirx.noalias")
    for key in attributes:
        if key not in known:
            raise error(f"the attribute {key!r} is not supported", did_you_mean(key, known))
