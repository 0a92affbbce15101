"""`tile.blocks`: parses the body of a tile kernel, and has it lowered for the target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn, overload

from ferrule import lang as T
from ferrule.ir import build, visit
from ferrule.ir.nodes import Block, Body, Jump, Label
from ferrule.ir.target import Target
from ferrule.lang.builtins.launch import current_kernel
from ferrule.lang.core import targets, values
from ferrule.lang.core.buffers import as_sequence
from ferrule.lang.core.context import current, error, require_host
from ferrule.lang.core.extensions import LaunchLoop
from ferrule.lang.core.values import Index, Value
from ferrule.lang.parser.binding import returning_to
from ferrule.tile.cpu import lower_for_cpu
from ferrule.tile.gpu.kernel import lower_for_gpu
from ferrule.tile.gpu.layouts import WARP
from ferrule.tile.grid import Grid
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.operations import is_recording
from ferrule.tile.program.simplify import simplify
from ferrule.tile.program.tree import Program
from ferrule.tile.program.windows import read_indices_from_memory

# What the CPU emulates for a kernel that has thread-level code.
_EMULATED = Target("cuda", "sm_80")
_MOST_STAGES = 16


@dataclass(eq=False)
class _Blocks(LaunchLoop):
    extents: Sequence[Index]
    steps: Sequence[int]
    is_single: bool
    warps: int
    stages: int | None

    def __iter__(self) -> NoReturn:
        raise error("tile.blocks is only for a `for` statement, whose body is the kernel")

    def launch(self, parse_body: Callable[[object], None]) -> None:
        builder, target = require_host("tile.blocks"), targets.target()
        host, span, grid = builder.frame, builder.span, Grid(self.extents, self.steps)
        T.device_entry()
        corner = tuple(map(Value, grid.corner))
        token = is_recording.set(True)
        try:
            with builder.nested("branch") as frame:
                parse_body(corner[0] if self.is_single else corner)
        finally:
            is_recording.reset(token)
        kernel = current_kernel("tile.blocks")
        if kernel.grid or kernel.clusters or kernel.cluster_size:
            raise error(
                "tile.blocks shapes the grid itself", "use its indices in place of T.cta_id"
            )
        declared = [total for total, _ in kernel.totals]
        declared += [build.product(tuple(kernel.block.values()))] if kernel.block else []
        for threads in set(map(build.known_int, declared)) - {None, self.warps * WARP}:
            raise error(
                f"the kernel declares {threads} threads, but tile.blocks has {self.warps} warps",
                "call T.thread_id() with no extents, and set their number with `warps=`",
            )
        program = Program(_continuing(frame.body))
        simplify(program)
        facts = Facts(program, grid.corner)
        facts.require_uniform()
        if target.device == "cpu" and not facts.has_thread_level_code and not kernel.block:
            lower_for_cpu(program, grid, target)
        else:
            read_indices_from_memory(program, facts)
            gpu = _EMULATED if target.device == "cpu" else target
            lower_for_gpu(program, facts, grid, gpu, self.warps, self.stages)
        builder.span = span
        builder.end_kernel_above(host)


def _continuing(body: Body) -> Body:
    """`continue` ends one tile, and a CTA may have more."""
    end = Label("tile")
    changed = returning_to(end, body)
    is_used = any(isinstance(x, Jump) and x.to is end for x in visit.statements(changed))
    return (Block(end, changed, current().span),) if is_used else body


@overload
def blocks(
    extents: Index, steps: Index | None = None, *, warps: Index = 4, stages: Index | None = None
) -> Iterator[Value]: ...
@overload
def blocks(
    extents: Sequence[Index],
    steps: Sequence[Index] | None = None,
    *,
    warps: Index = 4,
    stages: Index | None = None,
) -> Iterator[tuple[Value, ...]]: ...
def blocks(
    extents: Index | Sequence[Index],
    steps: Index | Sequence[Index] | None = None,
    *,
    warps: Index = 4,
    stages: Index | None = None,
) -> object:
    """In host code, `for m, n in blocks((M, N), (BM, BN)):` launches its body for each tile.

    The int32 indices are the tile's corner: multiples of the constant `steps` below `extents`.
    Tiles run in any order, each on `warps` warps. A loop's loads for `@` run through as many
    stages as fit in shared memory, up to `stages`.
    """
    require_host("tile.blocks")
    sizes = as_sequence(extents)
    given = [1] * len(sizes) if steps is None else as_sequence(steps)
    strides = [values.as_constant(step, "a step of tile.blocks") for step in given]
    if not sizes or len(strides) != len(sizes) or not 1 <= min(strides) <= max(strides) <= 1 << 20:
        raise error(
            f"tile.blocks has {len(sizes)} extents, so it needs as many steps from 1 to 2**20, "
            f"not {strides}"
        )
    if not 1 <= (count := values.as_constant(warps, "warps")) <= 32:
        raise error(f"a CTA has 1 to 32 warps, not {count}")
    depth = None if stages is None else values.as_constant(stages, "stages")
    if depth is not None and not 1 <= depth <= _MOST_STAGES:
        raise error(f"a pipeline has 1 to {_MOST_STAGES} stages, not {depth}")
    return _Blocks(sizes, strides, not isinstance(extents, tuple | list), count, depth)
