"""One run of a model on input files."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.cli.runs import models
from ferrule.engine.engine import build
from ferrule.engine.networks.graph import Input
from ferrule.engine.networks.network import Network
from ferrule.errors import ArgumentError
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import Array, format_shape


@dataclass(frozen=True, slots=True)
class Outcome:
    host: str
    device: Device
    files: dict[str, Path]
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    layers: list[dict[str, Any]]
    memory: dict[str, int]
    setup_seconds: float
    run_seconds: float


def read_all_inputs(
    arguments: Sequence[str] | None, wanted: Sequence[Input]
) -> tuple[dict[str, Path], dict[str, Array]]:
    files = models.parse_inputs(arguments, wanted)
    missing = [
        f"--input {item.name}=FILE ({item.dtype} {format_shape(item.shape)})"
        for item in wanted
        if item.name not in files
    ]
    if missing:
        raise ArgumentError(f"the model needs {' and '.join(missing)}")
    return files, models.read_inputs(files, wanted)


def run_in_engine(model: Path, arguments: Sequence[str] | None, device: str) -> Outcome:
    started = time.perf_counter()
    # Timing tactics would take far longer than the one run that it could speed up.
    if models.is_plan(model):
        engine = models.load_timed(model, device, time_tactics=False)
        files, inputs = read_all_inputs(arguments, engine.inputs)
    else:
        network = Network.from_onnx(model)
        files, inputs = read_all_inputs(arguments, network.inputs)
        engine = build(
            network,
            models.exact_profile(inputs, network.shape_inputs),
            device=device,
            time_tactics=False,
        )
    profile = models.choose_profile(engine, inputs)
    context = engine.context(profile)
    ready = time.perf_counter()
    outputs = context.run(inputs)
    seconds = ready - started, time.perf_counter() - ready
    facts = engine.describe(profile)
    return Outcome(
        "embedded engine",
        engine.device,
        files,
        inputs,
        outputs,
        facts["layers"],
        facts["memory"],
        *seconds,
    )
