"""Chooses the pipelined kernel's tiling and its plan, from an estimate of the time.

The estimate is in nanoseconds, as fitted to timings on Hopper. It is a formula in integers, so a
direct call can work it out before anything is compiled, and compile only the tiling that it needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.pipelined import multiply_pipelined
from ferrule.ops.matmul.mma.reduction import reduce_splits
from ferrule.ops.matmul.mma.tiles import Plan, Tiling

# Gives a position among the tilings, and a plan.
Chooser: TypeAlias = Callable[[GpuProblem, tuple[Tiling, ...]], tuple[Index, Plan]]

FAST = (
    Tiling((8, 16), warps=8, most_slices=4, most_stages=6, is_fast=True),
    Tiling((24, 32), warps=8, most_slices=4, most_stages=6, is_fast=True),
    Tiling((64,), warps=4, most_slices=2, most_stages=3, tiles=4, is_fast=True),
    Tiling((128,), warps=4, most_slices=1, most_stages=3, is_fast=True),
)
GENERAL = (
    Tiling((8, 16, 32), warps=8, most_slices=2, most_stages=6),
    Tiling((128,), warps=4, most_slices=1, most_stages=3),
)
FLOAT32 = (
    Tiling((8, 16), warps=8, most_slices=4, most_stages=6),
    Tiling((64,), warps=4, most_slices=2, most_stages=3),
)
_MOST_SPLITS = 16
_MOST_SUMS = 128 * 128  # In any tiling's CTA.
# A plan and its time are one number, so that the quickest is the least. Its lowest bytes are the
# splits, the slices and the tiling's position.
_BYTE = 256
_LONGEST, _NEVER = 1 << 37, 1 << 62


def _estimate(problem: GpuProblem, tiling: Tiling, plan: Plan, ctas: Index) -> Index:
    """An SM overlaps little else with `mma.sync`, so the times of a scheduler's warps add up."""
    width: Index = tiling.tokens
    for narrower in reversed(tiling.widths[:-1]):
        width = T.Select(problem.tokens <= narrower, narrower, width)
    # A CTA that is alone on its SM has nothing to hide its stalls.
    in_sm = T.ceildiv(ctas * plan.splits, T.multiprocessors())
    warps = T.max(in_sm * tiling.warps, tiling.warps + 2)
    turns = T.ceildiv(problem.packed.shape[1], plan.slices * plan.splits)
    turn = 50 + tiling.tiles * (20 + width * 23 // 10) + plan.slices * width // tiling.warps
    storing = 8 * tiling.tiles * width
    reduction = 1300 + plan.splits * (
        60 + problem.tokens // problem.parts * problem.channels // 650
    )
    return warps * (turns * turn + storing) // 4 + T.Select(plan.splits > 1, reduction, 0)


@T.inline
def _quickest(problem: GpuProblem, tilings: tuple[Tiling, ...]) -> tuple[T.Value, Plan]:
    least = T.int64(_NEVER)
    for position, tiling in enumerate(tilings):
        rows = T.ceildiv(problem.tokens, tiling.tokens // problem.parts * problem.parts)
        for slices in tuple(n for n in (1, 2, 4) if n <= tiling.most_slices):
            channels = tiling.warps // slices * tiling.tiles * TILE_N
            ctas = rows * T.ceildiv(problem.channels, channels)
            # K is split only to give each SM one CTA or two.
            for each in T.serial(3, unroll=False):
                splits = T.min(each * T.multiprocessors() // T.max(ctas, 1), _MOST_SPLITS)
                plan = Plan(slices, T.max(splits, 1))
                time = T.min(_estimate(problem, tiling, plan, ctas), _LONGEST)
                digits = ((time * _BYTE + position) * _BYTE + slices) * _BYTE + plan.splits
                least = T.min(least, digits)
    chosen, *rest = [least // _BYTE**place % _BYTE for place in (2, 1, 0)]
    return chosen, Plan(*rest)


@T.inline
def multiply(problem: GpuProblem, choose: Chooser = _quickest) -> None:
    if problem.parts > 1:
        _launch(problem, FLOAT32, *choose(problem, FLOAT32))
    elif problem.is_fast:
        _launch(problem, FAST, *choose(problem, FAST))
    else:
        _launch(problem, GENERAL, *choose(problem, GENERAL))


@T.inline
def _launch(problem: GpuProblem, tilings: tuple[Tiling, ...], chosen: Index, plan: Plan) -> None:
    tokens = T.Select(plan.splits > 1, problem.tokens // problem.parts, 0)
    shape = plan.splits, tokens, T.ceildiv(problem.channels, 4) * 4
    # The size never exceeds this limit, but over a range of shapes its bound would.
    memory = ferrule.workspace((T.min(T.prod(shape), 2 * T.multiprocessors() * _MOST_SUMS),))
    partials = T.decl_buffer(shape, data=memory.data)
    for position, tiling in enumerate(tilings):
        if chosen == position:
            ferrule.on_demand(multiply_pipelined, problem, tiling, plan, partials)
    reduce_splits(partials, problem.epilogue)
