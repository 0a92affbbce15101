"""`ferrule bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal
from ferrule.errors import ArgumentError

EXAMPLE = "ferrule bench digits.onnx --plugins plugins.py --shape batch=64"


def command(
    model: Annotated[
        Path, typer.Argument(metavar="FILE", help="A model, a plan, a plugin file or a library.")
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    seconds: Annotated[
        float, typer.Option(min=0, max=86400, metavar="S", help="About how long to measure.")
    ] = 2.0,
    names: options.PluginNames = None,
    fields: options.Fields = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="TYPE", help="For a plugin's float inputs.")
    ] = None,
    skips_reference: Annotated[
        bool, typer.Option("--no-reference", help="Compare tactics only with each other.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency and layers, or each tactic of a file's plugins.

    A model's input without a file gets random values, in its profile's opt shape. A plugin runs on
    its examples, in the shapes that are given.
    """
    from ferrule.cli.runs import models, tactics, timing
    from ferrule.cli.views import creators
    from ferrule.runtime import devices
    from ferrule.runtime.tensor import dtype_name

    models.load_plugins(plugins)
    if not models.is_plan(model) and creators.holds_plugins(model):
        request = tactics.Request(
            fields=dict(map(options.parse_field, fields or ())),
            inputs=dict(map(models.read_named_array, inputs or ())),
            shapes=models.parse_input_shapes(shapes),
            dtype=dtype and dtype_name(dtype),
            device=devices.resolve(device),
            seconds=seconds,
            with_reference=not skips_reference,
        )
        record, show = tactics.measure(creators.named(model, names), request), tactics.show
    elif names or fields or dtype or skips_reference:
        raise ArgumentError(
            "--plugin, --field, --dtype and --no-reference are for a plugin file, not a model"
        )
    else:
        record = timing.measure(*timing.prepare(model, inputs, shapes, device), seconds)
        show = timing.show
    (terminal.show_json if as_json else show)(record)
    if not record.get("passed", True):
        raise typer.Exit(1)
