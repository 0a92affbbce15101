"""Replaces a model's layers by the quantized matmul, and writes the result."""

from __future__ import annotations

import contextlib
import fnmatch
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import NodeProto, helper

from ferrule import registry
from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.onnx_files import storage
from ferrule.onnx_files.editing import EditedModel, input_at, name_of
from ferrule.onnx_files.models import attribute, read_model
from ferrule.onnx_files.plugin_nodes import NAMESPACE, VERSION, add_missing_fields, check_domain
from ferrule.onnx_files.tensors import text
from ferrule.quantization import gptq
from ferrule.quantization.formats import FORMATS, Block, Scheme, scheme_of
from ferrule.quantization.padding import masks_of, real_tokens
from ferrule.quantization.weights import QuantizedWeight, rounded
from ferrule.rewriting.activations import rounded_input
from ferrule.rewriting.keeping import Unconvertible, nodes_in_functions
from ferrule.rewriting.layers import Layer, WeightReader, is_product, read_layer, weight_sources
from ferrule.rewriting.stepping import Batch, Stepper
from ferrule.runtime import limits
from ferrule.runtime.abi import CONSTANT_INPUTS

_NAMESPACE = "ferrule"
_ROOM_PER_NODE = 4096  # For names and small attributes, when judging whether one file will do.
_ROWS_AT_ONCE = 256
_Key: TypeAlias = tuple[object, ...]  # Equal for layers that can read one copy of the weights.


@dataclass(frozen=True, slots=True)
class Settings:
    scheme: Scheme = field(default_factory=scheme_of)
    clip: bool = False
    calibration: Callable[[onnx.GraphProto], Sequence[Batch]] | None = None
    activations: str | None = None
    activation_scale: str | float | None = None
    int8_activations: bool = False
    exclude: Sequence[str] = ()
    external_data: bool = False
    domain: str | None = None


@dataclass(frozen=True, slots=True)
class Converted:
    name: str
    operator: str
    shape: tuple[int, int]
    format: str
    bits: int
    group_size: int | None
    block: Block
    bytes_before: int
    bytes_after: int
    error: float  # The RMS of the weights' change, over their RMS.
    output_error: float | None  # The same for its products, if it was calibrated.
    activations: str | None  # What the plugin rounds its input to, on every device.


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
    graph: ir.Graph
    node: ir.Node
    sources: list[ir.Value | None]  # Of the weights.


@dataclass(frozen=True, slots=True)
class _Rounded:
    weight: QuantizedWeight
    element_type: int  # Of the layer's input and output.
    stored_bytes: int
    error: float = 0.0
    output_error: float | None = None


def quantize_model(
    source: Path, target: Path, settings: Settings, progress: Callable[[int, int, str], None]
) -> Report:
    check_domain(settings.domain)
    sample = rounded(np.zeros((1, 1)), settings.scheme, clip=False)
    sample.plugin_for(settings.activations, settings.activation_scale)  # Checks the pairing.
    proto = read_model(source)
    batches = settings.calibration(proto.graph) if settings.calibration else ()
    try:
        model = EditedModel(proto, source, target)
        rewriter = _Rewriter(model, settings)
        rewriter.convert(batches, progress)
    except FileError as error:
        raise FileError(f"{source} cannot be quantized: {error}") from None
    inputs = [source, *model.data_files]
    before = sum(path.stat().st_size for path in inputs if os.path.exists(path))
    added = sum(each.bytes_after + _ROOM_PER_NODE for each in rewriter.converted)
    is_split = settings.external_data or model.bytes_as_one_file() + added > limits.PROTOBUF_BYTES
    written = model.write(is_split=is_split, add_arrays=partial(rewriter.store, as_inputs=is_split))
    after = sum(path.stat().st_size for path in written)
    return Report(rewriter.converted, rewriter.kept, written, before, after)


class _Rewriter:
    def __init__(self, model: EditedModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._weights: dict[_Key, _Rounded] = {}
        self._done: list[tuple[_Site, _Key, NodeProto]] = []
        self.converted: list[Converted] = []
        self.kept: list[Kept] = []

    def convert(self, batches: Sequence[Batch], progress: Callable[[int, int, str], None]) -> None:
        """Rewrites the nodes, all but their arrays."""
        model, sites = self._model, self._without_excluded(list(self._sites()))
        # The inputs of a layer in a subgraph cannot be seen from outside it.
        in_main_graph = [site for site in sites if site.graph is model.nodes[0][1].graph]
        observed = {site.node: model.proto_of(site.node) for site in in_main_graph if batches}
        stepper = Stepper(model, batches, observed.values()) if observed else None
        layers = []
        for done, site in enumerate(sites):
            progress(done, len(sites), site.name)
            proto = observed.get(site.node)
            inputs = stepper.inputs_of(proto) if stepper and proto else []
            with self._noting(site.name, site.node):
                layer = read_layer(model, site.node)
                if (key := self._key(site, layer)) not in self._weights:
                    self._weights[key] = self._round(layer, _tokens(layer, inputs, batches))
                layers.append((site, layer, key))
                # Codes that exist are replaced too: ONNX Runtime cannot dequantize every format.
                if stepper and proto and layer.source is not site.node:
                    stepper.replace_weights(proto, partial(_operand, proto, self._weights[key]))
        for site, layer, key in layers:
            with self._noting(site.name, site.node):
                self._convert(site, layer, key)
        if not self.converted:
            reasons = "".join(f"\n  {each.name!r}: {each.reason}" for each in self.kept[:20])
            raise FileError(
                "it has no MatMul, Gemm or MatMulNBits whose constant weights can be "
                f"converted{reasons}"
            )

    @contextlib.contextmanager
    def _noting(self, name: str, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Unconvertible as reason:
            self.kept.append(Kept(name, node.op_type, str(reason)))
        except (ArgumentError, FileError) as error:
            raise FileError(f"node {name!r}: {error}") from None

    def _sites(self) -> Iterator[_Site]:
        for name, node in self._model.nodes:
            with self._noting(name, node):
                if sources := weight_sources(self._model, node):
                    assert node.graph is not None
                    yield _Site(name, node.graph, node, sources)
        for name, proto, reason in nodes_in_functions(self._model):
            if is_product(proto):
                self.kept.append(Kept(name, proto.op_type, reason))

    def _without_excluded(self, sites: list[_Site]) -> list[_Site]:
        def matches(site: _Site, pattern: str) -> bool:
            names = filter(None, (site.name, *map(name_of, site.sources)))
            return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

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
                self.kept.append(Kept(site.name, site.node.op_type, "excluded"))
            else:
                remaining.append(site)
        return remaining

    def _key(self, site: _Site, layer: Layer) -> _Key:
        proto = self._model.proto_of(site.node)
        form = [attribute(proto, each, 0) for each in ("K", "N", "bits", "block_size")]
        return site.graph, *site.sources, layer.is_transposed, *form

    def _round(self, layer: Layer, tokens: Iterator[NDArray[np.float32]]) -> _Rounded:
        read, settings = WeightReader(self._model).read(layer), self._settings
        values, facts = read.values, (read.element_type, read.stored_bytes)
        if isinstance(values, QuantizedWeight):
            return _Rounded(values, *facts)
        if not np.isfinite(values).all():
            raise Unconvertible("some of its weights are NaN or infinite")
        if (moments := _moments(tokens, values.shape[1])) is None:
            weight = rounded(values, settings.scheme, clip=settings.clip)
            return _Rounded(weight, *facts, _relative_error(weight, values))
        weight = gptq.calibrated(values, settings.scheme, moments)
        errors = _relative_error(weight, values), _relative_error(weight, values, moments)
        return _Rounded(weight, *facts, *errors)

    def _convert(self, site: _Site, layer: Layer, key: _Key) -> None:
        made, operator = self._weights[key], site.node.op_type
        if isinstance(layer.source, ir.Node) and layer.source is not site.node:
            operator = f"{layer.source.op_type} + {operator}"
        weight = made.weight
        form = weight.shape, weight.format, weight.bits, weight.group_size, weight.block
        sizes = made.stored_bytes, sum(array.nbytes for array in _arrays(weight).values())
        written = self._replace(site, layer, weight, made.element_type)
        activations = None if written.op_type == weight.plugin_name else self._settings.activations
        errors = made.error, made.output_error
        self.converted.append(Converted(site.name, operator, *form, *sizes, *errors, activations))
        self._done.append((site, key, written))

    def _plugin(
        self, node: ir.Node, weight: QuantizedWeight, element_type: int
    ) -> tuple[str, dict[str, Any], ir.Value]:
        """The plugin's name and fields, and the value that it takes as x."""
        settings, x = self._settings, node.inputs[0]
        assert x is not None
        if settings.activations:
            given, scale = x, settings.activation_scale
            found = rounded_input(self._model, x, element_type)
            if found and found.format == settings.activations:
                given, scale = found.exact, found.scale if scale is None else scale
            # Weights that were quantized before may not go with them. The report says so.
            with contextlib.suppress(ArgumentError):
                return *weight.plugin_for(settings.activations, scale), given
        is_integer = FORMATS[weight.format].float_type is None
        rounding = {"int8_activations": 1} if settings.int8_activations and is_integer else {}
        return weight.plugin_name, weight.fields() | rounding, x

    def _replace(
        self, site: _Site, layer: Layer, weight: QuantizedWeight, element_type: int
    ) -> NodeProto:
        model, node = self._model, site.node
        old, new = [node], []
        plugin_name, own, operand = self._plugin(node, weight, element_type)
        x, c, beta = name_of(operand), input_at(node, layer.c_position), layer.beta
        if c is None and (found := self._bias_after(node, weight.shape[0])):
            (add, c), beta = found, 1.0
            old.append(add)
        if layer.transposes_x:
            given, x = x, model.fresh_name(f"{x}_transposed")
            name = model.fresh_name(f"{site.name}_transpose")
            new.append(helper.make_node("Transpose", [given], [x], name, perm=[1, 0]))
        fields: dict[str, Any] = {VERSION: "1", NAMESPACE: _NAMESPACE}
        fields |= {name: value for name, value in own.items() if not isinstance(value, np.ndarray)}
        fields |= {"alpha": layer.alpha, "beta": beta if c else 0.0}
        inputs, outputs = [x, name_of(c)] if c else [x], [name_of(old[-1].outputs[0])]
        labels = (
            text(node.name or ""),
            text(node.doc_string or ""),
            self._settings.domain or _NAMESPACE,
        )
        new.append(helper.make_node(plugin_name, inputs, outputs, *labels, **fields))
        plugin = model.replace(old, new, operand)
        model.declare(plugin.outputs[0], element_type)
        return model.proto_of(plugin)

    def _bias_after(self, node: ir.Node, channels: int) -> tuple[ir.Node, ir.Value] | None:
        """The Add that alone reads a layer's product, if it adds a bias; and that bias."""
        model, product = self._model, node.outputs[0]
        if len(product.uses()) != 1 or model.is_result(product):
            return None
        ((add, position),) = product.uses()
        proto = model.proto_of(add)
        if not model.is_standard(add, "Add") or model.opsets.doubt(proto):
            return None
        if any(
            each.name == "axis" for each in proto.attribute
        ):  # Before opset 7, it can add by row.
            return None
        bias = add.inputs[1 - position]
        # A Constant node might come after the layer, but an initializer cannot.
        if bias is None or bias.producer() or not node.graph is add.graph is bias.graph:
            return None
        tensor = model.constant(bias)
        return (add, bias) if tensor is not None and tensor.dims == [channels] else None

    def store(self, placer: storage.Placer, *, as_inputs: bool) -> None:
        """Gives the nodes their arrays. Only an input can be shared, or kept in another file."""
        users = Counter(key for _, key, _ in self._done)
        inputs: dict[_Key, list[str]] = {}
        for site, key, node in self._done:
            arrays = _arrays(self._weights[key].weight)
            if not as_inputs and users[key] == 1:
                node.attribute.extend(
                    helper.make_attribute(name, onnx.numpy_helper.from_array(array))
                    for name, array in arrays.items()
                )
                continue
            if key not in inputs:
                inputs[key] = [
                    self._model.add_initializer(site.graph, f"{site.name}.{name}", array, placer)
                    for name, array in arrays.items()
                ]
            node.input.extend(inputs[key])
            node.attribute.append(helper.make_attribute(CONSTANT_INPUTS, ",".join(arrays)))
        for _, _, node in self._done:
            add_missing_fields(node, registry.find(node.op_type, "1", _NAMESPACE))


def _arrays(weight: QuantizedWeight) -> dict[str, NDArray[Any]]:
    return {
        name: value
        for name, value in weight.fields().items()
        if isinstance(value, np.ndarray) and value.size
    }


def _tokens(
    layer: Layer, inputs: Sequence[NDArray[Any]], batches: Sequence[Batch]
) -> Iterator[NDArray[np.float32]]:
    """For each batch, the layer's input, less any tokens that are padding."""
    for given, batch in zip(inputs, batches, strict=False):
        x = given.T if layer.transposes_x else given
        if (kept := real_tokens(x.shape, masks_of(batch))) is not None:
            x = x[kept]
        yield x.astype(np.float32, copy=False)


def _moments(tokens: Iterator[NDArray[np.float32]], depth: int) -> NDArray[np.float32] | None:
    total = None
    for x in tokens:
        if x.shape[-1:] != (depth,):
            raise FileError(
                f"it takes {depth} features, but calibration gives it the shape {x.shape}"
            )
        if (rows := x.reshape(-1, depth)).size:
            with np.errstate(over="ignore", invalid="ignore"):  # GPTQ reports those.
                total = rows.T @ rows if total is None else np.add(total, rows.T @ rows, out=total)
    return total


def _operand(node: NodeProto, made: _Rounded) -> NDArray[Any]:
    """The rounded weights, as the second input of the MatMul or Gemm."""
    values = made.weight.dequantize()
    dtype = helper.tensor_dtype_to_np_dtype(made.element_type)
    return np.ascontiguousarray(values if attribute(node, "transB", 0) else values.T, dtype)


def _relative_error(
    weight: QuantizedWeight, original: NDArray[Any], moments: NDArray[np.float32] | None = None
) -> float:
    """Of the weights; or of their products with inputs that have these moments."""

    def energy(rows: NDArray[np.float64]) -> float:
        return float((rows * (rows if moments is None else rows @ moments)).sum())

    restored, change, total = weight.dequantize(), 0.0, 0.0
    for start in range(0, len(original), _ROWS_AT_ONCE):
        rows = original[start : start + _ROWS_AT_ONCE].astype(np.float64)
        change += energy(restored[start : start + _ROWS_AT_ONCE] - rows)
        total += energy(rows)
    return float(np.sqrt(max(change, 0) / total)) if total > 0 else 0.0
