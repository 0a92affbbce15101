"""Compares two runs of a plugin, and describes a wrong element."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ferrule.conformance.cases import Array
from ferrule.ir.types import SCALARS, DType
from ferrule.runtime.host_arrays import raw_bytes

# Sums in another order must pass, so the wide types get more than a few roundings.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
_ROUNDINGS = 4


def tolerance_of_type(dtype: DType) -> float:
    return _TOLERANCES.get(str(dtype), _ROUNDINGS * 2.0**-dtype.mantissa_bits)


def tolerance_of(arrays: Iterable[Array | None]) -> float:
    """That of the coarsest float type among the arrays."""
    dtypes = (SCALARS[x.dtype.name] for x in arrays if x is not None)
    return max((tolerance_of_type(dtype) for dtype in dtypes if dtype.is_float), default=0.0)


def are_identical(results: Sequence[Array], others: Sequence[Array]) -> bool:
    return all(
        a.shape == b.shape and np.array_equal(raw_bytes(a), raw_bytes(b))
        for a, b in zip(results, others, strict=True)
    )


def difference(name: str, found: Array, wanted: Array, tolerance: float) -> str:
    """The first element that is wrong, or nothing."""
    if found.shape != wanted.shape:
        return f"`{name}` has the shape {found.shape}, not {wanted.shape}"
    if SCALARS[found.dtype.name].is_float:
        wrong = _are_far(found, wanted, tolerance)
    else:
        wrong = found != wanted
    return first_wrong(name, found, wanted, wrong) if np.any(wrong) else ""


def first_wrong(name: str, found: Array, wanted: Array, wrong: Array) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{element(name, index)} is {found[index]}, not {wanted[index]} "
        f"({np.count_nonzero(wrong)} of {found.size} elements differ)"
    )


def element(name: str, index: Sequence[int]) -> str:
    return f"{name}{list(index)}" if index else f"`{name}`"


def _are_far(found: Array, wanted: Array, tolerance: float) -> Array:
    with np.errstate(all="ignore"):
        # Rounding first makes a reference that is too large for the type infinite as well.
        exact, rounded = (x.astype(np.float64) for x in (wanted, wanted.astype(found.dtype)))
        values, finite = found.astype(np.float64), np.abs(exact[np.isfinite(exact)])
        # An element that is small by cancellation carries the errors of typical ones.
        typical = np.median(finite[finite > 0]) if finite.any() else 0.0
        is_near = np.abs(values - exact) <= tolerance * (np.abs(exact) + typical)
        is_same = (values == rounded) | (np.isnan(values) & np.isnan(exact))
        return np.asarray(~(is_same | (is_near & np.isfinite(exact))))
