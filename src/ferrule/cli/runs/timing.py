"""The measurements of `ferrule bench`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.cli import environment, terminal
from ferrule.cli.runs import models
from ferrule.engine.engine import Engine
from ferrule.engine.networks.network import Network
from ferrule.errors import ArgumentError
from ferrule.runtime import bridge
from ferrule.runtime.host_arrays import Array, format_shape
from ferrule.runtime.tensor import Tensor

_WARM_UP_RUNS = 5
_LEAST_RUNS = 10
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def prepare(
    model: Path, arguments: Sequence[str] | None, shapes: Sequence[str] | None, device: str
) -> tuple[Engine, int, dict[str, Array]]:
    """The engine, the profile to use, and the inputs."""
    source = models.load_timed(model, device) if models.is_plan(model) else Network.from_onnx(model)
    inputs = models.read_inputs(models.parse_inputs(arguments, source.inputs), source.inputs)
    if isinstance(source, Network):
        request = {
            **models.exact_profile(inputs, source.shape_inputs),
            **models.parse_shapes(shapes, source.inputs),
        }
        engine = models.build_timed(source, request, device)
    elif shapes:
        raise ArgumentError("a plan's ranges are fixed, so --shape does not apply. Use --input")
    else:
        engine = source
    profile = models.choose_profile(engine, inputs)
    ranges = engine.profiles[profile]
    inputs = models.with_random_inputs(inputs, engine.inputs, ranges, engine.shape_inputs)
    return engine, profile, inputs


def measure(
    engine: Engine, profile: int, arrays: dict[str, Array], seconds: float
) -> dict[str, Any]:
    context, facts = engine.context(profile), engine.describe(profile)
    inputs: dict[str, Any] = dict(arrays)
    # An input can hold only one of its new states, so it gets the last.
    states = {each["updates"]: each["name"] for each in facts["outputs"] if "updates" in each}
    is_on_gpu = engine.device.kind == "cuda"
    # As in a server, the tensors are on the GPU already, and results have a place to go.
    for name in arrays.keys() - engine.shape_inputs.keys() if is_on_gpu else states:
        inputs[name] = Tensor.from_numpy(arrays[name].copy(), engine.device)
    buffers = context.run(inputs) if is_on_gpu else {}
    buffers |= {output: inputs[name] for name, output in states.items()}

    def restore() -> None:
        for name in states:
            first = np.ascontiguousarray(arrays[name])
            copy = inputs[name].address, first.ctypes.data, first.nbytes
            bridge.check(bridge.native("copy")(engine.device.native, *copy, None))

    latencies: list[float] = []
    deadline = time.perf_counter() + seconds / 2
    while len(latencies) < _WARM_UP_RUNS + _LEAST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        context.run(inputs, outputs=buffers or None)
        context.synchronize()
        latencies.append(time.perf_counter() - start)
        restore()
    del latencies[:_WARM_UP_RUNS]

    if states:  # Each run starts from the same state, so none can be queued behind another.
        runs_per_second = len(latencies) / sum(latencies)
    else:
        start = time.perf_counter()
        for _ in latencies:
            context.run(inputs, outputs=buffers or None)
        context.synchronize()
        runs_per_second = len(latencies) / (time.perf_counter() - start)

    layer_seconds = context.time_layers(inputs, samples=min(len(latencies), 25))
    total = sum(layer_seconds) or 1.0
    return {
        "device": environment.describe_device(engine.device),
        "inputs": {name: array.shape for name, array in arrays.items()},
        "runs": len(latencies),
        "latency_seconds": {
            name: float(np.percentile(latencies, at)) for name, at in _PERCENTILES.items()
        },
        "runs_per_second": runs_per_second,
        "layers": [
            {key: layer[key] for key in ("name", "plugin", "tactic")}
            | {"seconds": each, "share": each / total}
            for layer, each in zip(facts["layers"], layer_seconds, strict=True)
        ],
    }


def show(record: dict[str, Any]) -> None:
    given = ", ".join(
        f"{terminal.printable(n)} {format_shape(s)}" for n, s in record["inputs"].items()
    )
    device = record["device"]
    terminal.show(
        f"{record['runs']:,} runs on {device['device']} ({device['name']}), given {given}\n"
    )
    latency = (
        f"{name} {terminal.format_seconds(each)}"
        for name, each in record["latency_seconds"].items()
    )
    terminal.show(f"Latency     {', '.join(latency)}")
    terminal.show(f"Throughput  {record['runs_per_second']:,.1f} runs a second\n")
    terminal.show_table(
        (
            (
                each["name"],
                each["plugin"],
                each["tactic"],
                terminal.format_seconds(each["seconds"]),
                f"{each['share']:.1%}",
            )
            for each in record["layers"]
        ),
        header=("layer", "plugin", "tactic", "time alone", "share"),
    )
