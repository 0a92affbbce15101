"""`ferrule tune`: a model runs once, and each plugin node is timed on the inputs that it got."""

from __future__ import annotations

import copy
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from ferrule.cli import environment, terminal
from ferrule.cli.runs import handover, models
from ferrule.engine.building.tuning import CallTimer, winner
from ferrule.engine.engine import build
from ferrule.engine.networks import profiles
from ferrule.engine.networks.network import Network
from ferrule.engine.networks.onnx_import import StandardOperatorsError
from ferrule.errors import PluginError
from ferrule.files import refuse_overwriting
from ferrule.onnx_files.editing import EditedModel
from ferrule.onnx_files.matching import node_fields
from ferrule.onnx_files.models import read_model
from ferrule.onnx_files.plugin_nodes import pin_tactic
from ferrule.onnx_files.tensors import read_tensor, text
from ferrule.runtime import devices
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import Array

# Given a model's file and its inputs, its outputs.
_Run = Callable[[Path, dict[str, Array]], Mapping[str, Array]]


def tune_model(
    source: Path,
    target: Path,
    arguments: Sequence[str] | None,
    shapes: Sequence[str] | None,
    device_name: str,
) -> dict[str, Any]:
    device, proto = devices.resolve(device_name), read_model(source)
    edited = EditedModel(proto, source, target)
    run, shape_inputs = _host(source, device)
    nodes = list(handover.plugin_nodes(proto))
    if not nodes:
        raise PluginError(f"{source} has no node that is a plugin. See `ferrule inspect`")
    declared = list(handover.model_inputs(proto.graph, source))
    files = models.parse_inputs(arguments, declared)
    refuse_overwriting([target], files.values())
    inputs = models.read_inputs(files, declared)
    request = {
        **models.exact_profile(inputs, shape_inputs),
        **models.parse_shapes(shapes, declared),
    }
    profile = profiles.resolve(request, {item.name: item for item in declared}, shape_inputs)
    inputs = models.with_random_inputs(inputs, declared, profile, shape_inputs)

    outermost = {id(node): node for node in proto.graph.node}
    read = [name for _, node, _ in nodes if id(node) in outermost for name in node.input if name]
    value_of = _values(edited, read, inputs, run)
    timer, records = CallTimer(), []
    with terminal.progress("Timing tactics") as progress:
        for done, (name, node, creator) in enumerate(nodes):
            progress(done, len(nodes), name)
            record: dict[str, Any] = {"name": name, "plugin": creator.name, "tactic": None}
            records.append(record)
            if id(node) not in outermost:
                record["reason"] = "it is in a subgraph or a function"
                continue
            plugin = creator.create(node_fields(node, source), borrow=True)
            given = [value_of(text(each)) if each else None for each in node.input]
            if not (seconds := timer.seconds(plugin, given, device)):
                record["reason"] = "it has one tactic"
                continue
            record["tactic"] = winner(seconds)
            record["seconds"] = {id: x if x < math.inf else None for id, x in seconds.items()}
            pin_tactic(node, record["tactic"])
    written = edited.write(is_split=edited.has_external_data())
    return {
        "device": environment.describe_device(device),
        "nodes": records,
        "files": [*map(str, written)],
    }


def _host(source: Path, device: Device) -> tuple[_Run, Mapping[str, int]]:
    """What runs the model, and the inputs that it reads as shapes."""
    try:
        shape_inputs = Network.from_onnx(source).shape_inputs
    except StandardOperatorsError as error:
        why = error
        return lambda path, inputs: handover.outputs_of(path, inputs, device, why), {}

    def run(path: Path, inputs: dict[str, Array]) -> Mapping[str, Array]:
        profile = models.exact_profile(inputs, shape_inputs)
        engine = build(Network.from_onnx(path), profile, device=device, time_tactics=False)
        return engine.context(cuda_graphs=False).run(inputs)

    return run, shape_inputs


def _values(
    model: EditedModel, names: Sequence[str], inputs: dict[str, Array], run: _Run
) -> Callable[[str], Array]:
    """The values of these tensors. A copy of the model runs, with them as its outputs."""
    stored = {text(tensor.name): tensor for tensor in model.proto.graph.initializer}
    computed = {text(name): name for name in names if text(name) not in {*inputs, *stored}}
    known: dict[str, Array] = dict(inputs)
    if computed:
        probe = copy.deepcopy(model.proto)
        del probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed.values())
        with tempfile.TemporaryDirectory(prefix="ferrule-tune-") as scratch:
            path = Path(scratch, model.source.name)
            EditedModel(probe, model.source, path).write(is_split=model.has_external_data())
            known |= run(path, inputs)
    return lambda name: (
        known[name] if name in known else read_tensor(stored[name], model.source, repr(name))
    )


def show(record: dict[str, Any]) -> None:
    def cells(node: dict[str, Any]) -> tuple[object, ...]:
        if node["tactic"] is None:
            return "-", "", "", f"not pinned: {node['reason']}"
        default, best = next(iter(node["seconds"].values())), node["seconds"][node["tactic"]]
        times = ("fails" if x is None else terminal.format_seconds(x) for x in (best, default))
        return node["tactic"], *times, f"of {len(node['seconds'])} tactics"

    terminal.show_table(
        ((node["name"], node["plugin"], *cells(node)) for node in record["nodes"]),
        header=("node", "plugin", "tactic", "time", "default", ""),
    )
    device, files = record["device"], " and ".join(map(terminal.printable, record["files"]))
    terminal.show(f"\nWrote {files}, tuned on {device['device']} ({device['name']}).")
