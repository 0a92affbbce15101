"""`ferrule inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal
from ferrule.errors import ArgumentError

EXAMPLE = "ferrule inspect digits.plan --plugins plugins.py"


def command(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A plan, an ONNX model, a plugin file or a library."),
    ],
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    names: options.PluginNames = None,
    with_kernels: Annotated[
        bool, typer.Option("--kernels", help="Each kernel's registers, shared memory and spills.")
    ] = False,
    with_source: Annotated[
        bool, typer.Option("--source", help="The kernels, with their generated code.")
    ] = False,
    arch: Annotated[
        str | None,
        typer.Option("--arch", metavar="ARCH", help="The kernels for this GPU, such as sm_80."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="TYPE", help="The kernels for this type of first input."),
    ] = None,
    tactic: Annotated[
        int | None, typer.Option("--tactic", metavar="ID", help="The kernels of this tactic.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what a file holds, and which nodes match no plugin."""
    from ferrule.cli.runs import models
    from ferrule.cli.views import creators, engines, kernels, nodes

    models.load_plugins(plugins)
    with_kernels |= with_source or (arch, dtype, tactic) != (None, None, None)
    if (with_kernels or names) and not creators.holds_plugins(file):
        raise ArgumentError(f"{file} is no plugin file, so it has no plugins or kernels to choose")
    if with_kernels:
        chosen, target = creators.named(file, names), kernels.choose_target(arch, device)
        record = kernels.describe(
            chosen, target, dtype=dtype, tactic=tactic, with_source=with_source
        )
        show = kernels.show
    elif models.is_plan(file):
        record, show = engines.describe(file, device), engines.show
    elif creators.holds_plugins(file):
        record, show = creators.describe(creators.named(file, names)), creators.show
    else:
        record, show = nodes.describe(file), nodes.show
    if as_json:
        return terminal.show_json(record)
    show(record)
