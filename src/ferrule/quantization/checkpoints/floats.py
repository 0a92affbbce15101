"""Layers of FP8 and FP4, as compressed-tensors, ModelOpt and transformers store them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.quantization.checkpoints.layers import Layer, Parts
from ferrule.quantization.checkpoints.settings import Settings
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.formats import E4M3, E8M0, Block, scheme_of

if TYPE_CHECKING:
    from ferrule.quantization.weights import QuantizedWeight

# compressed-tensors divides by its own, and ModelOpt multiplies.
_GLOBAL_SCALES = {"weight_global_scale": "global_divisor", "weight_scale_2": "global_scale"}


def holds_floats(parts: Parts) -> bool:
    codes = parts[_codes_name(parts)].dtype
    return "weight_scale_inv" in parts or codes == np.uint8 or "float8" in codes.name


def _codes_name(parts: Parts) -> str:
    return "weight_packed" if "weight_packed" in parts else "weight"


def read_floats(parts: Parts, settings: Settings) -> Layer:
    # Despite its name, `weight_scale_inv` multiplies.
    scales_name = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
    # Only transformers packs FP4 into signed bytes.
    packed = "int8" if settings.always("expert_dtype", "fp4") else "uint8"
    codes, scales = parts.matrix(_codes_name(parts), E4M3.name, packed), parts[scales_name]
    if scales.shape[1::2] == (1, 1):  # ModelOpt's blocks.
        scales = replace(scales, shape=scales.shape[::2])
    if scales.dtype == np.uint8:
        scales = replace(scales, type_name="F8_E8M0")
    if "float" not in scales.dtype.name:
        raise ArgumentError(f"`{scales_name}` must hold floats, but is {scales.dtype}")
    if (points := parts.optional("weight_zero_point")) is not None and points.any():
        raise ArgumentError("it has zero points, which FP8 and FP4 weights cannot have")

    block: Block = None
    if codes.dtype == E4M3:
        format, shape = "fp8", (codes.shape[0], codes.shape[1])
        block = _fp8_block(shape, scales.shape, settings)
    elif scales.dtype in (E4M3, E8M0):
        format = "nvfp4" if scales.dtype == E4M3 else "mxfp4"
        shape = codes.shape[0], 2 * codes.shape[1]
    else:
        raise ArgumentError(
            f"its codes are {codes.dtype} and its scales {scales.dtype}, which is neither NVFP4 "
            "nor MXFP4"
        )
    scheme = scheme_of(format=format, block=block)
    if format != "fp8" and scales.shape != scheme.blocks(shape):
        raise ArgumentError(
            f"{format} of shape {shape} has {scheme.blocks(shape)} scales, not {scales.shape}"
        )
    applied = [name for name in _GLOBAL_SCALES if name in parts][:1] if format == "nvfp4" else []
    parts.refuse_others(_codes_name(parts), scales_name, "weight_zero_point", *applied)
    if format == "nvfp4" and not applied:
        raise ArgumentError(f"NVFP4 needs `{'` or `'.join(_GLOBAL_SCALES)}`")
    whole: dict[str, Any] = {
        _GLOBAL_SCALES[name]: _one_float(name, parts[name]) for name in applied
    }

    def read(kind: type[QuantizedWeight]) -> QuantizedWeight:
        return kind.from_packed(codes.read(), scales.read(), format, block=block, **whole)

    return Layer(shape, scheme, read)


def _one_float(name: str, stored: Stored) -> NDArray[Any]:
    if math.prod(stored.shape) != 1 or "float" not in stored.dtype.name:
        raise ArgumentError(f"`{name}` must be one float, but is {stored.dtype} {stored.shape}")
    return stored.read()


def _fp8_block(shape: tuple[int, int], scales: tuple[int, ...], settings: Settings) -> Block:
    """The shapes alone do not tell it, because the last blocks may be short."""
    if math.prod(scales) == 1:
        return "tensor"
    if scales in (shape[:1], (shape[0], 1)):
        return None
    stated = settings.blocks()
    fits = [
        (down, across)
        for down, across in stated
        if (-(-shape[0] // down), -(-shape[1] // across)) == scales
    ]
    if len(fits) != 1:
        found = f"the settings have {sorted(stated)}" if stated else "no config.json states one"
        raise ArgumentError(f"no single block gives {scales} scales to {shape} weights; {found}")
    return fits[0]
