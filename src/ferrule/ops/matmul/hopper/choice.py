"""Chooses Hopper's kernel, its tiling and its division of K, from an estimate of the time.

The choice is a formula in integers, whose loops have constant bounds. A direct call can therefore
work it out before anything is compiled, and compile only what it launches.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.gpu.float32_parts import PARTS
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.hopper.narrow import multiply_narrow
from ferrule.ops.matmul.hopper.narrow_tiles import WARPS
from ferrule.ops.matmul.hopper.narrow_tiles import Tiling as NarrowTiling
from ferrule.ops.matmul.hopper.stream_k import Division, PartialSums, last_wave
from ferrule.ops.matmul.hopper.wgmma import multiply_with_wgmma
from ferrule.ops.matmul.hopper.wgmma_tiles import Tiling


@dataclass(frozen=True)
class Choice:
    """A tiling and its nanoseconds, as fitted to timings on Hopper. Only their ratios matter."""

    tiling: Tiling
    step: int  # For 64 of K in one CTA.
    reduction: int  # For the split-K reduction.
    most_tokens: int = 1 << 30
    only_streams_k: bool = False

    def iteration(self, width: int) -> int:
        """The time of a stage of K, in one of the tiling's main loops."""
        whole = self.tiling.steps * self.step
        return whole * (width + _DECODING) // (self.tiling.tokens + _DECODING)


SQUARE = Choice(Tiling(128, steps=2, narrower=(80, 112), streams_k=True), step=340, reduction=2800)
WIDE = Choice(Tiling(256, narrower=(160, 208), streams_k=True), step=640, reduction=0)
# Dequantizing the weights takes most of a small tile's time, so more tokens get a larger one.
CHOICES = (
    Choice(Tiling(32, consumers=1, steps=2, ctas_per_sm=2), step=90, reduction=450, most_tokens=32),
    Choice(
        Tiling(64, consumers=1, steps=2, ctas_per_sm=2, narrower=(48,)), step=118, reduction=950
    ),
    SQUARE,
    WIDE,
    # The code for stream-K would slow the shortest calls, so small tiles have a second kernel.
    Choice(
        Tiling(64, consumers=1, steps=2, ctas_per_sm=2, narrower=(32, 48), streams_k=True),
        step=122,
        reduction=0,
        only_streams_k=True,
    ),
)
_NARROW_ROUND = {8: 200, 16: 300}  # By tokens: the narrow kernel's time for one step in each warp.
_LAUNCH, _EACH_SPLIT = 3000, 350  # Nanoseconds, as in a Choice.
# Stream-K takes this long, and for each token so much to add a piece's sums and to store them.
_STREAM_K, _COLLECT, _HAND_OVER = 2400, 4, 3
_LEAST_STREAMED = 3 << 30  # Multiplications. With fewer, it costs more than it can save.
# In thirds of a wave. A CTA is slower without a second one on its SM to hide its stalls.
_WAVE, _ALONE = 3, 4
_DECODING = 32  # Decoding the weights adds as much to a step as this many tokens.
_MOST_SPLITS, _MOST_PIECES = 8, 3
_COLUMN = 128  # A multiple of every tiling's channels.
_MOST_TILES = 1 << 30
_NEVER = 1 << 61
# A *plan* for a launch is one number, so that the quickest is the least. From the highest digit
# down it holds the time, the position among the choices, the width, the pieces of stream-K, and the
# splits less one.
_WIDTH_DIGIT = (_MOST_PIECES + 1) * _MOST_SPLITS
_POSITION_DIGIT = 512 * _WIDTH_DIGIT
_TIME_DIGIT = len(CHOICES) * _POSITION_DIGIT


def is_possible(problem: GpuProblem) -> Condition:
    """Tensor maps cannot be empty, and count in 32 bits."""
    tiles = T.ceildiv(problem.tokens, 16) * T.ceildiv(problem.channels, 64)
    return (problem.depth > 0) & (problem.tokens < _MOST_TILES) & (tiles < _MOST_TILES)


def _plan(time: Index, position: int, width: Index, splits: Index, pieces: Index = 0) -> T.Value:
    return T.int64(time) * _TIME_DIGIT + (
        position * _POSITION_DIGIT + width * _WIDTH_DIGIT + pieces * _MOST_SPLITS + splits - 1
    )


def _position(plan: T.Value) -> T.Value:
    return plan % _TIME_DIGIT // _POSITION_DIGIT


def _width(plan: T.Value) -> T.Value:
    return plan % _POSITION_DIGIT // _WIDTH_DIGIT


def _allows(problem: GpuProblem, choice: Choice, width: int) -> Condition:
    return (problem.tokens <= choice.most_tokens) & (
        width == choice.tiling.tokens or problem.is_fast
    )


def _thirds(tiling: Tiling, waves: Index) -> T.Value:
    return T.max(waves * _WAVE, _ALONE if tiling.ctas_per_sm > 1 else _WAVE)


@T.inline
def _quickest(problem: GpuProblem, choices: tuple[Choice, ...], channels: Index) -> T.Value:
    """The plan for one launch."""
    least, multiprocessors = T.int64(_NEVER), T.multiprocessors()
    for position, choice in [pair for pair in enumerate(choices) if not pair[1].only_streams_k]:
        tiling = choice.tiling
        columns, iterations = (
            T.ceildiv(channels, tiling.channels),
            T.ceildiv(problem.depth, tiling.depth),
        )
        for splits in T.serial(1, 1 + (_MOST_SPLITS if tiling.can_split_k else 1), unroll=False):
            # A cluster lies within one GPC, so large clusters leave some SMs idle.
            usable = (
                multiprocessors * T.Select(splits <= 2, 33, T.Select(splits <= 4, 28, 27)) // 33
            )
            fixed = _LAUNCH + (splits > 1) * (choice.reduction + splits * _EACH_SPLIT)
            turns = T.ceildiv(iterations, splits)
            for width in tiling.widths:
                waves = T.ceildiv(T.ceildiv(problem.tokens, width) * columns * splits, usable)
                fits = (splits == 1) | (splits <= iterations) & (waves <= tiling.ctas_per_sm)
                time = _thirds(tiling, waves) * turns * choice.iteration(width) + fixed * _WAVE
                plan = _plan(time, position, width, splits)
                least = T.min(least, T.Select(fits & _allows(problem, choice, width), plan, _NEVER))
    return least


@T.inline
def _quickest_with_stream_k(
    problem: GpuProblem, choices: tuple[Choice, ...], most_width: Index
) -> T.Value:
    """The plan for a launch of all channels."""
    least = T.int64(_NEVER)
    for position, choice in [pair for pair in enumerate(choices) if pair[1].tiling.streams_k]:
        tiling = choice.tiling
        columns = T.ceildiv(problem.channels, tiling.channels)
        iterations = T.ceildiv(problem.depth, tiling.depth)
        for width in tiling.widths:
            tiles = T.ceildiv(problem.tokens, width) * columns
            for pieces in T.serial(1, _MOST_PIECES + 1, unroll=False):
                wave = last_wave(tiling, tiles, iterations, pieces)
                whole = (tiles - wave.owners) // T.multiprocessors() * _WAVE * iterations
                last = _thirds(tiling, T.ceildiv(wave.owners + wave.helpers, T.multiprocessors()))
                turns = whole + last * (iterations - pieces * wave.piece_iterations)
                moves = (pieces * _COLLECT + wave.rounds * _HAND_OVER) * width // tiling.ctas_per_sm
                time = turns * choice.iteration(width) + (_LAUNCH + _STREAM_K + moves) * _WAVE
                fits = wave.fits & (width <= most_width) & _allows(problem, choice, width)
                least = T.min(
                    least, T.Select(fits, _plan(time, position, width, 1, pieces), _NEVER)
                )
    return least


def _partial_sums(problem: GpuProblem) -> PartialSums:
    """Some hosts ask for the workspace's size at every call, so it does not follow the plan."""
    tokens, weights = problem.tokens, T.int64(problem.channels) * problem.depth
    may_gain = (tokens > 16) & (weights >= _LEAST_STREAMED // (tokens + _DECODING))
    return PartialSums(may_gain * T.min(T.ceildiv(tokens, 32) * 32, WIDE.tiling.tokens))


@T.inline
def multiply(problem: GpuProblem) -> None:
    if problem.parts > 1:
        multiply_in_narrow_tiles(problem)
        return
    if not problem.is_always_fast:
        problem = _with_needed_paths(problem)
    whole, partial_sums = _quickest(problem, CHOICES, problem.channels), _partial_sums(problem)
    if _is_narrow_quicker(problem, whole):
        multiply_in_narrow_tiles(problem)
    else:
        _launch_waves(problem, CHOICES, whole, partial_sums)


@T.inline
def _with_needed_paths(problem: GpuProblem) -> GpuProblem:
    """A weight takes the fast path or the general one, so a direct call compiles only that."""
    compiled: list[bool] = []
    if problem.is_fast:
        ferrule.on_demand(compiled.append, True)
    else:
        ferrule.on_demand(compiled.append, False)
    return problem.on_path(*compiled) if len(compiled) == 1 else problem


@T.inline
def _is_narrow_quicker(problem: GpuProblem, plan: T.Value) -> Condition:
    """For a few tokens it is, unless there are so few channels that only split-K fills the GPU."""
    is_allowed = (problem.tokens <= 16) & (problem.x.shape[1] % TILE_K == 0)
    rounds = T.ceildiv(problem.packed.shape[1], WARPS)
    time = _LAUNCH + rounds * T.Select(problem.tokens <= 8, _NARROW_ROUND[8], _NARROW_ROUND[16])
    is_tall = problem.channels > TILE_N * T.multiprocessors()
    return is_allowed & (is_tall | (time * _WAVE <= plan // _TIME_DIGIT))


@T.inline
def multiply_in_narrow_tiles(problem: GpuProblem) -> None:
    # Two steps in a stage are quicker, but with 8 bits or float32 too few such stages would fit.
    steps, most = T.meta_var((1, 8 * PARTS) if problem.parts > 1 else (8 // problem.bits, 16))
    if problem.tokens <= 8:
        ferrule.on_demand(multiply_narrow, problem, NarrowTiling(8, steps))
    else:
        ferrule.on_demand(multiply_narrow, problem, NarrowTiling(most, steps))


@T.inline
def multiply_in_waves(problem: GpuProblem, choices: tuple[Choice, ...]) -> None:
    # With the names that `multiply` has, a kernel has the same text, and an export holds it once.
    whole, partial_sums = _quickest(problem, choices, problem.channels), _partial_sums(problem)
    _launch_waves(problem, choices, whole, partial_sums)


@T.inline
def _with_last_wave_apart(
    problem: GpuProblem, choices: tuple[Choice, ...], choice: Choice, best: tuple[T.Value, ...]
) -> tuple[T.Value, ...]:
    """A last wave that would leave most of the GPU idle gets a launch and a tiling of its own.

    That replaces `best` if it is quicker. Each is a time, the channels of the first launch, and the
    plans of the first launch and the last.
    """
    channels, least_row = problem.channels, T.int64(_NEVER)
    for width in choice.tiling.widths:
        plan = _plan(T.ceildiv(problem.tokens, width) * choice.iteration(width), 0, width, 1)
        least_row = T.min(least_row, T.Select(_allows(problem, choice, width), plan, _NEVER))
    rows = T.max(T.ceildiv(problem.tokens, _width(least_row)), 1)
    waves = rows * T.ceildiv(channels, _COLUMN) // T.multiprocessors()
    cut = waves * T.multiprocessors() // rows * _COLUMN
    wave = least_row // _TIME_DIGIT // rows * T.ceildiv(problem.depth, choice.tiling.depth)
    first = _plan((waves * wave + _LAUNCH) * _WAVE, choices.index(choice), _width(least_row), 1)
    last = _quickest(problem, choices, channels - cut)
    time = first // _TIME_DIGIT + last // _TIME_DIGIT
    is_better = (cut > 0) & (cut < channels) & (time < best[0])
    pairs = zip((time, cut, first, last), best, strict=True)
    return tuple(T.Select(is_better, new, old) for new, old in pairs)


@T.inline
def _launch_waves(
    problem: GpuProblem, choices: tuple[Choice, ...], whole: T.Value, partial_sums: PartialSums
) -> None:
    unsplit: tuple[T.Value, ...] = (whole // _TIME_DIGIT, T.int64(problem.channels), whole, whole)
    time, cut, first, last = reduce(
        lambda best, choice: _with_last_wave_apart(problem, choices, choice, best),
        [choice for choice in choices if choice.tiling.channels == _COLUMN],
        unsplit,
    )
    streamed = _quickest_with_stream_k(problem, choices, partial_sums.width)
    is_streamed = streamed // _TIME_DIGIT < time
    cut = T.Select(is_streamed, problem.channels, cut)
    first, last = (T.Select(is_streamed, streamed, plan) for plan in (first, last))
    pieces = first % _WIDTH_DIGIT // _MOST_SPLITS
    partial_sums.clear_for(pieces)
    for launch in range(1 + (cut < problem.channels)):
        plan = T.Select(launch == 0, first, last)
        channels = T.Select(launch == 0, 0, cut), T.Select(launch == 0, cut, problem.channels)
        splits = T.int32(plan % _MOST_SPLITS + 1)
        division = Division(_width(plan), splits, pieces, partial_sums)
        for position, choice in enumerate(choices):
            # Unlike the test of `plan`, this one can be decided outside the loop.
            is_used = (_position(first) == position) | (_position(last) == position)
            if is_used & (_position(plan) == position):
                ferrule.on_demand(multiply_with_wgmma, problem, choice.tiling, channels, division)
