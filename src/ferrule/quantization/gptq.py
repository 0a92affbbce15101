"""Rounding a layer's weights so that its outputs change least, by GPTQ (Frantar et al., 2022)."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.quantization.formats import Scheme
from ferrule.quantization.rounding import Floats, clipped_grid
from ferrule.quantization.weights import QuantizedWeight, weight_of

_DAMPING = 0.01  # Of the mean of the diagonal.
_LARGEST_WEIGHT = 1e30  # Sums of errors must stay within float32.
_PANEL = 128  # So many columns take the errors of all earlier ones in one product.


def calibrated(matrix: NDArray[Any], scheme: Scheme, moments: Floats) -> QuantizedWeight:
    """`moments` is the sum of `x.T @ x` over samples of the layer's input.

    Columns are rounded from the most used to the least, and each makes up for the errors of those
    before it. The scales are chosen first, so groups stay together in spite of that order.
    """
    # Each layer's results split the holes that activations leave in the heap, and glibc keeps
    # those. Without this, resident memory grows with every layer.
    ctypes.CDLL(None).malloc_trim(0)
    hessian = _damped(moments)
    grid = clipped_grid(matrix, scheme, hessian.diagonal())
    order = np.argsort(-hessian.diagonal(), kind="stable")
    feedback = _feedback(hessian, order)
    del hessian
    rows, columns = matrix.shape
    # Everything is transposed from here, so that a column is contiguous.
    blocks = np.arange(rows) // (scheme.group_rows or rows)
    steps = np.ascontiguousarray(grid.steps[blocks].T)
    points = None if grid.zero_points is None else np.ascontiguousarray(grid.zero_points[blocks].T)
    errors = matrix.T[order].astype(np.float32, "C")  # A column's weights, until it is rounded.
    if max(errors.max(), -errors.min()) > _LARGEST_WEIGHT:
        raise ArgumentError(
            f"it has weights over {_LARGEST_WEIGHT:g}, which calibration cannot take"
        )
    codes = np.empty((columns, rows), grid.code_type)
    for start in range(0, columns, _PANEL):
        panel = slice(start, start + _PANEL)
        targets = errors[panel] + feedback[panel, :start] @ errors[:start]
        for at, target in enumerate(targets, start):
            group = order[at] // (scheme.group_size or columns)
            point = 0 if points is None else points[group]
            target += feedback[at, start:at] @ errors[start:at]
            levels = grid.nearest(target, steps[group], point)
            errors[at] -= levels * steps[group]
            codes[order[at]] = levels if points is None else levels + point
    return weight_of(codes.T, grid)


def _damped(moments: Floats) -> NDArray[np.float64]:
    if not np.isfinite(moments).all():
        raise ArgumentError("the calibration data gives it inputs that are NaN, infinite or huge")
    hessian = moments.astype(np.float64)
    hessian /= hessian.diagonal().mean() or 1
    hessian[np.diag_indices_from(hessian)] += _DAMPING
    return hessian


def _feedback(hessian: NDArray[np.float64], order: NDArray[np.intp]) -> NDArray[np.float32]:
    """Entry [i, j], for j < i, is how much of column j's error column i takes on.

    With H = L^T D L and L unit lower triangular, that is L. This equals the paper's updates through
    the Cholesky factor of the inverse, and needs no inverse.
    """
    backwards = order[::-1]
    factor = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)])
    factor /= factor.diagonal().copy()
    return factor.T[::-1, ::-1].astype(np.float32, "C")
