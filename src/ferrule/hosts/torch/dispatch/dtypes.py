"""PyTorch's types and the ABI's codes for them."""

from __future__ import annotations

import torch

from ferrule.errors import ArgumentError
from ferrule.ir.types import TYPE_CODES

DTYPES = {code: getattr(torch, name) for name, code in TYPE_CODES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def type_code(tensor: torch.Tensor, subject: str) -> int:
    if tensor.dtype not in CODES:
        raise ArgumentError(f"{subject} is {tensor.dtype}, which no plugin takes. Convert it first")
    return CODES[tensor.dtype]


def is_widened(given: torch.dtype, declared: torch.dtype) -> bool:
    """Whether an array field takes this narrower float, as it gets after `model.half()`."""
    are_floats = given.is_floating_point and declared.is_floating_point
    return bool(are_floats and 2 <= given.itemsize < declared.itemsize)
