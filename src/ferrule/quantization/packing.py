"""How codes lie in bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpack_codes(
    stored: NDArray[np.uint8], columns: int, bits: int, *, signed: bool
) -> NDArray[Any]:
    """Each row of `stored` starts on a byte, and a byte's first int4 is its low half."""
    dtype = np.int8 if signed else np.uint8
    if bits == 8:
        return stored.view(dtype)
    halves = np.stack([(stored << 4).view(dtype) >> 4, stored.view(dtype) >> 4], axis=-1)
    return halves.reshape(len(stored), 2 * stored.shape[1])[:, :columns]


def pack_codes(codes: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """A new array, from integers or from floats of so many bits."""
    stored = (codes if codes.dtype.kind in "iu" else codes.view(np.uint8)).astype(np.uint8, "C")
    if bits == 4:
        high = stored[:, 1::2] << 4
        stored = stored[:, ::2] & np.uint8(15)
        stored[:, : high.shape[1]] |= high
    return stored
