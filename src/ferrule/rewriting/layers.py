"""Recognises a node as a layer with constant weights, and reads those weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto
from onnx.reference import ReferenceEvaluator

from ferrule.errors import FileError
from ferrule.onnx_files import storage
from ferrule.onnx_files.editing import EditedModel, input_at, name_of, rank_of
from ferrule.onnx_files.models import MICROSOFT_DOMAIN, attribute, is_microsoft, is_standard
from ferrule.onnx_files.opsets import TENSORRT_DOMAIN
from ferrule.quantization.formats import E2M1, E4M3, E8M0, FORMATS, SMALLEST_GROUP, Block
from ferrule.quantization.weights import QuantizedWeight
from ferrule.rewriting.keeping import Unconvertible, check_rank, known_opset

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_CODE_BITS: dict[int, int] = {
    TensorProto.INT8: 8,
    TensorProto.UINT8: 8,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
}
_BLOCK_ROWS = 128
_FLOAT_CODES: tuple[int, ...] = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1)


@dataclass(slots=True)
class Layer:
    """y = alpha * x @ W^T + beta * c."""

    node: ir.Node
    source: TensorProto | ir.Node  # Floats, or the node whose inputs hold codes.
    is_transposed: bool = False  # Whether the source is [K, N].
    casts: tuple[int, ...] = ()  # The types that the weights pass through, in order.
    transposes_x: bool = False
    c_position: int = 2  # Among the node's inputs.
    alpha: float = 1.0
    beta: float = 1.0


@dataclass(frozen=True, slots=True)
class Weights:
    values: NDArray[Any] | QuantizedWeight  # [N, K].
    element_type: int  # Of the layer's input and output.
    stored_bytes: int


def is_product(node: NodeProto) -> bool:
    return (
        is_standard(node, "MatMul")
        or is_standard(node, "Gemm")
        or is_microsoft(node, "MatMulNBits")
    )


def _is_dequantize(node: NodeProto) -> bool:
    is_in_other_domain = node.domain in (MICROSOFT_DOMAIN, TENSORRT_DOMAIN)
    return node.op_type == "DequantizeLinear" and (
        is_in_other_domain or is_standard(node, node.op_type)
    )


def weight_sources(model: EditedModel, node: ir.Node) -> list[ir.Value | None]:
    """The tensors that a node's weights come from. There are none unless it is a layer."""
    proto = model.proto_of(node)
    if is_microsoft(proto, "MatMulNBits"):
        return [input_at(node, position) for position in range(1, 5)]
    if not is_product(proto):
        return []
    value = input_at(node, 1)
    if not model.is_fixed(value):
        if model.is_fixed(input_at(node, 0)):
            raise Unconvertible("its constant is the left operand")
        return []
    sources = [value]
    while value and (producer := value.producer()):
        sources += producer.inputs
        value = input_at(producer, 0)
    return sources


def read_layer(model: EditedModel, node: ir.Node) -> Layer:
    opset, proto = known_opset(model, node), model.proto_of(node)
    check_rank(node.inputs[0])
    if is_microsoft(proto, "MatMulNBits"):
        return Layer(node, node, c_position=5)
    layer = _follow(model, node)
    layer.is_transposed ^= not attribute(proto, "transB", 0)
    layer.transposes_x = bool(attribute(proto, "transA", 0))
    layer.alpha, layer.beta = attribute(proto, "alpha", 1.0), attribute(proto, "beta", 1.0)
    # Gemm takes only matrices before opset 29, and any rank from then on.
    rank = rank_of(node.inputs[0])
    if layer.transposes_x and rank != 2 and (rank is not None or opset >= 29):
        raise Unconvertible("it transposes an input that is not known to be a matrix")
    return layer


def _follow(model: EditedModel, node: ir.Node) -> Layer:
    """Goes back from the weights, through the nodes that exporters leave in front of a constant."""
    layer, value = Layer(node, node), input_at(node, 1)
    while (tensor := model.constant(value)) is None:
        if model.is_default(value):
            raise Unconvertible("its weights are also an input of the model, so they can change")
        if value is None or (source := value.producer()) is None:
            raise Unconvertible("its weights are sparse")
        proto = model.proto_of(source)
        if _is_dequantize(proto):
            known_opset(model, source)
            layer.source = source
            return layer
        if not any(is_standard(proto, each) for each in ("Transpose", "Cast", "Identity")):
            raise Unconvertible(
                f"its weights come from {source.op_type}, in a form that is unknown"
            )
        if known_opset(model, source) < 6 and source.op_type == "Cast":
            raise Unconvertible("its weights come from a Cast that names its type as text")
        if source.op_type == "Transpose":
            if (order := attribute(proto, "perm", [1, 0])) not in ([0, 1], [1, 0]):
                raise Unconvertible(f"its weights are transposed by {order}, which fits no matrix")
            layer.is_transposed ^= order == [1, 0]
        elif source.op_type == "Cast":
            layer.casts = (attribute(proto, "to", 0), *layer.casts)
        value = source.inputs[0]
    layer.source = tensor
    return layer


class WeightReader:
    def __init__(self, model: EditedModel) -> None:
        self._model = model
        self._bytes = 0

    def read(self, layer: Layer) -> Weights:
        values: NDArray[Any] | QuantizedWeight
        if isinstance(layer.source, TensorProto):
            types = (layer.source.data_type, *layer.casts)
            _require_floats(types)
            values = self._matrix(layer.source)
            for code in layer.casts:
                with np.errstate(over="ignore"):
                    values = values.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
            values = values.T if layer.is_transposed else values
        elif layer.source is layer.node:
            scales = self._constant(layer.source, 2)
            _require_floats(types := (scales.data_type,))
            values = self._matmul_n_bits(layer, self._values(scales))
        else:
            values, output_type = self._dequantize_linear(layer, layer.source)
            _require_floats(types := (output_type, *layer.casts))
        return Weights(values, types[-1], self._bytes)

    def _number(self, node: ir.Node, name: str, default: int) -> int:
        return attribute(self._model.proto_of(node), name, default)

    def _constant(self, node: ir.Node, position: int) -> TensorProto:
        value = input_at(node, position)
        if (tensor := self._model.constant(value)) is None:
            source = value.producer() if value else None
            problem = f"is computed by {source.op_type}" if source else "is not constant"
            raise Unconvertible(f"{node.op_type}'s input {name_of(value)!r} {problem}")
        return tensor

    def _values(self, tensor: TensorProto) -> NDArray[Any]:
        self._bytes += storage.byte_size(tensor)
        return storage.read_values(tensor, self._model.source)

    def _optional(self, node: ir.Node, position: int) -> NDArray[Any] | None:
        return self._values(self._constant(node, position)) if input_at(node, position) else None

    def _matrix(self, tensor: TensorProto) -> NDArray[Any]:
        if len(tensor.dims) != 2 or 0 in tensor.dims:
            raise Unconvertible(f"its weights have the shape {list(tensor.dims)}")
        return self._values(tensor)

    def _dequantize_linear(self, layer: Layer, node: ir.Node) -> tuple[QuantizedWeight, int]:
        """The weights, and the type of the node's output."""
        global_scale = None
        if inner := self._nvfp4_scaling(node):
            factor = self._constant(inner, 1)
            _require_floats((factor.data_type,))
            scales, global_scale = self._values(self._constant(inner, 0)), self._values(factor)
            points = self._optional(inner, 2)
            if global_scale.size != 1 or (points is not None and points.astype(np.float32).any()):
                raise Unconvertible(
                    "its scales have zero points, or more than one scale of their own"
                )
            scale_type = self._number(inner, "output_dtype", 0) or factor.data_type
        else:
            stored = self._constant(node, 1)
            if (scale_type := stored.data_type) != ir.DataType.FLOAT8E8M0:
                _require_floats((scale_type,))
            scales = self._values(stored)
        codes, code_type = self._codes(node)
        codes, scales, points, block = self._by_channel(layer, node, codes, scales)
        if code_type in _FLOAT_CODES:
            weight = _from_floats(codes, scales, points, block, global_scale)
        else:
            bits = _CODE_BITS[code_type]
            if codes.dtype == np.int8:
                codes, points = (_biased(each, bits) for each in (codes, points))
            weight = _from_unsigned(codes, scales, points, bits, block)
        return weight, self._number(node, "output_dtype", 0) or scale_type

    def _nvfp4_scaling(self, node: ir.Node) -> ir.Node | None:
        """The node that gives this one its scales, if they are NVFP4's: E4M3 times one number."""
        model, scales = self._model, input_at(node, 1)
        inner = scales.producer() if scales else None
        if inner is None or not _is_dequantize(model.proto_of(inner)):
            return None
        known_opset(model, inner)
        stored = node.inputs[0], inner.inputs[0]
        if [value.dtype for value in stored if value] != [
            ir.DataType.FLOAT4E2M1,
            ir.DataType.FLOAT8E4M3FN,
        ]:
            return None
        # ModelOpt lists these among the model's inputs too, but TensorRT lets no run change them.
        for value in (*stored, inner.inputs[1]):
            if value and model.is_default(value) and len(value.uses()) == 1:
                model.freeze(value)
        return inner

    def _codes(self, node: ir.Node) -> tuple[NDArray[Any], int]:
        """With their type. Float codes may also be given by a QuantizeLinear of constants."""
        given = node.inputs[0]
        source = given.producer() if given else None
        is_rounded = source is not None and self._model.is_standard(source, "QuantizeLinear")
        if not (given and source and is_rounded and given.dtype in _FLOAT_CODES):
            stored = self._constant(node, 0)
            if stored.data_type not in (*_CODE_BITS, *_FLOAT_CODES):
                raise Unconvertible(f"its codes are {_type_name(stored.data_type)}")
            return self._matrix(stored), stored.data_type
        opset, proto = known_opset(self._model, source), self._model.proto_of(source)
        inputs = {proto.input[0]: self._matrix(self._constant(source, 0))}
        inputs |= {
            name: self._values(self._constant(source, position))
            for position, name in enumerate(proto.input)
            if position and name
        }
        graph = onnx.GraphProto(node=[proto], output=[onnx.ValueInfoProto(name=proto.output[0])])
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, {proto.domain: opset}).run(None, inputs)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise Unconvertible(f"its QuantizeLinear cannot be computed: {error}") from None
        (codes,) = map(np.asarray, results)
        return codes, onnx.helper.np_dtype_to_tensor_dtype(codes.dtype)

    def _by_channel(
        self, layer: Layer, node: ir.Node, codes: NDArray[Any], scales: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], int]:
        """Codes, scales and zero points with N first; and the size of a block along K, or 0."""
        points = self._optional(node, 2)
        points = np.zeros(scales.shape, codes.dtype) if points is None else points
        if points.size != scales.size or points.dtype != codes.dtype:
            raise FileError("its zero points must be as many as its scales, and of the codes' type")
        axis, block = self._number(node, "axis", 1), self._number(node, "block_size", 0)
        if scales.size > 1:
            if self._model.is_standard(node, node.op_type) and known_opset(self._model, node) < 13:
                raise Unconvertible("it has many scales, but before opset 13 there is only one")
            if not scales.shape == points.shape == _shape_of_scales(codes.shape, axis, block):
                raise Unconvertible(
                    f"scales of {list(scales.shape)} and zero points of {list(points.shape)} do "
                    f"not fit its codes of {list(codes.shape)}, axis {axis} and block_size {block}"
                )
        points, is_along_k = points.reshape(scales.shape), axis % 2 != layer.is_transposed
        if layer.is_transposed:
            codes, scales, points = codes.T, scales.T, points.T
        if scales.size == 0:
            raise Unconvertible("it has no scales")
        if scales.size == 1:
            scales, points, block = scales.reshape(()), points.reshape(()), 0
        elif is_along_k != (block > 0):
            raise Unconvertible(
                "its blocks run across the output channels"
                if block
                else "it has a scale for each input channel"
            )
        return codes, scales, points, block

    def _matmul_n_bits(self, layer: Layer, scales: NDArray[Any]) -> QuantizedWeight:
        node = layer.node
        depth, channels, block = (self._number(node, name, 0) for name in ("K", "N", "block_size"))
        bits = self._number(node, "bits", 4)
        if bits not in (2, 4, 8):
            raise Unconvertible(f"its codes have {bits} bits")
        if self._number(node, "weight_prepacked", 0):
            raise Unconvertible("its weights are packed for one of ONNX Runtime's own kernels")
        if min(depth, channels, block) <= 0:
            raise FileError("its K, N and block_size must be positive")
        groups = -(-depth // block)
        packed, points = self._values(self._constant(node, 1)), self._optional(node, 3)
        if not packed.size:
            raise Unconvertible("its weights are empty")
        codes = _unpacked(packed, (channels, groups * block), bits, "B")[:, :depth]
        order = self._optional(node, 4)
        if order is not None and not np.array_equal(
            order.ravel()[:depth], np.arange(depth) // block
        ):
            raise Unconvertible("its g_idx reorders the groups")
        if points is None:
            points = np.full((channels, groups), 1 << bits - 1, np.uint8)
        elif points.dtype == np.uint8:
            points = _unpacked(points, (channels, groups), bits, "zero_points")
        elif np.isin(points := points.astype(np.float32), np.arange(1 << bits)).all():
            points = points.astype(np.uint8)
        else:
            raise Unconvertible("its zero points are not whole codes")
        if not scales.size == points.size == channels * groups:
            raise FileError(
                f"it needs {channels} x {groups} scales and zero points, but has {scales.size} and "
                f"{points.size}"
            )
        shape = channels, groups
        return _from_unsigned(
            codes, scales.reshape(shape), points.reshape(shape), max(bits, 4), block
        )


def _shape_of_scales(codes: tuple[int, ...], axis: int, block: int) -> tuple[int, ...] | None:
    """What DequantizeLinear takes for a matrix, besides a single scale."""
    if not -2 <= axis < 2 or block < 0:
        return None
    if not block:
        return (codes[axis],)
    return tuple(-(-extent // block) if i == axis % 2 else extent for i, extent in enumerate(codes))


def _type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code)).lower() if known else f"of type {code}"


def _require_floats(types: tuple[int, ...]) -> None:
    for code in types:
        if code not in _FLOATS:
            raise Unconvertible(f"its weights are {_type_name(code)}")


def _biased(signed: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    return np.asarray(np.add(signed.view(np.uint8), np.uint8(1 << bits - 1)))


def _unpacked(
    packed: NDArray[Any], shape: tuple[int, int], bits: int, name: str
) -> NDArray[np.uint8]:
    """Each row starts on a byte, which is filled from its low bits."""
    rows, columns = shape
    if packed.dtype != np.uint8 or packed.size != rows * -(-columns * bits // 8):
        raise FileError(
            f"its {name} must be {rows} rows of {columns} {bits}-bit codes in uint8, but is "
            f"{packed.size} of {packed.dtype}"
        )
    fields = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & np.uint8((1 << bits) - 1)).reshape(rows, -1)[:, :columns]


def _from_floats(
    codes: NDArray[Any],
    scales: NDArray[Any],
    points: NDArray[Any],
    size: int,
    global_scale: NDArray[Any] | None,
) -> QuantizedWeight:
    if points.astype(np.float32).any():
        raise Unconvertible("its codes are floats, but its zero points are not zero")
    if not all(
        np.isfinite(each).all() for each in (codes, scales, global_scale) if each is not None
    ):
        raise Unconvertible("some of its codes or scales are NaN or infinite")
    format = "fp4" if codes.dtype == E2M1 else "fp8"
    span = FORMATS[format].span
    if size % span and size < codes.shape[1]:
        raise Unconvertible(
            f"its blocks hold {size} weights, and {format} needs a multiple of {span}"
        )
    block: Block = None if not size or size % span else (1, size)
    if format == "fp8" and block and len(scales) > 1:
        # ONNX has blocks along one axis only, so square ones come as rows that repeat.
        firsts = scales[::_BLOCK_ROWS]
        if np.array_equal(scales, firsts.repeat(_BLOCK_ROWS, axis=0)[: len(scales)]):
            scales, block = firsts, (_BLOCK_ROWS, size)
    if format == "fp4" and block and scales.dtype in (E4M3, E8M0):
        format = "nvfp4" if scales.dtype == E4M3 else "mxfp4"
    elif global_scale is not None:
        scales, global_scale = scales.astype(np.float32) * np.float32(global_scale.item()), None
    return QuantizedWeight.from_packed(
        codes, scales, format, block=block, global_scale=global_scale
    )


def _from_unsigned(
    codes: NDArray[np.uint8], scales: NDArray[Any], points: NDArray[np.uint8], bits: int, block: int
) -> QuantizedWeight:
    """Weights whose zero points are all in the middle become symmetric, which runs faster."""
    if not np.isfinite(scales).all():
        raise Unconvertible("some of its scales are NaN or infinite")
    group_size = block if 0 < block < codes.shape[1] else None
    if group_size and group_size < SMALLEST_GROUP:
        raise Unconvertible(f"its blocks hold {block} weights, and the least is {SMALLEST_GROUP}")
    middle = np.uint8(1 << bits - 1)
    if (points == middle).all():
        return QuantizedWeight((codes - middle).view(np.int8), scales, None, bits, group_size)
    return QuantizedWeight(codes, scales, points, bits, group_size)
