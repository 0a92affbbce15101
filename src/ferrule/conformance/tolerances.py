"""Decides whether an output agrees with the reference. docs/conformance.md gives the rules."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ferrule.conformance import comparing
from ferrule.conformance.cases.case import Array, is_float, type_of
from ferrule.conformance.cases.values import safe_exponents
from ferrule.conformance.references import Expectation, Spread, as_numbers
from ferrule.ir.types import BFLOAT16, FLOAT32, DType

# A few runs of the reference settle nearly every case. Only a suspect gets them all.
_RUNS = (4, 24)
_SPREADS = 4
_JITTER_FOR_INTEGERS = 2.0**-19
_LEAST_FOR_STATISTICS = 16
_MOST_GROWN_TOLERANCE = 1 / 8  # A sum that is further off needs a wider accumulator.


@dataclass(frozen=True)
class Disagreement:
    text: str
    # It may come from an overflow on the way, which no kernel avoids at the ends of a type's range.
    is_excusable: bool = False


def disagreement(
    name: str, found: Array, expected: Expectation, output: int, declared: float
) -> Disagreement | None:
    """`output` counts the reference's results. `declared` is the class's tolerance."""
    wanted = expected.results[output]
    if found.shape == wanted.shape and _are_equal(found, wanted).all():
        return None
    judge = (_Floats if is_float(found) else _Integers)(found, expected, output, declared)
    with np.errstate(all="ignore"):
        for runs in _RUNS:
            if (problem := judge.problem(name, runs)) is None:
                break
    return problem


def _are_equal(found: Array, wanted: Array) -> Array:
    if not is_float(found):
        return np.asarray(found == wanted)
    with np.errstate(all="ignore"):
        # Rounding first makes a reference that is too large for the type infinite as well.
        values, rounded = found.astype(np.float64), wanted.astype(found.dtype).astype(np.float64)
        return np.asarray((values == rounded) | (np.isnan(values) & np.isnan(rounded)))


def _epsilon(dtype: DType) -> float:
    return 2.0**-dtype.mantissa_bits


class _Judge:
    jitter: float

    def __init__(self, found: Array, expected: Expectation, output: int, declared: float) -> None:
        self.found, self.expected, self.output, self.declared = found, expected, output, declared
        self.wanted, self.dtype = expected.results[output], type_of(found)
        self.input_types = [type_of(x) for x in expected.case.tensors if is_float(x)]
        self.is_usual = expected.case.style == "usual"
        self.is_extreme = "extreme" in expected.case.style

    def problem(self, name: str, runs: int) -> Disagreement | None:
        spread = self.expected.spread(self.output, self.jitter, runs)
        shape = self.found.shape
        if shape != self.wanted.shape and shape != spread.centre.shape:
            sizes = [math.prod(other) for other in spread.shapes]
            if len(sizes) > 1 and min(sizes) <= self.found.size <= max(sizes):
                return None  # Rounding decides how many results there are.
            text = f"`{name}` has the shape {shape}, not {self.wanted.shape}"
            return Disagreement(text, self.is_extreme)
        wanted = self.wanted if self.wanted.shape == shape else spread.centre
        if spread.centre.shape != shape:
            spread = Spread(wanted, as_numbers(wanted), as_numbers(wanted), {shape})
        return self.compare(name, wanted, spread)

    def compare(self, name: str, wanted: Array, spread: Spread) -> Disagreement | None:
        raise NotImplementedError


class _Integers(_Judge):
    """They must be exact, unless float32's rounding could tip the reference to what was found."""

    jitter = _JITTER_FOR_INTEGERS

    def compare(self, name: str, wanted: Array, spread: Spread) -> Disagreement | None:
        found, dtype = self.found, self.dtype
        wrong = (found != wanted) & ~((spread.low <= found) & (found <= spread.high))
        is_excusable = False
        if not self.is_usual:
            exact = wanted.astype(np.float64)
            wrong &= (dtype.lowest <= exact) & (exact <= dtype.highest)
            # Where the reference itself has wrapped around, a kernel may have done so later.
            wide = spread.centre.astype(np.float64)
            is_saturated = (wanted == dtype.lowest) | (wanted == dtype.highest)
            wrong &= is_saturated | ((dtype.lowest <= wide) & (wide <= dtype.highest))
            exceptions = self.expected.wide_exceptions
            if self.input_types:
                # Past the type's range, NumPy's cast wraps and a kernel's saturates.
                for end in (dtype.lowest, dtype.highest) if dtype.is_integer else ():
                    if np.unique(wanted[found == end]).size > 2:
                        wrong &= found != end
                is_excusable = self.is_extreme or bool(exceptions)
            else:  # A reference that passes through float64 has lost the last bits.
                is_rounded = np.array_equal(exact.astype(wanted.dtype), wanted)
                has_64_bits = any(x.itemsize == 8 for x in self.expected.case.tensors)
                is_excusable = self.is_extreme and has_64_bits and is_rounded
        if not wrong.any():
            return None
        return Disagreement(comparing.first_wrong(name, found, wanted, wrong), is_excusable)


class _Floats(_Judge):
    def __init__(self, found: Array, expected: Expectation, output: int, declared: float) -> None:
        super().__init__(found, expected, output, declared)
        self.values = found.astype(np.float64)
        # Kernels store float8, but compute in something finer.
        computed = [BFLOAT16 if t.bits <= 8 else t for t in (self.dtype, *self.input_types)]
        self.working = max(computed, key=_epsilon)
        self.tolerance = max(comparing.tolerance_of_type(self.working), declared)
        self.jitter = self.fine_jitter = self.tolerance / 8
        # But a product of two float8 inputs may be rounded to float8 before it is used.
        if len(narrowest := [t for t in self.input_types if t.bits <= 8]) > 1:
            self.jitter = max(self.jitter, *(_epsilon(t) / 2 for t in narrowest))
        finest = min(computed[0], max(computed[1:], key=_epsilon, default=FLOAT32), key=_epsilon)
        self.floor_tolerance = max(comparing.tolerance_of_type(finest), declared)
        self.is_narrow = self.working.bits < 32
        # A sum in 16 bits gathers error with the square root of its length.
        lengths = ((*x.shape, x.size // max(found.size, 1)) for x in expected.case.tensors)
        longest = max(map(max, lengths), default=1)
        is_summed_narrowly = self.dtype.bits == 16 and self.jitter == self.fine_jitter
        growth = min(math.sqrt(longest) / 4, _MOST_GROWN_TOLERANCE / self.tolerance)
        self.growth = max(growth, 1) if is_summed_narrowly else 1
        # Equal terms round alike, so the error of a very long sum grows with the length itself.
        drift = longest * min(_epsilon(self.working), _epsilon(FLOAT32)) / 4
        own = self.tolerance * (self.growth / 2 if self.is_narrow else 1)
        self.relative = max(own, drift, declared)

    def compare(self, name: str, wanted: Array, spread: Spread) -> Disagreement | None:
        given, centre = wanted.astype(np.float64), spread.centre.astype(np.float64)
        moved = np.nan_to_num(np.fmax(spread.high - centre, centre - spread.low), posinf=0)
        if wanted.dtype.itemsize == 1:  # Such a reference moves in whole steps, or not at all.
            moved = np.fmax(moved - self._step(centre), 0)
        floor = self._floor(centre, moved)
        slack = _SPREADS * self.growth * moved + floor
        right = _are_equal(self.found, wanted) | (
            (spread.low <= self.values) & (self.values <= spread.high)
        )
        for exact, more in ((given, floor), (centre, slack)):
            allowed = np.fmax(self.relative * abs(exact), self._step(exact)) + more
            right |= self._error(exact) <= np.where(np.isfinite(exact), allowed, -1)
        if self.declared:
            allowed = self.declared * (abs(given) + _quantile(given, 0.5))
            right |= np.isfinite(given) & (self._error(given) <= allowed)
        if not self.is_usual:
            right |= self._is_beyond_judging(given, centre, moved)
        if right.all():
            return self._systematic(name, given, centre, moved)
        wrong, is_excusable = ~right, False
        if self.is_extreme:
            # An overflow on the way leaves infinity, NaN, zero or an ordinary number for another.
            safe = 2.0 ** min(safe_exponents(t)[1] for t in (self.dtype, *self.input_types))
            certain = wrong & np.isfinite(self.values) & (self.values != 0) & (abs(centre) > safe)
            certain &= len(self.input_types) == 1  # Products of several lose whole terms.
            wrong, is_excusable = (certain, False) if certain.any() else (wrong, True)
        return Disagreement(comparing.first_wrong(name, self.found, wanted, wrong), is_excusable)

    def _error(self, exact: Array) -> Array:
        """Beyond the type's range, its largest value and infinity are as good as each other."""
        largest = self.dtype.largest_finite
        return np.asarray(
            abs(np.clip(self.values, -largest, largest) - np.clip(exact, -largest, largest))
        )

    def _step(self, exact: Array) -> Array:
        """The distance between neighbouring values of the output's type, near each of `exact`."""
        smallest_normal = 2.0 ** (2 - math.ceil(math.log2(self.dtype.largest_finite)))
        if self.dtype.element_name == "float8_e4m3fn":
            smallest_normal *= 2  # Its top exponent holds numbers, and not infinity.
        binade = np.exp2(np.floor(np.log2(np.fmax(abs(exact), smallest_normal))))
        return np.asarray(binade * _epsilon(self.dtype))

    def _floor(self, centre: Array, moved: Array) -> Array:
        """An error that even a tiny result may have, as GELU's tail has from 1 + erf(x)."""
        typical = self._typical(centre, moved)
        inherited = typical
        is_restyled = self.expected.case.baseline is not None
        is_inherited = is_restyled or centre.size < _LEAST_FOR_STATISTICS
        if is_inherited and (baseline := self.expected.origin):
            usual = baseline.spread(self.output, self.jitter, _RUNS[0])
            reach = (usual.high.astype(np.float64) - usual.low) / 2
            inherited = self._typical(usual.centre.astype(np.float64), reach)
        # A row or a channel that is small throughout is held to its own scale, unless it is as
        # sensitive as such a tail.
        local = np.full(centre.shape, typical)
        for axis, extent in enumerate(centre.shape):
            if extent >= _LEAST_FOR_STATISTICS:
                scale = _SPREADS * abs(centre).max(axis, keepdims=True)
                is_steady = moved.max(axis, keepdims=True) <= self.jitter * scale
                local = np.where(is_steady & (scale > 0), np.fmin(local, scale), local)
        least = min(self.floor_tolerance, comparing.tolerance_of_type(FLOAT32)) / 5
        if is_inherited and self.floor_tolerance > comparing.tolerance_of_type(FLOAT32):
            least = self.floor_tolerance
        return np.asarray(np.fmax(self.floor_tolerance * local, least * inherited))

    def _typical(self, centre: Array, moved: Array) -> float:
        """The size of the results, but not of constants such as a mask's -1e9."""
        return min(_quantile(centre, 0.75), _quantile(moved, 0.75) * 2 / self.jitter or math.inf)

    def _is_beyond_judging(self, given: Array, centre: Array, moved: Array) -> Array:
        """Where generated values have left the domain, or the range, of the function itself."""
        largest = self.dtype.largest_finite
        beyond = ~np.isfinite(centre) | (np.isnan(given) & (abs(centre) > largest))
        if self.expected.case.style == "non-finite":
            return np.asarray(np.isnan(centre) & np.isnan(self.values))
        if "overflow" in self.expected.wide_exceptions:
            beyond |= centre == 0
        # Some order of the terms overflows if they are that large, or if another result does.
        has_overflowed = ~np.isfinite(self.values)
        if not self.is_extreme:
            beyond |= has_overflowed & (abs(centre) + _SPREADS * moved / self.jitter > largest)
        if self.dtype.bits >= 16 and (abs(centre) > largest).any():
            beyond |= has_overflowed | ((self.values == 0) & (self.dtype.bits > 16))
        return np.asarray(beyond)

    def _systematic(
        self, name: str, given: Array, centre: Array, moved: Array
    ) -> Disagreement | None:
        """Rounding takes a few results near their limit. A wrong factor takes most there."""
        if not self.is_usual or not self.is_narrow or self.declared:
            return None
        larger = np.isfinite(centre) & (abs(centre) >= _quantile(centre, 0.5)) & (centre != 0)
        if np.unique(centre[larger]).size < (4 if self.dtype.bits <= 8 else _LEAST_FOR_STATISTICS):
            return None
        rounding = 1.5 * self.fine_jitter * abs(centre) + moved * self.fine_jitter / self.jitter
        if self.jitter > self.fine_jitter:
            rounding += moved / 5
        allowed = self.growth * rounding + (self.dtype.bits <= 8) * self._step(centre) / 2
        wrong = larger & (np.fmin(self._error(given), self._error(centre)) > allowed)
        # Float8 that is made from finer inputs is rounded once. Truncating gets about half wrong.
        is_rounded_once = self.dtype.bits <= 8 and all(t.bits > 8 for t in self.input_types)
        if np.count_nonzero(wrong) <= np.count_nonzero(larger) * (0.25 if is_rounded_once else 0.5):
            return None
        text = comparing.first_wrong(name, self.found, centre, wrong)
        return Disagreement(f"{text}. Rounding could explain one such error, but not so many")


def _quantile(values: Array, share: float) -> float:
    """Of the sizes that are finite and not zero."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    return float(np.quantile(sizes, share)) if sizes.size else 0.0
