"""Running a model that has standard operators in ONNX Runtime, with its plugins inside."""

from __future__ import annotations

import contextlib
import ctypes
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from ferrule.cli import selection, terminal
from ferrule.cli.runs.running import Outcome, read_all_inputs
from ferrule.engine.networks.graph import Input
from ferrule.engine.networks.onnx_import import StandardOperatorsError
from ferrule.errors import DeviceError, ExecutionError, FerruleError, FileError, PluginError
from ferrule.hosts.onnxruntime import export
from ferrule.hosts.onnxruntime.exporting import ADAPTER, EXTRA_DOMAINS
from ferrule.onnx_files.matching import match_node
from ferrule.onnx_files.models import (
    all_nodes,
    declaration,
    is_standard,
    may_hold_numbers,
    read_model,
    required_inputs,
)
from ferrule.onnx_files.plugin_nodes import domain_of, pinned_tactic
from ferrule.onnx_files.storage import check_locations
from ferrule.onnx_files.tensors import text, type_name
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array

_CUDA = "CUDAExecutionProvider"
_ONLY_FATAL_MESSAGES = 4  # It would log each error that it also raises.


def run_in_onnxruntime(
    path: Path, arguments: Sequence[str] | None, wanted: str, why: StandardOperatorsError
) -> Outcome:
    started = time.perf_counter()
    onnxruntime, host = _host(path, why)
    device = _choose_device(wanted, _CUDA in onnxruntime.get_available_providers())
    model = read_model(path)
    check_locations(model, path)
    files, inputs = read_all_inputs(arguments, list(model_inputs(model.graph, path)))
    nodes = list(plugin_nodes(model))
    session = _open_session(onnxruntime, host, path, nodes, device)
    ready = time.perf_counter()
    with _reported(ExecutionError, f"{host} cannot run {path}"):
        results = session.run(None, inputs)
    seconds = ready - started, time.perf_counter() - ready
    outputs = dict(zip((each.name for each in session.get_outputs()), results, strict=True))
    layers: list[dict[str, Any]] = [
        {
            "name": name,
            "plugin": c.name,
            "version": c.version,
            "namespace": c.namespace,
            "tactic": pinned_tactic(node) or 0,
        }
        for name, node, c in nodes
    ]
    return Outcome(host, device, files, inputs, outputs, layers, {}, *seconds)


def outputs_of(
    path: Path, inputs: Mapping[str, Array], device: devices.Device, why: StandardOperatorsError
) -> dict[str, Array]:
    """From a run on the device, or on the CPU if ONNX Runtime lacks it. They may be of any type."""
    onnxruntime, host = _host(Path(path.name), why)
    device = device if _CUDA in onnxruntime.get_available_providers() else devices.CPU
    session = _open_session(onnxruntime, host, path, list(plugin_nodes(read_model(path))), device)
    names = [each.name for each in session.get_outputs()]
    with _reported(ExecutionError, f"{host} cannot run {path.name}"):
        given = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in inputs.items()}
        results = session.run_with_ort_values(names, given)
    return {name: _as_array(value, name) for name, value in zip(names, results, strict=True)}


def _as_array(value: Any, name: str) -> Array:
    """ONNX Runtime's own conversion knows neither bfloat16 nor float8."""
    code = onnx.TensorProto.DataType.Value(value.data_type().removeprefix("tensor(")[:-1].upper())
    array = np.empty(value.shape(), NUMPY_TYPES[type_name(code, repr(name))])
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _host(path: Path, why: StandardOperatorsError) -> tuple[ModuleType, str]:
    try:
        import onnxruntime
    except ImportError:
        raise PluginError(
            f"{why}\nWith `pip install onnxruntime`, this command runs it there."
        ) from None
    host = f"ONNX Runtime {onnxruntime.__version__}"
    terminal.note(f"note: {terminal.printable(path)} has standard operators, so {host} runs it")
    return onnxruntime, host


def _open_session(
    onnxruntime: ModuleType,
    host: str,
    path: Path,
    nodes: Sequence[tuple[str, onnx.NodeProto, Creator]],
    device: devices.Device,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    # TensorRT's parser ignores a node's domain, so a model made for it can have any.
    strays = {
        text(node.domain) or "ai.onnx"
        for _, node, creator in nodes
        if node.domain != domain_of(creator)
    }
    options.add_session_config_entry(EXTRA_DOMAINS, ",".join(strays))
    providers = [(_CUDA, {"device_id": device.index})] if device.kind == "cuda" else []
    with tempfile.TemporaryDirectory(prefix="ferrule-run-") as scratch:
        libraries = _libraries(path, [creator for *_, creator in nodes], device, Path(scratch))
        with _reported(PluginError, f"{host} cannot load {path}"):
            for library in libraries:
                options.register_custom_ops_library(str(library.absolute()))
            session = onnxruntime.InferenceSession(
                str(path), options, [*providers, "CPUExecutionProvider"], enable_fallback=False
            )
    if providers and _CUDA not in session.get_providers():
        raise DeviceError(f"{host} could not start its CUDA provider. Try --device cpu")
    return session


@contextlib.contextmanager
def _reported(kind: type[FerruleError], problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's kinds have no common base.
        raise kind(f"{problem}: {str(error).strip()}") from None


def _choose_device(wanted: str, has_cuda: bool) -> devices.Device:
    device = devices.resolve(wanted)
    if device.kind == "cpu" or has_cuda:
        return device
    problem = "this ONNX Runtime has no CUDA provider, which the package onnxruntime-gpu has"
    if wanted != "auto":
        raise DeviceError(problem)
    terminal.note(f"note: it runs on the CPU, since {problem}")
    return devices.CPU


def model_inputs(graph: onnx.GraphProto, path: Path) -> Iterator[Input]:
    for value in graph.output:
        if not may_hold_numbers(value):
            raise FileError(f"{path}: the output {value.name!r} must be a tensor of numbers")
    for value in required_inputs(graph):
        dtype, shape = declaration(value)
        if dtype is None or shape is None:
            raise FileError(
                f"{path}: the input {value.name!r} must be a tensor with a type and a rank"
            )
        yield Input(text(value.name), dtype, shape)


def plugin_nodes(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.NodeProto, Creator]]:
    for name, node in all_nodes(model):
        if not is_standard(node, "NonZero") and isinstance(found := match_node(node), Creator):
            yield name, node, found


def _libraries(
    path: Path, creators: Sequence[Creator], device: devices.Device, scratch: Path
) -> list[Path]:
    """Those that the plugins came from, and one exported now for the plugins that have source."""
    loaded = {native_library(creator) for creator in creators if definition_of(creator) is None}
    for library in loaded:
        if library.build_info.get("host") != ADAPTER.host:
            raise PluginError(
                f"ONNX Runtime cannot load {library.origin}, which was exported for another host. "
                "Give --plugins the Python file, or export it with --host onnxruntime"
            )
    paths = [Path(library.origin) for library in loaded]
    if any(definition_of(creator) for creator in creators):
        uses = [
            use
            for use in selection.plugins_to_export((), (), path)
            if isinstance(use, Use) and definition_of(use.plugin.creator)
        ]
        with terminal.progress("Compiling") as progress:
            archs = [devices.target_of(device).arch]
            paths.append(
                export(
                    uses,
                    scratch / "plugins.so",
                    devices=[device.kind],
                    archs=archs,
                    progress=progress,
                ).path
            )
    return paths
