"""`ferrule run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal
from ferrule.files import refuse_overwriting

EXAMPLE = "ferrule run digits.onnx --plugins plugins.py --input image=7.pgm --output results"


def command(
    model: options.Model,
    inputs: options.Inputs = None,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each output to DIR/NAME.npy.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a verification record, as JSON.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model or a plan on input files."""
    from ferrule.cli.runs import models, records, running
    from ferrule.engine.networks.onnx_import import StandardOperatorsError

    models.load_plugins(plugins)
    try:
        outcome = running.run_in_engine(model, inputs, device)
    except StandardOperatorsError as why:
        from ferrule.cli.runs.handover import run_in_onnxruntime

        outcome = run_in_onnxruntime(model, inputs, device, why)
    read = models.files_of(model) if report or output else ()
    sources = [*read, *models.files_of_plugins(plugins), *outcome.files.values()]
    refuse_overwriting([report] if report else [], sources)
    if output:
        records.save_outputs(outcome.outputs, output, sources)
    if report or as_json:
        record = records.describe_run(outcome, model, plugins or [])
        if report:
            records.save_json(record, report)
        if as_json:
            return terminal.show_json(record)
    records.show_run(outcome)
