"""Replaces a model's layers by QuantizedMatmulPlugin, and writes the result."""

from __future__ import annotations

import contextlib
import fnmatch
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import refuse_overwriting, write_atomically
from ferrule.onnx_files.models import inner_graphs, is_standard, node_name, read_model
from ferrule.onnx_files.tensors import text
from ferrule.quantization.weights import QuantizedWeight, quantize
from ferrule.rewriting import graphs, storage
from ferrule.rewriting.layers import Layer, Unconvertible, WeightReader, find_layer
from ferrule.runtime import limits
from ferrule.runtime.abi import CONSTANT_INPUTS

_DOMAIN = "ferrule"
_ROOM_PER_NODE = 4096  # For names and small attributes, when judging whether one file will do.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Settings:
    bits: int = 8
    group_size: int | None = None
    symmetric: bool = True
    int8_activations: bool = False
    exclude: Sequence[str] = ()
    external_data: bool = False


@dataclass(frozen=True, slots=True)
class Converted:
    name: str
    operator: str
    shape: tuple[int, int]
    bits: int
    group_size: int | None
    bytes_before: int
    bytes_after: int
    error: float  # The RMS of the weights' change, over their RMS.


@dataclass(frozen=True, slots=True)
class Kept:
    name: str
    operator: str
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    converted: list[Converted]
    kept: list[Kept]
    files: list[Path]
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True, slots=True)
class _Site:
    name: str
    scope: graphs.Scope
    layer: Layer
    key: tuple[object, ...]  # Equal for layers that can read one copy of the weights.


def quantize_model(
    source: Path, target: Path, settings: Settings, progress: Callable[[int, int, str], None]
) -> Report:
    quantize(np.empty((0, 0)), settings.bits, settings.group_size)  # Checks the format.
    model = read_model(source)
    data_path = target.with_name(f"{target.name}.data")
    try:
        inputs = [source, *storage.data_files(model, source.parent)]
        refuse_overwriting([target, data_path], inputs)
        rewriter = _Rewriter(model, source.parent, settings)
        rewriter.convert(progress)
    except FileError as error:
        raise FileError(f"{source} cannot be quantized: {error}") from None
    before = sum(path.stat().st_size for path in inputs if os.path.exists(path))
    is_split = settings.external_data or rewriter.most_bytes() > limits.PROTOBUF_BYTES
    with contextlib.ExitStack() as files:
        file = files.enter_context(write_atomically(target))
        data = files.enter_context(write_atomically(data_path)) if is_split else None
        rewriter.store(storage.Placer(data, data_path.name), as_inputs=is_split)
        file.write(model.SerializeToString())
    written = [target, data_path] if is_split else [target]
    after = sum(path.stat().st_size for path in written)
    return Report(rewriter.converted, rewriter.kept, written, before, after)


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, folder: Path, settings: Settings) -> None:
        self._model, self._folder, self._settings = model, folder, settings
        self._names, self._uses = graphs.Names(model.graph), graphs.count_uses(model.graph)
        self._consumed: set[str] = set()
        self._weights: dict[tuple[object, ...], tuple[QuantizedWeight, int, int, float]] = {}
        self._done: list[_Site] = []
        self.converted: list[Converted] = []
        self.kept: list[Kept] = []

    def convert(self, progress: Callable[[int, int, str], None]) -> None:
        """Rewrites the nodes, all but their arrays."""
        sites = self._without_excluded(list(self._sites(self._model.graph, None)))
        declared = storage.inferred_values(self._model)
        for done, site in enumerate(sites):
            progress(done, len(sites), site.name)
            with self._noting(site.name, site.layer.node):
                self._convert(site, declared)
        if not self.converted:
            reasons = "".join(f"\n  {each.name!r}: {each.reason}" for each in self.kept[:20])
            raise FileError(
                "it has no MatMul, Gemm or MatMulNBits whose constant weights can be "
                f"converted{reasons}"
            )
        graphs.remove_unused(self._model.graph, self._consumed - {""})
        if all(each.domain != _DOMAIN for each in self._model.opset_import):
            self._model.opset_import.add(domain=_DOMAIN, version=1)

    @contextlib.contextmanager
    def _noting(self, name: str, node: NodeProto) -> Iterator[None]:
        try:
            yield
        except Unconvertible as reason:
            self.kept.append(Kept(name, node.op_type, str(reason)))
        except (ArgumentError, FileError) as error:
            raise FileError(f"node {name!r}: {error}") from None

    def _sites(self, graph: onnx.GraphProto, outer: graphs.Scope | None) -> Iterator[_Site]:
        scope = graphs.Scope(graph, outer, self._model.ir_version)
        for position, node in enumerate(graph.node):
            with self._noting(name := node_name(node, position), node):
                if layer := find_layer(node, scope):
                    form = [
                        graphs.attribute(node, each, 0) for each in ("K", "N", "bits", "block_size")
                    ]
                    yield _Site(
                        name, scope, layer, (scope, *layer.names, layer.is_transposed, *form)
                    )
            for inner in inner_graphs(node):
                yield from self._sites(inner, scope)

    def _without_excluded(self, sites: list[_Site]) -> list[_Site]:
        def matches(site: _Site, pattern: str) -> bool:
            names = filter(None, (site.name, *site.layer.names))
            return any(name == pattern or fnmatch.fnmatchcase(str(name), pattern) for name in names)

        for pattern in self._settings.exclude:
            if not any(matches(site, pattern) for site in sites):
                known = [site.name for site in sites] + [each.name for each in self.kept]
                if fnmatch.filter(known, pattern):
                    continue
                hint = did_you_mean(pattern, known) or "use * for any text, as in '*lm_head*'"
                raise ArgumentError(f"{pattern!r} matches no layer or weight to exclude; {hint}")
        remaining = []
        for site in sites:
            if any(matches(site, pattern) for pattern in self._settings.exclude):
                self.kept.append(Kept(site.name, site.layer.node.op_type, "excluded"))
            else:
                remaining.append(site)
        return remaining

    def _read(self, site: _Site) -> tuple[QuantizedWeight, int, int, float]:
        """The weights, the layer's element type, the bytes that they took, and their error."""
        read, settings = WeightReader(site.scope, self._folder).read(site.layer), self._settings
        if isinstance(read.values, QuantizedWeight):
            return read.values, read.element_type, read.stored_bytes, 0.0
        if not np.isfinite(read.values).all():
            raise Unconvertible("some of its weights are NaN or infinite")
        weight = quantize(read.values, settings.bits, settings.group_size, settings.symmetric)
        return weight, read.element_type, read.stored_bytes, _relative_error(weight, read.values)

    def _convert(self, site: _Site, declared: dict[str, onnx.ValueInfoProto]) -> None:
        layer, node, graph, key = site.layer, site.layer.node, site.scope.graph, site.key
        if key not in self._weights:
            self._weights[key] = self._read(site)
        weight, element_type, stored_bytes, error = self._weights[key]
        operator = node.op_type
        if isinstance(layer.source, NodeProto) and layer.source is not node:
            operator = f"{layer.source.op_type} + {operator}"
        size = sum(array.nbytes for array in _arrays(weight).values())
        self.converted.append(
            Converted(
                site.name,
                operator,
                weight.shape,
                weight.bits,
                weight.group_size,
                stored_bytes,
                size,
                error,
            )
        )
        self._consumed.update(layer.names)
        x, y = text(node.input[0]), self._absorb_bias(site, weight.shape[0])
        if layer.transposes_x:
            x = self._names.fresh(f"{x}_transposed")
            position = next(i for i, each in enumerate(graph.node) if each is node)
            graph.node.insert(
                position,
                helper.make_node(
                    "Transpose",
                    node.input[:1],
                    [x],
                    self._names.fresh(f"{site.name}_transpose"),
                    perm=[1, 0],
                ),
            )
        fields: dict[str, Any] = {"plugin_version": "1", "plugin_namespace": _DOMAIN}
        fields |= {name: value for name, value in weight.fields().items() if isinstance(value, int)}
        fields |= {"alpha": layer.alpha, "beta": layer.beta if layer.c else 0.0}
        fields |= {"int8_activations": 1} if self._settings.int8_activations else {}
        inputs = [x, layer.c] if layer.c else [x]
        labels = text(node.name), text(node.doc_string), _DOMAIN
        node.CopyFrom(
            helper.make_node(
                "QuantizedMatmulPlugin",
                [text(each) for each in inputs],
                [text(y)],
                *labels,
                **fields,
            )
        )
        # Not every tool can work out a plugin's shapes, and later nodes are optimised by them.
        if all(value.name != y for value in (*graph.value_info, *graph.output)):
            graph.value_info.append(
                declared.get(y) or helper.make_tensor_value_info(y, element_type, None)
            )
        self._done.append(site)

    def _absorb_bias(self, site: _Site, channels: int) -> str:
        """The layer's output, which is that of the Add after it if that only adds a bias."""
        layer, graph = site.layer, site.scope.graph
        product: str = layer.node.output[0]
        if layer.c or self._uses[product] != 1:
            return product
        for position, node in enumerate(graph.node):
            if (
                is_standard(node, "Add")
                and product in node.input
                and (len(node.input), len(node.output)) == (2, 1)
            ):
                name = node.input[node.input[0] == product]
                # A Constant node might come after the layer, but an initializer cannot.
                if (
                    any(t.name == name and t.dims == [channels] for t in graph.initializer)
                    and name not in site.scope.defaults
                ):
                    layer.c, layer.beta, result = name, 1.0, text(node.output[0])
                    graphs.remove_named(graph.value_info, {product})
                    del graph.node[position]
                    return result
        return product

    def most_bytes(self) -> int:
        """An upper bound on the model's size as one file."""
        tensors = [tensor for tensor, _ in storage.stored_tensors(self._model)]
        outside = sum(
            storage.byte_size(tensor) for tensor in tensors if storage.is_external(tensor)
        )
        added = sum(each.bytes_after + _ROOM_PER_NODE for each in self.converted)
        return int(self._model.ByteSize()) + outside + added

    def store(self, placer: storage.Placer, *, as_inputs: bool) -> None:
        """Gives the nodes their arrays. Only an input can be shared, or kept in another file."""
        for tensor, may_leave in storage.stored_tensors(self._model):
            placer.carry_over(tensor, self._folder, may_leave=may_leave)
        users = Counter(site.key for site in self._done)
        inputs: dict[tuple[object, ...], list[str]] = {}
        for site in self._done:
            node, key = site.layer.node, site.key
            arrays = _arrays(self._weights[key][0])
            if not as_inputs and users[key] == 1:
                node.attribute.extend(
                    helper.make_attribute(name, onnx.numpy_helper.from_array(array))
                    for name, array in arrays.items()
                )
                continue
            if key not in inputs:
                inputs[key] = [self._add_constant(site, *item, placer) for item in arrays.items()]
            node.input.extend(inputs[key])
            node.attribute.append(helper.make_attribute(CONSTANT_INPUTS, ",".join(arrays)))

    def _add_constant(
        self, site: _Site, field: str, array: NDArray[Any], placer: storage.Placer
    ) -> str:
        name, code = (
            self._names.fresh(f"{site.name}.{field}"),
            helper.np_dtype_to_tensor_dtype(array.dtype),
        )
        tensor = site.scope.graph.initializer.add(name=name, data_type=code, dims=array.shape)
        placer.place(tensor, array.view(np.uint8).data)
        if self._model.ir_version < 4:  # There, every initializer must be an input.
            site.scope.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        return name


def _arrays(weight: QuantizedWeight) -> dict[str, NDArray[Any]]:
    return {
        name: value
        for name, value in weight.fields().items()
        if isinstance(value, np.ndarray) and value.size
    }


def _relative_error(weight: QuantizedWeight, original: NDArray[Any]) -> float:
    rounded, change, total = weight.dequantize(), 0.0, 0.0
    for start in range(0, len(original), _ROWS_AT_ONCE):
        rows = original[start : start + _ROWS_AT_ONCE].astype(np.float64)
        change += np.square(rounded[start : start + _ROWS_AT_ONCE] - rows).sum()
        total += np.square(rows).sum()
    return float(np.sqrt(change / total)) if total else 0.0
