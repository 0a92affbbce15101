"""The values that inputs hold."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.conformance.cases.case import (
    Array,
    Case,
    Shape,
    Style,
    Subject,
    are_equal,
    is_float,
    type_of,
)
from ferrule.ir.types import FLOAT16, SCALARS, DType
from ferrule.runtime.tensor import numpy_dtype

_FLOAT_STYLES: tuple[Style, ...] = (
    *("negative", "round", "small", "large", "large negative"),
    *("wide", "extreme", "extreme negative", "non-finite"),
)
_INTEGER_STYLES: tuple[Style, ...] = ("negative", "round", "wide", "large negative", "extreme")
_STYLES_BEYOND_EXAMPLES: tuple[Style, ...] = ("negative", "small", "large")
_FAR_INDEX = 20_011
_LONG = 1000
_LEAST_ELEMENTS = 64  # For a typical result to be known.


def safe_exponents(dtype: DType) -> tuple[int, int]:
    """Between these powers of two, a kernel's squares and products fit the type it works in."""
    return (-6, 7) if dtype == FLOAT16 else (-24, 24)


def usual(rng: np.random.Generator, dtype: str, shape: Shape) -> Array:
    """A quarter of the values are zero. Integers are small, as they are often indices."""
    values: Any
    if SCALARS[dtype].is_float:
        values = rng.standard_normal(shape) * (rng.random(shape) > 0.25)
    else:
        values = rng.integers(0, 2 if dtype == "bool" else 4, shape)
    return np.asarray(values).astype(numpy_dtype(dtype))


def like(subject: Subject, old: Array, shape: Shape) -> Array:
    return old if shape == old.shape else drawn(subject, old, shape)


def drawn(subject: Subject, old: Array, shape: Shape) -> Array:
    """Drawing from an example's own values keeps them within the plugin's domain."""
    if old.size and subject.has_examples:
        return np.asarray(subject.rng.choice(old.ravel(), shape))
    return usual(subject.rng, old.dtype.name, shape)


def converted(subject: Subject, values: Array, dtype: str) -> Array:
    if values.dtype.name == dtype:
        return values
    if not subject.has_examples:
        return usual(subject.rng, dtype, values.shape)
    if not SCALARS[dtype].is_float and is_float(values):
        lowest = -25 * (SCALARS[dtype].kind == "int")
        values = np.round(np.clip(np.nan_to_num(values.astype(np.float64)), lowest, 25) * 4)
    with np.errstate(all="ignore"):
        return np.asarray(np.asarray(values, np.float64), order="C").astype(numpy_dtype(dtype))


def other_values(subject: Subject, case: Case) -> Iterator[Case]:
    """The case again in each style."""
    free = [index for index in range(len(case.inputs)) if _is_free(subject, case, index)]
    styles = _FLOAT_STYLES if any(is_float(_at(case, i)) for i in free) else _INTEGER_STYLES
    if subject.has_examples:
        styles = _STYLES_BEYOND_EXAMPLES
    for style in styles if free else ():
        new = _restyled(subject, case, style, free)
        yield replace(new, is_doubtful=subject.has_examples or style == "non-finite")


def one_other_style(subject: Subject, case: Case) -> Iterator[Case]:
    free = [index for index in range(len(case.inputs)) if _is_free(subject, case, index)]
    if free and not subject.has_examples and case.size >= _LEAST_ELEMENTS:
        yield _restyled(subject, case, "round" if subject.rng.random() < 0.5 else "wide", free)


def sparse(subject: Subject, case: Case) -> Iterator[Case]:
    """Zeros but for the ends of a long axis, since 16 bits hide a few lost terms among many."""
    inputs = list(case.inputs)
    for index, x in enumerate(case.inputs):
        if x is None or not is_float(x) or x.itemsize > 2 or max(x.shape, default=0) < _LONG:
            continue
        if not subject.has_examples or ((x <= 0).any() and (x >= 0).any()):
            inputs[index] = thinned = x.copy()
            np.moveaxis(thinned, int(np.argmax(x.shape)), 0)[2:-2] = 0
    if any(new is not old for new, old in zip(inputs, case.inputs, strict=True)):
        yield Case(case.fields, tuple(inputs), style="sparse", baseline=case)


def _restyled(subject: Subject, case: Case, style: Style, chosen: Sequence[int]) -> Case:
    landmarks = [
        value
        for value in case.all_fields(subject.creator).values()
        if isinstance(value, int | float) and math.isfinite(value)
    ]
    inputs = list(case.inputs)
    for index in chosen:
        old = _at(case, index)
        draw = _floats if is_float(old) else _integers
        values = draw(subject.rng, type_of(old), old.size, style, landmarks)
        inputs[index] = values.astype(old.dtype).reshape(old.shape)
    return Case(case.fields, tuple(inputs), old_fields=case.old_fields, style=style, baseline=case)


def _at(case: Case, index: int) -> Array:
    values = case.inputs[index]
    assert values is not None
    return values


def _is_free(subject: Subject, case: Case, index: int) -> bool:
    """Whether any value of its type may stand in this input."""
    x = case.inputs[index]
    if x is None or case.infos(subject.creator)[index].shape_length or type_of(x).is_bool:
        return False
    return is_float(x) or not (subject.has_examples or _is_index(subject, case, index))


def _is_index(subject: Subject, case: Case, index: int) -> bool:
    """Whether the reference treats an integer input as an index, a length, a count or a shift."""
    x = _at(case, index)

    def answer(value: int) -> tuple[list[Array] | None, float]:
        inputs = (*case.inputs[:index], np.full_like(x, value), *case.inputs[index + 1 :])
        start = time.thread_time()
        return subject.answer(Case(case.fields, inputs)), time.thread_time() - start

    far = min(_FAR_INDEX, type_of(x).highest)
    (near_results, near_seconds), (results, seconds) = answer(1), answer(far)
    if near_results is None or results is None:
        return True
    grows = sum(y.size for y in results) > 4 * sum(y.size for y in near_results) + 4 * case.size
    if grows or seconds > 0.02 + 50 * near_seconds:
        return True
    # Past the end of an axis or of a word, a length or a shift makes no more difference.
    others = [other for other in case.tensors if other is not x]
    is_auxiliary = any(is_float(other) or other.size > x.size for other in others)
    is_shift = bool(others) and index > 0 and not any(y.any() for y in results)
    return (is_auxiliary or is_shift) and are_equal(results, answer(far - 1)[0])


def _planted(rng: np.random.Generator, values: Array, special: Sequence[Any], share: int) -> Array:
    """With one in `share` of the values replaced, by each of the special ones in turn."""
    places = rng.permutation(values.size)[: max(values.size // share, 1)]
    values[places] = np.resize(rng.permutation(np.array(special, values.dtype)), places.size)
    return values


def _floats(
    rng: np.random.Generator, dtype: DType, count: int, style: Style, landmarks: Sequence[float]
) -> Array:
    largest, (low, high) = dtype.largest_finite, safe_exponents(dtype)
    top = math.log2(largest)
    smallest = 2.0 ** (2 - math.ceil(top) - dtype.mantissa_bits)
    normal, signs = rng.standard_normal(count), rng.choice((-1.0, 1.0), count)

    def between(low: float, high: float) -> Array:
        return np.exp2(rng.uniform(low, high - 1e-9, count))

    match style:
        case "negative":
            values = -abs(normal)
        case "round":  # Ties of every kind. The others are larger, so that a maximum is not round.
            ties = [*np.arange(-2.5, 3, 0.5), -0.0, *landmarks, *np.negative(landmarks)]
            values = _planted(rng, signs * rng.uniform(3, 7, count), ties, 3)
        case "small":
            values = normal * 2.0 ** max(low + 1, -11)
        case "large":  # Enough for exp to overflow.
            values = rng.uniform(-128, 128, count)
        case "large negative":
            values = rng.uniform(-128, -104, count) * rng.uniform(0.2, 1, count) ** (normal > 2.5)
        case "wide":
            values = signs * between(max(low, math.log2(smallest)), min(high, top))
        case "extreme":
            ends = (largest, -largest, smallest, -smallest, 0.0)
            values = _planted(rng, signs * between(math.log2(smallest), top), ends, 8)
        case "extreme negative":
            values = -between(top * 0.85, top)
        case _:
            return _planted(rng, normal, (np.nan, np.inf, -np.inf), 16)
    return np.clip(values, -largest, largest)


def _integers(
    rng: np.random.Generator, dtype: DType, count: int, style: Style, landmarks: Sequence[float]
) -> Array:
    lowest, highest, kind = dtype.lowest, dtype.highest, numpy_dtype(str(dtype))
    if style in ("negative", "round", "small", "non-finite"):
        values = rng.integers(max(lowest, -9), 0 if style == "negative" and lowest else 10, count)
        near = [n + step for n in map(round, landmarks) for step in (-1, 0, 1)]
        near = [n for n in near if lowest <= n <= highest and style == "round"]
        return _planted(rng, values.astype(kind), near, 4) if near else values
    if dtype.bits == 64 and "extreme" not in style:  # A float64 in a reference holds all of these.
        lowest, highest = lowest >> 15, highest >> 15
    if "negative" in style:  # For an unsigned type, those that a signed one takes for negative.
        ends = (lowest, lowest // 2) if lowest else (highest // 2, highest)
        return np.asarray(rng.integers(*ends, count, kind))
    values = rng.integers(lowest, highest, count, kind, endpoint=True)
    if style == "large":
        return np.asarray(values)
    shifts = rng.integers(0, highest.bit_length(), count).astype(kind)
    return _planted(rng, values >> shifts, (lowest, highest, lowest + 1, highest - 1, 0), 8)
