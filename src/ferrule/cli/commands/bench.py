"""`ferrule bench`."""

from __future__ import annotations

from typing import Annotated

import typer

from ferrule.cli import options, terminal

EXAMPLE = "ferrule bench digits.onnx --plugins plugins.py --shape batch=64"


def command(
    model: options.Model,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    seconds: Annotated[
        float, typer.Option(min=0, max=86400, metavar="S", help="About how long to measure.")
    ] = 2.0,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and each layer's share of the time.

    An input without a file gets random values, in its profile's opt shape.
    """
    from ferrule.cli.runs import models, timing

    models.load_plugins(plugins)
    record = timing.measure(*timing.prepare(model, inputs, shapes, device), seconds)
    if as_json:
        return terminal.show_json(record)
    timing.show(record)
