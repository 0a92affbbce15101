"""`ferrule rewrite`."""

from __future__ import annotations

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal

EXAMPLE = "ferrule rewrite detector.onnx -o detector-plugins.onnx --operator NonMaxSuppression"


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model to write.")
    ],
    operators: Annotated[
        list[str] | None,
        typer.Option("--operator", metavar="NAME", help="Only this ONNX operator. Repeatable."),
    ] = None,
    domain: options.Domain = None,
    as_json: options.Json = False,
) -> None:
    """Replace a model's standard operators by the built-in plugins."""
    from ferrule.rewriting.operators import rewrite_model

    outcomes, files = rewrite_model(model, output, operators or (), domain)
    if as_json:
        return terminal.show_json(
            {"nodes": [*map(dataclasses.asdict, outcomes)], "files": [*map(str, files)]}
        )
    terminal.show_table(
        ((each.name, each.operator, each.plugin or f"kept: {each.reason}") for each in outcomes),
        header=("node", "was", "now"),
    )
    names = [terminal.printable(path) for path in files]
    host = "tensorrt --self-register" if domain else "onnxruntime"
    terminal.show(
        f"\nWrote {' and '.join(names)}. For the library that runs it:\n"
        f"  ferrule export --host {host} --model {shlex.quote(names[0])} -o libferrule.so"
    )
