"""Recognises the nodes that round a layer's input to 8 bits, with a stored scale."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from ferrule.onnx_files import storage
from ferrule.onnx_files.editing import EditedModel, input_at
from ferrule.onnx_files.models import attribute
from ferrule.onnx_files.opsets import TENSORRT_DOMAIN

_CODES: dict[int, str] = {TensorProto.FLOAT8E4M3FN: "fp8", TensorProto.INT8: "int8"}
_FLOAT32 = np.finfo(np.float32)


class RoundedInput(NamedTuple):
    exact: ir.Value
    format: str
    scale: float


def rounded_input(model: EditedModel, x: ir.Value | None, element_type: int) -> RoundedInput | None:
    """What `x` comes from, if that is a QuantizeLinear and a DequantizeLinear with one scale."""
    last = x.producer() if x else None
    codes = input_at(last, 0) if last else None
    first = codes.producer() if codes else None
    if last is None or first is None or (exact := input_at(first, 0)) is None:
        return None
    format, scale = _format(model, first, last), _number(model, first, 1)
    if not format or scale is None or scale != _number(model, last, 1):
        return None
    has_offset = any(input_at(node, 2) and _number(model, node, 2) != 0 for node in (first, last))
    scale_type = getattr(model.constant(input_at(first, 1)), "data_type", None)
    if has_offset or (exact.dtype or scale_type) != element_type:
        return None
    return RoundedInput(exact, format, scale) if _FLOAT32.tiny <= scale <= _FLOAT32.max else None


def _format(model: EditedModel, first: ir.Node, last: ir.Node) -> str | None:
    pair = model.proto_of(first), model.proto_of(last)
    if [(each.domain, each.op_type, len(each.attribute)) for each in pair] == [
        (TENSORRT_DOMAIN, "TRT_FP8QuantizeLinear", 0),
        (TENSORRT_DOMAIN, "TRT_FP8DequantizeLinear", 0),
    ]:
        return "fp8"
    is_pair = model.is_standard(first, "QuantizeLinear") and model.is_standard(
        last, "DequantizeLinear"
    )
    if not is_pair or any(map(model.opsets.doubt, pair)) or not attribute(pair[0], "saturate", 1):
        return None
    point = model.constant(input_at(first, 2))
    return _CODES.get(attribute(pair[0], "output_dtype", 0) if point is None else point.data_type)


def _number(model: EditedModel, node: ir.Node, position: int) -> float | None:
    """That input, if it is one constant."""
    tensor = model.constant(input_at(node, position))
    if tensor is None or any(extent != 1 for extent in tensor.dims):
        return None
    return float(storage.read_values(tensor, model.source).item())
