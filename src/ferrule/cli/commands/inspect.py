"""`ferrule inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal

EXAMPLE = "ferrule inspect digits.plan --plugins plugins.py"


def command(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A plan, an ONNX model, a plugin file or a library."),
    ],
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Show what a file holds, and which nodes match no plugin."""
    from ferrule.cli.runs import models
    from ferrule.cli.views import creators, engines, nodes

    models.load_plugins(plugins)
    if models.is_plan(file):
        record, show = engines.describe(file, device), engines.show
    elif creators.holds_plugins(file):
        record, show = creators.describe(file), creators.show
    else:
        record, show = nodes.describe(file), nodes.show
    if as_json:
        return terminal.show_json(record)
    show(record)
