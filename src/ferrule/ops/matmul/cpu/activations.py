"""x, laid out span by span to match the panels, as float32 or rounded to int8."""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.cpu.panels import LINE_WORDS, LONGEST_SPAN, Spans

_TOKENS_PER_TASK = 16
_TOKENS_AHEAD = 2  # How far ahead rows are prefetched.
# Below 2 ** -119, whose bits are these, 127 over a span's range may not be finite.
_TINY, _BOOST = 127 - 119 << 23, 2.0**30
# A span's codes add up to under 2 ** 16, and meet their scale only after the sum. So an x from
# 2 ** 112, whose bits are these, is made smaller until then.
_HUGE, _HEADROOM = 127 + 112 << 23, 2.0**16
_ROUNDER = 1.5 * 2**23  # Added to a small float, it leaves the nearest integer in the low bits.


@T.meta_class
class Activations:
    """A span is `scales` times `floats`, or when rounded, times the codes in `words`.

    What the chosen form does not use is empty.
    """

    def __init__(self, x: T.Buffer, spans: Spans, is_rounded: Condition) -> None:
        self.floats, self.words, self.scales, self.sums = _stage(x, spans, is_rounded)


@T.inline
def _stage(
    x: T.Buffer, spans: Spans, is_rounded: Condition
) -> tuple[T.Buffer, T.Buffer, T.Buffer, T.Buffer]:
    tokens = x.shape[0]
    exact, rounded = 0 if is_rounded else spans.count, spans.count if is_rounded else 0
    floats = ferrule.workspace((exact, tokens, spans.length), "float32")
    words = ferrule.workspace((rounded, tokens, spans.length // 4), "int32")
    scales = ferrule.workspace((spans.count, tokens), "float32")
    sums = ferrule.workspace((rounded, tokens), "float32")
    codes = T.decl_buffer(
        (rounded, tokens, spans.length), "int8", data=T.reinterpret(T.handle("int8"), words.data)
    )
    for task in T.parallel(T.ceildiv(tokens, _TOKENS_PER_TASK)):
        first = task * _TOKENS_PER_TASK
        for token, span in T.grid(T.min(tokens - first, _TOKENS_PER_TASK), spans.count):
            row, (start, length) = first + token, spans.extent(span)
            if not is_rounded:
                ahead = T.min(row + _TOKENS_AHEAD, tokens - 1)
                for i in T.serial(0, length, LINE_WORDS, unroll=False):
                    T.ptx["prefetch.global.L1"](floats.ptr_to([span, ahead, i]))
                    T.ptx["prefetch.global.L1"](x.ptr_to([ahead, start + i]))
                largest = _copy(x[row, start:], length, floats[span, row, :])
                scales[span, row] = _HEADROOM if largest >= _HUGE else 1.0
                for i in T.serial(length if largest >= _HUGE else 0, unroll=False):
                    floats[span, row, i] *= 1.0 / _HEADROOM
                continue
            run = T.alloc_local((LONGEST_SPAN,), "float32")
            largest = _copy(x[row, start:], length, run[: spans.length])
            top = T.reinterpret("float32", largest)
            scale, steps, total = top / 127.0, 127.0 / top if largest else 0.0, 0
            if 0 < largest < _TINY:
                scale += 2.0**-149  # With so few bits, it must not be rounded down.
                steps = 1.0 / (scale * _BOOST)
                for i in T.serial(length, unroll=False):
                    run[i] *= _BOOST
            for i in range(spans.length):
                code = T.int8(T.reinterpret("int32", run[i] * steps + _ROUNDER))
                codes[span, row, i] = code
                total += code
            scales[span, row], sums[span, row] = scale, total
    return floats, words, scales, sums


@T.inline
def _copy(source: T.Buffer, length: Index, target: T.Buffer) -> Index:
    """Fills the rest of `target` with zeros, and gives the bits of the largest magnitude."""
    largest = 0
    for i in range(length):
        value = T.float32(source[i])
        target[i] = value
        # Compared as integers, a NaN is the largest, and so reaches the result.
        largest = T.max(largest, T.reinterpret("int32", value) & 0x7FFFFFFF)
    for i in range(length, target.size):
        target[i] = 0.0
    return largest
