"""The weights as a GPU keeps them, and their way into the tensor cores' registers.

The product is taken as y^T = W x^T, so the weights are operand A. They are packed in *weight tiles*
of TILE_N = 16 channels by TILE_K = 64 of K. In the kernels, `tile` counts these along the channels
and `step` counts them along K. A weight tile is in the order in which a warp's lanes need it: one
16-byte load gives a lane its share of several 16 x 16 fragments. How the codes lie within a word is
their decoder's affair.
"""

from __future__ import annotations

import itertools

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.gpu.decoding import Decoder, general_decoder
from ferrule.ops.matmul.stored import StoredWeights

TILE_N, TILE_K = 16, 64


def position_in_tile(lane: T.Value, register: Index) -> tuple[T.Value, Index]:
    """The channel and the first K of the two weights in one of a lane's 16 registers."""
    return lane // 4 + register % 2 * 8, register // 2 * 8 + lane % 4 * 2


@T.inline
def pack_weights(stored: StoredWeights, dtype: str) -> T.Buffer:
    """For activations of this type. Integer codes are packed alike for all."""
    tiles, steps = T.ceildiv(stored.channels, TILE_N), T.ceildiv(stored.depth, TILE_K)
    packed = ferrule.workspace((tiles, steps, stored.bits // 4, 32, 4), "uint32")
    stored.check_codes()
    _pack_weights(stored, general_decoder(stored, dtype), packed)
    return packed


@T.inline
def _pack_weights(stored: StoredWeights, decoder: Decoder, packed: T.Buffer) -> None:
    tiles, steps, loads = packed.shape[:3]
    per_word = 16 // stored.bits
    T.device_entry("pack_weights")
    tile, step = divmod(T.cta_id([tiles * steps]), steps)
    part, lane, load = T.thread_id([4, 32, loads])
    word = T.uint32(0)
    for i, half in itertools.product(range(per_word), range(2)):
        row, column = position_in_tile(lane, (load * 4 + part) * per_word + i)
        channel, k = tile * TILE_N + row, step * TILE_K + column + half
        if channel < stored.channels and k < stored.depth:
            word |= decoder.packed(stored.code(channel, k), i, half)
    packed[tile, step, load, lane, part] = word


@T.inline
def load_weight_tile(start: T.Buffer, bits: int) -> list[T.Value]:
    """A lane's words of a weight tile, from a flat buffer that starts with the first of them."""
    quads = [start.vload([load * 128], "uint32x4") for load in range(bits // 4)]
    return [quad[i] for quad in quads for i in range(4)]
