"""Chooses the pipelined kernel's tiling and its plan, from an estimate of the time.

The estimate is in nanoseconds, as fitted to timings on Hopper. It is a formula in integers, so a
direct call can work it out before anything is compiled, and compile only the tiling that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.fragments import TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma.pipelined import kernels_overlap, multiply_pipelined
from ferrule.ops.matmul.mma.reduction import reduce_splits
from ferrule.ops.matmul.mma.tiles import Plan, Tiling

# Gives a position among the tilings, and a plan.
Chooser: TypeAlias = Callable[[GpuProblem, tuple[Tiling, ...]], tuple[Index, Plan]]

FAST = (
    Tiling((8, 16), warps=8, most_slices=4, most_stages=6, is_fast=True),
    Tiling((24, 32), warps=8, most_slices=4, most_stages=6, is_fast=True),
    Tiling((48, 64), warps=8, most_slices=2, most_stages=4, tiles=4, least_slices=2, is_fast=True),
    Tiling((72, 80, 88, 96, 112, 128), warps=8, most_slices=1, most_stages=4, is_fast=True),
)
GENERAL = (
    Tiling((8, 16, 32), warps=8, most_slices=2, most_stages=6),
    Tiling((64, 96, 128), warps=8, most_slices=1, most_stages=4),
)
FLOAT32 = (
    Tiling((8, 16), warps=8, most_slices=4, most_stages=6),
    Tiling((48,), warps=4, most_slices=2, most_stages=3),
)
_MOST_SPLITS = 16
_MOST_PARTIALS = 128 * 256  # For each SM.
_NEVER = 1 << 62


def _width(problem: GpuProblem, tiling: Tiling, plan: Plan) -> Index:
    """That of the main loop which the fullest CTA runs."""
    tokens = problem.tokens if plan.height is None else T.min(problem.tokens, plan.height)
    width: Index = tiling.tokens
    for narrower in reversed(tiling.widths[:-1]):
        width = T.Select(tokens <= narrower, narrower, width)
    return width


def _stalls_when_alone(tiling: Tiling) -> int:
    """What a CTA loses, in warps, if it has room for a partner on its SM but gets none."""
    if tiling.ctas_per_sm == 1:
        return 0
    return 1 if tiling.tokens <= 16 and not kernels_overlap() else 2


@T.inline
def _estimate(
    problem: GpuProblem, tiling: Tiling, slices: int, height: Index, each: Index
) -> tuple[T.Value, Plan]:
    """What follows the last whole wave is split along K, until it has `each` CTAs for an SM."""
    multiprocessors, channels = T.multiprocessors(), tiling.warps // slices * tiling.tiles * TILE_N
    rows = T.max(T.ceildiv(problem.tokens, height // problem.parts * problem.parts), 1)
    columns = T.ceildiv(problem.channels, channels)
    early = rows * columns // multiprocessors * multiprocessors // rows
    splits = T.min(each * multiprocessors // T.max(rows * (columns - early), 1), _MOST_SPLITS)
    early, splits = [
        T.Select((splits > 1) & (early < columns), *pair) for pair in ((early, 0), (splits, 1))
    ]
    plan = Plan(slices, splits, early * channels, height)
    width = _width(problem, tiling, plan)
    turn = tiling.tiles * (50 + 7 * problem.bits + width * 28 // 10) + slices * width * 6 // 10
    turn += 160 * (tiling.ctas_per_sm == 1)
    if not tiling.is_large:  # Each row of CTAs reads all of the weights.
        turn += (rows > 2) * turn // 8

    def waves(columns: T.Value, splits: Index) -> T.Value:
        # An SM overlaps little else with `mma.sync`, so the times of its warps add up.
        warps = T.ceildiv(T.int64(rows) * columns * splits, multiprocessors) * tiling.warps
        warps += (warps == tiling.warps) * _stalls_when_alone(tiling)
        turns = T.ceildiv(problem.packed.shape[1], slices * splits)
        return warps * (turns * turn + 800 + 7 * tiling.tiles * width) // 8

    partials = problem.tokens // problem.parts * (problem.channels - plan.unsplit)
    reduction = T.Select(splits > 1, 1900 + splits * (60 + partials // 450), 0)
    return waves(early, 1) + waves(columns - early, splits) + reduction, plan


@T.inline
def _quickest(problem: GpuProblem, tilings: tuple[Tiling, ...]) -> tuple[T.Value, Plan]:
    least, chosen, slices, splits, unsplit, height = [T.int64(n) for n in (_NEVER, 0, 1, 1, 0, 8)]
    for position, tiling in enumerate(tilings):
        heights = T.meta_var(tiling.widths if tiling.is_large else tiling.widths[-1:])
        for count in tuple(n for n in (1, 2, 4) if tiling.least_slices <= n <= tiling.most_slices):
            sums = T.meta_var(tiling.warps // count * tiling.tiles * TILE_N * tiling.tokens)
            fillings = T.meta_var(min(_MOST_PARTIALS // sums, 2) + 1)
            # Only a short loop with no other inside it can be followed before compiling.
            for i in T.serial(len(heights) * fillings, unroll=False):
                tokens = sum((i // fillings == j) * one for j, one in enumerate(heights))
                time, plan = _estimate(problem, tiling, count, tokens, i % fillings)
                best = least, chosen, slices, splits, unsplit, height
                least, chosen, slices, splits, unsplit, height = [
                    T.Select(time < least, new, old)
                    for new, old in zip((time, position, *plan), best, strict=True)
                ]
    return chosen, Plan(slices, splits, unsplit, height)


@T.inline
def multiply(problem: GpuProblem, choose: Chooser = _quickest) -> None:
    if problem.parts > 1:
        _launch(problem, FLOAT32, *choose(problem, FLOAT32))
    elif problem.is_fast:
        _launch(problem, FAST, *choose(problem, FAST))
    else:
        _launch(problem, GENERAL, *choose(problem, GENERAL))


@T.inline
def _needed_widths(problem: GpuProblem, tiling: Tiling, plan: Plan) -> Sequence[int]:
    """Large main loops are slow to compile, so a direct call gets only the one it runs."""
    if not tiling.is_large:
        return tiling.widths
    compiled: list[int] = []
    for width in tiling.widths:
        if _width(problem, tiling, plan) == width:
            ferrule.on_demand(compiled.append, width)
    return compiled


@T.inline
def _launch(problem: GpuProblem, tilings: tuple[Tiling, ...], chosen: Index, plan: Plan) -> None:
    tokens = T.Select(plan.splits > 1, problem.tokens // problem.parts, 0)
    shape = plan.splits, tokens, T.ceildiv(problem.channels - plan.unsplit, 4) * 4
    # The size never exceeds this limit, but over a range of shapes its bound would.
    memory = ferrule.workspace((T.min(T.prod(shape), T.multiprocessors() * _MOST_PARTIALS),))
    partials = T.decl_buffer(shape, data=memory.data)
    for position, tiling in enumerate(tilings):
        if chosen == position:
            widths = _needed_widths(problem, tiling, plan)
            ferrule.on_demand(multiply_pipelined, problem, tiling, plan, partials, widths)
    reduce_splits(partials, problem.epilogue, plan.unsplit)
