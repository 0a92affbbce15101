"""Chooses Hopper's kernel, its tiling and its split-K factor, from an estimate of the time."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu.float32_parts import PARTS
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.hopper.narrow import multiply_narrow
from ferrule.ops.matmul.hopper.narrow_tiles import WARPS
from ferrule.ops.matmul.hopper.narrow_tiles import Tiling as NarrowTiling
from ferrule.ops.matmul.hopper.wgmma import multiply_with_wgmma
from ferrule.ops.matmul.hopper.wgmma_tiles import Tiling


@dataclass(frozen=True)
class Choice:
    """A tiling and its nanoseconds, as fitted to timings on Hopper. Only their ratios matter."""

    tiling: Tiling
    step: int  # For 64 of K in one CTA.
    reduction: int  # For the split-K reduction.
    most_tokens: int = 1 << 30


SQUARE = Choice(Tiling(128, steps=2), step=325, reduction=3000)
WIDE = Choice(Tiling(256), step=630, reduction=0)
# Dequantizing the weights takes most of a small tile's time, so more tokens get a larger one.
CHOICES = (
    Choice(
        Tiling(32, consumers=1, steps=2, ctas_per_sm=2), step=104, reduction=900, most_tokens=32
    ),
    Choice(Tiling(64, consumers=1, steps=2, ctas_per_sm=2), step=128, reduction=1200),
    SQUARE,
    WIDE,
)
_NARROW_ROUND = {8: 200, 16: 300}  # By tokens: the narrow kernel's time for one step in each warp.
_LAUNCH, _EACH_SPLIT = 3000, 300  # Nanoseconds, as in a Choice.
_ALONE = 1.2  # How much slower a CTA is without a second one on its SM to hide its stalls.
_MOST_SPLITS = 8
_COLUMN = 128  # A multiple of every tiling's channels.
_MOST_TILES = 1 << 30


def is_possible(problem: GpuProblem) -> Condition:
    """Tensor maps cannot be empty, and count in 32 bits."""
    tiles = T.ceildiv(problem.tokens, 16) * T.ceildiv(problem.channels, 64)
    return (problem.depth > 0) & (problem.tokens < _MOST_TILES) & (tiles < _MOST_TILES)


@T.inline
def _quickest(
    problem: GpuProblem, choices: tuple[Choice, ...], channels: Index
) -> tuple[T.Value, int, int]:
    """For one launch: the time, the position in `choices` and the number of splits."""
    least, chosen, chosen_splits = T.max_value("float32"), 0, 1
    for position, choice in enumerate(choices):
        if problem.tokens > choice.most_tokens:
            continue
        tiling, multiprocessors = choice.tiling, T.multiprocessors()
        tiles = T.int32(
            T.ceildiv(problem.tokens, tiling.tokens) * T.ceildiv(channels, tiling.channels)
        )
        iterations = T.int32(T.ceildiv(problem.depth, tiling.depth))
        for splits in range(1, T.min(_MOST_SPLITS if tiling.can_split_k else 1, iterations) + 1):
            # A cluster lies within one GPC, so large clusters leave some SMs idle.
            usable = multiprocessors if splits <= 2 else multiprocessors * 9 // 11
            if splits > 1 and tiles > usable * tiling.ctas_per_sm // splits:
                break
            waves = T.float32(T.ceildiv(tiles * splits, usable))
            waves = T.max(waves, _ALONE if tiling.ctas_per_sm > 1 else 1.0)
            time = _LAUNCH + waves * T.ceildiv(iterations, splits) * tiling.steps * choice.step
            time += choice.reduction + splits * _EACH_SPLIT if splits > 1 else 0
            if time < least:
                least, chosen, chosen_splits = time, position, splits
    return least, chosen, chosen_splits


@T.inline
def _first_launch_channels(problem: GpuProblem, choices: tuple[Choice, ...]) -> T.Value:
    """A last wave that would leave most of the GPU idle gets a launch and a tiling of its own."""
    channels = T.int32(problem.channels)
    best, (least, _, _) = channels, _quickest(problem, choices, channels)
    for choice in choices:
        if choice.tiling.channels == _COLUMN:
            rows = T.ceildiv(problem.tokens, choice.tiling.tokens)
            waves = rows * T.ceildiv(channels, _COLUMN) // T.multiprocessors()
            first = T.int32(waves * T.multiprocessors() // rows) * _COLUMN
            if 0 < first < channels:
                parts = [_quickest(problem, choices, n)[0] for n in (first, channels - first)]
                if sum(parts) < least:
                    best, least = first, sum(parts)
    return best


@T.inline
def multiply(problem: GpuProblem) -> None:
    if problem.parts > 1 or _is_narrow_quicker(problem):
        multiply_in_narrow_tiles(problem)
    else:
        multiply_in_waves(problem, CHOICES)


@T.inline
def _is_narrow_quicker(problem: GpuProblem) -> Condition:
    """For a few tokens it is, unless there are so few channels that only split-K fills the GPU."""
    if problem.tokens > 16 or problem.x.shape[1] % TILE_K != 0:
        return False
    channels, rounds = T.int32(problem.channels), T.ceildiv(problem.packed.shape[1], WARPS)
    time = _LAUNCH + rounds * (_NARROW_ROUND[8] if problem.tokens <= 8 else _NARROW_ROUND[16])
    return (
        channels > TILE_N * T.multiprocessors() or time <= _quickest(problem, CHOICES, channels)[0]
    )


@T.inline
def multiply_in_narrow_tiles(problem: GpuProblem) -> None:
    # Two steps in a stage are quicker, but with 8 bits or float32 too few such stages would fit.
    steps, most = T.meta_var((1, 8 * PARTS) if problem.parts > 1 else (8 // problem.bits, 16))
    if problem.tokens <= 8:
        multiply_narrow(problem, NarrowTiling(8, steps))
    else:
        multiply_narrow(problem, NarrowTiling(most, steps))


@T.inline
def multiply_in_waves(problem: GpuProblem, choices: tuple[Choice, ...]) -> None:
    start, stop = T.int32(0), _first_launch_channels(problem, choices)
    for _launch in range(1 + (stop < problem.channels)):
        _, chosen, splits = _quickest(problem, choices, stop - start)
        for position, choice in enumerate(choices):
            if chosen == position:
                multiply_with_wgmma(problem, choice.tiling, (start, stop), splits)
        start, stop = stop, T.int32(problem.channels)
