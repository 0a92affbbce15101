"""The bytes of a model's tensors: reading them wherever they are, and placing them anew."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto

from ferrule.errors import FileError
from ferrule.onnx_files.models import inner_graphs
from ferrule.onnx_files.tensors import external_path, read_external, read_tensor, text

# Shape inference reads small tensors, such as a Reshape's extents, only from the model's file.
SMALL_TENSOR_BYTES = 1024
_PAGE_BYTES = 4096
_ONLY_IN_WEIGHTS = (
    TensorProto.INT4,
    TensorProto.UINT4,
    TensorProto.FLOAT4E2M1,
    ir.DataType.FLOAT8E8M0,
)


def byte_size(tensor: TensorProto) -> int:
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (TypeError, ValueError):
        raise FileError(f"{tensor.name!r} has the unknown type {tensor.data_type}") from None
    if min(tensor.dims, default=0) < 0:
        raise FileError(f"{tensor.name!r} has a negative extent")
    return -(-math.prod(tensor.dims) * bits // 8)


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def read_values(tensor: TensorProto, origin: Path) -> NDArray[Any]:
    """Numbers of 4 bits come one to a byte."""
    what = repr(tensor.name)
    if tensor.data_type not in _ONLY_IN_WEIGHTS:
        return read_tensor(tensor, origin, what)
    size = byte_size(tensor)
    raw = read_external(tensor, origin, size, what) if is_external(tensor) else tensor.raw_data
    packed = (
        np.frombuffer(raw, np.uint8)
        if raw
        else np.array(tensor.int32_data, np.int32).astype(np.uint8)
    )
    if packed.size != size:
        raise FileError(f"{what} needs {size:,} bytes for its shape, but holds {packed.size:,}")
    if tensor.data_type == ir.DataType.FLOAT8E8M0:
        return packed.view(ir.DataType.FLOAT8E8M0.numpy()).reshape(tensor.dims)
    codes = ir.PackedTensor(packed, ir.DataType(tensor.data_type), shape=list(tensor.dims)).numpy()
    if tensor.data_type == TensorProto.FLOAT4E2M1:
        return codes
    return codes.astype(np.int8 if tensor.data_type == TensorProto.INT4 else np.uint8)


def stored_tensors(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether every host can read it from an external file."""

    def in_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[tuple[TensorProto, bool]]:
        return ((part, False) for each in tensors for part in (each.values, each.indices))

    def in_graph(graph: onnx.GraphProto) -> Iterator[tuple[TensorProto, bool]]:
        yield from ((tensor, True) for tensor in graph.initializer)
        yield from in_sparse(graph.sparse_initializer)
        yield from in_nodes(graph.node)

    def in_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[tuple[TensorProto, bool]]:
        for node in nodes:
            for each in node.attribute:
                for tensor in (each.t,) if each.HasField("t") else each.tensors:
                    yield tensor, node.op_type == "Constant"
                if each.HasField("sparse_tensor"):
                    yield from in_sparse([each.sparse_tensor])
            for graph in inner_graphs(node):
                yield from in_graph(graph)

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_nodes(function.node)


def data_files(model: onnx.ModelProto, origin: Path) -> set[Path]:
    entries = (
        entry
        for tensor, _ in stored_tensors(model)
        if is_external(tensor)
        for entry in tensor.external_data
    )
    return {origin.parent / text(entry.value) for entry in entries if entry.key == "location"}


def check_locations(model: onnx.ModelProto, origin: Path) -> None:
    """For a model that another program will read, which may follow any path or link."""
    for tensor, _ in stored_tensors(model):
        if is_external(tensor):
            external_path(tensor, origin, f"{origin}: {tensor.name!r}")


class Placer:
    """Puts tensors' bytes in the model, or else in the file of external data beside it."""

    def __init__(self, file: BinaryIO | None, location: str) -> None:
        self._file, self._location = file, location

    def place(
        self, tensor: TensorProto, data: bytes | memoryview, *, may_leave: bool = True
    ) -> None:
        del tensor.external_data[:]
        if self._file is None or not may_leave or len(data) <= SMALL_TENSOR_BYTES:
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(data)
            return
        # On a page of its own, a host can map it instead of copying it.
        self._file.write(bytes(-self._file.tell() % _PAGE_BYTES))
        for key, value in (
            ("location", self._location),
            ("offset", self._file.tell()),
            ("length", len(data)),
        ):
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(data)
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL

    def carry_over(self, tensor: TensorProto, origin: Path, *, may_leave: bool) -> None:
        if is_external(tensor):
            data = read_external(tensor, origin, byte_size(tensor), repr(tensor.name))
            self.place(tensor, data, may_leave=may_leave)
        elif self._file and may_leave and tensor.HasField("raw_data"):
            self.place(tensor, tensor.raw_data)
