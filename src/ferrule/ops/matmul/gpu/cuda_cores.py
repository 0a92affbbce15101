"""The fallback on CUDA cores, for whatever the tensor-core kernels cannot take."""

from __future__ import annotations

import itertools

import ferrule
from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.decoding import general_decoder
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N, position_in_tile
from ferrule.ops.matmul.gpu.problem import TokenTiles
from ferrule.ops.matmul.stored import StoredWeights

_WARPS, TOKENS = 8, 4


@T.inline
def multiply_in_float32(
    x: T.Buffer,
    packed: T.Buffer,
    stored: StoredWeights,
    epilogue: Epilogue,
    token_tiles: TokenTiles,
    marks: T.Buffer | None = None,
) -> None:
    """If there are `marks`, only the weight tiles that have one set."""
    decoder = general_decoder(stored, x.dtype)
    depth, group_size = T.int32(stored.depth), T.int32(stored.group_size)
    tiles, steps = token_tiles.weight_tiles, T.int32(packed.shape[1])
    T.device_entry("multiply_in_float32")
    if ferrule.target().compute_capability >= 120:  # Left alone, ptxas spills to fit four CTAs.
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 3})
    token_cta, tile = divmod(T.cta_id([tiles * token_tiles.count(TOKENS)]), tiles)
    lane, warp = T.thread_id([32, _WARPS])
    first, tokens, base = token_tiles.locate(token_cta, TOKENS)
    tile += base
    if marks is not None and marks.size > 0 and marks[tile] == 0:
        T.thread_return()
    rows = [first + T.min(i, tokens - 1) for i in range(TOKENS)]
    channels = [
        T.min(tile * TILE_N + lane // 4 + half * 8, stored.channels - 1) for half in range(2)
    ]
    sums = T.alloc_local((TOKENS, 2), "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0

    def weight(word: T.Value, place: int, half: int, group: T.Value) -> T.Value:
        channel = channels[place % 2]
        number = decoder.number(word, place, half, stored.zero_point(channel, group))
        return number * stored.scale(channel, group)

    def add_word(step: T.Value, index: T.Value) -> None:
        word, places = packed[tile, step, index // 4, lane, index % 4], 16 // stored.bits
        for place, half in itertools.product(range(0, places, 2), range(2)):
            k = step * TILE_K + position_in_tile(lane, index * places + place)[1] + half
            if k < depth:
                group = T.uint32(k) // T.uint32(group_size)
                weights = [weight(word, place + i, half, group) for i in range(2)]
                for token, row in enumerate(rows):
                    value = T.float32(x[row, k])
                    for i in T.unroll(2):
                        sums[token, i] = T.fma(value, weights[i], sums[token, i])

    for step in T.serial(warp, steps, _WARPS, unroll=False):
        # Every variant holds this kernel, so it is kept quick to compile.
        for index in T.serial(stored.bits, unroll=False):
            add_word(step, index)

    partial = T.alloc_shared((_WARPS, TOKENS, TILE_N), "float32")
    for token in T.unroll(TOKENS):
        for i in T.unroll(2):
            total = T.cuda.warp_sum(sums[token, i], 4)
            if lane % 4 == 0:
                partial[warp, token, lane // 4 + i * 8] = total
    T.cuda.cta_sync()
    row, column = divmod(warp * 32 + lane, TILE_N)
    token, channel = first + row, tile * TILE_N + column
    if row < tokens and channel < stored.channels:
        epilogue.store(token, channel, sum(partial[other, row, column] for other in range(_WARPS)))
