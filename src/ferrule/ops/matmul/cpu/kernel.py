"""The kernel for CPUs.

`panels.py` says what panels and spans are. A task multiplies one panel by a run of tokens, a span
at a time, so that the span's weights stay in L1 while every register tile of tokens uses them. A
token's result does not depend on the other tokens, nor on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

import ml_dtypes

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Condition, Index
from ferrule.ops.matmul.cpu.activations import Activations
from ferrule.ops.matmul.cpu.panels import LINE_WORDS, LONGEST_SPAN, Spans, panel_shape
from ferrule.ops.matmul.epilogue import DTYPES, Epilogue
from ferrule.ops.matmul.stored import FLOAT_CODES, StoredWeights

_TILES = (6, 4, 2, 1)  # Of tokens. The first makes as many sums as the registers hold.
MOST_TOKENS_PER_TASK = 132
_SPANS_AHEAD = 2  # How far ahead scales and zero points are prefetched,
_WORDS_AHEAD = 1024  # and codes.
_PREFETCHING_TOKENS = 24  # By then the next codes have come, and more requests only crowd L1.
# A float with this exponent counts in ones, so a code becomes a number by being set into it.
_COUNTER, _COUNTER_BITS = 2.0**23, 0x4B000000
# These have a dot product of two bytes (pmaddubsw), but none of four (VNNI).
_PAIRWISE_ARCHS = ("x86-64-v3", "x86-64-v4")
_WORDS_IN_16_BITS = 4  # A word adds up to 4 * 15 * 128 to a lane.


@T.inline
def multiply_on_cpu(
    x: T.Buffer,
    panels: tuple[T.Buffer, ...],
    stored: StoredWeights,
    epilogue: Epilogue,
    rounds_x: Condition,
) -> None:
    vectors, lanes = panel_shape()
    width, tokens, panel_count = vectors * lanes, x.shape[0], panels[0].shape[0]
    spans = Spans(stored)
    activations = Activations(x, spans, rounds_x)
    runs = T.ceildiv(tokens, MOST_TOKENS_PER_TASK)
    run_length = T.ceildiv(tokens, runs * _TILES[0]) * _TILES[0]
    for task in T.parallel(panel_count * runs):
        run, panel = divmod(task, panel_count)
        first = run * run_length
        count = T.min(tokens - first, run_length)
        columns = T.min(stored.channels - panel * width, width)
        store = partial(_store_rows, epilogue, channel=panel * width, columns=columns)
        multiply_panel(panels, panel, stored, activations, first, count, rounds_x, store)


@T.inline
def multiply_panel(
    panels: tuple[T.Buffer, ...],
    panel: Index,
    stored: StoredWeights,
    activations: Activations,
    first: Index,
    count: Index,
    rounds_x: Condition,
    store: Callable[[T.Buffer, Index], None],
) -> None:
    """One task, for `count` tokens. `store` gets some rows of sums, and the token of the first."""
    (vectors, lanes), span_count = panel_shape(), panels[0].shape[1]
    results = T.alloc_local((MOST_TOKENS_PER_TASK, vectors), f"float32x{lanes}")
    decoded = T.alloc_local((LONGEST_SPAN, vectors), f"float32x{lanes}")
    for i in range(count * vectors):
        results.view(-1)[i] = 0.0
    for index in range(span_count):
        factors_ahead, codes_ahead = _rows_ahead(panels[0], panel, index, count)
        kind = _FloatSpan if stored.is_float else _Span
        span = kind(panels, panel, index, codes_ahead, stored.bits, activations, first, results)
        for factors in panels[1:]:
            _prefetch_row(factors, factors_ahead)
        if count > 1 and not rounds_x:
            span.decode(decoded)
        token = T.int64(0)
        while token < count:
            size = _next_tile(count - token)
            for tile in _TILES:
                if size != tile:
                    pass
                elif rounds_x:
                    span.add_rounded(token, tile)
                elif tile == 1 and count == 1:
                    span.add_exact(token, tile, None)
                else:
                    span.add_exact(token, tile, decoded)
            if index == span_count - 1:  # The next tile's arithmetic hides these stores.
                store(results.view("float32")[token:, :][:size, :], first + token)
            token += size


@T.inline
def _next_tile(tokens: T.Value) -> Index:
    """4 + 4 beats 6 + 2, since a tile of 2 waits on its own sums."""
    return 6 if tokens >= 6 and tokens != 8 else 4 if tokens >= 4 else T.min(tokens, 2)


def _each(count: Index) -> Iterable[T.Value]:
    """A loop that the C++ compiler unrolls, which is quicker than parsing every turn."""
    return T.serial(count, unroll=True)


@T.inline
def _rows_ahead(codes: T.Buffer, panel: Index, index: Index, tokens: Index) -> tuple[Index, Index]:
    """The row of factors, and the first row of codes, that a span prefetches."""
    panel_count, span_count, rows = codes.shape[:3]
    # In memory, the spans after a panel's last are the next panel's.
    span, last = panel * span_count + index, panel_count * span_count - 1
    # One token streams its codes. More read a span in one burst, so all the next must be there.
    distance = T.max(_WORDS_AHEAD // math.prod(panel_shape()), 0 if tokens == 1 else rows)
    return T.min(span + _SPANS_AHEAD, last), T.min(span * rows + distance, last * rows)


@T.inline
def _prefetch_row(array: T.Buffer, row: Index) -> None:
    width = math.prod(panel_shape())
    for line in _each(1 if array.dtype == "uint8" else T.ceildiv(width, LINE_WORDS)):
        T.ptx["prefetch.global.L2"](array.view(-1).ptr_to([row * width + line * LINE_WORDS]))


def _multiply_add(a: T.Value, b: T.Value, c: T.Value) -> T.Value:
    # Without the instruction, a fused one is a call to the C library.
    return a * b + c if ferrule.target().arch == "x86-64" else T.fma(a, b, c)


def _shift_of(position: Index) -> T.Value:
    """Where in its word a code starts."""
    return T.uint32(position % 4 * 8 + position // 4 * 4)


@T.meta_class
class _Span:
    """One span of one panel. Its products are added to `results`, which start at token `first`."""

    def __init__(
        self,
        panels: tuple[T.Buffer, ...],
        panel: Index,
        index: Index,
        row_ahead: Index,
        bits: int,
        x: Activations,
        first: Index,
        results: T.Buffer,
    ) -> None:
        self.vectors, self.lanes = panel_shape()
        self.floats, self.per_word = f"float32x{self.lanes}", 32 // bits
        self.bits, self.index, self.x, self.first, self.results = bits, index, x, first, results
        self.codes, self.scales, *self.points = (each[panel, index, :] for each in panels)
        self.words = self.codes.shape[0]
        self.all_codes, self.row_ahead = panels[0], row_ahead

    def load(self, word: Index, i: Index) -> T.Value:
        return self.codes.vload([word, i * self.lanes], f"uint32x{self.lanes}")

    def scale(self, i: Index) -> T.Value:
        return self.scales.vload([i * self.lanes], self.floats)

    def point(self, i: Index) -> T.Value:
        return T.cast(self.points[0].vload([i * self.lanes], f"uint8x{self.lanes}"), self.floats)

    @T.inline
    def offsets(self) -> T.Buffer | None:
        offsets = T.alloc_local((self.vectors,), self.floats)
        for i in _each(self.vectors):
            offsets[i] = self.point(i) + _COUNTER
        return offsets

    def weights(self, word: Index, position: Index, i: Index, offsets: T.Buffer | None) -> T.Value:
        """Codes less zero points, exactly."""
        assert offsets is not None
        codes = self.load(word, i) >> _shift_of(position) & (1 << self.bits) - 1
        return T.reinterpret(self.floats, codes | _COUNTER_BITS) - offsets[i]

    def prefetch(self, word: Index) -> None:
        """Spread over the arithmetic, these keep memory busy all the time."""
        _prefetch_row(self.all_codes, self.row_ahead + word)

    @T.inline
    def decode(self, decoded: T.Buffer) -> None:
        offsets = self.offsets()
        for word in T.serial(self.words, unroll=False):
            for i in _each(self.vectors):
                for position in _each(self.per_word):
                    decoded[word * self.per_word + position, i] = self.weights(
                        word, position, i, offsets
                    )

    @T.inline
    def add_exact(self, token: Index, size: int, decoded: T.Buffer | None) -> None:
        """Without `decoded`, each weight goes straight from its code to its product."""
        sums = T.alloc_local((size, self.vectors), self.floats)
        for j in _each(sums.size):
            sums.view(-1)[j] = 0.0
        x, results = self.x.floats[self.index, :], self.results[token:, :]
        is_largest = T.meta_var(size == _TILES[0])
        next_tile = x[T.min(self.first + token + size, x.shape[0] - size) :, :].view(-1)
        if decoded is None:
            offsets = self.offsets()
        for word in T.serial(self.words, unroll=False):
            if token < _PREFETCHING_TOKENS:
                self.prefetch(word)
            if is_largest:
                for i in T.unroll(0, size * self.per_word, LINE_WORDS):
                    T.ptx["prefetch.global.L1"](next_tile.ptr_to([word * size * self.per_word + i]))
            for position in T.serial(self.per_word, unroll=decoded is None or is_largest):
                k = word * self.per_word + position
                for j in _each(size):
                    value = T.Broadcast(x[self.first + token + j, k], self.lanes)
                    for i in _each(self.vectors):
                        weights = (
                            self.weights(word, position, i, offsets)
                            if decoded is None
                            else decoded[k, i]
                        )
                        sums[j, i] = _multiply_add(value, weights, sums[j, i])
        for i in _each(self.vectors):
            scale = self.scale(i)
            for j in _each(size):
                x_scale = T.Broadcast(self.x.scales[self.index, self.first + token + j], self.lanes)
                results[j, i] = _multiply_add(sums[j, i] * scale, x_scale, results[j, i])

    @T.inline
    def sum_words(
        self,
        row: Index,
        start: Index,
        stop: Index,
        dot: Callable[[T.Value, T.Value, T.Value], T.Value],
        sums: T.Buffer,
    ) -> None:
        """Adds the products of some words' codes and the rounded tokens from `row` on."""
        halves, bytes_ = 8 // self.bits, f"int8x{4 * self.lanes}"
        x, codes = self.x.words[self.index, :], T.alloc_local((self.vectors,), f"u{bytes_}")
        for word in T.serial(start, stop, unroll=False):
            self.prefetch(word)
            for half in T.serial(halves, unroll=False):
                for i in _each(self.vectors):
                    words = self.load(word, i)
                    codes[i] = T.reinterpret(
                        f"u{bytes_}",
                        words if halves == 1 else words >> T.uint32(4 * half) & 0x0F0F0F0F,
                    )
                for j in _each(sums.shape[0]):
                    four = T.Broadcast(x[row + j, word * halves + half], self.lanes)
                    for i in _each(self.vectors):
                        sums[j, i] = dot(codes[i], T.reinterpret(bytes_, four), sums[j, i])

    @T.inline
    def sum_in_pairs(self, row: Index, sums: T.Buffer) -> None:
        """Products of 4-bit codes are small enough to be summed in 16 bits, for a few words."""
        halves = f"int16x{2 * self.lanes}"
        for start in T.serial(0, self.words, _WORDS_IN_16_BITS, unroll=False):
            pairs = T.alloc_local(sums.shape, halves)
            for j in _each(pairs.size):
                pairs.view(-1)[j] = 0
            self.sum_words(row, start, T.min(start + _WORDS_IN_16_BITS, self.words), T.dot2, pairs)
            for j in _each(pairs.size):
                sums.view(-1)[j] = T.dot2(pairs.view(-1)[j], T.cast(1, halves), sums.view(-1)[j])

    @T.inline
    def add_rounded(self, token: Index, size: int) -> None:
        sums = T.alloc_local((size, self.vectors), f"int32x{self.lanes}")
        for j in _each(sums.size):
            sums.view(-1)[j] = 0
        row = self.first + token
        if self.bits == 4 and ferrule.target().arch in _PAIRWISE_ARCHS:
            self.sum_in_pairs(row, sums)
        else:
            self.sum_words(row, 0, self.words, T.dot4, sums)
        # These whole numbers are below 2 ** 24, so floats hold them exactly.
        for i in _each(self.vectors):
            scale, point = self.scale(i), self.point(i)
            for j in _each(size):
                negated_sum = T.Broadcast(-self.x.sums[self.index, row + j], self.lanes)
                product = _multiply_add(point, negated_sum, T.cast(sums[j, i], self.floats))
                self.results[token + j, i] = _multiply_add(
                    product, scale * self.x.scales[self.index, row + j], self.results[token + j, i]
                )


class _FloatSpan(_Span):
    """A span of FP8 or FP4 codes."""

    def offsets(self) -> None:
        return None

    @T.inline
    def weights(self, word: Index, position: Index, i: Index, offsets: T.Buffer | None) -> T.Value:
        """No step makes a subnormal float32, which some CPUs take very long to multiply."""
        integers, facts = f"int32x{self.lanes}", ml_dtypes.finfo(FLOAT_CODES[self.bits])
        exponent_bits, least_exponent = T.meta_var((facts.nexp, facts.minexp))
        raised = self.load(word, i) << T.uint32(32 - self.bits) - _shift_of(position)
        magnitude = raised >> 8 - exponent_bits & (1 << self.bits - 1) - 1 << 23 - facts.nmant
        normal = magnitude + (126 + least_exponent << 23)
        # This is right for a subnormal code, and for any other it is no less than `normal`.
        subnormal = T.reinterpret(self.floats, normal + (1 << 23)) - 2.0**least_exponent
        least = T.min(T.reinterpret(integers, normal), T.reinterpret(integers, subnormal))
        return T.reinterpret(self.floats, T.reinterpret(raised.dtype, least) | raised & 1 << 31)


@T.inline
def _store_rows(
    epilogue: Epilogue, sums: T.Buffer, first: Index, channel: Index, columns: Index
) -> None:
    """As `epilogue.store`, with the choice of types outside the loops so that they vectorise."""
    addends = T.alloc_local(sums.shape[1:], "float32")
    for i in range(addends.size):
        addends[i] = -0.0
    for row in range(sums.shape[0]):
        if epilogue.beta != 0 and (row == 0 or epilogue.c_rows > 1):
            start = epilogue.start_of_c(first + row)
            if epilogue.c_columns == 1:
                addend = epilogue.beta * epilogue.c.load(start)
                for i in range(addends.size):
                    addends[i] = addend
            else:
                for dtype_index, dtype in enumerate(DTYPES):
                    if epilogue.c.dtype_index == dtype_index:
                        c = epilogue.c.view(dtype)[start + channel :]
                        for i in T.serial(columns, unroll=False):
                            addends[i] = epilogue.beta * T.float32(c[i])
        for dtype_index, dtype in enumerate(DTYPES):
            if epilogue.y.dtype_index == dtype_index:
                y = epilogue.y.view(dtype)[T.int64(first + row) * epilogue.channels + channel :]
                for i in T.serial(columns, unroll=False):
                    y[i] = sums[row, i] * epilogue.alpha + addends[i]
