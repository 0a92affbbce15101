"""`ferrule tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal

EXAMPLE = "ferrule tune digits.onnx --plugins plugins.py --shape batch=64 -o digits-tuned.onnx"


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model to write.")
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the tactics of a model's plugin nodes, and pin the winners in the model.

    An input without a file gets random values, in its opt shape.
    """
    from ferrule.cli.runs import models, pinning
    from ferrule.errors import ArgumentError
    from ferrule.files import refuse_overwriting

    if models.is_plan(model):
        raise ArgumentError(f"{model} is a plan, which is tuned already; expected an ONNX model")
    models.load_plugins(plugins)
    refuse_overwriting([output], models.files_of_plugins(plugins))
    record = pinning.tune_model(model, output, inputs, shapes, device)
    if as_json:
        return terminal.show_json(record)
    pinning.show(record)
