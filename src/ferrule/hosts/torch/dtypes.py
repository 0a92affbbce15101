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
