"""x, laid out span by span to match the panels, as float32 or rounded to int8."""

from __future__ import annotations

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition
from ferrule.ops.matmul.cpu.panels import LONGEST_SPAN, Spans

_TOKENS_PER_TASK = 16
_LEAST_RANGE = 8 << 23  # The bits of 2 ** -119, which keeps 127 / range finite.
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
            run = T.alloc_local((LONGEST_SPAN,), "float32")
            for i in range(length):
                run[i] = x[row, start + i]
            for i in range(length, spans.length):
                run[i] = 0.0
            # Compared as integers, a NaN is the largest, and so reaches the result.
            largest = _LEAST_RANGE
            for i in range(spans.length):
                largest = T.max(largest, T.reinterpret("int32", run[i]) & 0x7FFFFFFF)
            if not is_rounded:
                scale = _HEADROOM if largest >= _HUGE else 1.0
                for i in range(spans.length):
                    floats[span, row, i] = run[i] * (1.0 / scale)
                scales[span, row] = scale
                continue
            steps, total = 127.0 / T.reinterpret("float32", largest), 0
            for i in range(spans.length):
                code = T.int8(T.reinterpret("int32", run[i] * steps + _ROUNDER))
                codes[span, row, i] = code
                total += code
            scales[span, row], sums[span, row] = T.reinterpret("float32", largest) / 127.0, total
    return floats, words, scales, sums
