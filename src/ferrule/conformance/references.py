"""What a reference gives for a case, and how far that moves when its inputs are rounded."""

from __future__ import annotations

import contextlib
import numbers
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule.conformance.cases.case import Array, Case, is_float, run_reference, type_of
from ferrule.plugins.calling.access import class_of, instance_of
from ferrule.plugins.calling.library import Creator

# The types that the reference is given, from the most telling to those that it must accept.
_Form: TypeAlias = Literal["all floats", "wide", "own"]
# Smaller integers are exact in every float type that a kernel computes in.
_EXACT_INTEGERS = 256


@dataclass
class Spread:
    """Of one output, over the runs on jittered inputs."""

    centre: Array  # The result for the inputs themselves, in the widest types that it takes.
    low: Array
    high: Array
    shapes: set[tuple[int, ...]]


class Expectation:
    """Making it raises whatever the reference does."""

    def __init__(self, source: Creator, case: Case, origin: Expectation | None) -> None:
        self.case, self._source = case, source
        self.origin = origin  # For the case that this one was made from.
        start = time.process_time()
        self.results, self.exceptions = run_reference(source, case.fields, case.inputs)
        self.seconds = time.process_time() - start
        self.wide_exceptions = self.exceptions
        self._form: _Form | None = None
        self._centres = self.results
        self._spreads: dict[float, tuple[list[Spread], int]] = {}

    def spread(self, output: int, jitter: float, runs: int) -> Spread:
        """After at least so many runs, with each input moved by `jitter` times its size."""
        form = self._choose_form()
        fresh = [Spread(x, as_numbers(x), as_numbers(x), {x.shape}) for x in self._centres]
        spreads, done = self._spreads.get(jitter, (fresh, 0))
        for run in range(done, runs):
            try:
                results = run_reference(self._source, *self._jittered(form, jitter, run))[0]
            except Exception:  # The jitter has left the plugin's domain.
                continue
            for spread, result in zip(spreads, results, strict=False):
                spread.shapes.add(result.shape)
                if result.shape == spread.centre.shape:
                    spread.low = np.fmin(spread.low, as_numbers(result))
                    spread.high = np.fmax(spread.high, as_numbers(result))
        self._spreads[jitter] = spreads, max(done, runs)
        return spreads[output]

    def _choose_form(self) -> _Form:
        if self._form is None:
            self._form = "own"
            has_large_integers = self.case.style != "usual" and all(map(is_float, self.results))
            forms: Sequence[_Form] = ("all floats", "wide") if has_large_integers else ("wide",)
            for form in forms:
                try:
                    results, exceptions = run_reference(
                        self._source, self.case.fields, list(self._widened(form))
                    )
                except Exception:
                    continue
                if len(results) == len(self.results) and all(
                    map(_are_alike, results, self.results)
                ):
                    self._form, self._centres, self.wide_exceptions = form, results, exceptions
                    break
        return self._form

    def _widened(self, form: _Form) -> Iterator[Array | None]:
        baseline = self.case.baseline or self.case
        for x, usual in zip(self.case.inputs, baseline.inputs, strict=True):
            if x is None or form == "own" or (x is usual and not is_float(x)):
                yield x
            elif is_float(x) or form == "all floats":
                yield x.astype(np.float64)
            else:
                yield x.astype(np.int64) if type_of(x).bits < 64 else x

    def _jittered(
        self, form: _Form, jitter: float, run: int
    ) -> tuple[Mapping[str, Any], list[Array | None]]:
        """Round numbers stay, and so does a field that equals an input: no rounding breaks a tie
        between those, so a plugin must break it as its reference does."""
        stored = self._source.create(self.case.fields).fields
        types = {info.name: info.dtype for info in self._source.fields if "float" in info.dtype}
        fields = {name: np.asarray(stored[name], np.float64) for name in types}
        floats = [x.astype(np.float64) for x in self.case.tensors if is_float(x)]
        scalars = (value for value in fields.values() if value.ndim == 0)
        tied = [value for value in scalars if any((abs(x) == abs(value)).any() for x in floats)]

        # Steps of one length could all miss a change, in a periodic function.
        step = jitter * (1 - run // 2 * 0.618 % 0.5)

        def moved(x: Array, exact_up_to: float = 8) -> Array:
            wide = x.astype(np.float64)
            with np.errstate(all="ignore"):
                stays = (wide * 2 % 1 == 0) & (abs(wide) <= exact_up_to)
                stays |= np.isin(abs(wide), np.abs(tied))
                return np.where(stays, wide, wide * (1 + step * _signs(wide, run))).astype(x.dtype)

        inputs = [
            new
            if new is None or old is None or not is_float(new)
            else moved(new, 8 if is_float(old) else _EXACT_INTEGERS)
            for new, old in zip(self._widened(form), self.case.inputs, strict=True)
        ]
        jittered = {name: moved(value).astype(types[name])[()] for name, value in fields.items()}
        return {**self.case.fields, **jittered}, inputs


def _are_alike(wide: Array, own: Array) -> bool:
    """A reference that looks at its inputs' bits sees twice as many in wider ones."""
    return (
        wide.ndim == own.ndim
        and wide.size < max(2 * own.size, 2)
        and is_float(wide) == is_float(own)
    )


def as_numbers(values: Array) -> Array:
    return values.astype(np.float64) if is_float(values) else values


def _signs(values: Array, run: int) -> Array:
    """Random, but alike for equal values, as rounding is. Runs come in mirrored pairs."""
    bits = np.ravel(values).view(np.uint64)
    factor = np.random.default_rng(run // 2).integers(1 << 63, dtype=np.uint64) * np.uint64(2)
    mixed = (bits ^ bits >> np.uint64(31)) * (factor + np.uint64(1))
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    return np.where((mixed >> np.uint64(63)) == run % 2, 1.0, -1.0).reshape(values.shape)


class Oracle:
    """What a plugin's class expects of it. All places and tactics share the reference's runs."""

    def __init__(self, source: Creator | None) -> None:
        self._class = class_of(source) if source else None
        self.has_reference = hasattr(self._class, "reference")
        self._source = source
        self._known: dict[Case, Expectation] = {}

    def tolerance(self, case: Case) -> float:
        """The class's own, which a property can make depend on the fields."""
        declared = getattr(self._class, "tolerance", None)
        if isinstance(declared, property) and self._source:
            declared = instance_of(self._source.create(case.fields)).tolerance
        return float(declared) if isinstance(declared, numbers.Real) else 0.0

    def expectation(self, case: Case) -> Expectation | None:
        """It raises too where fields that were made up break the reference's arithmetic."""
        if self._source is None or not self.has_reference:
            return None
        if case not in self._known:
            origin = self.expectation(case.baseline) if case.baseline else None
            if origin and case.style == "sparse":  # Its results are as small as a short case's.
                origin = origin.origin
            if case.parent:
                with contextlib.suppress(Exception):  # The parent's own turn reports it.
                    origin = self.expectation(case.parent)
            found = Expectation(self._source, case, origin)
            exceptions = found.exceptions - {"underflow"}
            if exceptions and case.old_fields is not None and case.baseline is None:
                exceptions -= run_reference(self._source, case.old_fields, case.inputs)[1]
                if exceptions:
                    raise FloatingPointError(", ".join(sorted(exceptions)))
            self._known[case] = found
        return self._known[case]
