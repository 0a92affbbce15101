"""The fallback on CUDA cores, for whatever the tensor-core kernels cannot take."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.fragments import TILE_K, TILE_N, load_weight_tile, position_in_tile
from ferrule.ops.matmul.stored import StoredWeights

_WARPS, _TOKENS = 8, 4
_TWO_TO_23 = 0x4B000000  # A float32 whose lowest mantissa bit is worth 1.


@T.inline
def multiply_in_float32(
    x: T.Buffer, packed: T.Buffer, stored: StoredWeights, epilogue: Epilogue
) -> None:
    tokens, bits = x.shape[0], stored.bits
    depth, group_size = T.int32(stored.depth), T.int32(stored.group_size)
    tiles, steps = packed.shape[0], T.int32(packed.shape[1])
    T.device_entry("multiply_in_float32")
    token_cta, tile = divmod(T.cta_id([tiles * T.ceildiv(tokens, _TOKENS)]), tiles)
    lane, warp = T.thread_id([32, _WARPS])
    rows = [T.min(token_cta * _TOKENS + i, tokens - 1) for i in range(_TOKENS)]
    channels = [
        T.min(tile * TILE_N + lane // 4 + half * 8, stored.channels - 1) for half in range(2)
    ]
    sums = T.alloc_local((_TOKENS, 2), "float32")
    for j in T.unroll(sums.size):
        sums.view(-1)[j] = 0.0

    def weight(words: list[T.Value], register: int, half: int, group: T.Value) -> T.Value:
        channel, (word, place) = channels[register % 2], divmod(register, 16 // bits)
        code = words[word] >> (place * bits + half * 16) & ((1 << bits) - 1)
        offset = 2.0**23 + stored.zero_point(channel, group)
        return (T.reinterpret("float32", code | _TWO_TO_23) - offset) * stored.scale(channel, group)

    for step in T.serial(warp, steps, _WARPS, unroll=False):
        words = load_weight_tile(packed[tile, step, :].view(-1)[lane * 4 :], bits)
        for register in T.unroll(0, 16, 2):
            for half in T.unroll(2):
                k = step * TILE_K + position_in_tile(lane, register)[1] + half
                if k < depth:
                    group = T.uint32(k) // T.uint32(group_size)
                    weights = [weight(words, register + i, half, group) for i in range(2)]
                    for token, row in enumerate(rows):
                        value = T.float32(x[row, k])
                        for i in T.unroll(2):
                            sums[token, i] = T.fma(value, weights[i], sums[token, i])

    partial = T.alloc_shared((_WARPS, _TOKENS, TILE_N), "float32")
    for token in T.unroll(_TOKENS):
        for i in T.unroll(2):
            total = T.cuda.warp_sum(sums[token, i], 4)
            if lane % 4 == 0:
                partial[warp, token, lane // 4 + i * 8] = total
    T.cuda.cta_sync()
    row, column = divmod(warp * 32 + lane, TILE_N)
    token, channel = token_cta * _TOKENS + row, tile * TILE_N + column
    if row < _TOKENS and token < tokens and channel < stored.channels:
        epilogue.store(token, channel, sum(partial[other, row, column] for other in range(_WARPS)))
