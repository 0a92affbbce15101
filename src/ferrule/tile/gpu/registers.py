"""A thread's share of a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ferrule import lang as T
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call
from ferrule.ir.target import Target
from ferrule.ir.types import FLOAT32, DType
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import lane_of, let, unrolled
from ferrule.tile.gpu.layouts import Layout, register_counts, run_of

# An element, from the number of its register along each axis.
Elements: TypeAlias = Callable[[Sequence[Index]], Value]
# The instructions that round two float32 at once, and the first GPUs to have them.
_PAIRS = {
    "float16": ("cvt.rn.f16x2.f32", 80),
    "bfloat16": ("cvt.rn.bf16x2.f32", 80),
    "float8_e4m3fn": ("cvt.rn.satfinite.e4m3x2.f32", 89),
    "float8_e5m2": ("cvt.rn.satfinite.e5m2x2.f32", 89),
}


def vector_of(dtype: DType, lanes: int) -> str:
    return str(dtype.with_lanes(lanes))


def gather_run(elements: Elements, first: Sequence[Index], count: int, target: Target) -> Value:
    """The elements of `count` adjacent registers, as a vector."""
    lanes = [elements([*first[:-1], first[-1] + i]) for i in range(count)]
    if count == 1:
        return lanes[0]
    convert, since = _PAIRS.get(lanes[0].dtype, ("", math.inf))
    wide = [source for source in map(_narrowed_from, lanes) if source is not None]
    if len(wide) < count or target.compute_capability < since:
        return T.vector(*lanes)
    words = [T.local_scalar(f"uint{2 * lanes[0].dtype.bits}") for _ in range(count // 2)]
    for word, low, high in zip(words, wide[::2], wide[1::2], strict=True):
        T.ptx[convert](word, high, low)
    return T.reinterpret(f"{lanes[0].dtype}x{count}", T.vector(*words) if count > 2 else words[0])


def _narrowed_from(value: Value) -> Value | None:
    expr = value.expr
    is_cast = isinstance(expr, Call) and expr.op is ops.CAST and expr.args[0].type == FLOAT32
    return Value(expr.args[0]) if isinstance(expr, Call) and is_cast else None


class Registers:
    """Narrow elements that are adjacent share a word, as loads and tensor cores have them."""

    def __init__(self, name: str, dtype: DType, layout: Layout) -> None:
        self.dtype, self.layout, self.counts = dtype, layout, register_counts(layout)
        self.packing = 1 if dtype.is_bool else run_of(layout, max(4 // dtype.bytes, 1))
        self._word = f"uint{dtype.bits * self.packing}" if self.packing > 1 else str(dtype)
        current().name_hint = name
        self.words = T.alloc_local((*self.counts[:-1], self.counts[-1] // self.packing), self._word)
        current().name_hint = ""

    def __call__(self, index: Sequence[Index]) -> Value:
        word = self.words[(*index[:-1], index[-1] // self.packing)]
        if self.packing == 1:
            return word
        packed = T.reinterpret(vector_of(self.dtype, self.packing), word)
        return lane_of(packed, index[-1] % self.packing)

    def set_run(self, first: Sequence[Index], run: Value) -> None:
        """Put a vector of whole words into adjacent registers."""
        count = run.dtype.lanes // self.packing
        if self.packing > 1:
            run = T.reinterpret(self._word + f"x{count}" * (count > 1), run)
        words = let("words", run)
        for i in range(count):
            self.words[(*first[:-1], first[-1] // self.packing + i)] = lane_of(words, i)

    def get_run(self, first: Sequence[Index], count: int) -> Value:
        """Adjacent registers as a vector. They are one element, or whole words."""
        if count == 1:
            return self(first)
        start = first[-1] // self.packing
        words = [self.words[(*first[:-1], start + i)] for i in range(count // self.packing)]
        run = T.vector(*words) if words[1:] else words[0]
        return T.reinterpret(vector_of(self.dtype, count), run)

    def fill(self, elements: Elements, target: Target) -> None:
        with unrolled(self.counts, self.packing) as index:
            self.set_run(index, gather_run(elements, index, self.packing, target))

    def pin(self) -> None:
        """Keep the compiler from moving their uses past a fence or a wait of `wgmma`."""
        flat = self.words.view(-1)
        with unrolled([math.prod(self.counts) // self.packing]) as (i,):
            T.cuda.wgmma.noop_barrier(flat[i])
