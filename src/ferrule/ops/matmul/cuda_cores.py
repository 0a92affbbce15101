"""The float32 kernel for a GPU. It also takes whatever the tensor-core kernels cannot."""

from __future__ import annotations

from typing import Any

from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.fragments import STEP, TILE, load_words, position_in_block
from ferrule.ops.matmul.stored import StoredWeights

_WARPS = 8
_TWO_TO_23 = 0x4B000000  # A float32 whose lowest mantissa bit is worth 1.


@T.inline
def multiply_in_float32(
    x: Any,
    blocks: Any,
    stored: StoredWeights,
    epilogue: Epilogue,
    token_tile: int,
    is_regular: bool,
) -> None:
    """`is_regular` promises that K and the groups are multiples of 16, and that x is aligned."""
    tokens, bits = x.shape[0], stored.bits
    depth, group_size = T.int32(stored.depth), T.int32(stored.group_size)
    tiles, steps = blocks.shape[0], T.int32(blocks.shape[1])
    T.device_entry("multiply_in_float32")
    token_block, tile = divmod(T.cta_id([tiles * T.ceildiv(tokens, token_tile)]), tiles)
    lane, warp = T.thread_id([32, _WARPS])
    rows = [T.min(token_block * token_tile + i, tokens - 1) for i in range(token_tile)]
    channels = [T.min(tile * TILE + lane // 4 + half * 8, stored.channels - 1) for half in range(2)]
    sums = T.alloc_local((token_tile, 2), "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0

    def factors_at(k: Any) -> Any:
        group = T.uint32(k) // T.uint32(T.max(group_size, 1))
        return [
            (stored.scale(channel, group), 2.0**23 + stored.zero_point(channel, group))
            for channel in channels
        ]

    def weight(words: Any, register: Any, half: Any, factors: Any) -> Any:
        word, place = divmod(register, 16 // bits)
        code = words[word] >> (place * bits + half * 16) & ((1 << bits) - 1)
        scale, offset = factors[register % 2]
        return (T.reinterpret("float32", code | _TWO_TO_23) - offset) * scale

    for step in T.serial(warp, steps, _WARPS, unroll=4 if token_tile == 1 else False):
        places = [[tile, step, load, lane, 0] for load in range(bits // 4)]
        words = [word for place in places for word in load_words(blocks, place)]
        for part in T.unroll(4):
            if step * STEP + part * 16 < depth:
                shared_factors = factors_at(step * STEP + part * 16) if is_regular else None
                for register in (4 * part, 4 * part + 2):
                    k = step * STEP + position_in_block(lane, register)[1]
                    pairs = [x.vload([row, k], "float32x2") for row in rows] if is_regular else []
                    for half in T.unroll(2):
                        if is_regular or k + half < depth:
                            factors = shared_factors or factors_at(k + half)
                            weights = [weight(words, register + i, half, factors) for i in range(2)]
                            for token, row in enumerate(rows):
                                value = (
                                    pairs[token][half]
                                    if is_regular
                                    else T.float32(x[row, k + half])
                                )
                                for i in T.unroll(2):
                                    sums[token, i] = T.fma(value, weights[i], sums[token, i])

    partial = T.alloc_shared((_WARPS, token_tile, TILE), "float32")
    for token in T.unroll(token_tile):
        for i in T.unroll(2):
            total = T.cuda.warp_sum(sums[token, i], 4)
            if lane % 4 == 0:
                partial[warp, token, lane // 4 + i * 8] = total
    T.cuda.cta_sync()
    row, column = divmod(warp * 32 + lane, TILE)
    token, channel = token_block * token_tile + row, tile * TILE + column
    if row < token_tile and token < tokens and channel < stored.channels:
        epilogue.store(token, channel, sum(partial[other, row, column] for other in range(_WARPS)))
