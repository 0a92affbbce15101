"""The weights as CPUs read them.

A *panel* holds as many channels as a few SIMD vectors have lanes. A lane owns a channel, so nothing
is summed across lanes. Each lane is a word of unsigned codes that are neighbours along K: its bytes
are four in a row, as a dot-product instruction wants them, and with 4 bits the bytes' high halves
are the next four.

K is cut into *spans* of at most 128, each of which lies within one group and is padded to whole
words.
"""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index
from ferrule.ops.matmul.stored import StoredWeights

LONGEST_SPAN = 128
LINE_WORDS = 16  # In a line of the cache.


def panel_shape() -> tuple[int, int]:
    """The vectors in a panel's row, and the lanes in each."""
    target = ferrule.target()
    has_32_registers = target.vector_bytes == 64 or target.arch == "aarch64"
    return 4 if has_32_registers else 2, target.vector_bytes // 4


@T.meta_class
class Spans:
    def __init__(self, stored: StoredWeights) -> None:
        self.depth, self.group_size = stored.depth, stored.group_size
        self.per_group, self.count, self.length = _cut(stored)
        self.words = self.length * stored.bits // 32

    @T.inline
    def extent(self, span: Index) -> tuple[Index, Index]:
        """Where a span starts along K, and how much of it is not padding."""
        group, part = divmod(span, self.per_group)
        start = group * self.group_size + part * self.length
        stop = T.min((group + 1) * self.group_size, self.depth)
        return start, T.max(T.min(stop - start, self.length), 0)


@T.inline
def _cut(stored: StoredWeights) -> tuple[Index, Index, Index]:
    per_group = T.ceildiv(stored.group_size, LONGEST_SPAN)
    count = T.max(stored.groups, 1) * per_group  # The last span stores the results.
    length = T.min(T.ceildiv(stored.group_size, 8 * per_group) * 8, LONGEST_SPAN)
    return per_group, count, length


@T.inline
def pack_panels(stored: StoredWeights) -> tuple[T.Buffer, ...]:
    """The codes and scales of each span of each panel, and for integer codes the zero points."""
    stored.check_codes()
    vectors, lanes = panel_shape()
    width, bits, per_word, spans = vectors * lanes, stored.bits, 32 // stored.bits, Spans(stored)
    panels, row_bytes = T.ceildiv(stored.channels, width), T.ceildiv(stored.depth * bits, 8)
    codes = ferrule.workspace((panels, spans.count, spans.words, width), "uint32")
    scales = ferrule.workspace((panels, spans.count, width), "float32")
    points = None if stored.is_float else ferrule.workspace(scales.shape, "uint8")
    signs = stored.sign_bits
    for panel in T.parallel(panels):
        for span in range(spans.count):
            (start, length), group = spans.extent(span), span // spans.per_group
            whole_words = length // per_word if start * bits % 8 == 0 else 0
            for column in T.serial(width, unroll=False):
                # The last panel is padded with copies of the last channel.
                channel = T.min(panel * width + column, stored.channels - 1)
                point = stored.zero_point(channel, group)
                scales[panel, span, column] = stored.scale(channel, group)
                if points is not None:
                    points[panel, span, column] = point
                first_byte = channel * row_bytes + start * bits // 8
                for index in T.serial(spans.words, unroll=False):
                    word = T.uint32(0)
                    if index < whole_words:
                        for i in T.unroll(4):
                            word |= (
                                T.uint32(T.uint8(stored.weight[first_byte + index * 4 + i]))
                                << 8 * i
                            )
                        word ^= signs
                    else:
                        for i in T.serial(per_word, unroll=False):
                            k = index * per_word + i
                            code = (
                                stored.code(channel, start + k)
                                if k < length
                                else T.uint32(T.min(point, (1 << bits) - 1))
                            )
                            word |= code << T.uint32(i * bits)
                    codes[panel, span, index, column] = (
                        word if bits == 8 else _spread(word & 0xFFFF) | _spread(word >> 16) << 4
                    )
    return (codes, scales) if points is None else (codes, scales, points)


def _spread(nibbles: T.Value) -> T.Value:
    """Four nibbles as the low halves of four bytes."""
    pairs = (nibbles | nibbles << 8) & 0x00FF00FF
    return (pairs | pairs << 4) & 0x0F0F0F0F
