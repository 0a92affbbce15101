"""Runs a model a few nodes at a time in ONNX Runtime, for the inputs of its layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ferrule.errors import ArgumentError, ExecutionError, ToolchainError
from ferrule.onnx_files import storage
from ferrule.onnx_files.editing import EditedModel, name_of
from ferrule.onnx_files.models import all_graphs, all_nodes, inner_graphs, nodes_of
from ferrule.onnx_files.plugin_nodes import VERSION
from ferrule.runtime.host_arrays import Array

Batch: TypeAlias = Mapping[str, Array]
_Value: TypeAlias = Array | list[Array]
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ONLY_FATAL_MESSAGES = 4  # It would log each error that it also raises.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "stash_type", "softmax_precision")


class Stepper:
    """Takes every batch through the main graph together, as far as each of `layers` in turn.

    A node runs once for each batch, and a value is dropped when nothing ahead reads it. So what is
    held does not grow with the model's depth. The model must not be edited meanwhile.
    """

    def __init__(
        self, model: EditedModel, batches: Sequence[Batch], layers: Iterable[NodeProto]
    ) -> None:
        self._model, graph = model, model.proto.graph
        self._held: list[dict[str, _Value]] = [
            {name: _widened(array) for name, array in batch.items()} for batch in batches
        ]
        self._nodes = list(graph.node)
        self._givers = {
            name: i for i, node in enumerate(self._nodes) for name in node.output if name
        }
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        # These are computed again wherever they are read, instead of being held for each batch.
        self._fixed = {
            name_of(value)
            for _, node in model.nodes
            for value in node.outputs
            if model.is_fixed(value) and value.name and node.graph is model.nodes[0][1].graph
        }
        self._weights: dict[str, Callable[[], Array]] = {}
        wanted = [layer.input[0] for layer in layers]
        ahead = (self._nodes[i] for i in self._behind(wanted, ()))
        self._readers = Counter(wanted) + Counter(name for node in ahead for name in _reads(node))

    def inputs_of(self, layer: NodeProto) -> list[Array]:
        """The first input of one of the layers, for each batch. Ask once for each."""
        name = layer.input[0]
        if name not in self._held[0]:
            self._run(name)
        arrays = [value for held in self._held if not isinstance(value := held[name], list)]
        self._readers[name] -= 1
        for held in self._held:
            self._drop_unread(held)
        return arrays

    def replace_weights(self, layer: NodeProto, weights: Callable[[], Array]) -> None:
        """Gives the layer another second input, which is made only when the layer runs."""
        self._weights[layer.output[0]] = weights

    def _behind(self, names: Iterable[str], known: Container[str]) -> list[int]:
        """The nodes that must run to give these values."""
        found, pending = set(), list(names)
        while pending:
            name = pending.pop()
            if name not in known and (i := self._givers.get(name)) is not None and i not in found:
                found.add(i)
                node = self._nodes[i]
                is_replaced = node.output[0] in self._weights
                pending += [node.input[0], *node.input[2:]] if is_replaced else _reads(node)
        return sorted(found)

    def _drop_unread(self, held: dict[str, _Value]) -> None:
        for name in [name for name in held if self._readers[name] <= 0]:
            del held[name]

    def _run(self, target: str) -> None:
        nodes = [self._nodes[i] for i in self._behind([target], self._held[0])]
        self._readers.subtract(
            name for node in nodes if node.output[0] not in self._fixed for name in _reads(node)
        )
        given = (name for node in nodes for name in node.output if name not in self._fixed)
        outputs = list({target: None} | {name: None for name in given if self._readers[name] > 0})
        piece, constants = self._piece(nodes, outputs)
        for name, node in nodes_of(piece.graph):
            if any(each.name == VERSION for each in node.attribute):
                raise ArgumentError(
                    f"calibration cannot run {name!r}, which is a {node.op_type}. Calibrate first, "
                    "and then put plugins in the model"
                )
        inputs = [value.name for value in piece.graph.input if value.name not in constants]
        try:
            import onnxruntime
        except ImportError:
            raise ToolchainError("calibration runs the model: `pip install onnxruntime`") from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = _ONLY_FATAL_MESSAGES, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(
                piece.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
            for held in self._held:
                results = session.run(outputs, constants | {name: held[name] for name in inputs})
                held.update(zip(outputs, results, strict=True))
                self._drop_unread(held)
        except Exception as error:  # ONNX Runtime's kinds have no common base.
            raise ExecutionError(
                f"ONNX Runtime cannot run the model on the calibration data: {str(error).strip()}"
            ) from None

    def _piece(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str]
    ) -> tuple[onnx.ModelProto, dict[str, _Value]]:
        """A model of these nodes, and its weights. As inputs, those can be of any size."""
        whole, source = self._model.proto, self._model.source
        piece = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),
            opset_import=whole.opset_import,
            functions=whole.functions,
            graph=onnx.GraphProto(name="piece", node=nodes),
        )
        graph = piece.graph
        constants: dict[str, _Value] = {}
        for node in graph.node:
            if weights := self._weights.get(node.output[0]):
                node.input[1] = self._model.fresh_name("rounded weights")
                constants[node.input[1]] = _widened(weights())
        reads = dict.fromkeys(name for node in graph.node for name in _reads(node))
        for tensor in (self._stored[name] for name in (*reads, *outputs) if name in self._stored):
            if (
                tensor.data_type in _FLOATS
                and storage.byte_size(tensor) > storage.SMALL_TENSOR_BYTES
            ):
                constants[tensor.name] = _widened(storage.read_values(tensor, source))
            else:
                graph.initializer.append(tensor)
        graph.sparse_initializer.extend(
            each for each in whole.graph.sparse_initializer if each.values.name in reads
        )
        for tensor, _ in storage.stored_tensors(piece):
            storage.Placer(None, "").carry_over(tensor, source, may_leave=False)
        _widen_bfloat16(piece)
        held = {name: value for name, value in self._held[0].items() if name in reads}
        graph.input.extend(_declared(*each) for each in (held | constants).items())
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return piece, constants


def _reads(node: NodeProto) -> Iterator[str]:
    """With all that its subgraphs read, whether from outside or not."""
    yield from filter(None, node.input)
    for graph in (each for inner in inner_graphs(node) for each in all_graphs(inner)):
        yield from (name for each in graph.node for name in each.input if name)
        yield from (value.name for value in graph.output)


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array


def _widen_bfloat16(model: onnx.ModelProto) -> None:
    """ONNX Runtime has few CPU kernels for that type, so float32 stands in for it."""
    for tensor, _ in storage.stored_tensors(model):
        if tensor.data_type == TensorProto.BFLOAT16:
            values = _widened(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for _, node in all_nodes(model):
        for each in node.attribute:
            if each.name in _TYPE_ATTRIBUTES and each.i == TensorProto.BFLOAT16:
                each.i = TensorProto.FLOAT
        for graph in inner_graphs(node):
            for value in (*graph.input, *graph.value_info, *graph.output):
                if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                    value.type.tensor_type.elem_type = TensorProto.FLOAT


def _declared(name: str, value: _Value) -> onnx.ValueInfoProto:
    if not isinstance(value, list):
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, code, [None] * value.ndim)
    code = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
    return helper.make_tensor_sequence_value_info(name, code, None)
