"""What a model finds when it reads the `weight` of a layer that has been quantized under it.

It expects floats. The codes would pass for them after a cast, and give a wrong result.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NoReturn

import torch

from ferrule.errors import ArgumentError
from ferrule.runtime.torch_internals import MODULE_CALL

_WITHOUT_VALUES = """
    dtype device shape size ndim dim numel element_size requires_grad is_cpu is_cuda is_meta
    is_floating_point new_empty new_full new_ones new_tensor new_zeros
"""


def is_read_by_a_model() -> bool:
    """For `__getattr__`: whether a module's call, or a method of a user's module, led here."""
    if torch.compiler.is_dynamo_compiling():
        return True
    frame: FrameType | None = sys._getframe(2)
    if frame and _is_library(frame):  # Such as `state_dict`, which wants the buffer.
        return False
    while frame:
        if frame.f_code is MODULE_CALL:  # It runs the hooks too.
            return True
        is_method = frame.f_code.co_varnames[:1] == ("self",) and not _is_library(frame)
        if is_method and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "ferrule")


class ReplacedWeight:
    """It has the float weight's type, device and shape, and refuses any use of its values."""

    def __init__(self, layer: str, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self._layer, self._shape, self._dtype, self._device = layer, shape, dtype, device

    def __getattr__(self, name: str) -> Any:
        if name in _WITHOUT_VALUES.split():
            scalar = torch.empty((), dtype=self._dtype, device=self._device)
            return getattr(scalar.expand(self._shape), name)
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise ArgumentError(
            f"the model reads `{self._layer}.weight`, but that layer is quantized and has no float "
            f"weights. Convert the model with exclude={self._layer!r}, or make it call the layer"
        )

    __getitem__ = __neg__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        listed = [x for each in given if isinstance(each, list | tuple) for x in each]
        next(each for each in (*given, *listed) if isinstance(each, cls))._refuse()
